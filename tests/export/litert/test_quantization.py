import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from renn_tf.client.device import Device
from tests.export.bundles import (
    build_untrained_model,
    export_trained_int8,
    export_untrained,
    make_entropy,
    make_images,
)

WEIGHTED_OPS = {"CONV_2D", "TRANSPOSE_CONV", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"}


def group_ops_by_output_type(report):
    model = flatbuffer_utils.convert_bytearray_to_object((report.path / "device/encoder.tflite").read_bytes())
    graph, ops = model.subgraphs[0], {}
    for op in graph.operators:
        name = flatbuffer_utils.opcode_to_name(model, op.opcodeIndex)
        ops.setdefault(graph.tensors[op.outputs[0]].type, set()).add(name)
    return ops


@pytest.mark.parametrize("method", ["renn", "bounded"])
def test_int8_quantizes_only_weighted_ops(method):
    ops = group_ops_by_output_type(export_untrained(method, "int8", calibrated=True))
    assert "CONV_2D" in ops[schema.TensorType.INT8]
    assert ops[schema.TensorType.INT8] <= {*WEIGHTED_OPS, "QUANTIZE"}
    assert not ops[schema.TensorType.FLOAT32] & WEIGHTED_OPS


@pytest.mark.parametrize("options", [{}, {"calibrated": True}], ids=["float16", "int8"])
def test_quantization_preserves_key(options):
    report, model = (
        export_untrained("renn", "int8" if options else "float16", **options),
        build_untrained_model(),
    )
    entropy = make_entropy(8, report.manifest.entropy_size)
    features, keys = Device(report.path).encode(make_images(8), entropy)
    expected = model.encoder([make_images(8), entropy[:, : model.entropy_size]])
    np.testing.assert_allclose(keys, expected[1], atol=1e-5)
    assert 1e-5 < np.linalg.norm(features - expected[0]) / np.linalg.norm(expected[0]) < 0.05
    assert report.gpu_warnings == []


def test_float16_halves_weights_and_reports_unmeasured_accuracy():
    report = export_untrained("renn", "float16")
    assert report.float_weight_bytes == export_untrained().weight_bytes
    assert report.float_weight_bytes / report.weight_bytes > 1.9
    assert report.sizes["device/encoder.tflite"] < export_untrained().sizes["device/encoder.tflite"]
    assert "not measured" in str(report)


@pytest.mark.slow
def test_int8_shrinks_weights_and_preserves_predictions():
    report = export_trained_int8()
    # The familiarity score is stored in float16, so it is at most twice as large in float32.
    network_in_float = report.float_weight_bytes - 2 * report.familiarity_bytes
    assert network_in_float / (report.weight_bytes - report.familiarity_bytes) > 3
    assert report.accuracy.images == 400
    assert report.accuracy.keras > 0.65
    assert report.accuracy.agreement > 0.97
    assert f"({report.accuracy.change:+.2f} points)" in str(report)
    assert report.gpu_warnings == []


def test_dither_applies_only_to_rotated_int8_features():
    def count_dither_values(report):
        return len(range(*report.manifest.entropy_layout["dither"]))

    manifest = export_untrained().manifest
    assert (
        count_dither_values(export_untrained("renn", "int8", calibrated=True))
        == manifest.d * manifest.feature_size
    )
    assert not count_dither_values(export_untrained())
    assert not count_dither_values(export_untrained("renn", "float16"))
    assert not count_dither_values(export_untrained("bounded", "int8", calibrated=True))
