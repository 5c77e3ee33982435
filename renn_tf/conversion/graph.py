"""Represent a Keras model as a topologically sorted list of nodes, and find where it can be cut."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import keras

from renn_tf._utils.types import Shape, Tensor
from renn_tf.conversion.keras_hub import rebuild_with_builtin_layers
from renn_tf.errors import RennError

# A `keras.tree` structure: a leaf, or nested lists, tuples and dicts of leaves.
type Nested = Any
_MAX_CAUSE_LENGTH = 300  # characters of a layer's exception that an error message quotes


@dataclass(eq=False)
class Value:
    """A tensor of the source model, and the node that produces it. For the model's input, `node` is None."""

    shape: Shape
    node: Node | None = None


@dataclass(eq=False)
class Node:
    """One call of a layer or op.

    Attributes:
        args, kwargs: The call's arguments, with each tensor replaced by a `Value`.
        output: A `Value`, or a nested structure of them.
        aliases: The names of the nested models that end with this node.
        clone: The most recent clone of `layer` that should be equivalent to it, if any.
    """

    name: str
    layer: keras.Operation
    args: tuple[Nested, ...]
    kwargs: dict[str, Nested]
    output: Nested = None
    aliases: list[str] = field(default_factory=list)
    clone: keras.Operation | None = None

    def __post_init__(self) -> None:
        leaves = keras.tree.flatten((self.args, self.kwargs))
        self.inputs: list[Value] = [leaf for leaf in leaves if isinstance(leaf, Value)]

    def __str__(self) -> str:
        return f"{self.name!r} ({type(self.layer).__name__})"

    def run(
        self, layer: keras.Operation, tensors: dict[Value, Tensor], **defaults: bool
    ) -> dict[Value, Tensor]:
        """Call `layer` with this node's arguments, looked up in `tensors`. Map each output to its tensor."""
        args, kwargs = replace_leaves((self.args, self.kwargs), Value, tensors.__getitem__)
        outputs = layer(*args, **(defaults | kwargs))
        return dict(zip(keras.tree.flatten(self.output), keras.tree.flatten(outputs), strict=True))


def replace_leaves(structure: Nested, leaf_type: type, replace: Callable[[Nested], Nested]) -> Nested:
    """Return `structure` with `replace` applied to each leaf of `leaf_type`."""
    return keras.tree.map_structure(
        lambda leaf: replace(leaf) if isinstance(leaf, leaf_type) else leaf, structure
    )


def format_node_names(nodes: Sequence[Node]) -> str:
    """Return the quoted names of `nodes`, separated by commas."""
    return ", ".join(repr(node.name) for node in nodes)


@contextmanager
def wrap_layer_errors(node: Node, failure: str, hint: str = "") -> Iterator[None]:
    """Convert any exception from a user's layer to a `RennError` that names `node`."""
    try:
        yield
    except Exception as error:
        raise RennError(f"Layer {node} {failure}: {format_error_cause(error)}. {hint}".strip()) from error


def format_error_cause(error: Exception) -> str:
    """Return a layer's error message on one line, without the ANSI codes and call details that Keras adds."""
    plain_text = re.sub(r"\x1b\[\d*m", "", str(error))
    lines = [line.strip() for line in plain_text.splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith("Exception encountered when"))
    cause = re.split(r"Example:|Arguments received", text)[0]
    return cause.strip()[:_MAX_CAUSE_LENGTH].rstrip(".")


