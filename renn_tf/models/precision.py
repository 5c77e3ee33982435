"""Rebuild a mixed-precision model in float32, which TFLite and TF Serving require."""

from typing import Any

import keras

from renn_tf._utils import internals
from renn_tf.models.base import JSON_CONFIG_KEYS


def as_float32[Model: keras.Model](model: Model) -> Model:
    """Return `model` itself if it computes in float32, and otherwise a float32 copy with its weights."""
    is_mixed_precision = any(layer.compute_dtype != "float32" for layer in internals.list_sublayers(model))
    return copy_as_float32(model) if is_mixed_precision else model


def copy_as_float32[Model: keras.Model](model: Model) -> Model:
    """Return an uncompiled copy with the same weights, which computes in float32."""
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        config = model.get_config()
        converted = {
            name: value
            for name, value in _replace_float_dtypes(config).items()
            if name not in JSON_CONFIG_KEYS
        }
        copy = type(model).from_config({**config, **converted})
    finally:
        keras.config.set_dtype_policy(policy)
    copy.set_weights(model.get_weights())
    return copy


def _replace_float_dtypes(config: Any) -> Any:
    """Return a config with "float32" in place of every floating-point dtype or policy, at any depth."""
    if isinstance(config, dict):
        converted = {name: _replace_float_dtypes(value) for name, value in config.items()}
        if "float" in str(config.get("dtype")):
            converted["dtype"] = "float32"
        return converted
    if isinstance(config, list | tuple):
        return type(config)(_replace_float_dtypes(value) for value in config)
    return config
