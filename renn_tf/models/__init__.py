"""The model classes, the construction of their encoder and decoder, and their validation."""

from renn_tf.models.base import BaseSplitModel
from renn_tf.models.precision import as_float32, copy_as_float32
from renn_tf.models.provenance import Provenance
from renn_tf.models.split_model import SplitModel

__all__ = ["BaseSplitModel", "Provenance", "SplitModel", "as_float32", "copy_as_float32"]
