"""Pretrained networks, as unsplit Keras models that `convert` accepts."""

from renn_tf.zoo.backbones.loading import has_builtin_preprocessing, is_source, load

__all__ = ["has_builtin_preprocessing", "is_source", "load"]
