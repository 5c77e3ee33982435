import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from renn_tf import data, export, familiarity, zoo
from renn_tf.client import Client
from renn_tf.client.device import Device
from renn_tf.errors import RennError
from renn_tf.methods.autogan.codebook import Codebook
from renn_tf.methods.autogan.losses import Game
from renn_tf.models import as_float32
from tests.methods import faces
from tests.models.factories import mark_trained

IMAGES, IDENTITIES = faces.make_faces()
GROUPS = IDENTITIES % 2
LOSS = "sparse_categorical_crossentropy"


def build_model(**options):
    return zoo.build("cnn", faces.IMAGE_SHAPE, 2, "autogan", **{"width": 0.25, "local_steps": 2, **options})


@pytest.fixture(scope="module")
def reference_step():
    """One step of Algorithm 1, implemented from its equations and independently of `train_step`."""
    model, (images, labels), weights = (
        faces.build_deterministic_model(),
        faces.make_batch(),
        faces.GAME_OPTIONS,
    )
    g, r, d, c = model.extractor, model.reconstructor, model.discriminator, model.processor
    x = images / 255
    targets = np.broadcast_to(x.mean(0), x.shape)

    def compute_l_r(z):
        return tf.reduce_mean((x - r(z)) ** 2)

    def compute_l_d(z):
        return -tf.reduce_mean(tf.math.log(tf.sigmoid(d(targets))) + tf.math.log(1 - tf.sigmoid(d(r(z)))))

    def compute_l_c(z):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, c(z[:, None])[:, 0]))

    def compute_l_g(_):
        z = g(images, training=True)
        penalty = weights["penalty"] * tf.maximum(0, weights["epsilon"] - compute_l_r(z))
        return (
            weights["alpha"] * compute_l_c(z)
            - weights["beta"] * compute_l_d(z)
            - weights["gamma"] * compute_l_r(z)
            + penalty
        )

    before = model.get_weights()
    codes = g(images, training=True)
    logs = np.array([compute_l_c(codes), compute_l_r(codes), compute_l_d(codes)])
    for network, loss, steps in zip(
        (r, d, c, g),
        (compute_l_r, compute_l_d, compute_l_c, compute_l_g),
        weights["local_steps"],
        strict=True,
    ):
        for _ in range(steps):
            with tf.GradientTape() as tape:
                value = loss(codes)
            trainable_weights = network.trainable_weights
            for weight, gradient in zip(
                trainable_weights, tape.gradient(value, trainable_weights), strict=True
            ):
                weight.assign_sub(faces.LEARNING_RATE * gradient)
    model.pixel_sum.assign(x.sum(0))
    model.images_seen.assign(len(x))
    return before, model.get_weights(), logs


@pytest.mark.parametrize(
    "runner",
    [
        "in_process",
        pytest.param("mirrored", marks=pytest.mark.slow),
        pytest.param("jax", marks=pytest.mark.slow),
    ],
)
def test_train_step_matches_algorithm_1(reference_step, runner, tmp_path):
    if runner == "in_process":
        results = faces.run_global_step(faces.build_deterministic_model())
    else:
        subprocess.run(
            [sys.executable, "-m", "tests.methods.faces", runner, tmp_path / "step.npz"],
            env=os.environ | {"KERAS_BACKEND": "jax" if runner == "jax" else "tensorflow"},
            cwd=Path(__file__).parents[3],
            check=True,
        )
        results = list(np.load(tmp_path / "step.npz").values())
    *weights, logs, iterations = results
    np.testing.assert_allclose(logs, reference_step[2], rtol=1e-4)
    assert iterations == 1
    for value, before, expected in zip(weights, *reference_step[:2], strict=True):
        change = np.abs(expected - before).max()
        assert change > 0 and np.abs(value - expected).max() < 0.005 * change + 2e-7


