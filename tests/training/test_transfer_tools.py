"""Class order, output kinds, distillation and cached features in `training.train`."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from renn_tf import RennError, data, scoring, training
from renn_tf.training import feature_cache
from renn_tf.training.data_matching import match_data_to_model
from renn_tf.training.datasets import TrainingDataset
from renn_tf.training.distillation import MAX_STORED_LOGITS, Teacher, TeacherLogits
from tests.training.toy_problem import (
    RECIPE,
    build_toy_model,
    compute_max_difference,
    make_toy_arrays,
    make_toy_data,
)


def test_train_keeps_class_order_of_logits_model(tmp_path, eager):
    model = training.train(
        lambda: build_toy_model(activation="linear", class_names=["bright", "dark"]),
        make_toy_data(),
        RECIPE,
        tmp_path,
        1,
    )
    images, bright = make_toy_arrays()
    assert (model.class_names, model.output_kind) == (["bright", "dark"], "logits")
    assert scoring.accuracy(model(images), 1 - bright) == 1


def test_match_data_to_model_rejects_ambiguous_class_order():
    unordered_data = replace(make_toy_data(), class_names=["s2", "s10"], ordered=False)
    model = build_toy_model()
    assert match_data_to_model(unordered_data, model).class_names == ["s2", "s10"]
    model.head.weights[-1].assign([0.1, -0.1])
    with pytest.raises(RennError, match="is ambiguous"):
        match_data_to_model(unordered_data, model)


def test_distillation_matches_reference_formula():
    random = np.random.default_rng(0)
    student, teacher, labels = (
        random.normal(size=(5, 3)),
        random.normal(size=(5, 3)),
        np.eye(3)[[0, 1, 2, 0, 1]],
    )
    hard = -np.log((softmax(student, 1) * labels).sum(1))
    soft = rel_entr(softmax(teacher / 3, 1), softmax(student / 3, 1)).sum(1)
    for scores, logits in ((student, True), (softmax(student, 1), False)):
        loss = training.Distillation(0.25, 3.0, from_logits=logits)(np.hstack([labels, teacher]), scores)
        assert float(loss) == pytest.approx((0.75 * hard + 0.25 * 9 * soft).mean(), rel=1e-4)


def build_brightness_teacher(slope):
    """One sigmoid, which is for the bright class if `slope` is positive."""
    dense = keras.layers.Dense(1, activation="sigmoid")
    teacher = keras.Sequential([keras.Input((6, 6, 1)), keras.layers.GlobalAveragePooling2D(), dense])
    dense.set_weights([np.array([[slope]]), np.array([-125 * slope])])
    return teacher


def test_train_with_teacher_reproduces_teacher_scores(tmp_path, eager):
    """The labels alone would push the scores to 0 and 1. The teacher's are near 0.3 and 0.7."""
    teacher, images = build_brightness_teacher(0.01), make_toy_arrays()[0]
    recipe = replace(RECIPE, distillation=1.0, epochs=3)
    model = training.train(build_toy_model, make_toy_data(), recipe, tmp_path, 1, teacher=teacher)
    np.testing.assert_allclose(model(images)[:, 1:], teacher(images.astype("float32")), atol=0.13)
    with pytest.raises(RennError, match="teacher True"):
        training.train(build_toy_model, make_toy_data(), recipe, tmp_path, 1)


def test_train_rejects_teacher_at_majority_baseline(tmp_path, eager):
    with pytest.raises(RennError, match=r"training accuracy is 0\.0%, which is no better"):
        training.train(
            build_toy_model,
            make_toy_data(),
            RECIPE,
            tmp_path / "run",
            teacher=build_brightness_teacher(-0.05),
        )
    assert not (tmp_path / "run").exists()


