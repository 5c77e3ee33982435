import pytest
import tensorflow as tf

from renn_tf import RennError
from renn_tf.export.litert import flatbuffer, quantization
from renn_tf.export.litert.compatibility import check_ops, check_shapes, count_weight_bytes
from tests.export.litert import unsupported_files


def convert_with_variable(function, shape=(1, 4), flex=False):
    holder = tf.Module()
    holder.total = tf.Variable(tf.zeros((1, 4)))
    traced = tf.function(lambda x: function(x, holder)).get_concrete_function(tf.TensorSpec(shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], holder)
    converter.allow_custom_ops = flex
    return converter.convert()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x, _: x + tf.random.uniform(x.shape, seed=1), {}, "a random op"),
        (lambda x, holder: holder.total.assign_add(x) + x, {}, "a variable"),
        (lambda x, _: tf.linalg.det(tf.reshape(x, (2, 2))), {"flex": True}, "custom or TensorFlow op"),
        (lambda x, _: tf.sin(x), {"shape": (1, 2, 2, 2, 2)}, "rank 5"),
        (lambda x, _: tf.sin(x), {"shape": (None, 4)}, "fixed shapes"),
    ],
    ids=["random", "variable", "custom", "rank", "dynamic"],
)
def test_compatibility_checks_reject_nonportable_file(function, options, message):
    model_bytes = convert_with_variable(function, **options)
    check = check_shapes if "shape" in options else check_ops
    with pytest.raises(RennError, match=message):
        check(model_bytes, "encoder.tflite")


def test_convert_step_names_op_without_builtin():
    with pytest.raises(RennError, match="no builtin for MatrixDeterminant"):
        unsupported_files.convert_function(tf.linalg.det, [1, 2, 2])


def test_count_weight_bytes_includes_external_buffers():
    kernel = tf.random.normal((4, 200_000))
    quantized_bytes = quantization.quantize_weights_float16(
        convert_with_variable(lambda x, _: tf.sin(x @ kernel))
    )
    assert count_weight_bytes(quantized_bytes) == 2 * 4 * 200_000
    assert not any(isinstance(buffer.data, bytes) for buffer in flatbuffer.unpack(quantized_bytes).buffers)


def test_count_weight_bytes_counts_float32_kernel():
    kernel = tf.reshape(tf.range(40.0), (4, 10))
    assert count_weight_bytes(convert_with_variable(lambda x, _: tf.reshape(x @ kernel, (2, 5)))) == 160
