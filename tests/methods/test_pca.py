import keras
import numpy as np
import pytest
from scipy import stats

from renn_tf import data, export, zoo
from renn_tf.audit.epsilon import check_epsilon
from renn_tf.client.device import Device
from renn_tf.errors import RennError
from renn_tf.methods.pca import AddLaplaceNoise
from tests.methods import faces
from tests.models.factories import mark_trained

IMAGES, IDENTITIES = faces.make_faces()


def build_model(method="pca", **options):
    model = zoo.build("cnn", faces.IMAGE_SHAPE, 6, method, code_size=5, **options)
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def test_code_is_principal_components_unchanged_by_fit(tmp_path):
    model = build_model()
    model.adapt(IMAGES)
    history = model.fit(IMAGES, IDENTITIES, batch_size=30, epochs=3, verbose=0).history
    assert history["accuracy"][-1] > 0.95
    model.save(tmp_path / "model.keras")
    loaded = zoo.load(tmp_path / "model.keras")
    assert not loaded.extractor.trainable_weights
    flat = IMAGES.reshape(len(IMAGES), -1) / 255
    expected = np.linalg.svd(flat - flat.mean(0), full_matrices=False)[0][:, :5] * np.sqrt(len(flat) - 1)
    np.testing.assert_allclose(np.abs(loaded.extractor(IMAGES)), np.abs(expected), atol=1e-3)


def test_unadapted_model_raises_on_use(tmp_path):
    model = build_model()
    for use_model in (
        lambda: model.fit(IMAGES, IDENTITIES),
        lambda: model.train_on_batch(IMAGES, IDENTITIES),
        lambda: model.evaluate(IMAGES, IDENTITIES),
        lambda: model.predict(IMAGES),
        lambda: check_epsilon(model, data.from_arrays(IMAGES, IDENTITIES)),
        lambda: export.save_bundle(mark_trained(model), tmp_path / "bundle", trust_server=True),
    ):
        with pytest.raises(RennError, match=r"model\.adapt\(images\)"):
            use_model()
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (IMAGES[:5], "fewer than 5 directions"),
        (np.repeat(IMAGES[:3], 10, axis=0), "fewer than 5 directions"),
        (np.zeros_like(IMAGES), "fewer than 5 directions"),
        (IMAGES[:, :8], r"\(12, 12, 1\)"),
        (IMAGES * np.nan, "NaN"),
        (iter(IMAGES), "an array of images"),
    ],
)
def test_adapt_rejects_degenerate_images(images, message):
    with pytest.raises(RennError, match=message):
        build_model().adapt(images)


def test_laplace_noise_matches_quantile_of_normal():
    normals = np.linspace(-6, 6, 241, dtype="float32")[None]
    noise = AddLaplaceNoise(2.0)([np.zeros_like(normals), normals])
    expected = np.sign(normals) * stats.laplace.isf(stats.norm.sf(np.abs(normals)), scale=2)
    np.testing.assert_allclose(noise, expected, rtol=1e-5, atol=1e-5)


def test_exported_encoder_adds_independent_laplace_noise(tmp_path):
    model = build_model("pca_laplace", noise_scale=0.5)
    model.adapt(IMAGES)
    report = export.save_bundle(mark_trained(model), tmp_path / "bundle", trust_server=True)
    assert not report.gpu_warnings
    entropy = np.random.default_rng(0).random((2000, model.entropy_size), dtype=np.float32)
    features, _ = Device(tmp_path / "bundle").encode(IMAGES[[0] * 2000], entropy)
    noise = features[:, 0] - np.array(model.extractor(IMAGES[:1]))
    assert stats.kstest(noise.ravel(), stats.laplace(scale=0.5).cdf).pvalue > 0.01
    assert np.abs(np.corrcoef(np.abs(noise.T)) - np.eye(5)).max() < 0.1
