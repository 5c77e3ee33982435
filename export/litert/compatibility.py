"""Static compatibility checks of a LiteRT file, and the size of its weights.

`check_ops` and `check_shapes` reject a file that would not behave identically on every phone.

`list_gpu_warnings` reports ops that LiteRT's GPU delegates would reject. An export cannot rely on a GPU, and
`tf.lite.experimental.Analyzer` in the published wheels reports every file as compatible, even one with a
custom op. So it applies the classic delegate's rules from TensorFlow's
`lite/tools/versioning/gpu_compatibility.cc`, and two that LiteRT 2's accelerator adds. `.ci/phone` tests them
against that accelerator.
"""

from collections.abc import Iterable, Iterator

from ai_edge_litert import schema_py_generated as schema

from renn_tf.errors import RennError
from renn_tf.export.litert import flatbuffer
from renn_tf.export.litert.flatbuffer import Graph, Model, Operator

_MAX_RANK = 4

type Shape = tuple[int, ...]

_GPU_OP_GROUPS = (
    "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL AVERAGE_POOL_2D MAX_POOL_2D",
    "ELU GELU HARD_SWISH LEAKY_RELU LOGISTIC PRELU RELU RELU6 RELU_N1_TO_1 SOFTMAX TANH",
    "ABS COS EXP FLOOR LOG NEG RSQRT SIGN SIN SQRT SQUARE",
    "ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL POW SQUARED_DIFFERENCE SUB",
    "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND NOT_EQUAL SELECT SELECT_V2",
    "MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "CONCATENATION PACK PAD PADV2 RESHAPE SLICE SPLIT SPLIT_V STRIDED_SLICE TILE TRANSPOSE",
    "DEPTH_TO_SPACE SPACE_TO_DEPTH RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    "CAST DEQUANTIZE QUANTIZE",
)
_GPU_OPS = frozenset(" ".join(_GPU_OP_GROUPS).split())
_MAX_SPLIT_CHANNELS = 1024  # the accelerator emits one shader statement per channel
_GPU_CASTS = (
    {schema.TensorType.FLOAT32, schema.TensorType.BOOL},
    {schema.TensorType.FLOAT32, schema.TensorType.INT32},
)

_FORBIDDEN_OPS = {
    "a custom or TensorFlow op, which a phone's runtime lacks": {"CUSTOM"},
    "a random op, which can replay the same values on every phone": {
        "MULTINOMIAL",
        "RANDOM_STANDARD_NORMAL",
        "RANDOM_UNIFORM",
        "STABLEHLO_RNG_BIT_GENERATOR",
    },
    "a variable, whose state would outlive a request": {
        "ASSIGN_VARIABLE",
        "CALL_ONCE",
        "READ_VARIABLE",
        "VAR_HANDLE",
    },
}
_WEIGHT_TYPES = (schema.TensorType.FLOAT32, schema.TensorType.FLOAT16, schema.TensorType.INT8)
_BYTES_PER_SCALE = 12  # a float32 scale and an int64 zero point


def check_ops(model_bytes: bytes, name: str) -> None:
    """Raise `RennError` unless the file has only stateless, deterministic builtin ops."""
    model = flatbuffer.unpack(model_bytes)
    ops = {flatbuffer.get_op_name(model, op) for graph in model.subgraphs for op in graph.operators}
    for reason, forbidden in _FORBIDDEN_OPS.items():
        forbidden_ops = ops & forbidden
        if forbidden_ops:
            raise RennError(
                f"{name} would hold {reason} ({min(forbidden_ops)}). Remove the layer that needs it."
            )


def check_shapes(model_bytes: bytes, name: str) -> None:
    """Raise `RennError` unless every tensor in the file has a fixed shape of rank 4 or less."""
    for tensor in _iter_tensors(flatbuffer.unpack(model_bytes)):
        label = f"{name} would hold the tensor {tensor.name.decode()[:80]!r}"
        rank = len(flatbuffer.get_tensor_shape(tensor))
        if rank > _MAX_RANK:
            raise RennError(
                f"{label} of rank {rank}, and phones' GPUs take at most {_MAX_RANK}. "
                "Change that layer, or move it into the processor."
            )
        if tensor.shapeSignature is not None and -1 in tensor.shapeSignature:
            raise RennError(f"{label}, whose shape depends on the data. Device files need fixed shapes.")


def count_weight_bytes(model_bytes: bytes) -> int:
    """Return the size of the file's kernels, biases and other constants, with their quantization scales."""
    model = flatbuffer.unpack(model_bytes)
    return _count_constant_bytes(model, _iter_tensors(model))


