import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from renn_tf import training, zoo
from renn_tf.errors import RennError
from tests.training.toy_problem import (
    RECIPE,
    build_toy_model,
    compute_max_difference,
    make_toy_arrays,
    make_toy_data,
    read_history,
)

ROOT = Path(__file__).parents[2]


def run_worker(mode, output_directory, backend):
    command = [sys.executable, "-m", "tests.training.worker", mode, str(output_directory)]
    environment = {**os.environ, "KERAS_BACKEND": backend}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    rows = read_history(output_directory / "renn")
    assert rows[-1]["loss"] < 0.25 and rows[-1]["accuracy"] > 0.9  # label smoothing keeps it above 0.199
    model = zoo.load(output_directory / "renn" / "model.keras")
    features = model.extractor(make_toy_arrays()[0].astype(np.float32))
    np.testing.assert_allclose(features, np.load(output_directory / "features.npy"), atol=1e-4)


@pytest.mark.slow
def test_train_on_jax_without_tensorflow_writes_loadable_model(tmp_path):
    run_worker("jax", tmp_path, "jax")


@pytest.mark.slow
def test_train_on_two_replicas_matches_one_replica(tmp_path):
    run_worker("mirrored", tmp_path, "tensorflow")
    # Without batch norm or randomness, sharding a batch must not change the result.
    single_device_model = training.train(
        build_toy_model, make_toy_data(), replace(RECIPE, optimizer="sgd"), tmp_path / "alone"
    )
    mirrored_model = zoo.load(tmp_path / "plain" / "model.keras")
    assert compute_max_difference(single_device_model.get_weights(), mirrored_model.get_weights()) < 1e-5
    for name in ("loss", "accuracy", "val_loss"):
        assert read_history(tmp_path / "plain")[-1][name] == pytest.approx(
            read_history(tmp_path / "alone")[-1][name], 1e-4
        )


@pytest.mark.parametrize(
    "text",
    ["{worker: 0}", '{"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 1}}'],
)
def test_strategy_from_environment_rejects_invalid_tf_config(text, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(RennError, match="TF_CONFIG must list the workers"):
        training.strategy_from_environment()


def test_strategy_from_environment_rejects_all_gpus_without_gpu(monkeypatch):
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda mode: [])
    with pytest.raises(RennError, match="finds no GPU"):
        training.strategy_from_environment(all_gpus=True)
