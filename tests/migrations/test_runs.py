"""Unfinished runs of the commits da10f46, 1db9ac0 and 0b6dc33 can be resumed. Never regenerate them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

from renn_tf import RennError, data, training, zoo
from renn_tf.migrations import runs
from renn_tf.training.settings import Settings
from renn_tf.zoo import recipes
from tests.cli.helpers import run_cli
from tests.training.toy_problem import (
    RECIPE,
    build_toy_model,
    compute_max_difference,
    make_toy_arrays,
    read_history,
)

FIXTURES = Path(__file__).parent.parent / "fixtures"
RUNS = FIXTURES / "1db9ac0" / "runs"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "network", "options"),
    [
        ("renn", "lenet", {}),
        ("bounded", "lenet", {}),
        ("autogan", "cnn", {"local_steps": 1}),
        ("pca_laplace", "cnn", {}),
    ],
)
def test_format_1_run_resumes(method, network, options, tmp_path, eager):
    run_directory = shutil.copytree(FIXTURES / "format_1" / "runs" / method, tmp_path / "run")
    (first_epoch,) = read_history(run_directory)
    dataset = data.from_arrays(
        np.random.default_rng(0).integers(0, 256, (24, 8, 8, 1), np.uint8), np.arange(24) % 3
    )
    recipe = recipes.for_model(network, method, epochs=2)
    training.train(
        lambda: zoo.build(network, (8, 8, 1), 3, method, width=0.03, **options),
        dataset,
        recipe,
        run_directory,
    )
    assert read_history(run_directory)[0] == first_epoch and len(read_history(run_directory)) == 2


@pytest.mark.parametrize(
    ("method", "source"),
    [
        ("renn", ["lenet", "--width", 0.03]),
        ("masked", [RUNS / "source.keras"]),
        pytest.param(
            "autogan",
            ["cnn", "--width", 0.05, "--bits", 6, "--option", "local_steps=1"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_train_command_resumes_to_released_weights(method, source, tmp_path, eager):
    run_directory = shutil.copytree(RUNS / method, tmp_path / "run")
    images, labels = make_toy_arrays()
    np.savez(tmp_path / "toy.npz", x=images, y=labels)
    command = ["train", *source, "--method", method, "--data", tmp_path / "toy.npz", "--out", run_directory]
    command += ["--schedule", "constant", "--epochs", 2]
    with pytest.raises(RennError, match="another run, with recipe batch_size 30"):
        run_cli(*command)
    run_cli(*command, "--batch-size", 30)

    model = zoo.load(run_directory / "model.keras")
    weights = [
        weight
        for submodel in (model.extractor, model.processor, model.head)
        for weight in submodel.get_weights()
    ]
    with np.load(RUNS / f"{method}_after_epoch_2.npz") as released:
        assert compute_max_difference(weights, released.values()) < 1e-4
    assert json.loads((run_directory / "settings.json").read_text())["earlier_release"]


def test_legacy_run_rejects_model_with_other_preprocessing(tmp_path, eager):
    dataset = data.from_arrays(*make_toy_arrays(400))
    recipe = replace(RECIPE, batch_size=100)
    training.train(build_toy_model, dataset, recipe, tmp_path, seed=1)
    with np.load(tmp_path / "checkpoint.npz") as archive:
        stored = dict(archive)
    record = json.loads(stored["record"].tobytes())
    del record["settings"]["format"]
    stored["record"] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    np.savez(tmp_path / "checkpoint.npz", **stored)
    original_bytes = (tmp_path / "model.keras").read_bytes()

    def build_inverted_model():
        return build_toy_model(preprocess=keras.layers.Rescaling(-1, 255))

    with pytest.raises(RennError, match=r"scored 100\.0% on the validation images, and scores"):
        training.train(build_inverted_model, dataset, recipe, tmp_path, seed=1)
    assert (tmp_path / "model.keras").read_bytes() == original_bytes


@pytest.mark.parametrize("change", [{"bfloat16": True}, {"cutout": 0.25}])
def test_legacy_run_rejects_setting_added_later(change):
    stored = json.loads((RUNS / "renn" / "settings.json").read_text())
    legacy_settings = Settings.from_json(stored)
    requested = replace(legacy_settings, recipe=legacy_settings.recipe | change)
    assert legacy_settings.find_difference(requested, finished_epochs=1).startswith(
        f"recipe {next(iter(change))}"
    )


@pytest.mark.parametrize("method", ["renn", "extra_layers"])
def test_format_2_run_resumes_to_released_weights(method, tmp_path, eager):
    runs_directory = FIXTURES / "0b6dc33" / "runs"
    run_directory = shutil.copytree(runs_directory / method, tmp_path / "run")
    dataset = data.from_arrays(*make_toy_arrays(200), class_names=["dark", "bright"])
    recipe = replace(RECIPE, schedule="constant", epochs=2, batch_size=50)
    model = training.train(lambda: build_toy_model(method), dataset, recipe, run_directory)

    weights = [*model.extractor.get_weights(), *model.processor.get_weights(), *model.head.get_weights()]
    with np.load(runs_directory / f"{method}_after_epoch_2.npz") as expected:
        assert compute_max_difference(weights, expected.values()) < 1e-3


def test_format_2_run_rejects_cutout():
    stored = Settings.from_json(json.loads((FIXTURES / "0b6dc33/runs/renn/settings.json").read_text()))
    requested = replace(stored, recipe=stored.recipe | {"cutout": 0.25})
    assert stored.find_difference(requested, finished_epochs=1) == "recipe cutout 0.0"


def test_migrate_run_settings_rejects_newer_format():
    with pytest.raises(RennError, match="Upgrade renn-tf"):
        runs.migrate_run_settings({"format": runs.FORMAT_VERSION + 1})
