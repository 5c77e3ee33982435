"""Labeled image datasets from directories, tables, IDX files, `.npz` files and tensorflow-datasets."""

from renn_tf.data.dataset import Data, Split
from renn_tf.data.loader import from_arrays, load

__all__ = ["Data", "Split", "from_arrays", "load"]
