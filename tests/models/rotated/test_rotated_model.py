import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from renn_tf import RennError, convert, costs, data, export, rotations, zoo
from renn_tf.models import as_float32
from renn_tf.models.rotated.critic import Critic
from tests.models.factories import (
    IMAGE_SHAPE,
    build_small_model,
    make_random_images,
    make_seeded_entropy,
    mark_trained,
)


def compute_gradients(model, images, compute_loss):
    with tf.GradientTape() as tape:
        loss = compute_loss(model(images, training=True))
    gradients = tape.gradient(
        loss, [weight.value for weight in model.trainable_weights], unconnected_gradients="zero"
    )
    return dict(zip(map(id, model.trainable_weights), gradients, strict=True))


def sum_gradient_norms(gradients, submodel):
    return sum(float(tf.norm(gradients[id(weight)])) for weight in submodel.trainable_weights)


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    sample = data.load("sample")
    model = zoo.build("lenet", sample.image_shape, 10, width=0.25)
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    model.fit(*sample.train.arrays()[:2], epochs=1, batch_size=40, verbose=0)
    return model, *sample.test.arrays(300)[:2]


@pytest.mark.slow
def test_wrong_key_collapses_accuracy(trained):
    model, images, labels = trained
    features, key = model.encoder([images, make_seeded_entropy(len(images), model.entropy_size)])
    processed = model.processor(features)

    def compute_accuracy(key):
        return (np.argmax(model.decoder([processed, key]), 1) == labels).mean()

    assert compute_accuracy(key) > 0.7
    assert compute_accuracy(tf.roll(key, 1, axis=0)) < 0.4


def test_scores_are_independent_of_key_and_other_rows(trained):
    model, images, _ = trained
    entropy = make_seeded_entropy(8, model.entropy_size)
    other_entropy = entropy.copy()
    start, stop = model.entropy_layout["key"]
    other_entropy[:, start:stop] = make_seeded_entropy(8, stop - start, seed=2)
    features, key = model.encoder([images[:8], entropy])
    other_features, other_key = model.encoder([images[:8], other_entropy])
    assert np.abs(features - other_features).max() > 0.5
    scores = model.decoder([model.processor(features), key])
    np.testing.assert_allclose(model.decoder([model.processor(other_features), other_key]), scores, atol=1e-4)
    np.testing.assert_allclose(model.decoder([model.processor(features[:1]), key[:1]]), scores[:1], atol=1e-5)


def test_component_zero_is_signed_feature_and_counterparts_resemble_it(trained):
    model, images, _ = trained
    features, key = model.encoder([images, make_seeded_entropy(len(images), model.entropy_size)])
    stacked = np.asarray(rotations.unrotate(features, key))
    np.testing.assert_allclose(
        stacked[:, 0], np.reshape(model.extractor(images), (len(images), -1)), atol=1e-4
    )
    assert 0.25 < (stacked[:, 0] < 0).mean() < 0.75
    assert np.corrcoef(stacked[:, 0].mean(0), stacked[:, 1].mean(0))[0, 1] > 0.7


def test_with_d_preserves_outputs_and_accuracy(trained):
    model, images, labels = trained
    larger_model = model.with_d(5)
    features, key = model.encoder([images[:4], make_seeded_entropy(4, model.entropy_size)])
    padded = np.pad(rotations.unrotate(features, key), [(0, 0), (0, 2), (0, 0)])
    processed = larger_model.processor(rotations.rotate(padded, rotations.embed(key, 5)))
    np.testing.assert_allclose(processed[:, :3], model.processor(features), atol=1e-4)
    sent, _ = larger_model.encoder([images[:4], make_seeded_entropy(4, larger_model.entropy_size)])
    assert (np.linalg.matrix_rank(sent) == 5).all() and " 5" in larger_model.protection()
    assert (np.argmax(larger_model(images), 1) == labels).mean() > 0.6


def test_wgan_gradient_reaches_encoder_but_not_processor():
    model = build_small_model()
    gradients = compute_gradients(model, make_random_images(6), lambda _: sum(model.losses))
    assert (
        min(
            sum_gradient_norms(gradients, submodel)
            for submodel in (model.extractor, model.critic, model.generator)
        )
        > 1e-4
    )
    assert sum_gradient_norms(gradients, model.processor) == 0
    model_without_critic = build_small_model(critic_weight=0)
    assert (
        sum_gradient_norms(
            compute_gradients(
                model_without_critic, make_random_images(6), lambda _: sum(model_without_critic.losses)
            ),
            model_without_critic.extractor,
        )
        == 0
    )


def test_adversarial_loss_reverses_feature_gradient():
    critic, (pure, mixed) = Critic((4, 4, 2)), tf.random.normal((2, 5, 4, 4, 2))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(pure)
        equation_2 = tf.reduce_mean(critic(pure)) - tf.reduce_mean(critic(mixed))
        loss = critic.compute_adversarial_loss(pure, mixed, 0.5)
    for source, factor in ((pure, 0.5), (critic.kernels[0], -1)):
        np.testing.assert_allclose(
            tape.gradient(loss, source), factor * tape.gradient(equation_2, source), atol=1e-6
        )


