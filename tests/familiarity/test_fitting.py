import functools
import json
from dataclasses import replace

import keras
import numpy as np
import pytest

from renn_tf import RennError, data, familiarity, ood_detector, zoo
from renn_tf.familiarity import feature_extraction, mahalanobis
from renn_tf.methods.on_device import OnDeviceModel
from renn_tf.ood_detector import INPUT_IMAGE, Familiarity, FeatureLocation
from tests.familiarity.synthetic_data import make_ood_images, make_pattern_dataset, make_pattern_images
from tests.models.factories import IMAGE_SHAPE, build_small_model


@functools.cache
def fit_model(groups=None):
    """Return a model with a detector, and its data. With groups, there are eight identities."""
    model = build_small_model("masked")
    dataset = make_pattern_dataset(4 if groups is None else 8, 150, groups=groups)
    model.familiarity = familiarity.fit(model, dataset)
    return model, dataset


def compute_acceptance_rate(model, images, detector=None):
    detector = detector or model.familiarity
    return np.mean(familiarity.scores_of(model, images, detector) >= detector.limit)


@pytest.mark.parametrize(("groups", "subject", "rate"), [(None, "classes", 0.95), (2, "people", 0.9)])
def test_detector_accepts_in_distribution_and_rejects_ood_images(groups, subject, rate):
    model, dataset = fit_model(groups)
    assert (model.familiarity.subject, model.familiarity.kept) == (subject, rate)
    assert compute_acceptance_rate(model, dataset.test.images(slice(None))) == pytest.approx(rate, abs=0.08)
    assert compute_acceptance_rate(model, make_ood_images()) == 0
    assert compute_acceptance_rate(model, np.stack([np.zeros(IMAGE_SHAPE), np.full(IMAGE_SHAPE, 255)])) == 0


def test_detector_rejects_mean_image_of_group():
    """A detector fitted on the groups would score it as the most typical member."""
    model, dataset = fit_model(2)
    images, groups, _ = dataset.train.arrays()
    assert (
        compute_acceptance_rate(model, np.stack([images[groups == group].mean(axis=0) for group in (0, 1)]))
        == 0
    )


def test_detector_rejects_impostors_with_two_identities():
    model = build_small_model("masked")
    assert (
        compute_acceptance_rate(
            model, make_ood_images(), familiarity.fit(model, make_pattern_dataset(2, groups=2))
        )
        == 0
    )


def test_fit_uses_network_features_if_pixels_do_not_separate():
    """Each identity is a color of equal brightness, so a grayscale thumbnail shows only noise."""
    rng = np.random.default_rng(0)
    tints = rng.uniform(-50, 50, (8, 1, 1, 3))
    colors = 128 + tints - tints.mean(axis=3, keepdims=True)
    identities = np.tile(np.arange(8), 30)
    images = (colors[identities] + rng.normal(0, 3, (len(identities), 12, 12, 3))).astype(np.uint8)
    model = zoo.build("lenet", (12, 12, 3), 2, "on_device", width=0.125)
    assert familiarity.fit(model, data.from_arrays(images, identities, groups=2)).tap != INPUT_IMAGE
    assert fit_model(2)[0].familiarity.tap == INPUT_IMAGE


def test_capture_tensors_restores_layer_after_error():
    model, _ = fit_model()
    layer = model.processor.get_layer("flatten")
    with pytest.raises(KeyError), feature_extraction.capture_tensors(model, model.familiarity.tap):
        raise KeyError
    assert "call" not in vars(layer)


def test_fit_handles_layer_that_never_runs():
    class ModelWithUnusedLayer(keras.Model):
        def __init__(self):
            super().__init__()
            self.used = keras.layers.Dense(4, "softmax")
            self.unused = keras.layers.Dense(4)
            self.unused.build((None, 4))

        def call(self, images):
            return self.used(keras.ops.reshape(images, (-1, 144)) / 255)

    image = keras.Input(IMAGE_SHAPE)
    extractor = keras.Model(image, ModelWithUnusedLayer()(image))
    head = keras.Sequential([keras.Input((4,)), keras.layers.Identity()])
    model = OnDeviceModel(extractor, None, head, method="on_device")
    assert familiarity.fit(model, make_pattern_dataset(4, 30)).tap == feature_extraction.EXTRACTOR_OUTPUT


def test_scores_of_rejects_wrong_image_shape():
    with pytest.raises(RennError, match="takes batches of"):
        familiarity.scores_of(fit_model(2)[0], np.zeros((2, 24, 24, 1)))


def test_fit_ignores_test_split():
    model, _ = fit_model()
    train = make_pattern_images(0, 4, 50)
    thresholds = [
        familiarity.fit(model, data.from_arrays(*train, *make_pattern_images(first, 4, 3, 1))).limit
        for first in (0, 9)
    ]
    assert thresholds[0] == thresholds[1]


