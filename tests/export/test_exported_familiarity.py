"""The familiarity score in the exported device files."""

import dataclasses
import functools
import tempfile

import numpy as np
import pytest

from renn_tf import RennError, convert, export, familiarity
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.client.manifest import DECODER, ENCODER, MODEL
from renn_tf.export import validation
from renn_tf.export.litert.device_files import make_device_files
from renn_tf.export.litert.tolerance import make_runner
from renn_tf.export.reference import run_files
from tests.export.bundles import build_untrained_model, make_entropy, make_images
from tests.export.networks import (
    build_convolutional_network,
    export_on_device,
    get_on_device_model,
    make_tinted_data,
    mark_trained_on_tints,
)
from tests.models.factories import mark_trained

_DIRECTORY = tempfile.TemporaryDirectory(prefix="renn-familiarity-")


@functools.cache
def export_masked():
    model = mark_trained_on_tints(convert(build_convolutional_network(), "first", "last", method="masked"))
    return export.save_bundle(model, _DIRECTORY.name, data=make_tinted_data(), keep=0.8)


def measure_accepted_fraction(report, images):
    values = run_files(Device(report.path), LocalProcessor(report.path), images).familiarity
    return np.mean(values >= np.float32(report.manifest.familiarity.limit))


@pytest.mark.parametrize(
    ("make_report", "keep"),
    [
        pytest.param(lambda: export_on_device("int8", with_data=True), 0.95, id="int8"),
        pytest.param(export_masked, 0.8, id="masked", marks=pytest.mark.slow),
    ],
)
def test_exported_threshold_keeps_requested_true_positive_rate(make_report, keep):
    report = make_report()
    validation_images, _, _ = make_tinted_data().validation.arrays()
    assert report.manifest.familiarity.kept == keep
    assert keep <= measure_accepted_fraction(report, validation_images) <= keep + 2 / len(validation_images)
    assert measure_accepted_fraction(report, make_images(16)) == 0
    assert report.accuracy.known > keep - 0.15


def test_int8_files_reject_blank_images_in_class_colors():
    report = export_on_device("int8", with_data=True)
    test_images, _, _ = make_tinted_data().test.arrays(8)
    blank_images = np.broadcast_to(test_images.mean(axis=(1, 2), keepdims=True), test_images.shape)
    assert measure_accepted_fraction(report, blank_images) == 0
    assert report.gpu_warnings == []


def test_report_states_size_or_absence_of_score():
    report = export_on_device("int8", with_data=True)
    assert get_on_device_model().familiarity is None
    assert report.manifest.familiarity.file == MODEL
    assert 0 < report.familiarity_bytes < report.weight_bytes
    assert "set to keep 95.0% of in-distribution images" in str(report)
    assert f"adds {report.familiarity_bytes / 1e3:.1f} kB to {MODEL}" in str(report)
    assert export_on_device().manifest.familiarity is None
    assert "Familiarity score: none" in str(export_on_device())
    assert "Export with --data" in str(export_on_device())
    assert "--data" not in str(dataclasses.replace(export_on_device(), had_data=True))


def test_compare_familiarity_rejects_mismatch_with_keras():
    model = get_on_device_model()
    detector = familiarity.fit(model, make_tinted_data())
    model_bytes = make_device_files(model, model.protocol(), None, None, detector).contents[MODEL]
    manifest = export_on_device("int8", with_data=True).manifest
    arguments = (model, detector, manifest, model_bytes, np.float32(make_tinted_data().test.arrays(5)[0]))
    validation.compare_familiarity(*arguments)
    detector.shape.mean[:] += 0.1
    with pytest.raises(RennError, match="familiarity and Keras's differ"):
        validation.compare_familiarity(*arguments)


def test_compare_familiarity_reuses_counterparts(tmp_path):
    model = mark_trained(convert(build_convolutional_network(), "first", "last", method="renn", d=8))
    model.familiarity = familiarity.fit(model, make_tinted_data())
    first, second = (familiarity.scores_of(model, make_images(64)) for _ in range(2))
    assert np.median(np.abs(first / second - 1)) > 0.01  # which is more than the check allows
    report = export.save_bundle(model, tmp_path, trust_server=True)
    assert report.manifest.familiarity.file == DECODER


@pytest.mark.slow
def test_score_output_does_not_change_request():
    model = build_untrained_model("bounded")
    detector = familiarity.fit(model, make_tinted_data())
    calibration = make_tinted_data().train.sample(8)
    inputs = {"image": make_images(1), "entropy": make_entropy(1, model.entropy_size)}
    with_score, without_score = (
        make_runner(make_device_files(model, model.protocol(), "int8", calibration, candidate).contents.get)(
            ENCODER, inputs
        )
        for candidate in (detector, None)
    )
    assert with_score.keys() - without_score.keys() == {"familiarity"}
    np.testing.assert_array_equal(with_score["features"], without_score["features"])