@pytest.mark.slow
def test_critic_does_not_break_onednn_graph_optimization():
    script = """if True:
        import numpy as np
        from renn_tf import zoo
        model = zoo.build("lenet", (16, 16, 1), 3, width=0.1)
        model.compile("sgd", "sparse_categorical_crossentropy")
        model.train_on_batch(np.ones((6, 16, 16, 1), "float32"), np.arange(6) % 3)
    """
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_CPP_MIN_LOG_LEVEL": "0"}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True)
    assert b"remapper failed" not in process.stderr


def test_critic_is_lipschitz_for_any_weights():
    critic, points = Critic((6,)), tf.random.normal((50, 6))
    critic.set_weights([100 * weight for weight in critic.get_weights()])
    with tf.GradientTape() as tape:
        tape.watch(points)
        scores = critic(points)
    assert 0.01 < np.linalg.norm(tape.gradient(scores, points), axis=1).max() <= 1


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 7])
def test_training_scores_match_inference_for_any_batch_size(batch_size):
    """With a linear processor no component affects another, so training must agree with inference."""
    source = keras.Sequential(
        [keras.Input(IMAGE_SHAPE), keras.layers.Flatten(name="a"), keras.layers.Dense(4, name="b")]
    )
    model, images = convert(source, "a", "b", block_width=8), make_random_images(batch_size)
    np.testing.assert_allclose(model(images, training=True), model(images), atol=1e-4)


@pytest.mark.slow
def test_fit_converges_at_batch_size_1_and_reports_task_loss():
    model, images, labels = build_small_model(d=5), make_random_images(4), np.arange(4)
    model.compile(
        keras.optimizers.Adam(0.003),
        "sparse_categorical_crossentropy",
        metrics=["sparse_categorical_crossentropy"],
    )
    history = model.fit(images, labels, batch_size=1, epochs=25, verbose=0).history
    assert history["loss"][-1] < 0.6 * history["loss"][0]
    np.testing.assert_allclose(history["loss"], history["sparse_categorical_crossentropy"], atol=1e-3)


def test_image_counterparts_pack_batch():
    model, images = build_small_model(counterparts="images"), make_random_images(7)
    features, key = model.encode_pack(images[:6], make_seeded_entropy(2, model.entropy_size))
    np.testing.assert_allclose(
        rotations.unrotate(features, key), np.reshape(model.extractor(images[:6]), (2, 3, -1)), atol=1e-4
    )
    scores = model.predict(images, verbose=0)
    assert scores.shape == (7, 4)
    np.testing.assert_allclose(scores[:6], model.decode_pack(model.processor(features), key), atol=1e-5)
    with pytest.raises(RennError, match="takes 3 images"):
        model.encode_pack(images, make_seeded_entropy(2, model.entropy_size))


@pytest.mark.parametrize("method", ["renn", "bounded"])
@pytest.mark.slow
def test_trains_under_xla_in_mixed_precision(method, precision):
    precision("mixed_bfloat16")
    model = build_small_model(method)
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
    assert np.isfinite(model.fit(make_random_images(5), np.arange(5) % 4, verbose=0).history["loss"]).all()
    inputs = [make_random_images(2), make_seeded_entropy(2, model.entropy_size)]
    copy = as_float32(model)
    assert {layer.compute_dtype for layer in copy.extractor.layers + copy.processor.layers} == {"float32"}
    (features, key), (exact_features, exact_key) = model.encoder(inputs), copy.encoder(inputs)
    np.testing.assert_array_equal(key, exact_key)
    assert np.linalg.norm(features - exact_features) < 0.05 * np.linalg.norm(exact_features)


@pytest.mark.slow
@pytest.mark.parametrize("size", [14, 16])
def test_strided_block_preserves_feature_shape_and_exports(size, tmp_path):
    default_model, strided_model = (
        zoo.build("lenet", (size, size, 1), 3, width=0.125, **options)
        for options in ({}, {"block_stride": 2, "block_skip": size == 14})
    )
    assert strided_model.feature_shape == default_model.feature_shape
    assert costs.count_macs(strided_model.extractor) < costs.count_macs(default_model.extractor)
    assert default_model.metadata["options"]["block_stride"] == 1
    assert not export.save_bundle(mark_trained(strided_model), tmp_path, trust_server=True).gpu_warnings


@pytest.mark.parametrize("skip", [False, True])
def test_block_skip_passes_feature_around_zero_kernel(skip):
    model = zoo.build("lenet", (12, 12, 1), 3, width=0.125, block_skip=skip)
    (kernel,) = (weight for weight in model.extractor.weights if "signed_out_conv" in weight.path)
    kernel.assign(np.zeros(kernel.shape))
    images = np.random.default_rng(0).uniform(0, 255, (2, 12, 12, 1)).astype("float32")
    assert np.any(model.extractor(images)) == skip