def test_penalty_applies_only_below_epsilon():
    game = Game(beta=0, gamma=0, epsilon=0.05, penalty=10)
    assert float(game.compute_privacy_loss(0.02, 1.0)) == pytest.approx(0.3)
    assert float(game.compute_privacy_loss(0.06, 1.0)) == 0


@pytest.mark.slow
def test_targets_are_gaussian_around_mean_image(trained_model):
    np.testing.assert_allclose(trained_model.mean_image, IMAGES.mean(0) / 255, atol=1e-4)
    noise = np.array(
        trained_model._sample_targets(np.zeros((500, *faces.IMAGE_SHAPE)), seed=1) - trained_model.mean_image
    )
    assert abs(noise.mean()) < 0.01 and noise.var() == pytest.approx(0.5, abs=0.01)


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 12:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def backup_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("backup")


@pytest.fixture(scope="module")
def trained_model(backup_directory):
    """A model trained for 12 epochs of 6 batches and then interrupted, which leaves a backup."""
    keras.utils.set_random_seed(0)
    model = build_model(epsilon=0.01)
    model.compile(keras.optimizers.Adam(0.003), LOSS, metrics=["accuracy"])
    callbacks = [keras.callbacks.BackupAndRestore(backup_directory), Interrupt()]
    with pytest.raises(KeyboardInterrupt):
        model.fit(IMAGES[..., 0], GROUPS, batch_size=20, epochs=13, callbacks=callbacks, verbose=0)
    return model


def test_fit_learns_groups_and_evaluate_reports_metrics(trained_model):
    loss, accuracy = trained_model.evaluate(IMAGES, GROUPS, batch_size=60, verbose=0)
    assert accuracy > 0.95 and loss < 0.3
    logs = trained_model.evaluate(IMAGES, GROUPS, batch_size=60, verbose=0, return_dict=True)
    reconstructions = trained_model.reconstructor(trained_model.extractor(IMAGES.astype("float32")))
    assert logs["distance"] == pytest.approx(np.mean((reconstructions - IMAGES / 255) ** 2), rel=1e-4)


def assert_same_state(model, restored):
    assert int(restored.optimizer.iterations.numpy()) == 72
    # Adam has two slots for each weight of all four networks, and every one has been used.
    slots = restored.optimizer.variables[2:]
    assert len(slots) == 2 * len(restored.trainable_weights)
    assert all(slot.numpy().any() for slot in slots)
    for expected_variable, actual_variable in zip(
        *([*source.weights, *source.optimizer.variables] for source in (model, restored)), strict=True
    ):
        np.testing.assert_array_equal(expected_variable.numpy(), actual_variable.numpy())


def test_backup_restores_all_subnetworks_and_optimizer_slots(trained_model, backup_directory):
    resumed = build_model(epsilon=0.01)
    resumed.compile(keras.optimizers.Adam(0.003), LOSS, metrics=["accuracy"])
    restore = keras.callbacks.BackupAndRestore(backup_directory, delete_checkpoint=False)
    assert not resumed.fit(IMAGES, GROUPS, epochs=12, callbacks=[restore], verbose=0).history
    assert_same_state(trained_model, resumed)


def test_saved_model_keeps_game_and_optimizer(trained_model, tmp_path):
    trained_model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.game == trained_model.game == Game(epsilon=0.01, local_steps=2)
    assert_same_state(trained_model, loaded)


def test_export_includes_only_generator_and_classifier(trained_model, tmp_path):
    trained_model.familiarity = familiarity.fit(trained_model, data.from_arrays(IMAGES, IDENTITIES, groups=2))
    manifest = export.save_bundle(trained_model, tmp_path / "bundle", trust_server=True).manifest
    assert (manifest.d, manifest.feature_size) == (1, 7)
    assert (
        manifest.costs["parameters"]
        == trained_model.extractor.count_params() + trained_model.processor.count_params()
    )
    np.testing.assert_allclose(
        Client(tmp_path / "bundle").predict(IMAGES[:6]), trained_model(IMAGES[:6]), atol=1e-4
    )


