import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image

from renn_tf import data, zoo
from renn_tf.errors import RennError
from tests.cli.helpers import run_cli
from tests.training.toy_problem import (
    compute_max_difference,
    make_toy_arrays,
    read_checkpoint_values,
    read_history,
)


@pytest.fixture
def train_arguments(tmp_path):
    """The arguments that train a very small RENN."""
    images, labels = make_toy_arrays()
    np.savez(tmp_path / "toy.npz", x=images, y=labels)
    flags = "--method renn --width 0.1 --batch-size 12"
    return ["train", "lenet", "--data", str(tmp_path / "toy.npz"), *flags.split()]


@pytest.fixture
def start_process():
    processes = []

    def launch_process(*arguments, **environment):
        command = [sys.executable, "-m", "renn_tf.cli", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, env=os.environ | environment, text=True, **pipes))
        return processes[-1]

    yield launch_process
    for process in processes:
        process.kill()
        process.communicate()


def test_train_uses_recipe_options_for_new_run(train_arguments, tmp_path, eager):
    path = run_cli(*train_arguments, "--epochs", 1, "--batch-size", 60, "--out", tmp_path / "run").strip()
    options = zoo.load(path).metadata["options"]
    assert (options["critic_weight"], options["block_stride"], options["block_width"]) == (0.01, 2, 10)


@pytest.mark.slow
def test_train_replaces_preset_head_for_other_classes(tmp_path, eager):
    sample_split = data.load("sample").train.sample(200)
    images, labels, _ = sample_split.arrays()
    is_selected = np.isin(labels, (1, 7))
    names = np.where(labels[is_selected] == 1, "legs", "feet")
    np.savez(tmp_path / "two.npz", x=images[is_selected], y=names)
    command = ["train", "lenet_fashion_mnist", "--data", tmp_path / "two.npz", "--split-seed", 3]
    run_cli(*command, "--epochs", 4, "--out", tmp_path / "run")
    model = zoo.load(tmp_path / "run" / "model.keras")
    assert (model.method, sorted(model.class_names)) == ("renn", ["feet", "legs"])
    assert np.mean(np.take(model.class_names, np.argmax(model(images[is_selected]), axis=1)) == names) > 0.9


@pytest.mark.slow
def test_killed_run_resumes_and_matches_uninterrupted_run(train_arguments, start_process, tmp_path):
    interrupted_directory, reference_directory = tmp_path / "interrupted", tmp_path / "reference"
    arguments = [*train_arguments, "--epochs", "12", "--out"]
    killed_process = start_process(*arguments, interrupted_directory)
    while not (interrupted_directory / "history.json").exists():
        assert killed_process.poll() is None, killed_process.communicate()
        time.sleep(0.002)
    killed_process.kill()
    assert killed_process.wait() == -signal.SIGKILL and not (interrupted_directory / "model.keras").exists()
    history_before_kill = read_history(interrupted_directory)

    resumed_process = start_process(*arguments, interrupted_directory)
    output, log = resumed_process.communicate(timeout=600)
    assert resumed_process.returncode == 0 and output == f"{interrupted_directory / 'model.keras'}\n", log
    assert all(
        line.startswith(("toy.npz: ", "Classes: ", "Resuming after epoch", "Epoch ", "There are too few"))
        for line in log.splitlines()
    ), log
    assert (
        "Epoch 1/12" not in log
        and "Epoch 12/12" in log
        and read_history(interrupted_directory)[: len(history_before_kill)] == history_before_kill
    )

    run_cli(*arguments, reference_directory)
    # Only the integer seed of the validation keys differs, since it comes from the operating system.
    pairs = [
        pair
        for pair in zip(
            read_checkpoint_values(interrupted_directory),
            read_checkpoint_values(reference_directory),
            strict=True,
        )
        if pair[0].dtype.kind == "f"
    ]
    assert compute_max_difference(*zip(*pairs, strict=True)) < 1e-4


