"""Rebuild the layer graph of a Keras 2 model, including nested models."""

from collections.abc import Iterator

import keras

from renn_tf._utils.types import Tensor
from renn_tf.errors import RennError
from renn_tf.zoo.keras2.configs import Json, sanitize_name
from renn_tf.zoo.keras2.layers import LayerFunction, make_layer

_MODEL_CLASSES = ("Sequential", "Functional", "Model")
_CONSTANT = "_CONSTANT_VALUE"


def build_model(serialized: Json, input_tensors: list[Tensor] | None = None) -> keras.Model:
    """Return a functional model with new weights. A nested model is built for `input_tensors`.

    The model gets the attribute `saved_order`: the names of its layers in file order.
    """
    if serialized["class_name"] not in _MODEL_CLASSES:
        raise RennError(
            f"It contains a subclassed model, {serialized['class_name']}, whose code is not in the file."
        )
    config = serialized["config"]
    if isinstance(config, list):  # a Sequential model of Keras 2.2.2 or earlier
        config = {"name": "sequential", "layers": config}
    if serialized["class_name"] == "Sequential":
        inputs, outputs = _connect_sequential(config, input_tensors)
    else:
        inputs, outputs = _connect_graph(config, input_tensors)
    model = keras.Model(inputs, outputs, name=sanitize_name(config["name"]))
    model.saved_order = tuple(sanitize_name(layer["config"]["name"]) for layer in config["layers"])
    model.was_frozen = not config.get("trainable", True)
    return model


def _make_callable(serialized: Json) -> LayerFunction:
    if serialized["class_name"] not in _MODEL_CLASSES:
        return make_layer(serialized)
    cached_models: list[keras.Model] = []

    def apply(inputs: Tensor, **arguments: Json) -> Tensor:
        if not cached_models:
            cached_models.append(build_model(serialized, keras.tree.flatten(inputs)))
        return cached_models[0](inputs, **arguments)

    return apply


def _make_input_like(tensor: Tensor) -> Tensor:
    return keras.Input(batch_shape=tensor.shape, dtype=tensor.dtype)


def _connect_sequential(config: Json, input_tensors: list[Tensor] | None) -> tuple[Tensor, Tensor]:
    image = (
        _make_input_like(input_tensors[0])
        if input_tensors
        else keras.Input(batch_shape=_find_input_shape(config))
    )
    x = image
    for layer in config["layers"]:
        if layer["class_name"] != "InputLayer":
            x = _make_callable(layer)(x)
    return image, x


def _find_input_shape(config: Json) -> tuple[int | None, ...]:
    """Return the input shape that a model or its first layer records, at any depth."""
    shape = config.get("batch_input_shape") or config.get("build_input_shape")
    if shape:
        return tuple(shape)
    if config.get("layers"):
        return _find_input_shape(config["layers"][0]["config"])
    raise RennError("It does not record the shape of its input. Start it with an Input, and save it again.")


def _connect_graph(config: Json, input_tensors: list[Tensor] | None) -> tuple[Tensor, Tensor]:
    layers = {layer["name"]: layer for layer in config["layers"]}
    # The output tensors of each call of each layer.
    results: dict[str, list[list[Tensor]]] = {name: [] for name in layers}
    for position, (name, *_) in enumerate(_iter_references(config["input_layers"])):
        if input_tensors:
            results[name].append([_make_input_like(input_tensors[position])])
        else:
            shape = _find_input_shape(layers[name]["config"])
            dtype = layers[name]["config"].get("dtype")
            results[name].append([keras.Input(batch_shape=shape, dtype=dtype, name=sanitize_name(name))])
    first_call_indices = _compute_first_call_indices(config)

    def is_ready(reference: Json) -> bool:
        name, call_index = reference[:2]
        return name == _CONSTANT or call_index - first_call_indices[name] < len(results[name])

    def resolve_references(structure: Json) -> Json:
        if _is_reference(structure):
            name, call_index, output = structure[:3]
            if name == _CONSTANT:  # then the third item is the value itself
                return output
            outputs_of_call = results[name][call_index - first_call_indices[name]]
            return outputs_of_call[output]
        if isinstance(structure, dict):
            return {key: resolve_references(value) for key, value in structure.items()}
        if isinstance(structure, list):
            return [resolve_references(value) for value in structure]
        return structure

    pending = [(name, node) for name, layer in layers.items() for node in layer["inbound_nodes"]]
    layer_functions = {
        name: _make_callable(layer) for name, layer in layers.items() if layer["inbound_nodes"]
    }
    while pending:  # a layer that is called twice can need a later layer for its second call
        blocked: list[tuple[str, Json]] = []
        blocked_names: set[str] = set()
        for name, node in pending:
            if name in blocked_names or not all(map(is_ready, _iter_references(node))):
                blocked.append((name, node))
                blocked_names.add(name)
                continue
            first_reference = next(_iter_references(node))
            arguments = resolve_references(first_reference[3]) if len(first_reference) > 3 else {}
            output = layer_functions[name](_unwrap_singleton(resolve_references(node)), **arguments)
            results[name].append(keras.tree.flatten(output))
        if len(blocked) == len(pending):
            raise RennError(f"Its layer {blocked[0][0]!r} needs an input that no layer outputs.")
        pending = blocked
    inputs = _unwrap_singleton(resolve_references(config["input_layers"]))
    outputs = _unwrap_singleton(resolve_references(config["output_layers"]))
    return inputs, outputs


def _compute_first_call_indices(config: Json) -> dict[str, int]:
    """Return the index by which the file refers to each layer's first call.

    It is 0, or 1 for most nested models, whose construction Keras 2 counted as a call.
    """
    consumers = [config["output_layers"], [layer["inbound_nodes"] for layer in config["layers"]]]
    last_call_indices: dict[str, int] = {}
    for name, call_index, *_ in _iter_references(consumers):
        last_call_indices[name] = max(call_index, last_call_indices.get(name, 0))
    indices = {}
    for layer in config["layers"]:
        name = layer["name"]
        if layer["class_name"] in _MODEL_CLASSES:
            call_count = len(layer["inbound_nodes"])
            indices[name] = last_call_indices[name] + 1 - call_count
        else:
            indices[name] = 0
    return indices


def _is_reference(value: Json) -> bool:
    """A reference is [layer, call, output], with the call's other arguments as an optional fourth item."""
    if not isinstance(value, list) or len(value) not in (3, 4):
        return False
    return isinstance(value[0], str) and isinstance(value[1], int)


def _iter_references(structure: Json) -> Iterator[Json]:
    if _is_reference(structure):
        yield structure
        yield from _iter_references(structure[3:])
    elif isinstance(structure, dict):
        yield from _iter_references(list(structure.values()))
    elif isinstance(structure, list):
        for item in structure:
            yield from _iter_references(item)


def _unwrap_singleton(tensors: Json) -> Json:
    """Return the only tensor of a list or dict, and any other structure unchanged."""
    leaves = keras.tree.flatten(tensors)
    return leaves[0] if len(leaves) == 1 else tensors
