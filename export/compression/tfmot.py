"""The only module that imports tensorflow-model-optimization (TFMOT).

TFMOT targets Keras 2. Its model wrappers fail on Keras 3, so only its pruning schedule and its quantizers are
used. Importing it sets TF_USE_LEGACY_KERAS, which would switch `tf.keras` to Keras 2 in this process and in
its subprocesses.
"""

import functools
import importlib
import os
from types import ModuleType

_LEGACY_KERAS_VARIABLE = "TF_USE_LEGACY_KERAS"


@functools.cache
def import_tfmot() -> ModuleType:
    """Import and return `tensorflow_model_optimization`, leaving `tf.keras` and the environment unchanged."""
    import tensorflow as tf

    tf.keras.Model  # noqa: B018 (`tf.keras` is lazy, and resolves its version on first use)
    previous_value = os.environ.get(_LEGACY_KERAS_VARIABLE)
    try:
        return importlib.import_module("tensorflow_model_optimization")
    finally:
        os.environ.pop(_LEGACY_KERAS_VARIABLE, None)
        if previous_value is not None:
            os.environ[_LEGACY_KERAS_VARIABLE] = previous_value