def test_teacher_logits_preserve_top_probabilities(eager):
    classes = 3 * MAX_STORED_LOGITS
    images = make_toy_arrays(classes)[0]
    many_class_data = data.from_arrays(images, np.arange(classes), images[:2] + 1, np.arange(2))
    teacher = keras.Sequential([keras.Input((6, 6, 1)), keras.layers.Flatten(), keras.layers.Dense(classes)])
    teacher.set_weights([np.random.default_rng(0).normal(0, 0.003, (36, classes)), np.zeros(classes)])
    teacher_logits = TeacherLogits(
        Teacher(teacher, many_class_data), many_class_data.train, classes, temperature=2.0
    )

    expected = softmax(
        np.asarray(teacher(many_class_data.train.images(slice(5)).astype("float32"))) / 2, axis=1
    )
    actual = softmax(teacher_logits[np.arange(5)] / 2, axis=1)
    is_top = expected >= np.sort(expected, axis=1)[:, [-MAX_STORED_LOGITS]]
    np.testing.assert_allclose(actual[is_top], expected[is_top], rtol=1e-4)
    stored_bytes = sum(
        value.nbytes for value in vars(teacher_logits).values() if isinstance(value, np.ndarray)
    )
    assert stored_bytes == len(many_class_data.train) * (8 * MAX_STORED_LOGITS + 4)


def test_teacher_matches_classes_by_name():
    teacher = keras.Sequential([keras.Input((6, 6, 1)), keras.layers.Flatten(), keras.layers.Dense(2)])
    teacher.set_weights([np.zeros((36, 2)), np.array([-3.0, 5.0])])
    identities = replace(make_toy_data(), class_names=["s2", "s10"], ordered=False)
    with pytest.raises(RennError, match="is ambiguous"):
        Teacher(teacher, identities)
    digits = replace(identities, class_names=["1", "0"], ordered=True)
    assert Teacher(teacher, digits).compute_logits(make_toy_arrays()[0])[0].tolist() == [-3, 5]
    teacher.class_names = ["s10", "s2"]
    assert Teacher(teacher, identities).compute_logits(make_toy_arrays()[0])[0].tolist() == [5, -3]


def build_frozen_model(method="plain"):
    model = build_toy_model(method)
    model.extractor.get_layer("first").trainable = False
    return model


def test_train_with_feature_cache_matches_uncached_training(tmp_path, eager):
    recipe = replace(RECIPE, epochs=2, shift=0.0, schedule="constant", optimizer="sgd")
    direct = training.train(build_frozen_model, make_toy_data(), recipe, tmp_path / "direct")
    for epochs in (1, 2):
        cached = training.train(
            build_frozen_model,
            make_toy_data(),
            replace(recipe, epochs=epochs, cache_features=True),
            tmp_path / "c",
        )
    assert 0 < compute_max_difference(direct.get_weights(), cached.get_weights()) < 2e-3  # float16's rounding


def test_feature_cache_computes_each_used_view_once():
    frozen_prefix, images = (
        feature_cache.get_frozen_prefix(build_frozen_model(), 100),
        data.from_arrays(*make_toy_arrays(), *make_toy_arrays()),
    )
    run, batch_sizes = frozen_prefix.predict_on_batch, []
    frozen_prefix.predict_on_batch = lambda batch: batch_sizes.append(len(batch)) or run(batch)
    for epochs, view_count in ((1, len(images.train)), (20, 2 * len(images.train))):
        batch_sizes.clear()
        TrainingDataset(images, RECIPE, 0).cache_features(frozen_prefix, epochs)
        assert sum(batch_sizes) == view_count


def test_get_frozen_prefix_requires_small_deterministic_prefix():
    assert (
        feature_cache.get_frozen_prefix(build_toy_model(), 100) is None
        and feature_cache.get_frozen_prefix(build_frozen_model(), 10**9) is None
    )
    noisy = build_toy_model(preprocess=keras.layers.GaussianNoise(1.0))
    noisy.extractor.trainable = False
    assert feature_cache.get_frozen_prefix(noisy, 100) is None
    # A flip converts to what it does at inference, so it does not prevent caching.
    flipped = build_toy_model(preprocess=keras.layers.RandomFlip())
    flipped.extractor.trainable = False
    assert feature_cache.get_frozen_prefix(flipped, 100) is not None
