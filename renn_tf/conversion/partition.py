"""Partition a graph into encoder, processor and decoder, and build a Keras submodel for each."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import keras

from renn_tf import layers
from renn_tf._utils.types import Tensor
from renn_tf.conversion import rules
from renn_tf.conversion.cloning import clone_subgraph
from renn_tf.conversion.equivariant import EquivariantBuilder, initialize_moving_statistics
from renn_tf.conversion.graph import Graph, Node, Value, format_node_names
from renn_tf.conversion.outputs import OutputSpec
from renn_tf.errors import RennError


@dataclass
class Cut:
    """The nodes of the three partitions, and the two tensors at their boundaries."""

    encoder: list[Node]
    sent: Value
    processor: list[Node]
    returned: Value
    decoder: list[Node]


def partition_graph(graph: Graph, encoder_until: str, processor_until: str) -> Cut:
    """Cut after the two named layers, without modifying `graph`.

    A final softmax or sigmoid always goes to the decoder.
    """
    encoder_end = find_cut_node(graph, encoder_until, ends_encoder=True)
    processor_end = find_cut_node(graph, processor_until, ends_encoder=False)
    check_cut_order(graph, encoder_end, processor_end)
    cut = make_cut(graph, encoder_end, processor_end)
    if (
        processor_end.output is graph.output
        and rules.get_activation_name(processor_end.layer) in rules.OUTPUT_ACTIVATIONS
    ):
        linear, activation = _separate_activation(processor_end)
        cut.processor[-1] = linear
        cut.returned = linear.output
        cut.decoder = [activation]
    return cut


def check_cut_order(graph: Graph, encoder_end: Node, processor_end: Node) -> None:
    """Raise `RennError` unless `processor_end` comes after `encoder_end`."""
    if processor_end in graph.find_dependencies(encoder_end):
        raise RennError(
            "`processor_until` must come after `encoder_until`. Received: "
            f"encoder_until={encoder_end.name!r}, processor_until={processor_end.name!r}"
        )


def make_cut(graph: Graph, encoder_end: Node, processor_end: Node) -> Cut:
    """Return the partition for two nodes of `graph.find_cut_nodes()`, which must be in order."""
    start = graph.nodes.index(encoder_end) + 1
    stop = graph.nodes.index(processor_end) + 1
    return Cut(
        encoder=graph.nodes[:start],
        sent=encoder_end.output,
        processor=graph.nodes[start:stop],
        returned=processor_end.output,
        decoder=graph.nodes[stop:],
    )


def find_encoder_ends(graph: Graph) -> list[Node]:
    """Return the cut nodes that output a vector or a feature map and that precede another cut node."""
    return [node for node in graph.find_cut_nodes()[:-1] if _is_vector_or_feature_map(node.output)]


def find_cut_node(graph: Graph, name: str, ends_encoder: bool) -> Node:
    """Return the node called `name`. Raise if it cannot end the encoder or, otherwise, the processor."""
    node = graph.find_node(name)
    reason = _explain_invalid_cut(graph, node, ends_encoder)
    if reason is not None:
        valid_nodes = find_encoder_ends(graph) if ends_encoder else graph.find_cut_nodes()
        raise RennError(f"{reason}. Valid cuts nearby: {_format_nearby_cuts(graph, node, valid_nodes)}.")
    return node


def _is_vector_or_feature_map(value: Value) -> bool:
    return len(value.shape) in (2, 4)


def _explain_invalid_cut(graph: Graph, node: Node, ends_encoder: bool) -> str | None:
    if not isinstance(node.output, Value):
        return f"Cannot cut after {node.name!r}, which has several outputs"
    crossing_node = graph.find_crossing_node(node)
    if crossing_node is not None:
        return (
            f"Cannot cut after {node.name!r}: a skip connection or branch bypasses it, into "
            f"{crossing_node.name!r}"
        )
    if ends_encoder and not _is_vector_or_feature_map(node.output):
        return (
            f"The encoder must end in a vector or a feature map, but {node.name!r} has output shape "
            f"{node.output.shape[1:]}"
        )
    return None


def _format_nearby_cuts(graph: Graph, node: Node, valid_nodes: list[Node]) -> str:
    """Name up to two of `valid_nodes` before `node`, and up to two after it."""
    index = graph.nodes.index(node)
    before = [candidate for candidate in valid_nodes if graph.nodes.index(candidate) < index]
    after = [candidate for candidate in valid_nodes if graph.nodes.index(candidate) > index]
    phrases = []
    if before:
        phrases.append(f"{format_node_names(before[-2:])} (before it)")
    if after:
        phrases.append(f"{format_node_names(after[:2])} (after it)")
    return "; ".join(phrases) or "none"


def _separate_activation(node: Node) -> tuple[Node, Node]:
    """Split a node into two equivalent nodes: its layer without the activation, and the activation."""
    source = node.layer
    layer = type(source).from_config({**source.get_config(), "activation": "linear"})
    layer(keras.KerasTensor(node.inputs[0].shape))
    layer.set_weights(source.get_weights())
    linear = Node(node.name, layer, node.args, node.kwargs)
    linear.output = Value(node.output.shape, linear)

    activation = keras.layers.Activation(source.activation, dtype="float32")
    name = f"{node.name}_{rules.get_activation_name(source)}"
    return linear, Node(name, activation, (linear.output,), {}, output=node.output)


@dataclass
class Parts:
    """Builds the submodels of a cut graph from cloned layers, plus any layers that a method adds.

    Attributes:
        changes: Gains one description for each difference between a submodel and the source graph.
    """

    graph: Graph
    cut: Cut
    preprocess: keras.Layer | None = None
    changes: list[str] = field(default_factory=list)
    outputs: OutputSpec = field(default_factory=OutputSpec)

    def extractor(
        self, block: Callable[[Tensor], Tensor] | None = None, description: str = ""
    ) -> keras.Model:
        """Build the submodel up to the first cut, then `block`, which `description` names in `changes`."""
        shape = self.graph.input.shape[1:]
        image = keras.Input(self.graph.image_shape, name=_make_input_name("pixels", self.cut.encoder))
        x = image
        if len(shape) == 2:  # the source takes grayscale images with no channel axis
            x = keras.layers.Reshape(shape, name="drop_channel")(x)
        if self.preprocess is not None:
            x = self.preprocess(x)
        x = clone_subgraph(self.cut.encoder, self.graph.input, self.cut.sent, x)
        if block is not None:
            x = block(x)
            self.changes.append(
                f"{self.cut.encoder[-1].name}: now followed by {description}, which needs training"
            )
        return _build_submodel(image, x, "extractor")

    def processor(
        self, d: int = 1, size: int | None = None, wrapper: Callable[..., Tensor] | None = None
    ) -> keras.Model:
        """Build the submodel between the cuts, `(batch, d, size) -> (batch, d, m)`, equivariant if d > 1.

        `wrapper(features, body)` can add layers before and after `body(x)`, which applies the source's nodes.
        """
        size = size or math.prod(self.cut.sent.shape[1:])
        features = keras.Input(
            (d, size), dtype="float32", name=_make_input_name("features", self.cut.processor)
        )
        body = self._apply_equivariant_nodes if d > 1 else self._apply_cloned_nodes
        x = wrapper(features, body) if wrapper else body(features)
        x = keras.layers.Identity(name="as_float32", dtype="float32")(x)
        processor = _build_submodel(features, x, "processor")
        initialize_moving_statistics(processor)
        return processor

    def head(self) -> keras.Model:
        """Build the submodel after the second cut."""
        returned = keras.Input(
            self.cut.returned.shape[1:], name=_make_input_name("returned", self.cut.decoder)
        )
        x = clone_subgraph(self.cut.decoder, self.cut.returned, self.graph.output, returned)
        if self.outputs.binary:
            x = self.outputs.expand_binary_score(x)
        x = keras.layers.Identity(name="as_float32", dtype="float32")(x)
        return _build_submodel(returned, x, "head")

    def _apply_cloned_nodes(self, x: Tensor) -> Tensor:
        cut = self.cut
        x = keras.layers.Reshape(cut.sent.shape[1:], name="unflatten_features")(x)
        x = clone_subgraph(cut.processor, cut.sent, cut.returned, x)
        return keras.layers.Reshape((1, math.prod(cut.returned.shape[1:])), name="flatten_features")(x)

    def _apply_equivariant_nodes(self, x: Tensor) -> Tensor:
        cut = self.cut
        builder = EquivariantBuilder(cut.processor)
        x = layers.Reshape(cut.sent.shape[1:], name="unflatten_features")(x)
        x = layers.Flatten(name="flatten_features")(builder.build(cut.sent, cut.returned, x))
        self.changes.extend(builder.changes)
        frozen_names = [node.name for node in cut.processor if _is_frozen(node)]
        if frozen_names:
            self.changes.append(
                f"{frozen_names[0]}: stays frozen ({len(frozen_names)} frozen in the processor), although "
                "its inputs have changed. To fine-tune, set trainable = True on each of "
                "model.processor.layers"
            )
        return x


def _make_input_name(name: str, nodes: list[Node]) -> str:
    """Return `name` for a submodel's input, with a suffix if one of `nodes` already has that name."""
    is_taken = any(node.name == name for node in nodes)
    return f"{name}_input" if is_taken else name


def _is_frozen(node: Node) -> bool:
    return bool(getattr(node.layer, "weights", ())) and not node.layer.trainable


def _build_submodel(inputs: Tensor, outputs: Tensor, name: str) -> keras.Model:
    try:
        return keras.Model(inputs, outputs, name=name)
    except ValueError as error:
        if duplicate := re.match(r'The name "(.*)" is used', str(error)):
            raise RennError(
                f"Layer {duplicate[1]!r} has the name of a layer that the conversion adds. Rename it."
            ) from None
        raise
