"""Read, partition and clone the graph of a Keras model. This package is independent of the methods."""

from renn_tf.conversion.partition import Parts
from renn_tf.conversion.rules import register_rule

__all__ = ["Parts", "register_rule"]