def count_familiarity_bytes(model_bytes: bytes) -> int:
    """Return the portion of `count_weight_bytes` that only the `familiarity` output needs."""
    model = flatbuffer.unpack(model_bytes)
    tensors = model.subgraphs[0].tensors
    input_tensors = [
        tensors[index]
        for op in flatbuffer.find_familiarity_ops(model)
        for index in flatbuffer.get_input_indices(op)
    ]
    return _count_constant_bytes(model, input_tensors)


def _count_constant_bytes(model: Model, tensors: Iterable[schema.TensorT]) -> int:
    sizes = {}  # by buffer, since tensors can share one
    for tensor in tensors:
        if not flatbuffer.is_constant(model, tensor):
            continue
        scale_count = 0
        if tensor.quantization is not None and tensor.quantization.scale is not None:
            scale_count = len(tensor.quantization.scale)
        if tensor.type in _WEIGHT_TYPES or scale_count:
            sizes[tensor.buffer] = len(model.buffers[tensor.buffer].data) + _BYTES_PER_SCALE * scale_count
    return sum(sizes.values())


def _iter_tensors(model: Model) -> Iterator[schema.TensorT]:
    for graph in model.subgraphs:
        yield from graph.tensors


def list_gpu_warnings(model_bytes: bytes) -> list[str]:
    """Return the distinct reasons why the GPU delegate would reject an op of this file."""
    model = flatbuffer.unpack(model_bytes)
    warnings = set()
    for graph in model.subgraphs:
        for op in graph.operators:
            name = flatbuffer.get_op_name(model, op)
            for violation in _iter_gpu_violations(name, op, graph, model):
                warnings.add(f"{name} {violation}")
    return sorted(warnings)


def _iter_gpu_violations(name: str, op: Operator, graph: Graph, model: Model) -> Iterator[str]:
    if name not in _GPU_OPS:
        yield "is not supported"
        return
    inputs = [graph.tensors[index] for index in flatbuffer.get_input_indices(op)]
    output = graph.tensors[op.outputs[0]]
    shapes = [flatbuffer.get_tensor_shape(tensor) for tensor in inputs]

    if any(len(shape) > _MAX_RANK for shape in (*shapes, flatbuffer.get_tensor_shape(output))):
        yield f"cannot take a tensor above rank {_MAX_RANK}"
    if name in ("PAD", "PADV2", "SLICE", "STRIDED_SLICE") and len(shapes[0]) not in (3, 4):
        yield "needs an input of rank 3 or 4"
    if name == "STRIDED_SLICE":
        options = op.builtinOptions
        if options.ellipsisMask or options.newAxisMask or options.shrinkAxisMask:
            yield "cannot add or drop an axis"
    if name in ("ADD", "MUL") and not _can_broadcast_ranks(*sorted(shapes, key=len)):
        yield "cannot broadcast between these ranks"
    if name == "MUL" and _needs_mutual_broadcast(*shapes):
        yield "cannot broadcast both of its inputs"
    if name == "CAST" and {inputs[0].type, output.type} not in _GPU_CASTS:
        yield "goes only between float32 and bool or int32"
    if name == "FULLY_CONNECTED" and flatbuffer.is_constant(model, inputs[0]):
        yield "cannot take a constant input"
    if name == "FULLY_CONNECTED" and _is_dequantized_int8(op.inputs[1], graph):
        yield "cannot take an int8 kernel with float32 inputs"
    if name in ("SPLIT", "SPLIT_V"):
        input_shape = shapes[1] if name == "SPLIT" else shapes[0]  # SPLIT takes its axis first
        splits_channels = output.shape[-1] != input_shape[-1]
        if splits_channels and input_shape[-1] > _MAX_SPLIT_CHANNELS:
            yield f"of over {_MAX_SPLIT_CHANNELS} channels can take minutes to compile"


def _can_broadcast_ranks(shorter: Shape, longer: Shape) -> bool:
    """Return True if the delegate can broadcast a tensor of the lower rank to one of the higher."""
    if len(shorter) in (0, 1, len(longer)):
        return True
    if len(longer) != 4:
        return False
    batch, _, _, channels = longer
    if shorter == (batch, channels):
        return True
    return batch == 1 and (len(shorter) == 3 or shorter == (1, 1))


def _needs_mutual_broadcast(first: Shape, second: Shape) -> bool:
    """Return whether two shapes of equal rank each have an axis that is longer than the other's."""
    if len(first) != len(second):
        return False
    result = tuple(max(sizes) for sizes in zip(first, second, strict=True))
    return result not in (first, second)


def _is_dequantized_int8(tensor_index: int, graph: Graph) -> bool:
    """Return whether the tensor at `tensor_index` is the output of an op with an int8 input."""
    sources = [op.inputs[0] for op in graph.operators if tensor_index in op.outputs]
    return any(graph.tensors[index].type == schema.TensorType.INT8 for index in sources)
