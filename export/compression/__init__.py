"""Pruning and quantization-aware fine-tuning of the layers that run on the device."""

from renn_tf.export.compression.fine_tuning import Compression, check_options, compress
from renn_tf.export.compression.pruning import measure_sparsity

__all__ = ["Compression", "check_options", "compress", "measure_sparsity"]
