"""`renn cuts`, `renn convert` and `renn train SOURCE`."""

import json

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

from renn_tf import RennError, scoring, zoo
from tests.cli.helpers import run_cli
from tests.training.toy_problem import make_toy_arrays, read_history
from tests.zoo import timm_resnet


@pytest.fixture
def pets_directory(tmp_path):
    """Cats are dark, and dogs are bright."""
    for row, (image, label) in enumerate(zip(*make_toy_arrays(), strict=True)):
        (directory := tmp_path / "pets" / ("cat", "dog")[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(directory / f"{row}.png")
    return tmp_path / "pets"


@pytest.fixture
def binary_model_path(tmp_path):
    """A model file with one sigmoid output for cats, which takes pixels in 0..1."""
    feature_layers = [
        layers.Conv2D(2, 3, name="first"),
        layers.Conv2D(8, 1, name="second"),
        layers.Activation("tanh", name="odd"),
    ]
    head_layers = [layers.GlobalAveragePooling2D(name="pool"), layers.Dense(1, activation="sigmoid")]
    source = keras.Sequential([keras.Input((None, None, 1)), *feature_layers, *head_layers])
    values = (1 / 9, -0.5, 1, 0, -1, 0.01)
    source.set_weights(
        [np.full(weight.shape, value) for weight, value in zip(source.weights, values, strict=True)]
    )
    source.save(tmp_path / "binary.keras")
    return tmp_path / "binary.keras"


def test_cuts_lists_costs_and_unsupported_layers(binary_model_path):
    rows = json.loads(run_cli("cuts", binary_model_path, "--image-size", 6, "--json"))["cuts"]
    assert [row["encoder_until"] for row in rows] == ["first", "second", "odd", "pool"]
    assert rows[0].items() >= {"processor_until": "second", "request_bytes": 4 * 3 * 32, "rounds": 1}.items()
    assert rows[1]["processor_until"] is None and rows[1]["blocked_by"] == {"odd": "Activation with tanh"}
    table = run_cli("cuts", binary_model_path, "--image-size", 6).splitlines()
    assert (
        table[1].split()[:4] == ["*", "first", "second", "4x4x2"] and "odd (Activation with tanh)" in table[2]
    )


@pytest.mark.slow
def test_convert_preserves_predictions_and_train_preserves_class_order(
    binary_model_path, pets_directory, tmp_path, eager, caplog
):
    out, (images, is_dog) = tmp_path / "split.keras", make_toy_arrays()
    flags = "--method plain --image-size 6 --pixel-range 0,1"
    arguments = ["convert", binary_model_path, "--out", out, *flags.split()]
    with caplog.at_level("INFO", "renn_tf"):
        assert run_cli(*arguments, "--class-names", "dog,cat") == f"{out}\n"
    assert "--encoder-until first --processor-until pool" in caplog.text
    assert "receives pixels in 0..1." in caplog.text
    assert scoring.accuracy(zoo.load(out)(images), 1 - is_dog) == 1
    assert json.loads(run_cli("evaluate", out, "--data", pets_directory, "--json"))["accuracy"] == 1

    train_arguments = ["train", out, "--data", pets_directory, "--epochs", 1, "--out", tmp_path / "run"]
    run_cli(*train_arguments)
    assert zoo.load(tmp_path / "run" / "model.keras").class_names == ["dog", "cat"]
    assert read_history(tmp_path / "run")[0]["accuracy"] == 1
    for invalid_arguments, message in (
        (arguments, "already exists"),
        ([*arguments[:3], tmp_path / "split.h5"], "must end in"),
        ([*arguments[:-1], "wide", "--overwrite"], "LOW,HIGH"),
        (["convert", out, "--out", tmp_path / "again.keras"], "already split"),
        ([*train_arguments, "--method", "renn"], "--method does not apply"),
        (["train", binary_model_path, *train_arguments[2:], "--method", "masked"], "--image-size"),
        (
            ["train", "vgg16", *train_arguments[2:], "--method", "renn", "--weights", "mine.h5"],
            "VGG16 is the pretrained network",
        ),
        (["train", "resnet18", *train_arguments[2:], "--method", "renn"], "hf://timm/resnet18"),
        (
            [*arguments, "--overwrite", "--weights", "best.weights.h5"],
            "--weights applies only to a keras.applications",
        ),
        (
            [*arguments, "--overwrite", "--image-size", "6x6x3"],
            "--image-size must have the network's channel count",
        ),
        ([*train_arguments, "--weights", "none"], "--weights does not apply"),
        ([*train_arguments, "--pixel-range", "0,1"], "--pixel-range does not apply"),
        ([*train_arguments, "--gamma", 0], "--gamma does not apply"),
        (["train", binary_model_path, *train_arguments[2:], "--method", "pca"], "networks of its own"),
    ):
        with pytest.raises(RennError, match=message):
            run_cli(*invalid_arguments)


@pytest.mark.slow
def test_train_builds_renn_from_hub_name(pets_directory, tmp_path, monkeypatch, caplog):
    timm_resnet.write_to_cache(tmp_path / "hub", monkeypatch, weights := timm_resnet.make_tensors())
    flags = "--method renn --epochs 8 --batch-size 12 --learning-rate 0.01 --critic-weight 0"
    arguments = [
        "train",
        timm_resnet.NAME,
        "--data",
        pets_directory,
        "--out",
        pets_directory / "run",
        *flags.split(),
    ]
    with caplog.at_level("INFO", "renn_tf"):
        run_cli(*arguments)
    for line in ("Cuts: --encoder-until pool1_pool", "Distilling from", "Caching the features"):
        assert line in caplog.text
    model = zoo.load(pets_directory / "run" / "model.keras")
    assert (model.class_names, model.image_shape) == (["cat", "dog"], (32, 32, 3))
    assert read_history(pets_directory / "run")[-1]["accuracy"] > 0.9
    kernel = model.extractor.get_layer("conv1_conv").kernel
    np.testing.assert_array_equal(kernel, weights["conv1.weight"].transpose(2, 3, 1, 0))

    # The run directory is not read as a class, so only the source differs now.
    timm_resnet.write_to_cache(
        tmp_path / "hub", monkeypatch, weights | {"layer4.0.bn2.bias": np.ones(32, "float32")}
    )
    with pytest.raises(RennError, match="another run, with model source"):
        run_cli(*arguments)


@pytest.mark.slow
def test_on_device_supports_convert_train_and_evaluate(binary_model_path, pets_directory, tmp_path, eager):
    flags = ["--method", "on_device", "--image-size", 6, "--pixel-range", "0,1"]
    run_cli(
        "convert",
        binary_model_path,
        *flags,
        "--class-names",
        "dog,cat",
        "--out",
        tmp_path / "converted.keras",
    )
    run_cli(
        "train", binary_model_path, *flags, "--data", pets_directory, "--epochs", 1, "--out", tmp_path / "run"
    )
    run_cli(
        "train",
        tmp_path / "converted.keras",
        "--data",
        pets_directory,
        "--epochs",
        1,
        "--out",
        tmp_path / "tuned",
    )
    for name in ("converted.keras", "run", "tuned"):
        result = json.loads(run_cli("evaluate", tmp_path / name, "--data", pets_directory, "--json"))
        assert (result["accuracy"], result["method"]) == (1, "on_device")
