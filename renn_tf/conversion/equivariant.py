"""Rebuild the nodes between the cuts from rotation-equivariant layers.

A gate branch, as in squeeze-and-excitation, keeps its layers: it runs on norms, which are rotation-invariant.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np

from renn_tf import layers
from renn_tf._utils.internals import is_op
from renn_tf._utils.types import Tensor
from renn_tf.conversion import rules
from renn_tf.conversion.cloning import NodeCloner, get_flat_name
from renn_tf.conversion.graph import Nested, Node, Value
from renn_tf.errors import RennError
from renn_tf.testing import assert_equivariant

type Consumers = dict[Value, set[Node]]


def find_unsupported_nodes(nodes: Sequence[Node]) -> dict[Node, str]:
    """Map each of a model's `nodes` that has no equivariant form to a description of it."""
    gate_nodes: set[Node] = set()
    for product, pattern in _find_gates(nodes).items():
        gate_nodes.update([product, *pattern.branch])
    unsupported = {}
    for node in nodes:
        if node in gate_nodes or rules.is_rectifier(node.layer) or type(node.layer) in rules.USER_RULES:
            continue
        try:
            if rules.apply_builtin_rule(node, is_last=node is nodes[-1]) is None:
                unsupported[node] = rules.describe_node(node)
        except RennError as error:
            unsupported[node] = str(error).rstrip(".")
    return unsupported


