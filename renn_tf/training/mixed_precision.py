"""Train a float32 model in bfloat16: on a CPU with TensorFlow, or on a GPU with JAX.

JAX uses Keras's "mixed_bfloat16" policy. On TensorFlow that would disable the fused batch norms, and
be slower than float32. So there the graph optimizer inserts the casts, and the layers stay float32.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import keras
from keras import ops

from renn_tf._utils.internals import CPU_FEATURES

_GRAPPLER_OPTION = "auto_mixed_precision_onednn_bfloat16"


@contextmanager
def use_mixed_policy() -> Iterator[None]:
    """On JAX with a GPU, make the layers that are constructed in this context compute in bfloat16."""
    previous = keras.config.dtype_policy()
    if _is_jax_on_gpu():
        keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)


def _is_jax_on_gpu() -> bool:
    if keras.backend.backend() != "jax":
        return False
    import jax

    return jax.default_backend() == "gpu"


@contextmanager
def enable_graph_rewrite() -> Iterator[None]:
    """Make TensorFlow run convolutions, and the ops between them, in bfloat16.

    A CPU without bfloat16 instructions keeps float32, because emulation is many times slower.
    """
    if keras.backend.backend() != "tensorflow" or not CPU_FEATURES.get("AVX512BF16"):
        yield
        return
    import tensorflow as tf

    previous = tf.config.optimizer.get_experimental_options().get(_GRAPPLER_OPTION, False)
    tf.config.optimizer.set_experimental_options({_GRAPPLER_OPTION: True})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({_GRAPPLER_OPTION: previous})


def round_kernels(model: keras.Model) -> None:
    """Round each kernel to bfloat16, as in training. The model's file then compresses to half."""
    for weight in model.trainable_weights:
        if weight.name == "kernel":
            weight.assign(ops.cast(ops.cast(weight, "bfloat16"), weight.dtype))
