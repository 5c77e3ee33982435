"""Clone nodes of the source graph, with their weights, and call the clones on new tensors."""

import inspect
from collections.abc import Sequence

import keras

from renn_tf._utils.internals import list_sublayers
from renn_tf._utils.types import Config, Tensor
from renn_tf.conversion.graph import Node, Value, wrap_layer_errors


def get_flat_name(node: Node) -> str:
    """Return a layer name for the node's clone that is unique in the flattened model."""
    return node.name.replace("/", "_")


def get_node_config(node: Node) -> Config:
    """Return the config of the node's layer, renamed with `get_flat_name`."""
    return {**node.layer.get_config(), "name": get_flat_name(node)}


class NodeCloner:
    """Clones nodes and calls the clones. A layer that several nodes share is cloned once."""

    def __init__(self) -> None:
        self._clones: dict[int, keras.Operation] = {}

    def apply(self, node: Node, tensors: dict[Value, Tensor]) -> None:
        """Call a clone of `node` on its inputs in `tensors`, and add its outputs to `tensors`."""
        is_first_call = id(node.layer) not in self._clones
        with wrap_layer_errors(
            node, "cannot be copied", "Its `get_config` must return all of its arguments."
        ):
            if is_first_call:
                self._clones[id(node.layer)] = _clone_layer(node)
            node.clone = self._clones[id(node.layer)]
            tensors.update(node.run(node.clone, tensors))
            if is_first_call and isinstance(node.clone, keras.Layer):
                _copy_state(node.layer, node.clone)


def clone_subgraph(nodes: Sequence[Node], start: Value, end: Value, tensor: Tensor) -> Tensor:
    """Call clones of `nodes` with `tensor` substituted for `start`, and return the tensor for `end`."""
    tensors = {start: tensor}
    cloner = NodeCloner()
    for node in nodes:
        cloner.apply(node, tensors)
    return tensors[end]


def _clone_layer(node: Node) -> keras.Operation:
    """Return an unbuilt layer with the config of the node's layer."""
    layer = node.layer
    layer_class = type(layer)
    if layer_class is keras.layers.Lambda:  # its config has the function's bytecode, but not its globals
        shape = keras.tree.map_structure(lambda value: value.shape[1:], node.output)
        return keras.layers.Lambda(
            layer.function,
            output_shape=shape,
            mask=layer.mask,
            arguments=layer.arguments,
            name=get_flat_name(node),
            dtype=layer.dtype_policy,
        )
    config = get_node_config(node)
    for name in find_unsupported_base_arguments(layer):
        config.pop(name, None)
    # `safe_mode` is unnecessary: the config comes from a model in the caller's process, not from a file.
    custom_objects = find_custom_classes(layer) | {layer_class.__name__: layer_class}
    serialized = {"class_name": layer_class.__name__, "config": config}
    clone = keras.saving.deserialize_keras_object(serialized, custom_objects, safe_mode=False)
    clone.name = get_flat_name(node)
    return clone


def find_unsupported_base_arguments(layer: keras.Operation) -> set[str]:
    """Return the keys that Keras adds to every config but that the layer's `__init__` does not accept."""
    parameters = inspect.signature(type(layer).__init__).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return set()
    return {"name", "trainable", "dtype"} - set(parameters)


def find_custom_classes(layer: keras.Operation) -> dict[str, type]:
    """Return the user-defined classes in `layer`, as `custom_objects` for deserializing it."""
    classes = map(type, list_sublayers(layer))
    return {cls.__name__: cls for cls in classes if not cls.__module__.startswith(("keras.", "renn_tf."))}


def _copy_state(source: keras.Layer, clone: keras.Layer) -> None:
    """Copy the state that a config omits: the weights and the `trainable` flags, at any depth."""
    clone.set_weights(source.get_weights())
    for original, cloned in zip(list_sublayers(source), list_sublayers(clone), strict=True):
        cloned.trainable = original.trainable
        if isinstance(cloned, keras.layers.Normalization) and cloned.built:
            cloned.finalize_state()  # `call` reads a cached copy of the weights
    for original, cloned in zip(source.weights, clone.weights, strict=True):
        cloned.trainable = original.trainable
