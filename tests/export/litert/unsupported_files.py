"""Small LiteRT files that a GPU delegate rejects."""

import numpy as np
import tensorflow as tf
from litert_quantizer import qtyping, quantizer

from renn_tf.export.litert import converter

KERNEL = np.random.default_rng(0).normal(size=(16, 24)).astype(np.float32)


def convert_function(function, shape):
    return converter.convert_step(
        converter.DeviceStep("run.tflite", "run", {"x": shape}, lambda x: {"y": function(x)})
    )


def build_dequantized_dense():
    """Return a dense layer as the quantizer emits it: an int8 kernel, dequantized for the product."""
    model_quantizer = quantizer.Quantizer(convert_function(lambda x: tf.matmul(x, KERNEL), [1, 16]))
    model_quantizer.add_weight_only_config(".*", qtyping.TFLOperationName.FULLY_CONNECTED, 8)
    return bytes(model_quantizer.quantize(enable_progress_report=False).quantized_model)
