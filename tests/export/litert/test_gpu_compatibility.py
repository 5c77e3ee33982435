import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from renn_tf.export.litert.compatibility import list_gpu_warnings
from renn_tf.export.litert.quantization import quantize_weights_int8
from tests.export.litert.unsupported_files import KERNEL, build_dequantized_dense, convert_function


def test_list_gpu_warnings_reports_each_violation():
    def apply_unsupported_ops(x):
        results = (
            tf.linalg.diag(x[:, :4]),
            tf.sin(x[:, :1]) * tf.cos(x[:1]),
            x[0],
            tf.cast(tf.cast(x, tf.int64), tf.float32),
            tf.reshape(x, (1, 1000, 6)) * tf.reshape(tf.range(6000.0), (1000, 6)),
            *tf.split(tf.exp(x), [42, 1458], axis=1),
        )
        return tf.stack([tf.reduce_max(result) for result in results])

    assert list_gpu_warnings(convert_function(lambda x: tf.sin(x) * x, [1, 4])) == []
    assert list_gpu_warnings(convert_function(apply_unsupported_ops, [4, 1500])) == [
        "CAST goes only between float32 and bool or int32",
        "MATRIX_DIAG is not supported",
        "MUL cannot broadcast between these ranks",
        "MUL cannot broadcast both of its inputs",
        "SPLIT_V of over 1024 channels can take minutes to compile",
        "STRIDED_SLICE cannot add or drop an axis",
        "STRIDED_SLICE needs an input of rank 3 or 4",
    ]
    assert list_gpu_warnings(build_dequantized_dense()) == [
        "FULLY_CONNECTED cannot take an int8 kernel with float32 inputs"
    ]


@pytest.mark.parametrize("shape", [[2, 16], [1, 3, 5, 16]], ids=str)
def test_quantize_weights_int8_rewrites_dense_layers_for_gpu(shape):
    def apply_layers(x):
        hidden = tf.nn.relu(tf.matmul(x, KERNEL) + KERNEL[0])
        return tf.matmul(hidden, KERNEL.T) + tf.matmul(tf.sin(x), KERNEL) @ KERNEL.T  # kernels used twice

    float_bytes = convert_function(apply_layers, shape)
    quantized_bytes, x = (
        quantize_weights_int8(float_bytes),
        np.random.default_rng(1).normal(size=shape).astype("float32"),
    )
    expected, actual = (
        apply_layers(x),
        Interpreter(model_content=quantized_bytes).get_signature_runner()(x=x)["y"],
    )
    assert 1e-4 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.02
    assert list_gpu_warnings(quantized_bytes) == []
