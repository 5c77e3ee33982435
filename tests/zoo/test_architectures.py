"""The contract that every architecture satisfies."""

import keras
import numpy as np
import pytest

from renn_tf import RennError, costs, export, zoo
from renn_tf.client import Client
from renn_tf.entropy import draw_entropy
from renn_tf.testing import assert_equivariant
from renn_tf.zoo.builder import build_network
from tests.models.factories import mark_trained

SHAPE = (19, 16, 2)
IMAGES = np.random.default_rng(0).uniform(0, 255, (4, *SHAPE)).astype("float32")


def compute_deployed_scores(model, entropy):
    features, key = model.encoder([IMAGES, entropy])
    return model.decoder([model.processor(features), key])


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "lenet" else pytest.mark.slow) for name in zoo.ARCHITECTURES],
)
def test_architecture_builds_fits_reloads_and_exports(name, tmp_path):
    model = zoo.build(name, SHAPE, 3, width=1 / 32)
    model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy", run_eagerly=True)
    initial_weights = model.processor.get_weights()[0]
    assert np.isfinite(model.train_on_batch(IMAGES, np.arange(4) % 3))
    assert (model.processor.get_weights()[0] != initial_weights).any()
    for training in (True, False):
        assert_equivariant(model.processor, training=training, trials=1)

    model.save(tmp_path / "model.keras")
    loaded, entropy = zoo.load(tmp_path / "model.keras"), draw_entropy(4, model.entropy_size)
    np.testing.assert_array_equal(
        compute_deployed_scores(loaded, entropy), compute_deployed_scores(model, entropy)
    )

    export.save_bundle(
        mark_trained(loaded), tmp_path / "bundle", trust_server=True
    )  # also validates the files against Keras
    np.testing.assert_allclose(Client(tmp_path / "bundle").predict(IMAGES).sum(1), 1, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lenet", "resnet20", "alexnet", "vgg16"])
def test_architecture_supports_other_methods_and_thin_cut(name):
    for method, cut in (
        ("plain", "paper"),
        ("noisy", "thin"),
        ("extra_layers", "paper"),
        ("bounded", "thin"),
    ):
        model = zoo.build(name, SHAPE, 3, method, width=1 / 32, cut=cut, multi_label=True)
        scores = np.asarray(model(IMAGES))
        assert model.multi_label and scores.shape == (4, 3) and ((scores >= 0) & (scores <= 1)).all()
        assert model.d == (8 if method == "bounded" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lenet", "resnet20", "alexnet", "vgg16"])
def test_processor_is_equivariant_for_each_d(name):
    for d in (2, 5, 8):
        processor = zoo.build(name, SHAPE, 3, d=d, width=1 / 32, cut="thin").processor
        for training in (True, False):
            assert_equivariant(processor, training=training, trials=1)


@pytest.mark.slow
def test_thin_cut_keeps_at_most_15_percent_of_resnet56_on_device():
    unsplit_macs = costs.count_macs(build_network("resnet56", (32, 32, 3), 10))
    assert unsplit_macs == pytest.approx(125.7e6, rel=0.01)
    measured = costs.measure(zoo.build("resnet56", (32, 32, 3), 10, d=3, cut="thin"))
    assert measured.device_macs <= 0.15 * unsplit_macs and measured.device_share <= 0.15
    assert measured.server_macs == pytest.approx(3 * unsplit_macs, rel=0.01)
    assert measured.request_bytes == 3 * 32 * 32 * 16 * 4


def test_costs_count_generator_once_per_counterpart():
    model_d2, model_d4 = (zoo.build("lenet", (16, 16, 1), 3, d=d, width=0.25) for d in (2, 4))
    generator_macs = 16 * (4 * 4 * 16) + (4 * 4) * (4 * 4 * 16 * 8)
    rotation_macs = (16 - 4) * 8 * 8 * 8 + 2 * 3
    assert (
        costs.measure(model_d4).device_macs - costs.measure(model_d2).device_macs
        == 2 * generator_macs + rotation_macs
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "resnet21"}, "Unknown architecture 'resnet21'. Did you mean"),
        ({"method": "encrypt"}, "Unknown method"),
        ({"cut": "thick"}, "paper, thin"),
        ({"input_shape": (28, 28)}, r"\(height, width, channels\)"),
        ({"num_classes": 1}, "2 or more"),
        ({"width": 0}, "positive"),
    ],
)
def test_build_rejects_invalid_arguments(arguments, message):
    with pytest.raises(RennError, match=message):
        zoo.build(**{"name": "lenet", "input_shape": SHAPE, "num_classes": 3, **arguments})
