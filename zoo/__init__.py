"""The model zoo: architectures, trained presets and pretrained backbones."""

from renn_tf.zoo.builder import ARCHITECTURES, METHODS, build
from renn_tf.zoo.loading import load, presets

__all__ = ["ARCHITECTURES", "METHODS", "build", "load", "presets"]