class EquivariantBuilder:
    """Applies the RENN paper's rules to `nodes`, all of which must have an equivariant form.

    Attributes:
        changes: One description for each difference from the source's layers.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.changes: list[str] = []
        self._gates = _find_gates(nodes)
        branch_nodes = {node for pattern in self._gates.values() for node in pattern.branch}
        self._consumer_counts = Counter(value for node in nodes for value in node.inputs)
        self.nodes = [node for node in nodes if node not in branch_nodes]
        self._cloner = NodeCloner()
        self._converted_layers: dict[int, keras.Layer] = {}  # keyed by the id of the source layer
        self._name_counts: Counter[str] = Counter()
        self._fused_relus = self._find_fusable_relus()
        # Linear outputs that have not been normalized yet. A norm ReLU on one needs a new batch norm.
        self._unnormalized: set[Value] = set()

    def build(self, start: Value, end: Value, tensor: Tensor) -> Tensor:
        """Apply the nodes with the d-ary `tensor` as `start`, and return the tensor for `end`."""
        tensors = {start: tensor}
        for node in self.nodes:
            if node in self._gates:
                tensors[node.output] = self._apply_gate(node, self._gates[node], tensors)
            else:
                tensors[node.output] = self._apply_node(node, [tensors[value] for value in node.inputs])
        return tensors[end]

    def _apply_node(self, node: Node, inputs: list[Tensor]) -> Tensor:
        if rules.is_rectifier(node.layer) and getattr(node.layer, "activity_regularizer", None):
            self.changes.append(f"{node.name}: dropped its activity_regularizer")
        if node in self._fused_relus.values():
            self.changes.append(f"{node.name}: became the norm ReLU, fused with the batch norm before it")
            return inputs[0]
        has_unnormalized_inputs = self._unnormalized.issuperset(node.inputs)
        if rules.is_rectifier(node.layer):
            return self._create_relu(node, normalize=has_unnormalized_inputs)(inputs[0])

        x = self._apply_layer(node, inputs)
        has_kernel = type(node.layer) in rules.LINEAR_LAYERS
        if has_kernel and rules.get_activation_name(node.layer) in rules.RECTIFIERS:
            return self._create_relu(node, normalize=True)(x)
        is_normalization = type(node.layer) in (*rules.BATCH_NORM_LAYERS, keras.layers.LayerNormalization)
        if has_kernel or (has_unnormalized_inputs and not is_normalization):
            self._unnormalized.add(node.output)
        return x

    def _apply_gate(self, node: Node, pattern: _GatePattern, tensors: dict[Value, Tensor]) -> Tensor:
        """Run a clone of the gate branch on the norms of its inputs, and gate the features with it."""
        name = get_flat_name(node)
        invariants: dict[Value, Tensor] = {}
        for branch_node in pattern.branch:
            for value in branch_node.inputs:
                if value not in invariants:
                    invariants[value] = layers.Norms(name=self._make_unique_name(f"{name}_norms"))(
                        tensors[value]
                    )
            self._cloner.apply(branch_node, invariants)
        self.changes.append(f"{node.name}: its gate is now computed from norms")
        return layers.Gate(name=self._make_unique_name(name))(
            [tensors[pattern.features], invariants[pattern.gate]]
        )

    def _make_unique_name(self, name: str) -> str:
        """Return `name` on its first use, and `name` with a numeric suffix afterwards."""
        self._name_counts[name] += 1
        count = self._name_counts[name]
        return name if count == 1 else f"{name}_{count}"

    def _find_fusable_relus(self) -> dict[Node, Node]:
        """Map each batch norm whose only consumer is a ReLU to that ReLU."""
        call_counts = Counter(id(node.layer) for node in self.nodes)
        fusable = {}
        for node in self.nodes:
            if not rules.is_rectifier(node.layer):
                continue
            producer = node.inputs[0].node
            if (
                producer is None
                or producer not in self.nodes
                or type(producer.layer) not in rules.BATCH_NORM_LAYERS
            ):
                continue
            if self._consumer_counts[producer.output] == 1 and call_counts[id(producer.layer)] == 1:
                fusable[producer] = node
        return fusable

    def _create_relu(self, node: Node, normalize: bool) -> keras.Layer:
        name = get_flat_name(node)
        if type(node.layer) in rules.LINEAR_LAYERS:  # the linear layer already has the node's name
            name += "_relu"
        name = self._make_unique_name(name)
        change = f"{node.name}: {rules.get_activation_name(node.layer)} became the norm ReLU"
        if not normalize:
            self.changes.append(change)
            return layers.ReLU(name=name)
        self.changes.append(f"{change}, after a new batch norm that sets the scale for its threshold")
        return layers.BatchNormalization(momentum=0.9, activation="relu", name=name)

    def _apply_layer(self, node: Node, inputs: list[Tensor]) -> Tensor:
        """Call the equivariant form of the node's layer. A shared layer is converted once."""
        argument = inputs[0] if len(inputs) == 1 else inputs
        if id(node.layer) in self._converted_layers:
            return self._converted_layers[id(node.layer)](argument)
        user_rule = rules.USER_RULES.get(type(node.layer))
        layer = user_rule(node.layer) if user_rule else self._convert_builtin_layer(node)
        self._converted_layers[id(node.layer)] = layer
        # Only dropout keeps `training=False`. A batch norm must relearn its statistics on the new features.
        if isinstance(layer, layers.Dropout) and node.kwargs.get("training") is False:
            output = layer(argument, training=False)
        else:
            output = layer(argument)
        self._copy_weights(node, layer)
        if user_rule:
            self._validate_user_rule(node, layer, argument, output)
        elif isinstance(layer, layers.MaxPooling2D | layers.GlobalMaxPooling2D):
            self.changes.append(f"{node.name}: now selects the element of largest norm")
        elif getattr(node.layer, "renorm", False):
            self.changes.append(f"{node.name}: trains without renorm, which has no equivariant form")
        elif type(node.layer) in rules.TRAINING_NOISE_LAYERS:
            self.changes.append(f"{node.name}: became the identity, as in predict, and adds no noise")
        return output

    def _convert_builtin_layer(self, node: Node) -> keras.Layer:
        layer = rules.apply_builtin_rule(node)
        if layer is None:
            raise RennError(f"Layer {node} has no equivariant form.")
        if node in self._fused_relus:
            return type(layer).from_config({**layer.get_config(), "activation": "relu"})
        return layer

    def _copy_weights(self, node: Node, layer: keras.Layer) -> None:
        """Copy each source weight to the weight of `layer` that has the same name and shape, if any."""
        source_weights = [(weight.name, weight.numpy()) for weight in getattr(node.layer, "weights", ())]
        if type(node.layer) in rules.BATCH_NORM_LAYERS:  # `initialize_moving_statistics` sets the rest
            source_weights = [(name, value) for name, value in source_weights if name in ("gamma", "beta")]
        elif isinstance(layer, layers.LayerScale):  # ConvNeXt's weight is unnamed
            source_weights = [("gamma", value) for _, value in source_weights]
        unassigned = list(layer.weights)
        dropped_names = []
        for name, value in source_weights:
            for index, weight in enumerate(unassigned):
                if weight.name == name and weight.shape == value.shape:
                    unassigned.pop(index).assign(value)
                    break
            else:
                dropped_names.append(name)
        if dropped_names:
            self.changes.append(f"{node.name}: dropped its {' and '.join(dropped_names)}")

    def _validate_user_rule(self, node: Node, layer: keras.Layer, argument: Nested, output: Tensor) -> None:
        """Raise unless `layer`, from a registered rule, has the expected shape and is equivariant."""
        rng = np.random.default_rng(0)
        samples = keras.tree.map_structure(lambda x: rng.standard_normal((2, *x.shape[1:])), argument)
        prefix = f"The rule for {type(node.layer).__name__} fails on layer {node.name!r}."
        if tuple(output.shape[2:]) != node.output.shape[1:]:
            raise RennError(
                f"{prefix} Each component must have shape {node.output.shape[1:]}. "
                f"Received: shape={output.shape[2:]}"
            )
        try:
            assert_equivariant(layer, samples)
        except AssertionError as error:
            raise RennError(f"{prefix} {error}") from error
        self.changes.append(f"{node.name}: became {type(layer).__name__}, by a registered rule")


