"""Pretrained ImageNet weights, from the Hugging Face Hub to a bundle."""

import json

import numpy as np
from matplotlib import cbook
from PIL import Image
from sklearn.datasets import load_sample_images

from renn_tf import zoo
from tests.cli.helpers import run_cli

RESNET = "hf://timm/resnet18.a1_in1k"
SUIT, MILITARY_UNIFORM = 834, 652


def test_converted_resnet_18_classifies_portrait(tmp_path):
    run_cli("convert", RESNET, "--method", "masked", "--out", tmp_path / "model.keras")
    with Image.open(cbook.get_sample_data("grace_hopper.jpg")) as image:
        pixels = np.array(image.resize((224, 224)))
    scores = zoo.load(tmp_path / "model.keras")(np.stack([pixels, pixels]))[0].numpy()
    assert set(scores.argsort()[-2:]) == {SUIT, MILITARY_UNIFORM}


def test_narrow_renn_trains_and_exports_on_two_classes(tmp_path):
    rng = np.random.default_rng(0)
    for name, image in zip(("temple", "flower"), load_sample_images().images, strict=True):
        (class_directory := tmp_path / "images" / name).mkdir(parents=True)
        for index, (top, left) in enumerate(rng.integers(0, (127, 340), (60, 2))):
            Image.fromarray(image[top : top + 300, left : left + 300]).save(class_directory / f"{index}.jpg")
    data_options = ["--data", tmp_path / "images"]
    run_cli(
        "train",
        RESNET,
        *data_options,
        "--method",
        "renn",
        "--image-size",
        64,
        "--batch-size",
        10,
        "--out",
        tmp_path / "run",
    )
    assert zoo.load(tmp_path / "run" / "model.keras").feature_shape == (4, 4, 10)
    run_cli("export", tmp_path / "run" / "model.keras", "--out", tmp_path / "bundle", "--trust-server")
    assert json.loads(run_cli("evaluate", tmp_path / "bundle", *data_options, "--json"))["accuracy"] > 0.9
