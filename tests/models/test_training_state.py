import keras
import numpy as np
import pytest

from renn_tf import zoo
from renn_tf.models import copy_as_float32
from tests.training.toy_problem import build_toy_model, make_toy_arrays

IMAGES, LABELS = make_toy_arrays(8)


@pytest.mark.parametrize(
    ("method", "expected"), [("masked", False), ("plain", False), ("noisy", True), ("bounded", True)]
)
def test_needs_training_only_if_conversion_changes_outputs(method, expected):
    assert build_toy_model(method).needs_training == expected


def test_needs_training_survives_save_copy_and_call_until_fit(tmp_path, eager):
    model = build_toy_model("renn", d=2)
    model(IMAGES, training=True)  # updates the moving statistics, and no learnable weight
    model.save(tmp_path / "untrained.keras")
    loaded = zoo.load(tmp_path / "untrained.keras")
    assert (
        loaded.needs_training and copy_as_float32(loaded).needs_training and loaded.with_d(3).needs_training
    )

    loaded.compile("sgd", "sparse_categorical_crossentropy")
    loaded.fit(IMAGES, LABELS, verbose=0)
    assert not loaded.needs_training and not copy_as_float32(loaded).needs_training
    model.set_weights(loaded.get_weights())
    assert not model.needs_training


def test_train_step_clears_needs_training():
    model = build_toy_model("noisy")
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.train_step((keras.ops.convert_to_tensor(IMAGES), keras.ops.convert_to_tensor(LABELS)))
    assert not model.needs_training


def test_adapt_does_not_clear_needs_training():
    model = zoo.build("cnn", (6, 6, 1), 2, "pca", code_size=2)
    model.adapt(IMAGES.astype(np.float32))
    assert model.needs_training