def initialize_moving_statistics(processor: keras.Model) -> None:
    """Set each batch norm's moving average from one forward pass on standard normal features.

    An encoder's features have about that scale, whereas the source's statistics describe a different network.
    The norm ReLU squares small norms, so with wrong statistics a deep processor outputs zeros until trained.
    """
    batch_norms = [layer for layer in processor.layers if isinstance(layer, layers.BatchNormalization)]
    if not batch_norms:
        return
    saved_settings = [(layer.momentum, layer.trainable) for layer in batch_norms]
    for layer in batch_norms:
        layer.momentum = 0.0
        layer.trainable = True
    features = np.random.default_rng(0).standard_normal((2, *processor.input_shape[1:]), "float32")
    processor(features, training=True)
    for layer, (momentum, trainable) in zip(batch_norms, saved_settings, strict=True):
        layer.momentum = momentum
        layer.trainable = trainable


@dataclass
class _GatePattern:
    """The product `features * gate`, where `branch` computes `gate` and has no other consumer."""

    features: Value
    gate: Value
    branch: list[Node]


def _find_gates(nodes: Sequence[Node]) -> dict[Node, _GatePattern]:
    """Map each gated product in `nodes` to its pattern, except products inside another gate's branch."""
    consumers: Consumers = defaultdict(set)
    for node in nodes:
        for value in node.inputs:
            consumers[value].add(node)
    gates: dict[Node, _GatePattern] = {}
    branch_nodes: set[Node] = set()
    for node in reversed(nodes):
        if node in branch_nodes or not _is_product_of_two_tensors(node):
            continue
        pattern = _match_gate(nodes, consumers, node)
        if pattern is not None:
            gates[node] = pattern
            branch_nodes.update(pattern.branch)
    return gates


def _is_product_of_two_tensors(node: Node) -> bool:
    is_product = type(node.layer) is keras.layers.Multiply or is_op(node.layer, "Multiply")
    return is_product and len(node.inputs) == 2 and node.inputs[0] is not node.inputs[1]


def _match_gate(nodes: Sequence[Node], consumers: Consumers, product: Node) -> _GatePattern | None:
    """Try each factor as the gate. If both match, prefer the smaller, and then the output of a sigmoid."""
    left, right = product.inputs
    matches = []
    for features, gate in ((left, right), (right, left)):
        if len(gate.shape) > len(features.shape):
            continue
        branch = _find_gate_branch(nodes, consumers, product, gate)
        if branch:
            matches.append(_GatePattern(features, gate, branch))

    def rank_pattern(pattern: _GatePattern) -> tuple[int, bool]:
        ends_in_sigmoid = "sigmoid" in rules.get_activation_name(pattern.branch[-1].layer)
        return math.prod(pattern.gate.shape[1:]), not ends_in_sigmoid

    return min(matches, key=rank_pattern, default=None)


def _find_gate_branch(nodes: Sequence[Node], consumers: Consumers, product: Node, gate: Value) -> list[Node]:
    """Return the nodes whose outputs are used only to compute `gate`."""
    if consumers[gate] != {product} or gate.node not in nodes:
        return []
    branch = {gate.node}
    for node in reversed(nodes[: nodes.index(product)]):
        node_consumers = {
            consumer for value in keras.tree.flatten(node.output) for consumer in consumers[value]
        }
        if node_consumers and node_consumers <= branch:
            branch.add(node)
    return [node for node in nodes if node in branch]
