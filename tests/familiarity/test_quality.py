import functools
from dataclasses import replace

import numpy as np
import pytest

from renn_tf import data, familiarity
from renn_tf.ood_detector import Familiarity
from tests.familiarity.synthetic_data import degrade_test_images, make_pattern_dataset, make_pattern_images
from tests.models.factories import build_small_model


@functools.cache
def fit_model(method, groups=None):
    model = build_small_model(method)
    dataset = make_pattern_dataset(8, 100, groups=groups)
    model.familiarity = familiarity.fit(model, dataset)
    return model, dataset


def compute_acceptance_rate(model, images, detector):
    return np.mean(familiarity.scores_of(model, images, detector) >= detector.limit)


def remove_quality_detector(detector):
    config = detector.to_config()
    del config["quality_detector"]
    return Familiarity.from_config(config)


@pytest.mark.parametrize("degradation", ["blank", "dark", "blurred"])
@pytest.mark.parametrize(("method", "groups"), [("on_device", None), ("masked", None), ("masked", 2)])
def test_score_rejects_degraded_images(method, groups, degradation):
    model, dataset = fit_model(method, groups)
    images = degrade_test_images(dataset)[degradation]
    assert compute_acceptance_rate(model, images, model.familiarity) == 0


@pytest.mark.parametrize(("method", "reads_image"), [("on_device", True), ("masked", False)])
def test_detector_reads_image_only_if_score_file_has_it(method, reads_image):
    model, _ = fit_model(method)
    assert model.familiarity.quality_detector.reads_image is reads_image


def test_quality_detector_accepts_data_that_is_itself_dark():
    images, labels = make_pattern_images(0, 4, 500)
    dataset = data.from_arrays(images // 6, labels)
    dataset = replace(
        dataset, train=make_pattern_dataset(4, 50).train
    )  # bright training images, dark validation images
    model = build_small_model("on_device")
    detector = familiarity.fit(model, dataset)
    test_images = dataset.test.images(slice(None))
    unpenalized = familiarity.scores_of(model, test_images, remove_quality_detector(detector))
    assert np.mean(familiarity.scores_of(model, test_images, detector) < unpenalized) <= 0.02


def test_resolve_export_detector_adds_quality_detector(monkeypatch):
    model, dataset = fit_model("masked", 2)
    stored_detector = remove_quality_detector(model.familiarity).keeping(0.8)
    monkeypatch.setattr(model, "familiarity", stored_detector)
    dark_images = degrade_test_images(dataset)["dark"]
    assert compute_acceptance_rate(model, dark_images, stored_detector) > 0.1

    detector = familiarity.resolve_export_detector(model, dataset)
    assert compute_acceptance_rate(model, dark_images, detector) == 0
    assert detector.shape is stored_detector.shape and detector.kept == 0.8


def test_resolve_export_detector_keeps_stored_detector_without_data(monkeypatch, caplog):
    model, _ = fit_model("on_device")
    stored_detector = remove_quality_detector(model.familiarity)
    monkeypatch.setattr(model, "familiarity", stored_detector)
    assert familiarity.resolve_export_detector(model, None) is stored_detector
    assert "may accept blank" in caplog.text