class Graph:
    """The nodes of a Sequential or functional model, in topological order. The model is not modified.

    Nested models and pipelines are flattened, and a node inside one is named `outer/inner`.

    Args:
        image_size: A (height, width) that overrides the model's input size.
        replace_layer: Maps a layer to its replacement in the graph, or to None to keep it.

    Example:
        >>> graph = Graph(keras.Sequential([keras.Input((8, 8, 3)), Conv2D(4, 3, name="stem")]))
        >>> graph.find_node("stem").output.shape
        (None, 6, 6, 4)
    """

    def __init__(
        self,
        model: keras.Model,
        image_size: tuple[int, int] | None = None,
        replace_layer: Callable[[keras.Operation], keras.Layer | None] | None = None,
    ) -> None:
        input_shape = model.inputs[0].shape
        spatial_shape = image_size or input_shape[1:3]
        self.input = Value((None, *spatial_shape, *input_shape[3:]))
        self.nodes: list[Node] = []
        self._replace_layer = replace_layer
        outputs = self._trace_model(model, self.input, prefix="", training=None)
        self.output: Value = keras.tree.flatten(outputs)[0]

    @property
    def image_shape(self) -> tuple[int, ...]:
        """`(height, width, channels)`, with one channel if the model's input has no channel axis."""
        shape = self.input.shape[1:]
        return shape if len(shape) == 3 else (*shape, 1)

    def append(self, layer: keras.Layer) -> None:
        """Build `layer` on the graph's output, and add it as the last node. The model is not modified."""
        layer(keras.KerasTensor(self.output.shape))
        self.output = self._trace_call(layer, (self.output,), {}, prefix="", training=None)

    def find_node(self, name: str) -> Node:
        """Look up a node by its layer's name, by its path, or by the name of a nested model that it ends."""
        matches = [node for node in self.nodes if name == node.name or name in node.aliases]
        if not matches:
            matches = [node for node in self.nodes if node.layer.name == name]
        if len(matches) > 1:
            raise RennError(
                f"{name!r} is called more than once ({format_node_names(matches)}), so it cannot be a cut."
            )
        if not matches:
            similar = difflib.get_close_matches(
                str(name), [node.name for node in self.nodes], n=4, cutoff=0.5
            )
            hint = f"Similar names: {', '.join(similar)}." if similar else "`renn cuts` lists the valid cuts."
            raise RennError(f"The model has no layer named {name!r}. {hint}")
        return matches[0]

    def find_dependencies(self, target: Node) -> set[Node]:
        """Return `target` and every node that it depends on."""
        dependencies = {target}
        for node in reversed(self.nodes):
            if node in dependencies:
                dependencies.update(value.node for value in node.inputs if value.node)
        return dependencies

    def find_crossing_node(self, cut_node: Node) -> Node | None:
        """Return a downstream node with an input that bypasses `cut_node`, or None if there is none."""
        upstream = self.find_dependencies(cut_node)
        for node in self.nodes:
            if node in upstream:
                continue
            for value in node.inputs:
                is_upstream = value.node is None or value.node in upstream
                if is_upstream and value is not cut_node.output:
                    return node
        return None

    def find_cut_nodes(self) -> list[Node]:
        """Return the valid cuts: uniquely named nodes with one output, which no connection bypasses."""
        last_use = {value.node: index for index, node in enumerate(self.nodes) for value in node.inputs}
        call_counts = Counter(node.name for node in self.nodes)
        cut_nodes = []
        # The index of the last node that consumes the model's input or the output of a node visited so far.
        live_until = last_use[None]
        for index, node in enumerate(self.nodes):
            if live_until <= index and isinstance(node.output, Value) and call_counts[node.name] == 1:
                cut_nodes.append(node)
            live_until = max(live_until, last_use.get(node, 0))
        return cut_nodes

    def _trace_model(self, model: keras.Layer, inputs: Nested, prefix: str, training: bool | None) -> Nested:
        """Add the nodes of a model or a pipeline, and return its output values."""
        model = rebuild_with_builtin_layers(model, keras.tree.flatten(inputs)[0].shape[1:])
        if not isinstance(model, keras.Sequential | keras.layers.Pipeline):
            return self._trace_functional_model(model, inputs, prefix, training)
        for layer in model.layers:
            inputs = self._trace_call(layer, (inputs,), {}, prefix, training)
        return inputs

    def _trace_functional_model(
        self, model: keras.Model, inputs: Nested, prefix: str, training: bool | None
    ) -> Nested:
        # `clone_model` is the public API for traversing a graph. Placeholders avoid calling the real layers.
        values_by_tensor_id: dict[int, Value] = {}

        def bind_values(tensors: Nested, values: Nested) -> None:
            for tensor, value in zip(keras.tree.flatten(tensors), keras.tree.flatten(values), strict=True):
                values_by_tensor_id[id(tensor)] = value

        def get_values(tensors: Nested) -> Nested:
            return replace_leaves(tensors, keras.KerasTensor, lambda tensor: values_by_tensor_id[id(tensor)])

        def visit_layer(layer: keras.Operation, *args: Nested, **kwargs: Nested) -> Nested:
            output_values = self._trace_call(layer, get_values(args), get_values(kwargs), prefix, training)
            leaves = keras.tree.flatten((args, kwargs))
            input_tensors = [leaf for leaf in leaves if isinstance(leaf, keras.KerasTensor)]
            outputs = _Placeholder(_to_keras_tensors(output_values))(input_tensors)
            bind_values(outputs, output_values)
            return outputs

        new_inputs = keras.tree.map_structure(
            lambda tensor: keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype), model.input
        )
        bind_values(new_inputs, inputs)
        view = keras.Model(model.input, model.output)  # without the source's subclass and compile state
        clone = keras.models.clone_model(
            view, new_inputs, clone_function=lambda layer: layer, call_function=visit_layer
        )
        return get_values(clone.output)

    def _trace_call(
        self,
        layer: keras.Operation,
        args: tuple[Nested, ...],
        kwargs: dict[str, Nested],
        prefix: str,
        training: bool | None,
    ) -> Nested:
        """Add one call of `layer`, and return its output values."""
        name = prefix + layer.name
        if _can_flatten(layer):
            output = self._trace_model(layer, args[0], f"{name}/", kwargs.get("training", training))
            if isinstance(output, Value) and output.node:
                output.node.aliases.append(name)
            return output
        replacement = self._replace_layer(layer) if self._replace_layer else None
        if replacement is not None:
            layer = replacement
            kwargs = {}
        if training is not None and isinstance(layer, keras.layers.BatchNormalization | keras.layers.Dropout):
            kwargs = {**kwargs, "training": training}
        node = Node(name, layer, args, kwargs)
        with wrap_layer_errors(node, f"cannot take images of {self.input.shape[1:]}"):
            specs = layer.compute_output_spec(*_to_keras_tensors(args), **_to_keras_tensors(kwargs))
        node.output = keras.tree.map_structure(lambda spec: Value(tuple(spec.shape), node), specs)
        self.nodes.append(node)
        return node.output


def _can_flatten(layer: keras.Operation) -> bool:
    """Whether `layer` is a model or a pipeline that does not override `call`, so its sublayers define it."""
    is_container = isinstance(layer, keras.Sequential | keras.Function | keras.layers.Pipeline)
    return is_container and layer.call.__module__.startswith("keras.")


def _to_keras_tensors(values: Nested) -> Nested:
    return replace_leaves(values, Value, lambda value: keras.KerasTensor(value.shape))


class _Placeholder(keras.Operation):
    """An op that returns the symbolic `outputs` for any input."""

    def __init__(self, outputs: Nested) -> None:
        super().__init__()
        self.specs = outputs

    def compute_output_spec(self, inputs: Nested) -> Nested:
        return self.specs
