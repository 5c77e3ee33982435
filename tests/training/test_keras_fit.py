"""Standard `fit` features, on a RENN with its critic and generator."""

import keras
import numpy as np
import pytest

from tests.training.toy_problem import build_toy_model, compute_max_difference, make_toy_arrays

IMAGES, LABELS = make_toy_arrays(24)
FIT_KWARGS = {"batch_size": 12, "verbose": 0, "shuffle": False}


def build_compiled_model():
    keras.utils.set_random_seed(0)
    model = build_toy_model("renn", d=3)
    model.compile(keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.slow
def test_fit_applies_sample_and_class_weights():
    # Each image has both labels, so the optimal prediction is the weights' ratio, or 0.5 without them.
    model, repeated_images = build_compiled_model(), np.repeat(IMAGES[:12], 2, axis=0)
    model.fit(repeated_images, LABELS, class_weight={0: 0.2, 1: 0.8}, epochs=20, **FIT_KWARGS)
    assert np.mean(model(repeated_images, training=True)[:, 1]) == pytest.approx(0.8, abs=0.1)
    model.fit(repeated_images, LABELS, sample_weight=np.float32([0.8, 0.2])[LABELS], epochs=60, **FIT_KWARGS)
    assert np.mean(model(repeated_images, training=True)[:, 1]) == pytest.approx(0.2, abs=0.1)


@pytest.mark.slow
def test_fit_supports_built_in_callbacks(tmp_path, eager):
    def interrupt_training(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    first = build_compiled_model()
    callbacks = [
        backup,
        keras.callbacks.ModelCheckpoint(
            tmp_path / "best.keras", monitor="val_accuracy", save_best_only=False
        ),
        keras.callbacks.TensorBoard(tmp_path / "logs", histogram_freq=1),
        keras.callbacks.LambdaCallback(on_epoch_begin=interrupt_training),
    ]
    with pytest.raises(KeyboardInterrupt):
        first.fit(
            IMAGES, LABELS, validation_data=(IMAGES, LABELS), epochs=9, callbacks=callbacks, **FIT_KWARGS
        )
    loaded = keras.models.load_model(tmp_path / "best.keras")
    assert compute_max_difference(loaded.get_weights(), first.get_weights()) == 0
    assert int(loaded.optimizer.iterations) == 4
    for split in ("train", "validation"):
        assert b"epoch_accuracy" in next((tmp_path / "logs" / split).glob("events.*")).read_bytes()

    second, restored = build_compiled_model(), []
    callbacks = [
        backup,
        keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: restored.extend(slot.numpy() for slot in second.optimizer.variables)
        ),
        keras.callbacks.EarlyStopping("loss", min_delta=100, patience=1, restore_best_weights=True),
    ]
    assert second.fit(IMAGES, LABELS, epochs=9, callbacks=callbacks, **FIT_KWARGS).epoch == [2, 3]
    assert compute_max_difference(restored, [slot.numpy() for slot in first.optimizer.variables]) == 0
