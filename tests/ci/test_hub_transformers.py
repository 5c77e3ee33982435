"""Pretrained ViT and DINOv2. Exporting them takes minutes, so tests/zoo exports a tiny transformer."""

import json

import keras_hub
import numpy as np
import pytest
from matplotlib import cbook
from PIL import Image
from sklearn.datasets import load_sample_images

from renn_tf.facts import ImageFit
from renn_tf.images import read_image
from renn_tf.zoo import backbones
from tests.cli.helpers import run_cli

VIT = "hf://google/vit-base-patch16-224"
DINOV2 = "hf://facebook/dinov2-small"
PORTRAIT = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)


def test_vit_predicts_class_name_of_portrait():
    model = backbones.load(VIT)
    scores = model(read_image(PORTRAIT, (224, 224, 3), model.image_fit)[None].astype("float32"))[0]
    assert model.class_names[np.argmax(scores)].startswith(("military uniform", "bow tie"))


def test_dinov2_matches_keras_hub_on_center_crop():
    model = backbones.load(DINOV2)
    assert model.image_fit == ImageFit(0.875, "bicubic")
    pixels = read_image(PORTRAIT, (224, 224, 3), model.image_fit)[None].astype("float32")
    normalized = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    source = keras_hub.models.Backbone.from_preset(DINOV2, image_shape=(224, 224, 3))
    np.testing.assert_allclose(model(pixels), source({"images": normalized})[:, 0], atol=2e-3)


def test_dinov2_transfers_to_two_classes(tmp_path):
    rng = np.random.default_rng(0)
    for name, image in zip(("temple", "flower"), load_sample_images().images, strict=True):
        (tmp_path / "images" / name).mkdir(parents=True)
        for index, (top, left) in enumerate(rng.integers(0, (127, 340), (20, 2))):
            crop = Image.fromarray(image[top : top + 300, left : left + 300])
            crop.save(tmp_path / "images" / name / f"{index}.jpg")
    data_options = ["--data", tmp_path / "images"]
    size_options = ["--image-size", 56, "--batch-size", 10, "--epochs", 1]
    run_cli("train", DINOV2, *data_options, "--method", "on_device", *size_options, "--out", tmp_path / "run")
    assert json.loads(run_cli("evaluate", tmp_path / "run", *data_options, "--json"))[
        "accuracy"
    ] == pytest.approx(1)
