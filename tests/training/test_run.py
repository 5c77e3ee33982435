import json
from dataclasses import replace

import keras
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from renn_tf import data, familiarity, scoring, training, zoo
from renn_tf.cli.main import app
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, ImageFit
from tests.training.toy_problem import (
    RECIPE,
    build_toy_model,
    compute_max_difference,
    make_toy_arrays,
    make_toy_data,
    read_checkpoint_values,
    read_history,
)


def make_epoch_callback(epoch_index, action):
    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch == epoch_index and action(callback.model)
    )
    return callback


def set_weights_to_nan(model):
    kernel = model.processor.trainable_weights[0]
    kernel.assign(kernel * np.nan)
    model.head.trainable_weights[0].assign(model.head.trainable_weights[0] * np.nan)


def make_data_with_changed_image():
    images, labels = make_toy_arrays()
    last = make_toy_data().train.images(slice(None))[-1]
    images[(images == last).all((1, 2, 3))] += 1
    return data.from_arrays(images, labels, class_names=["dark", "bright"])


def test_train_writes_model_settings_history_and_curves(tmp_path):
    recipe = replace(RECIPE, epochs=6, steps_per_execution=2)
    model = training.train(build_toy_model, make_toy_data(), recipe, tmp_path, seed=1)
    saved = zoo.load(tmp_path / "model.keras")
    assert scoring.evaluate(saved.predict_on_batch, make_toy_data().test)["accuracy"] == 1
    assert compute_max_difference(model.get_weights(), saved.get_weights()) == 0
    assert saved.class_names == ["dark", "bright"] and saved.metadata["data"]["split_seed"] == 0
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert training.Recipe(**settings["recipe"]) == recipe and settings["run"]["seed"] == 1
    assert settings["versions"]["keras"] == keras.__version__
    rows = read_history(tmp_path)
    assert [row["epoch"] for row in rows] == [1, 2, 3, 4, 5, 6] and rows[-1]["val_loss"] < rows[0]["val_loss"]
    with Image.open(tmp_path / "curves.png") as plot:
        assert len(plot.getcolors(10**6)) > 10


def test_train_accepts_multi_label_data_without_validation_split(tmp_path):
    images, bright = make_toy_arrays(4)
    labels = np.stack([bright, bright, 1 - bright], axis=1)
    tiny_data = data.from_arrays(images, labels, images, labels)
    recipe = replace(RECIPE, epochs=20, optimizer="sgd", learning_rate=0.1)
    model = training.train(
        lambda: build_toy_model(outputs=3, activation="sigmoid"), tiny_data, recipe, tmp_path
    )
    assert scoring.accuracy(model(images), labels) == 1 and "val_loss" not in read_history(tmp_path)[0]


def test_train_stops_on_nan_and_saves_last_finite_model(tmp_path):
    finite_weights = []
    callbacks = [
        make_epoch_callback(1, lambda model: finite_weights.extend(model.get_weights())),
        make_epoch_callback(1, set_weights_to_nan),
    ]
    with pytest.raises(RennError, match=r"NaN or infinite in epoch 2\..*after epoch 1"):
        training.train(build_toy_model, make_toy_data(), RECIPE, tmp_path, callbacks=callbacks)
    assert compute_max_difference(zoo.load(tmp_path / "model.keras").get_weights(), finite_weights) == 0
    assert len(read_history(tmp_path)) == 1 and all(
        np.isfinite(value).all() for value in read_checkpoint_values(tmp_path)
    )


@pytest.mark.slow
def test_train_writes_no_model_after_nan_in_first_epoch(tmp_path):
    with pytest.raises(RennError, match="no model was written"):
        training.train(
            build_toy_model,
            make_toy_data(),
            RECIPE,
            tmp_path,
            callbacks=[make_epoch_callback(0, set_weights_to_nan)],
        )
    assert [path.name for path in tmp_path.iterdir()] == ["settings.json"]


