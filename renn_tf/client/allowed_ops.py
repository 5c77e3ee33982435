"""Reject a SavedModel with ops that have side effects.

A TensorFlow graph can read and write files, print and call Python. An exported processor is frozen, so
it needs none of that, not even the ops that restore a checkpoint.
"""

from collections.abc import Iterable, Iterator

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from renn_tf.errors import RennError

_OPS_BY_CATEGORY = {
    "structure": """Const Identity IdentityN NoOp Placeholder PlaceholderWithDefault StopGradient EnsureShape
        PartitionedCall StatefulPartitionedCall StatelessIf""",
    "arrays": """BatchToSpaceND Bitcast BroadcastArgs BroadcastTo Cast ConcatV2 DepthToSpace ExpandDims Fill
        GatherNd GatherV2 MirrorPad OneHot OnesLike Pack Pad PadV2 Range Rank Reshape ReverseV2 Select
        SelectV2 Shape ShapeN Size Slice SpaceToBatchND SpaceToDepth Split SplitV Squeeze StridedSlice Tile
        Transpose Unpack Where ZerosLike""",
    "arithmetic": """Abs Add AddN AddV2 Ceil ClipByValue Cos DivNoNan Erf Erfc Exp Expm1 Floor FloorDiv
        FloorMod Log Log1p Maximum Minimum Mul MulNoNan Neg Pow RealDiv Reciprocal Rint Round Rsqrt Sign Sin
        Sqrt Square SquaredDifference Sub""",
    "logic": """Equal Greater GreaterEqual IsFinite IsNan Less LessEqual LogicalAnd LogicalNot LogicalOr
        NotEqual""",
    "reductions": "All Any ArgMax ArgMin Cumsum Max Mean Min Prod Sum",
    "layers": """AvgPool AvgPool3D BatchMatMulV2 BatchMatMulV3 BiasAdd Conv2D Conv2DBackpropInput Conv3D
        DepthwiseConv2dNative Einsum ExtractImagePatches FusedBatchNormV3 LRN MatMul MaxPool MaxPool3D
        MaxPoolV2 MaxPoolWithArgmax ResizeBilinear ResizeNearestNeighbor""",
    "activations": "Elu LeakyRelu LogSoftmax Relu Relu6 Selu Sigmoid Softmax Softplus Softsign Tanh",
    "wire format": "DecodePaddedRaw Fingerprint SerializeTensor StringLength Substr",
}
ALLOWED_OPS = frozenset(op for group in _OPS_BY_CATEGORY.values() for op in group.split())


def iter_nodes(graph: GraphDef) -> Iterator[NodeDef]:
    """Yield every node of a `GraphDef`, including those of its function library."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def check_ops(saved_model: SavedModel, source: object) -> None:
    """Raise unless every op in a `SavedModel` message is on the allow-list, reachable or not."""
    disallowed_ops = set()
    for meta_graph in saved_model.meta_graphs:
        graph = meta_graph.graph_def
        function_names = {function.signature.name for function in graph.library.function}
        for node in iter_nodes(graph):
            if node.op not in ALLOWED_OPS:
                disallowed_ops.add(node.op)
            # A call names its target in an attribute, and that name could be an op's.
            disallowed_ops |= set(_iter_call_targets(node.attr.values())) - function_names
    if disallowed_ops:
        names = ", ".join(ascii(name) for name in sorted(disallowed_ops))
        raise RennError(
            f"{source} contains ops outside the allow-list: {names:.300}. "
            "A graph can read and write files, so it was not loaded."
        )


def _iter_call_targets(attributes: Iterable[AttrValue]) -> Iterator[str]:
    for attribute in attributes:
        targets = [attribute.func] if attribute.HasField("func") else attribute.list.func
        for target in targets:
            yield target.name
            yield from _iter_call_targets(target.attr.values())