@pytest.mark.slow
def test_two_workers_train_and_only_chief_writes(train_arguments, start_process, tmp_path):
    def run_workers(epochs):
        with socket.socket() as first, socket.socket() as second:
            for port in (first, second):
                port.bind(("127.0.0.1", 0))
            cluster = {"worker": [f"127.0.0.1:{port.getsockname()[1]}" for port in (first, second)]}
        workers = [
            start_process(
                *train_arguments,
                *("--epochs", epochs, "--out", tmp_path / f"worker{index}"),
                TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}),
            )
            for index in range(2)
        ]
        logs = [worker.communicate(timeout=600)[1] for worker in workers]
        assert [worker.returncode for worker in workers] == [0, 0], logs
        return [
            [line.partition(" (")[0] for line in log.splitlines() if line.startswith("Epoch")] for log in logs
        ]

    # One process starts the run, so the second worker can get its state only from the chief.
    run_cli(*train_arguments, "--epochs", 1, "--out", tmp_path / "worker0")
    chief_epochs, worker_epochs = run_workers(epochs=8)
    assert chief_epochs == worker_epochs and len(chief_epochs) == 7 and not (tmp_path / "worker1").exists()
    rows = read_history(tmp_path / "worker0")
    assert rows[-1]["loss"] < 0.7 * rows[0]["loss"] and rows[-1]["accuracy"] > 0.9
    assert zoo.load(tmp_path / "worker0" / "model.keras").d == 3


@pytest.mark.slow
def test_train_flags_reach_model_and_evaluate_reproduces_split(tmp_path, eager):
    for row, (image, person) in enumerate(zip(make_toy_arrays(160)[0], np.arange(160) % 4, strict=True)):
        (directory := tmp_path / "people" / f"s{person}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(directory / f"{row}.pgm")
    data_arguments, out = ["--data", tmp_path / "people"], tmp_path / "run"
    flags = "--method noisy --gamma 0.2 --option width=0.1 --image-size 8x10 --groups 2 --split-seed 5"
    recipe = "--epochs 1 --batch-size 8 --optimizer sgd --flip --prune 0.5"
    run_cli("train", "lenet", *data_arguments, "--out", out, *flags.split(), *recipe.split())
    model = zoo.load(out / "model.keras")
    assert (model.method, model.image_shape, model.noise.stddev) == ("noisy", (8, 10, 1), 0.2)
    assert model.class_names == ["group 1", "group 2"]
    assert np.mean(model.extractor.get_weights()[0] == 0) == pytest.approx(0.5, abs=0.05)
    settings = json.loads((out / "settings.json").read_text())
    assert settings["recipe"].items() >= {"optimizer": "sgd", "flip": True, "batch_size": 8}.items()
    assert model.metadata["data"].items() >= {"name": "people", "split_seed": 5, "groups": 2}.items()
    assert json.loads(run_cli("evaluate", out, *data_arguments, "--json"))["images"] == 24

    pruned = (out / "model.keras").read_bytes()
    with pytest.raises(RennError, match=r"made with --prune 0\.5, and would be replaced"):
        run_cli("train", "lenet", *data_arguments, "--out", out, *flags.split(), *recipe.split()[:-2])
    assert (out / "model.keras").read_bytes() == pruned


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method rnn", "Did you mean 'renn'"),
        ("--option block_width", "NAME=VALUE"),
        ("--option width=2", "already set"),
        ("--option color=red", "color"),
        ("--option block_width=wide", "block_width"),
        ("--image-size big", "HxW"),
        ("--image-size 99999", r"--image-size must be .* \[1, 2048\]"),
        ("--encoder-until conv1", "does not apply"),
        ("--distillation 2", r"--distillation must be in \[0, 1\]"),
        ("--epochs 0", "epochs"),
        ("--seed -1", "seed"),
        ("--prune 50", "between 0 and 1"),
        ("--groups absent.csv", "absent.csv"),
        ("--keep 95", "above 0 and below 1"),
        ("--keep 0.9", "needs 10 validation images"),
        # No option is accepted and ignored.
        ("--bits 8", "has no option 'bits'"),
        ("--device-size 5", "--device-size does not apply"),
        ("--pixel-range 0,1", "--pixel-range does not apply"),
        ("--weights imagenet", "--weights does not apply"),
        ("--unfreeze", "--unfreeze does not apply"),
        ("--fine-tune-epochs 2", "requires --prune"),
        ("--distillation 0.3", "has no teacher"),
        ("--teacher some.keras --distillation 0", "would not be used"),
        ("--optimizer adam --weight-decay 0.1", "has no weight decay"),
    ],
)
def test_train_rejects_invalid_flags_before_writing(flags, message, train_arguments, tmp_path):
    with pytest.raises(RennError, match=message):
        run_cli(*train_arguments, "--out", tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()