@pytest.mark.slow
def test_mixed_precision_trains_multi_label_with_frozen_generator(precision):
    precision("mixed_float16")
    model = build_model(multi_label=True, local_steps=[1, 0, 2, 1])
    model.extractor.trainable = False
    model.compile("adam", "binary_crossentropy")
    subnetworks = (model.extractor, model.discriminator, model.reconstructor, model.processor)
    before = [subnetwork.get_weights()[0] for subnetwork in subnetworks]
    model.fit(IMAGES, np.stack([GROUPS, IDENTITIES < 3], 1), batch_size=20, verbose=0)
    changed = [
        (subnetwork.get_weights()[0] != initial).any()
        for subnetwork, initial in zip(subnetworks, before, strict=True)
    ]
    assert changed == [False, False, True, True]
    np.testing.assert_allclose(as_float32(model)(IMAGES[:4]), model(IMAGES[:4]), atol=0.01)


def test_fit_rejects_gradient_accumulation():
    model = build_model()
    model.compile(keras.optimizers.Adam(gradient_accumulation_steps=2), LOSS)
    with pytest.raises(RennError, match="cannot be accumulated"):
        model.fit(IMAGES, GROUPS, verbose=0)


@pytest.mark.slow
def test_exported_code_has_stated_capacity_and_hides_identity(tmp_path):
    keras.utils.set_random_seed(0)
    model = build_model(bits=3, code_size=2)
    model.compile(keras.optimizers.Adam(0.003), LOSS)
    model.fit(IMAGES, GROUPS, batch_size=12, epochs=12, verbose=0)
    assert model.guarantee()["bits"] == pytest.approx(3) and "at most 3 bits" in model.protection()
    model.familiarity = familiarity.fit(model, data.from_arrays(IMAGES, IDENTITIES, groups=2))
    assert not export.save_bundle(mark_trained(model), tmp_path / "bundle", trust_server=True).gpu_warnings
    assert (Client(tmp_path / "bundle").predict(IMAGES).argmax(1) == GROUPS).mean() > 0.9

    codes = Device(tmp_path / "bundle").encode(IMAGES[:6].repeat(500, 0))[0].reshape(6, 500, 2)
    signal, noise = np.square(codes.mean(1)).mean(), codes.var(1).mean()
    assert np.log2(1 + signal / noise) == pytest.approx(3, abs=0.15)
    noiseless_codes = model.extractor.predict(IMAGES, verbose=0)
    assert len(np.unique(noiseless_codes.round(3), axis=0)) == 2  # for 120 images of 6 identities in 2 groups


@pytest.mark.parametrize(("bits", "message"), [(0, "positive number"), (100, "12 bits per element")])
def test_build_rejects_invalid_bits(bits, message):
    with pytest.raises(RennError, match=message):
        build_model(bits=bits)


def test_codebook_uses_only_predicted_classes():
    codebook, codes = Codebook(3), np.float32([[1, 0], [0, 1]])
    codebook.build(codes.shape)
    codebook.update_moving_average(codes[1:], np.float32([[0, 1, 0]]))
    for _ in range(20):
        codebook.update_moving_average(codes[:1], np.float32([[1, 0, 0]]))
    np.testing.assert_allclose(codebook(codes), codes, atol=0.01)
    sent = codebook(np.random.default_rng(0).normal(size=(50, 2)).astype("float32"))
    np.testing.assert_allclose(np.sort(sent, axis=1), [[0, 1]] * 50, atol=0.01)


def test_codebook_stays_finite_in_half_precision(monkeypatch):
    codebook, codes = Codebook(2), np.float32([[30, 0], [0, 30]])
    codebook.build(codes.shape)
    codebook.update_moving_average(codes, codes)
    softmax = keras.ops.softmax
    monkeypatch.setattr(keras.ops, "softmax", lambda x: softmax(tf.cast(tf.cast(x, "float16"), "float32")))
    np.testing.assert_allclose(codebook(codes), np.eye(2), atol=0.01)
