"""Parse, query, edit and serialize the flatbuffer of a LiteRT file.

Subsets of ops are found by following tensors, since the converter does not preserve layer names reliably.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

type Model = schema.ModelT
type Graph = schema.SubGraphT
type Operator = schema.OperatorT

_TENSOR_TYPES = {"float32": schema.TensorType.FLOAT32, "int32": schema.TensorType.INT32}
_FAMILIARITY_OUTPUT = "familiarity"


def unpack(model_bytes: bytes) -> Model:
    """Parse a LiteRT file, including the weights that a large file stores after its flatbuffer."""
    model = flatbuffer_utils.read_model_from_bytearray(model_bytes)
    for graph in model.subgraphs:
        graph.operators = graph.operators or []
    for buffer in model.buffers:
        if isinstance(buffer.data, bytes):  # `pack` would write them bytewise, at about 1 MB/s
            buffer.data = np.frombuffer(buffer.data, np.uint8)
    return model


def pack(model: Model) -> bytes:
    """Serialize `model` as a LiteRT file."""
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def get_op_name(model: Model, op: Operator) -> str:
    """Return the builtin's name, such as "CONV_2D"."""
    return flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)


def get_input_indices(op: Operator) -> list[int]:
    """Return the indices of an op's input tensors, without the -1 that marks an omitted optional input."""
    return [index for index in op.inputs if index >= 0]


def get_tensor_shape(tensor: schema.TensorT) -> tuple[int, ...]:
    """Return a tensor's shape. A file omits the shape of a scalar."""
    return () if tensor.shape is None else tuple(tensor.shape)


def is_constant(model: Model, tensor: schema.TensorT) -> bool:
    """Return True if the file holds the tensor's values."""
    return model.buffers[tensor.buffer].data is not None


def add_tensor(graph: Graph, role: str, shape: Sequence[int]) -> int:
    """Return the index of a new float32 tensor, whose name starts with `role`."""
    index = len(graph.tensors)
    name = f"{role}_{index}".encode()
    graph.tensors.append(schema.TensorT(shape=list(shape), type=schema.TensorType.FLOAT32, name=name))
    return index


def add_constant(model: Model, graph: Graph, role: str, values: np.ndarray) -> int:
    """Return the index of a new tensor that holds float32 or int32 `values`."""
    index = add_tensor(graph, role, values.shape)
    tensor = graph.tensors[index]
    tensor.type = _TENSOR_TYPES[values.dtype.name]
    tensor.buffer = len(model.buffers)
    model.buffers.append(schema.BufferT(data=values.ravel().view(np.uint8)))
    return index


def make_operator(model: Model, code: int, inputs: list[int], output: int) -> Operator:
    """Return a builtin op, which the caller must insert into a graph."""
    codes = [operator_code.builtinCode for operator_code in model.operatorCodes]
    if code not in codes:
        model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
        codes.append(code)
    return schema.OperatorT(opcodeIndex=codes.index(code), inputs=inputs, outputs=[output])


def is_dense_layer(model: Model, graph: Graph, op: Operator) -> bool:
    """Return whether `op` multiplies by a constant kernel. LiteRT uses the same op for two activations."""
    if get_op_name(model, op) != "FULLY_CONNECTED":
        return False
    return is_constant(model, graph.tensors[op.inputs[1]])


def to_convolution(model: Model, graph: Graph, dense: Operator) -> tuple[Operator, Operator, Operator]:
    """Return the reshape, 1 x 1 convolution and reshape that are equivalent to the op `dense`.

    LiteRT's GPU accelerator can dequantize an int8 kernel only for a convolution. For a dense layer it
    misreads the kernel's shape, and the file fails to compile.
    """
    input_index, kernel, *biases = get_input_indices(dense)
    (output_index,) = dense.outputs

    # Two layers may share a kernel, so it may already have rank 4.
    weights = graph.tensors[kernel]
    units = weights.shape[0]
    size = weights.shape[-1]
    weights.shape = [units, 1, 1, size]
    if not biases:  # CONV_2D requires a bias
        biases = [add_constant(model, graph, "bias", np.zeros(units, np.float32))]

    row_count = math.prod(graph.tensors[input_index].shape) // size
    rows = add_tensor(graph, "rows", (1, 1, row_count, size))
    product = add_tensor(graph, "product", (1, 1, row_count, units))
    inputs = [rows, kernel, *biases]
    convolution = make_operator(model, schema.BuiltinOperator.CONV_2D, inputs, product)
    convolution.builtinOptionsType = schema.BuiltinOptions.Conv2DOptions
    convolution.builtinOptions = schema.Conv2DOptionsT(
        padding=schema.Padding.VALID,
        strideW=1,
        strideH=1,
        fusedActivationFunction=dense.builtinOptions.fusedActivationFunction,
    )
    return (
        _make_reshape(model, graph, input_index, rows),
        convolution,
        _make_reshape(model, graph, product, output_index),
    )


def _make_reshape(model: Model, graph: Graph, input_index: int, output_index: int) -> Operator:
    shape = add_constant(model, graph, "shape", np.array(graph.tensors[output_index].shape, np.int32))
    return make_operator(model, schema.BuiltinOperator.RESHAPE, [input_index, shape], output_index)


def find_familiarity_ops(model: Model) -> set[Operator]:
    """Return the ops that only the `familiarity` output depends on. The set is empty without that output."""
    graph = model.subgraphs[0]
    outputs = {output.name.decode(): output.tensorIndex for output in model.signatureDefs[0].outputs}
    if _FAMILIARITY_OUTPUT not in outputs:
        return set()
    score_index = outputs.pop(_FAMILIARITY_OUTPUT)
    return _find_ancestor_ops(graph, [score_index]) - _find_ancestor_ops(graph, outputs.values())


def find_backbone_ops(model: Model) -> set[Operator]:
    """Return the ops that read a feature map, and all their ancestors.

    The remaining ops are the head: the dense layers and the softmax after the last pooling or flattening.
    """
    graph = model.subgraphs[0]
    score_ops = find_familiarity_ops(model)
    output_indices = []
    for op in graph.operators:
        if op not in score_ops and _reads_feature_map(model, graph, op):
            output_indices.extend(op.outputs)
    return _find_ancestor_ops(graph, output_indices)


def _reads_feature_map(model: Model, graph: Graph, op: Operator) -> bool:
    for index in get_input_indices(op):
        tensor = graph.tensors[index]
        position_count = math.prod(get_tensor_shape(tensor)[:-1])
        if position_count > 1 and not is_constant(model, tensor):
            return True
    return False


def _find_ancestor_ops(graph: Graph, tensor_indices: Iterable[int]) -> set[Operator]:
    """Return the ops that `tensor_indices` depend on. A file lists its ops in topological order."""
    needed = set(tensor_indices)
    ancestors = set()
    for op in reversed(graph.operators):
        if needed.intersection(op.outputs):
            ancestors.add(op)
            needed.update(get_input_indices(op))
    return ancestors
