"""`renn plan`: its table, its recommendation, and the size that its commands produce."""

import json
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from renn_tf import RennError, convert
from renn_tf.client import Client
from tests.cli.helpers import run_cli


@pytest.fixture(scope="module")
def wide_model_path(tmp_path_factory):
    """A file with 75 thousand weights in its convolutions, and 384 thousand in an output layer."""
    layer_stack = [
        layers.Rescaling(1 / 255),
        layers.Conv2D(64, 3, activation="relu", name="first"),
        layers.Conv2D(128, 3, activation="relu", name="second"),
        layers.GlobalAveragePooling2D(name="pool"),
        layers.Dense(3000, activation="softmax", name="out"),
    ]
    path = tmp_path_factory.mktemp("plan") / "my model.keras"
    keras.Sequential([keras.Input((8, 8, 3)), *layer_stack]).save(path)
    return path


def run_plan(*arguments):
    document = json.loads(run_cli("plan", *arguments, "--json"))
    return document, {row["method"]: row for row in document["methods"]}


def run_commands(commands, data=None):
    """Run the printed commands in this process, and return the size of the device's files."""
    for command in commands:
        program, *arguments = shlex.split(command)
        assert program == "renn"
        run_cli(*(data if argument == "DATA" else argument for argument in arguments))
    return sum(file.stat().st_size for file in Path("bundle/device").glob("*.tflite"))


def test_plan_table_fits_terminal_and_commands_produce_planned_size(wide_model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(wide_model_path.parent)
    text = run_cli("plan", wide_model_path.name)
    assert max(map(len, text.splitlines())) <= 80
    cells = {line.split()[0]: line.split()[1:] for line in text.split("\n\n")[1].splitlines()[2:]}
    assert list(cells) == ["on_device", "masked", "bounded", "renn", "plain", "noisy", "extra_layers"]
    assert cells["on_device"][0] == "nothing" and cells["on_device"][3:] == [
        "100%",
        "0",
        "B",
        "0",
        "0",
        "ms",
        "no",
    ]
    assert cells["masked"][:2] == ["0", "bits"] and cells["masked"][-2:] == ["no", "servers"]
    assert cells["renn"][:2] == ["no", "bound"]
    assert "Recommended: on_device" in text and "50 ms per round trip" in " ".join(text.split())

    commands = [line for line in text.replace("\\\n", "").splitlines() if line.startswith("  renn ")]
    assert run_commands(commands) == pytest.approx(1000 * float(cells["on_device"][1]), rel=0.1)


@pytest.mark.slow
def test_plan_recommends_masked_for_small_device_with_two_operators(wide_model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document, rows = run_plan(wide_model_path, "--device-size", 0.2, "--operators", 2)
    masked = rows["masked"]
    assert document["recommended"] == "masked" and list(rows["on_device"]["obstacles"]) == ["size"]
    assert (masked["cuts"], masked["rounds"], masked["bytes_per_picture"]) == (["pool", "out"], 1, 6 * 3128)
    assert masked["link_seconds"] == pytest.approx(0.05 + 48 * 128 / 10e6 + 48 * 3000 / 30e6)
    assert run_commands(document["commands"]) == pytest.approx(masked["device_bytes"], rel=0.1)

    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3)).astype("float32")
    expected = keras.saving.load_model(wide_model_path)(pixels)
    np.testing.assert_allclose(Client("bundle").predict(pixels), expected, rtol=0.05)


def test_plan_recommends_nothing_for_small_device_with_one_operator(wide_model_path):
    text = " ".join(run_cli("plan", wide_model_path, "--device-size", 0.1).split())
    assert "Nothing private fits." in text and "--trust-server" in text
    assert "Recommended" not in text and "renn convert" not in text


@pytest.mark.slow
def test_plan_for_new_classes_trains_and_exports_at_planned_size(wide_model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.arange(200) % 2
    images = np.random.default_rng(0).integers(0, 128, (200, 8, 8, 3)) + 127 * labels[:, None, None, None]
    np.savez("images.npz", images=images.astype("uint8"), labels=labels)
    document, rows = run_plan(wide_model_path, "--classes", 2, "--operators", 0)
    assert document["recommended"] == "on_device" and rows["on_device"]["needs_training"]
    assert "servers" in rows["bounded"]["obstacles"]
    assert run_commands(document["commands"], "images.npz") == pytest.approx(
        rows["on_device"]["device_bytes"], rel=0.1
    )


@pytest.mark.slow
def test_plan_uses_named_cuts_of_architecture():
    document, rows = run_plan("lenet", "--image-size", "28x28x1", "--classes", 1000)
    assert rows["renn"]["cuts"] == ["pool1", "logits"] and rows["renn"]["commands"][1].endswith(
        "--trust-server"
    )
    assert document["recommended"] == "on_device" and rows["bounded"]["server_learns"] == "at most 12 bits"
    assert rows["bounded"]["commands"][0] == (
        "renn train lenet --data DATA --method bounded --bits 12 --image-size 28x28x1 --out run"
    )
    assert run_plan("cnn")[0]["recommended"] == "autogan"


def test_plan_reports_split_model_unchanged(wide_model_path, tmp_path):
    document, rows = run_plan("lenet_fashion_mnist")
    assert list(rows) == ["renn"] and document["recommended"] is None
    assert document["verdict"].startswith("Nothing private fits.")

    convert(keras.saving.load_model(wide_model_path), "pool", "out", method="masked").save(
        tmp_path / "split.keras"
    )
    document, rows = run_plan(tmp_path / "split.keras", "--operators", 2)
    assert document["commands"] == [f"renn export {tmp_path / 'split.keras'} --quantize int8 --out bundle"]
    with pytest.raises(RennError, match="already split"):
        run_plan(tmp_path / "split.keras", "--image-size", 16)


def test_plan_rejects_invalid_arguments(wide_model_path):
    with pytest.raises(RennError, match="Did you mean 'lenet'"):
        run_plan("lennet")
    with pytest.raises(RennError, match="channel count, which is 3"):
        run_plan(wide_model_path, "--image-size", "8x8x1")
