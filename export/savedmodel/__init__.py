"""Export of a model's processor as a SavedModel for TF Serving."""

from renn_tf.export.savedmodel.writer import check_processor_size, write_saved_model

__all__ = ["check_processor_size", "write_saved_model"]