@pytest.mark.parametrize("name", ["settings.json", "history.json", "curves.png"])
def test_train_never_replaces_foreign_file(name, tmp_path):
    (tmp_path / name).write_text('{"mine": true}')
    with pytest.raises(RennError, match=f"{name}' is not from a training run"):
        training.train(build_toy_model, make_toy_data(), RECIPE, tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": true}']


def test_train_locks_run_directory(tmp_path, eager):
    def start_second_run(_):
        with pytest.raises(RennError, match="is in use"):
            training.train(build_toy_model, make_toy_data(), RECIPE, tmp_path, overwrite=True)
        attempts.append(True)

    attempts = []
    training.train(
        build_toy_model,
        make_toy_data(),
        replace(RECIPE, epochs=1),
        tmp_path,
        callbacks=[make_epoch_callback(0, start_second_run)],
    )
    assert attempts and len(read_history(tmp_path)) == 1


@pytest.mark.slow
def test_train_replaces_different_run_only_with_overwrite(tmp_path, eager):
    short_recipe = replace(RECIPE, epochs=2, batch_size=30)
    training.train(build_toy_model, make_toy_data(), short_recipe, tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    images, labels = make_toy_arrays()
    for build, dataset, recipe, message in [
        (build_toy_model, make_toy_data(), replace(short_recipe, batch_size=8), "batch_size 30"),
        (build_toy_model, make_toy_data(), replace(short_recipe, epochs=1), "epochs 2"),
        (
            build_toy_model,
            data.from_arrays(255 - images, labels, class_names=["dark", "bright"]),
            short_recipe,
            "different data",
        ),
        (
            lambda: build_toy_model(preprocess=keras.layers.Rescaling(0.5)),
            make_toy_data(),
            short_recipe,
            "different model",
        ),
        (
            lambda: build_toy_model(activation="linear", output_kind="values"),
            make_toy_data(),
            short_recipe,
            "is a regression",
        ),
        (build_toy_model, make_data_with_changed_image(), short_recipe, "different data contents"),
        (lambda: build_toy_model(outputs=3), make_toy_data(), short_recipe, "3 classes"),
    ]:
        with pytest.raises(RennError, match=message):
            training.train(build, dataset, recipe, tmp_path)
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}

    previous_history = read_history(tmp_path)
    training.train(
        build_toy_model, make_toy_data(), replace(short_recipe, epochs=3), tmp_path, overwrite=True
    )
    assert read_history(tmp_path)[:-1] == previous_history

    (tmp_path / "checkpoint.npz").write_bytes(files[tmp_path / "checkpoint.npz"][:-9])
    with pytest.raises(RennError, match="damaged"):
        training.train(build_toy_model, make_toy_data(), RECIPE, tmp_path)
    (tmp_path / "checkpoint.npz").unlink()
    with pytest.raises(RennError, match="exists already"):
        training.train(build_toy_model, make_toy_data(), RECIPE, tmp_path)
    training.train(
        build_toy_model, make_toy_data(), replace(short_recipe, epochs=1), tmp_path, overwrite=True
    )
    assert len(read_history(tmp_path)) == 1


def test_train_fits_ood_score_to_final_weights(tmp_path, eager):
    large_data = data.from_arrays(*make_toy_arrays(300))
    recipe = replace(RECIPE, epochs=1, batch_size=120)
    with pytest.raises(RennError, match="requires 99 validation images"):
        training.train(build_toy_model, large_data, recipe, tmp_path / "run", keep=0.99)
    assert not (tmp_path / "run").exists()

    training.train(build_toy_model, large_data, recipe, tmp_path / "run", keep=0.8)
    saved = zoo.load(tmp_path / "run" / "model.keras")
    score = familiarity.get_current_detector(saved)
    is_accepted = familiarity.scores_of(saved, large_data.validation.images(slice(None))) >= score.limit
    assert score.kept == 0.8 and is_accepted.mean() == pytest.approx(0.8, abs=0.05)
    assert not saved.needs_training


@pytest.mark.parametrize(
    ("model_fit", "data_fit", "expected_fit"),
    [(ImageFit(0.5), STRETCH, ImageFit(0.5)), (STRETCH, ImageFit(0.25), ImageFit(0.25))],
)
def test_train_uses_and_saves_same_image_fit(model_fit, data_fit, expected_fit, tmp_path, eager):
    """The class is at the center of each image, inside a border of the other class's brightness."""
    for row, (image, label) in enumerate(zip(*make_toy_arrays(40), strict=True)):
        class_directory = tmp_path / "images" / ("dark", "bright")[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.pad(image[..., 0], 3, constant_values=255 * (1 - label))).save(
            class_directory / f"{row}.png"
        )
    dataset = data.load(tmp_path / "images", (6, 6, 1), fit=data_fit)
    model = training.train(
        lambda: build_toy_model(image_fit=model_fit),
        dataset,
        replace(RECIPE, epochs=4),
        tmp_path / "run",
        seed=1,
    )
    assert zoo.load(tmp_path / "run" / "model.keras").image_fit == expected_fit
    images, bright = make_toy_arrays()
    assert scoring.accuracy(model(images), bright if model.class_names[1] == "bright" else 1 - bright) == 1


@pytest.mark.slow
def test_interrupted_overwrite_keeps_backup_of_previous_model(tmp_path, eager):
    def interrupt(_):
        raise KeyboardInterrupt

    short_recipe = replace(RECIPE, epochs=2, batch_size=60)
    training.train(build_toy_model, make_toy_data(), short_recipe, tmp_path)
    previous_model_bytes = (tmp_path / "model.keras").read_bytes()
    with pytest.raises(KeyboardInterrupt):
        training.train(
            build_toy_model,
            make_toy_data(),
            short_recipe,
            tmp_path,
            1,
            [make_epoch_callback(1, interrupt)],
            overwrite=True,
        )
    assert (tmp_path / "model.before-overwrite.keras").read_bytes() == previous_model_bytes
    for command, flag in (("export", "--out"), ("evaluate", "--data")):
        with pytest.raises(RennError, match="has not finished"):
            CliRunner().invoke(
                app, [command, str(tmp_path), flag, str(tmp_path / "x")], catch_exceptions=False
            )
    training.train(build_toy_model, make_toy_data(), short_recipe, tmp_path, 1)
    assert [file.name for file in tmp_path.glob("*.keras")] == ["model.keras"]


def test_train_rejects_groups_with_too_few_validation_images(tmp_path):
    identities = data.from_arrays(make_toy_arrays(48)[0], np.arange(48) % 4, groups=2)
    with pytest.raises(RennError, match=r"10 validation images.*admits every impostor"):
        training.train(build_toy_model, identities, RECIPE, tmp_path / "run")
    assert not (tmp_path / "run").exists()
