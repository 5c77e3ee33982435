import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from renn_tf.export.litert.bias_correction import correct_biases
from renn_tf.export.litert.quantization import quantize_weights_int8
from tests.export.litert.unsupported_files import convert_function


def test_correct_biases_removes_mean_error_of_each_convolution_type():
    generator = np.random.default_rng(0)
    plain, grouped, depthwise = (
        generator.normal(size=shape).astype(np.float32)
        for shape in [(3, 3, 4, 8), (3, 3, 2, 8), (3, 3, 4, 2)]
    )

    def apply_layers(x):
        results = [
            tf.nn.conv2d(x, plain, 1, "VALID"),
            tf.nn.conv2d(x, grouped, 1, "VALID"),
            tf.nn.depthwise_conv2d(x, depthwise, [1] * 4, "VALID"),
        ]
        return tf.concat(results, axis=0)

    float_bytes = convert_function(apply_layers, [1, 12, 12, 4])
    means = np.float32([1, 5, 2, 9])
    inputs = [{"x": means + generator.normal(size=(1, 12, 12, 4)).astype(np.float32)} for _ in range(9)]
    corrected_bytes = correct_biases(float_bytes, inputs[1:])

    def compute_channel_means(model_bytes):
        return (
            Interpreter(model_content=model_bytes).get_signature_runner()(**inputs[0])["y"].mean(axis=(1, 2))
        )

    before, after = (
        np.abs(
            compute_channel_means(quantize_weights_int8(model_bytes)) - compute_channel_means(float_bytes)
        ).mean(axis=1)
        for model_bytes in (float_bytes, corrected_bytes)
    )
    assert (after < 0.1 * before).all()
