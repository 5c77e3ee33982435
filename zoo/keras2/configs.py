"""Migrate the config of a Keras 2 layer to the Keras 3 format."""

from typing import Any

import keras

from renn_tf.errors import RennError

# Any JSON value in a Keras config.
type Json = Any

_RENAMED_ARGUMENTS = {
    "LeakyReLU": {"alpha": "negative_slope"},
}
_REMOVED_ARGUMENTS = {
    "BatchNormalization": ("fused", "renorm", "renorm_clipping", "renorm_momentum"),
    "Conv2DTranspose": ("groups",),
    "DepthwiseConv2D": ("groups", "kernel_regularizer", "kernel_constraint"),
    "GRU": ("time_major", "implementation"),
    "LSTM": ("time_major", "implementation"),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
    "SeparableConv2D": ("groups", "kernel_regularizer", "kernel_constraint"),
    "SimpleRNN": ("time_major",),
}
# Deserializing these would execute code, or open other files.
_UNSAFE_LAYERS = {
    "Lambda": "contains Python code, and no code from a file is run",
    "KerasLayer": "points to a TensorFlow Hub module, which is not in the file",
    "TFSMLayer": "points to a SavedModel, which is not in the file",
    "TorchModuleWrapper": "contains Python objects, and no code from a file is run",
}


def decode_tagged(value: dict[str, Json]) -> Json:
    """Restore a tuple, shape, ellipsis or array, which Keras 2 wrote to JSON as a tagged dict."""
    class_name = value.get("class_name")
    if class_name in ("__tuple__", "TensorShape"):
        return tuple(value["items"] or ())
    if class_name == "__ellipsis__":
        return ...
    if value.get("type") == "ndarray":  # written by standalone Keras, before tf.keras
        return value["value"]
    return value


def sanitize_name(name: str) -> str:
    """Return a layer's name without the slashes that Keras 3 forbids, as in DenseNet's `conv1/conv`."""
    return name.replace("/", "_")


def migrate_layer_config(serialized: Json) -> Json:
    """Return a serialized layer, with its nested layers and regularizers, in the Keras 3 format."""
    class_name = serialized["class_name"]
    if class_name in _UNSAFE_LAYERS:
        raise RennError(
            f"Its layer {serialized['config'].get('name')!r} is a {class_name}, which "
            f"{_UNSAFE_LAYERS[class_name]}. Build the model from built-in layers, load these weights into "
            "it, and save that."
        )
    if serialized["config"].get("time_major"):
        raise RennError(f"Its layer {serialized['config'].get('name')!r} is time_major, which Keras 3 lacks.")
    config = {}
    for key, value in serialized["config"].items():
        # Initializers are dropped, since the file's weights overwrite their values.
        if (
            key == "batch_input_shape"
            or key.endswith("_initializer")
            or key in _REMOVED_ARGUMENTS.get(class_name, ())
        ):
            continue
        new_key = _RENAMED_ARGUMENTS.get(class_name, {}).get(key, key)
        config[new_key] = _migrate_value(key, value)
    for module in (keras.layers, keras.regularizers, keras.constraints):
        if hasattr(module, class_name):
            return {"module": module.__name__, "class_name": class_name, "config": config}
    return {"module": None, "class_name": class_name, "registered_name": class_name, "config": config}


def _migrate_value(key: str, value: Json) -> Json:
    if key == "name":
        return sanitize_name(value)
    if key == "dtype" and isinstance(value, dict):
        return value["config"]["name"]
    if key == "axis" and isinstance(value, list | tuple) and len(value) == 1:
        return value[0]
    if isinstance(value, dict) and isinstance(value.get("config"), dict):
        return migrate_layer_config(value)
    if isinstance(value, list):
        return [_migrate_value("", item) for item in value]
    if key.endswith("activation") and value == "hard_sigmoid":
        raise RennError("It has a hard_sigmoid inside a recurrent or wrapped layer, which Keras 3 changed.")
    return value
