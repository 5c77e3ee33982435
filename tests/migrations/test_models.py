"""Models stored by commits 1db9ac0 and 0b6dc33 reproduce their outputs. Never regenerate them."""

from pathlib import Path

import numpy as np
import pytest

from renn_tf import SplitModel, facts, familiarity, layers, options, zoo
from renn_tf.export.entropy_checks import make_invalid_entropy
from tests.migrations.entropy import pad_entropy
from tests.models.test_validation import build_submodels

FIXTURE_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "1db9ac0" / "models"
EXPECTED = dict(np.load(FIXTURE_DIRECTORY / "answers.npz"))


def run_protocol(model, images):
    protocol = model.protocol()
    inputs = [images]
    for round_index, round_spec in enumerate(protocol.rounds):
        size = round_spec.shapes["entropy"][1]
        stored_size, _ = model.entropy_layout.get("padding", (size, size))
        entropy = np.random.default_rng([0, round_index]).random((len(images), stored_size), np.float32)
        features, key = round_spec.send(*inputs, pad_entropy(entropy, size))
        inputs = [round_spec.process(features), key]
    return protocol.decode(*inputs)


@pytest.mark.parametrize(
    ("name", "needs_training"),
    [
        ("masked_converted", False),
        ("masked_built", True),
        ("renn_converted", True),
        ("renn_fitted", False),  # trained with plain Keras, which recorded nothing in the metadata
        ("bounded_fitted", False),
    ],
)
def test_format_1_model_reproduces_scores_and_state(name, needs_training, tmp_path):
    model = zoo.load(FIXTURE_DIRECTORY / f"{name}.keras")
    np.testing.assert_allclose(run_protocol(model, EXPECTED["images"]), EXPECTED[name], atol=1e-4)
    assert model.needs_training == needs_training and model.image_fit == facts.STRETCH
    assert model.metadata["options"].keys() == options.BY_METHOD[model.method].describe().keys()
    if "critic_weight" in model.metadata["options"]:
        assert model.critic_weight == model.metadata["options"]["critic_weight"] == 0.1


@pytest.mark.parametrize("method", ["renn", "extra_layers", "bounded", "masked"])
def test_format_2_model_reproduces_released_scores(method):
    directory = FIXTURE_DIRECTORY.parents[1] / "0b6dc33" / "models"
    model = zoo.load(directory / f"{method}.keras")
    with np.load(directory / "answers.npz") as expected:
        np.testing.assert_allclose(run_protocol(model, expected["images"]), expected[method], atol=1e-4)
    assert familiarity.get_current_detector(model) is not None  # so its weights checksum still matches
    assert not model.needs_training
    assert model.metadata["options"].keys() == options.BY_METHOD[method].describe().keys()


def test_stored_masked_model_rejects_wrong_replies():
    protocol = zoo.load(FIXTURE_DIRECTORY / "masked_converted.keras").protocol()
    (only_round,) = protocol.rounds
    entropy = np.random.default_rng(0).random((6, only_round.shapes["entropy"][1]), np.float32)
    shares, key = only_round.send(EXPECTED["images"], entropy)
    reversed_replies = np.asarray(only_round.process(shares))[:, :, ::-1].copy()
    assert np.isnan(protocol.decode(reversed_replies, key)).all()


def test_stored_untrained_model_needs_training_until_trained(tmp_path, eager):
    zoo.load(FIXTURE_DIRECTORY / "renn_converted.keras").save(tmp_path / "again.keras")
    model = zoo.load(tmp_path / "again.keras")
    assert model.needs_training
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.train_on_batch(EXPECTED["images"], np.arange(6) % 3)
    assert not model.needs_training


@pytest.mark.parametrize("name", ["masked_converted", "renn_fitted", "bounded_fitted"])
def test_stored_model_rejects_invalid_entropy(name):
    first_round = zoo.load(FIXTURE_DIRECTORY / f"{name}.keras").protocol().rounds[0]
    entropy = np.concatenate(list(make_invalid_entropy(first_round.shapes["entropy"][1]).values()))
    features, _ = first_round.send(EXPECTED["images"][:1].repeat(len(entropy), axis=0), entropy)
    assert np.isnan(features).all()


def test_stored_layer_norm_with_rms_scaling_keeps_outputs():
    norm = layers.LayerNormalization()
    model = SplitModel(*build_submodels(norm), method="renn")
    norm.rms_scaling, norm.scale = True, False  # as earlier releases stored it, with a `gamma`
    loaded = SplitModel.from_config(model.get_config())
    loaded.set_weights(model.get_weights())
    features = np.random.default_rng(0).standard_normal((2, 3, 6), np.float32)
    np.testing.assert_array_equal(loaded.processor(features), model.processor(features))


def test_format_2_metadata_is_split_into_provenance_and_user_entries():
    config = SplitModel(*build_submodels(), method="renn").get_config()
    del config["provenance"]
    metadata = {"data": {"split_seed": 3}, "width": 0.5, "source": "my camera", "note": 1}
    model = SplitModel.from_config(config | {"format_version": 2, "metadata": metadata})
    assert model.provenance.to_config() == {"data": {"split_seed": 3}, "width": 0.5}
    assert model.metadata == metadata