def test_fit_uses_single_centroid_for_multi_label_data():
    images, labels = make_pattern_images(0, 4, 50)
    model, _ = fit_model()
    detector = familiarity.fit(model, data.from_arrays(images, np.stack([labels % 2, labels // 2], axis=1)))
    assert (
        len(detector.shape.centres) == 1 and compute_acceptance_rate(model, make_ood_images(), detector) < 0.1
    )


def test_compute_threshold_achieves_requested_rate():
    rng = np.random.default_rng(0)
    thresholds = [ood_detector.compute_threshold(rng.random(19), 0.9) for _ in range(2000)]
    assert np.mean(thresholds) == pytest.approx(
        0.1, abs=0.005
    )  # a uniform score is its in_distribution_scores quantile


def test_keeping_validates_rate_and_moves_threshold():
    model, _ = fit_model()
    assert model.familiarity.keeping(0.5).limit > model.familiarity.limit
    for rate, message in (
        (0.999, "requires 999 validation images"),
        (1.0, "below 1"),
        (float("nan"), "below 1"),
    ):
        with pytest.raises(RennError, match=message):
            model.familiarity.keeping(rate)


def test_fit_rejects_too_few_validation_images():
    model, _ = fit_model()
    with pytest.raises(RennError, match="needs 10 validation images"):
        familiarity.fit(model, make_pattern_dataset(4, 10))


def test_fit_caps_default_rate_for_few_validation_images():
    model, _ = fit_model()
    small_dataset = make_pattern_dataset(4, 30)
    assert familiarity.fit(model, small_dataset).kept == len(small_dataset.validation) / (
        len(small_dataset.validation) + 1
    )


def test_detector_survives_save_and_load(tmp_path):
    model, _ = fit_model()
    model.save(tmp_path / "model.keras")
    loaded = zoo.load(tmp_path / "model.keras")
    assert familiarity.get_current_detector(loaded).limit == model.familiarity.limit
    np.testing.assert_array_equal(
        familiarity.scores_of(loaded, make_ood_images()), familiarity.scores_of(model, make_ood_images())
    )


@pytest.mark.parametrize(
    "corruption",
    [
        {"kept": 7.0},
        {"subject": "cats"},
        {"validation_scores": {"shape": [3], "float32": "AAAA"}},
        {"validation_scores": {"shape": [0], "float32": ""}},
        {"validation_scores": "text"},
    ],
)
def test_from_config_rejects_corrupt_detector(corruption):
    config = json.loads(json.dumps(fit_model()[0].familiarity.to_config()))
    with pytest.raises(RennError, match="damaged"):
        Familiarity.from_config(config | corruption)


@pytest.mark.parametrize("groups", [None, 2])
def test_resolve_export_detector_never_returns_stale_detector(groups):
    original, dataset = fit_model(groups)
    model = type(original).from_config(original.get_config())
    model.set_weights(original.get_weights())
    assert familiarity.resolve_export_detector(model, None).limit == original.familiarity.limit

    bias = model.extractor.trainable_weights[-1]
    bias.assign(bias + 0.01)
    assert familiarity.get_current_detector(model) is None
    with pytest.raises(RennError, match="admit every impostor" if groups else "weights have changed"):
        familiarity.resolve_export_detector(model, None)
    with pytest.raises(RennError, match="`keep` requires"):
        familiarity.resolve_export_detector(model, None, keep=0.9)
    assert familiarity.resolve_export_detector(model, dataset).checksum != original.familiarity.checksum


def test_fit_class_statistics_caps_centroid_count():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(16, 128))
    labels = np.tile(np.arange(3000), 2)
    features = rng.normal(size=(3000, 16))[labels] @ mixing / 4 + rng.normal(0, 0.1, (6000, 128))
    statistics = mahalanobis.fit_class_statistics(features.astype(np.float32), labels)
    assert statistics.centres.shape == (mahalanobis.MAX_CENTROIDS, mahalanobis.MAX_COMPONENTS)
    in_distribution_scores = np.asarray(
        mahalanobis.score_classes(features[:100].astype(np.float32), statistics)
    )
    ood_scores = np.asarray(
        mahalanobis.score_classes(rng.normal(size=(100, 128)).astype(np.float32), statistics)
    )
    assert in_distribution_scores.min() > ood_scores.max()


def test_score_classes_matches_mahalanobis_distance():
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 3
    features = (rng.normal(size=(3, 100))[labels] + rng.normal(size=(600, 100))).astype(np.float32)
    statistics = mahalanobis.fit_class_statistics(features, labels)
    subspace_precision = (
        statistics.projection @ np.diag(1 / statistics.variances[:-1]) @ statistics.projection.T
    )
    residual_precision = (
        np.eye(100) - statistics.projection @ statistics.projection.T
    ) / statistics.variances[-1]
    offsets = features[:5, None] - (statistics.mean + statistics.centres @ statistics.projection.T)
    distances = np.einsum("pki,ij,pkj->pk", offsets, subspace_precision + residual_precision, offsets)
    np.testing.assert_allclose(
        mahalanobis.score_classes(features[:5], statistics)[:, 0], -distances.min(1) / 100, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("method", "location"),
    [
        ("on_device", FeatureLocation("head", ("logits",), "input")),
        ("masked", FeatureLocation("processor", ("flatten",), "output")),
        ("renn", FeatureLocation("extractor", ("signed_out_norm",), "output")),
        ("bounded", FeatureLocation("extractor", ("code",), "input")),
        ("noisy", FeatureLocation("extractor", (), "output")),
    ],
)
def test_find_deepest_features_precedes_scores_and_noise(method, location):
    assert feature_extraction.find_deepest_features(build_small_model(method)) == location


@pytest.mark.parametrize(
    ("shape", "location", "size"),
    [
        ((224, 224, 3), INPUT_IMAGE, 1024),
        ((7, 7, 2048), None, 2048),
        ((14, 3, 32), None, 4 * 3 * 32),
        ((197, 384), None, 384),
        ((25088,), None, 1792),
        ((4099,), None, 2048),
    ],
)
def test_to_feature_vectors_reduces_any_shape(shape, location, size):
    tensor = np.stack([np.zeros(shape), np.full(shape, 250)]).astype(np.float32)
    features = np.asarray(
        feature_extraction.to_feature_vectors(tensor, location or FeatureLocation("head", (), "input"))
    )
    assert features.shape == (2, size) and np.isfinite(features).all()


@pytest.mark.parametrize("shape", [(64, 64, 1), (64, 96, 3), (65, 64, 1), (128, 128, 3)])
def test_to_feature_vectors_returns_root_of_thumbnail(shape):
    pixels = np.random.default_rng(0).uniform(0, 255, (2, *shape)).astype(np.float32)
    window_height, window_width = (-(-dimension // 32) for dimension in shape[:2])
    rows, columns = shape[0] // window_height, shape[1] // window_width
    windows = pixels[:, : rows * window_height, : columns * window_width].reshape(
        2, rows, window_height, columns, window_width, -1
    )
    means = windows.mean(axis=(2, 4, 5)).reshape(2, -1)
    expected = np.sqrt(means / means.mean(axis=1, keepdims=True))
    np.testing.assert_allclose(
        feature_extraction.to_feature_vectors(pixels, INPUT_IMAGE), expected, rtol=1e-4
    )


@pytest.mark.parametrize("use_group_table", [False, True])
def test_resolve_export_detector_requires_detector_for_access_control(use_group_table, tmp_path):
    table = tmp_path / "groups.csv"
    table.write_text("person,group\n0,staff\n1,staff\n2,guests\n3,guests\n")
    groups = table if use_group_table else 2
    dataset = make_pattern_dataset(4, 50, groups=groups)
    model = build_small_model("masked")
    model.update_provenance(data=dataset.origin())
    with pytest.raises(RennError, match=r"admit every impostor.*`data`"):
        familiarity.resolve_export_detector(model, None)
    with pytest.raises(RennError, match=r"10 validation images.*admits every impostor"):
        familiarity.resolve_export_detector(model, make_pattern_dataset(4, 10, groups=groups))
    with pytest.raises(RennError, match="identity labels"):
        familiarity.resolve_export_detector(model, make_pattern_dataset(2, 100))
    assert familiarity.resolve_export_detector(model, dataset).subject == "people"


@pytest.mark.parametrize(
    ("has_data", "message"), [(False, "admit every impostor"), (True, "identity labels")]
)
def test_resolve_export_detector_requires_identities_for_autogan_trained_with_fit(has_data, message):
    model = zoo.build("cnn", IMAGE_SHAPE, 2, "autogan", width=0.06)
    with pytest.raises(RennError, match=message):
        familiarity.resolve_export_detector(model, make_pattern_dataset(2, 100) if has_data else None)


def test_resolve_export_detector_replaces_class_score_when_data_has_groups():
    model, _ = fit_model()
    assert (
        familiarity.resolve_export_detector(model, make_pattern_dataset(4, 50, groups=2)).subject == "people"
    )


def test_resolve_export_detector_rejects_class_score_of_model_trained_on_groups(monkeypatch):
    model, _ = fit_model()
    monkeypatch.setattr(type(model), "data_origin", make_pattern_dataset(4, 50, groups=2).origin())
    with pytest.raises(RennError, match="admit every impostor"):
        familiarity.resolve_export_detector(model, None)


@pytest.mark.parametrize(("stale_keep", "expected"), [(0.8, 0.8), (12 / 13, 0.95)])
def test_resolve_export_detector_inherits_chosen_keep_of_stale_score(stale_keep, expected, monkeypatch):
    model, dataset = fit_model()
    monkeypatch.setattr(model, "familiarity", replace(model.familiarity, checksum=0, kept=stale_keep))
    assert familiarity.resolve_export_detector(model, dataset).kept == expected
