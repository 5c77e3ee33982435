"""Every input or output setting of a hub config is either applied or rejected."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from scipy.special import expit

from renn_tf import RennError, convert, data, zoo
from renn_tf.cli.options import data as data_options
from renn_tf.facts import ImageFit
from renn_tf.images import read_image
from renn_tf.zoo import backbones
from tests.cli.helpers import run_cli
from tests.zoo import timm_resnet

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3)).astype("float32")
PRETRAINED_CONFIG = {
    "input_size": [3, 32, 32],
    "mean": timm_resnet.MEAN.tolist(),
    "std": timm_resnet.STD.tolist(),
}


def write_timm_model(directory, weights=None, pretrained_config=None, **config):
    config = {
        "architecture": "resnet10",
        "pretrained_cfg": PRETRAINED_CONFIG | (pretrained_config or {}),
        **config,
    }
    (directory / "config.json").write_text(json.dumps(config))
    save_file(weights or timm_resnet.make_tensors(), directory / "model.safetensors")
    return directory


def write_transformers_model(directory, processor=None, **config):
    """Write the same ResNet with the tensor names of transformers."""
    renamed = {}
    for key, value in timm_resnet.make_tensors(bottleneck=True).items():
        key = re.sub(r"^(conv|bn)1", r"embedder.embedder.\1", key)
        key = re.sub(r"^layer(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers", key)
        key = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", key)
        key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
        key = key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")
        renamed[key.replace("fc.", "classifier.1.") if key.startswith("fc.") else f"resnet.{key}"] = value
    save_file(renamed, directory / "model.safetensors")
    config = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"], **config}
    (directory / "config.json").write_text(json.dumps(config))
    default_processor = {
        "size": 32,
        "image_mean": timm_resnet.MEAN.tolist(),
        "image_std": timm_resnet.STD.tolist(),
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(default_processor | (processor or {})))
    return directory


def make_constant_logit_tensors(*logits):
    head = {"fc.weight": np.zeros((len(logits), 32), "float32"), "fc.bias": np.array(logits, "float32")}
    return timm_resnet.make_tensors() | head


@pytest.mark.parametrize(
    ("logits", "flags", "expected"),
    [
        ([-3], ["--class-names", "no,yes"], expit([3, -3])),
        ([-3, 0, 1], ["--multi-label"], expit([-3, 0, 1])),
        ([-3, 0, 1], ["--output-kind", "values"], [-3, 0, 1]),
    ],
    ids=["one-logit", "multi-label", "regression"],
)
def test_convert_applies_softmax_only_to_multiclass_outputs(logits, flags, expected, tmp_path):
    write_timm_model(tmp_path, make_constant_logit_tensors(*logits))
    run_cli("convert", tmp_path, *flags, "--method", "on_device", "--out", tmp_path / "model.keras")
    np.testing.assert_allclose(zoo.load(tmp_path / "model.keras")(PIXELS)[0], expected, atol=1e-6)


def test_timm_crop_and_class_names_propagate_to_model_and_data(tmp_path):
    names = ["ant", "bee", "crane", "crane", "eel", "fox", "gnu"]
    write_timm_model(
        tmp_path, pretrained_config={"crop_pct": 0.5, "interpolation": "bicubic"}, label_names=names
    )
    model = convert(backbones.load(tmp_path), method="on_device")
    assert model.image_fit == ImageFit(0.5, "bicubic")
    assert model.class_names == ["ant", "bee", "crane (2)", "crane (3)", "eel", "fox", "gnu"]

    rng = np.random.default_rng(0)
    for name in ("train/ant/1.png", "train/bee/1.png", "test/bee/1.png"):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True)
        Image.fromarray(rng.integers(0, 256, (90, 70, 3), np.uint8)).save(path)
    loaded_image = data_options.load_data_for_model(model, str(tmp_path / "images")).test.arrays()[0][0]
    np.testing.assert_array_equal(loaded_image, read_image(path, (32, 32, 3), model.image_fit))
    assert (loaded_image != data.load(tmp_path / "images", (32, 32, 3)).test.arrays()[0][0]).any()


def test_load_headless_grayscale_backbone_outputs_features(tmp_path):
    weights = {key: value for key, value in timm_resnet.make_tensors().items() if not key.startswith("fc.")}
    weights["conv1.weight"] = weights["conv1.weight"][:, :1].copy()
    pretrained_config = {
        "input_size": [1, 32, 48],
        "mean": [0.5],
        "std": [0.2],
        "crop_mode": "squash",
        "crop_pct": 1,
    }
    model = backbones.load(write_timm_model(tmp_path, weights, pretrained_config, global_pool="max"))
    assert (model.input_shape, model.output_shape) == ((None, 32, 48, 1), (None, 32))
    assert (model.layers[-1].name, model.image_fit.crop, model.output_kind) == ("max_pool", None, "values")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"pretrained_config": {"crop_mode": "border"}}, "crop_mode = 'border'"),
        ({"pretrained_config": {"crop_mode": "squash", "crop_pct": 0.9}}, "crop_mode = 'squash'"),
        ({"pretrained_config": {"crop_pct": 1.15}}, "crop_pct"),
        ({"pretrained_config": {"interpolation": "lanczos"}}, "interpolation = 'lanczos'"),
        ({"pretrained_config": {"input_size": [1, 32, 32]}}, "declares 1 channels, but its weights take 3"),
        ({"pretrained_config": {"std": [0.2, 0.2]}}, "for each of its 3 channels"),
        ({"pretrained_config": {"mean": "imagenet"}}, r"cannot be read: .*pretrained_cfg\.mean"),
        ({"global_pool": "avgmax"}, "global_pool"),
        ({"model_args": {"output_stride": 8}}, "output_stride = 8"),
        ({"label_names": ["cat", "dog"]}, "names 2 classes for 7 outputs"),
    ],
)
def test_load_rejects_unsupported_timm_setting(config, message, tmp_path):
    with pytest.raises(RennError, match=message):
        backbones.load(write_timm_model(tmp_path, **config))


def test_load_transformers_resnet_matches_reference(tmp_path):
    names = {index: f"LABEL_{index}" for index in range(7)}
    model = backbones.load(write_transformers_model(tmp_path, id2label=names))
    np.testing.assert_allclose(
        model(PIXELS),
        timm_resnet.compute_reference_scores(timm_resnet.make_tensors(bottleneck=True), PIXELS),
        atol=1e-5,
    )
    assert (model.image_fit, model.class_names) == (ImageFit(0.875, "bilinear"), None)
    multi_label_model = backbones.load(
        write_transformers_model(tmp_path, problem_type="multi_label_classification")
    )
    assert (
        convert(multi_label_model, method="on_device").multi_label
        and multi_label_model.layers[-1].activation.__name__ == "sigmoid"
    )


def test_load_multi_label_argument_overrides_config(tmp_path):
    directory = write_transformers_model(tmp_path, problem_type="multi_label_classification")
    source = backbones.load(directory, multi_label=False)
    assert source.multi_label is False
    model = convert(source, method="on_device")
    assert not model.multi_label
    np.testing.assert_allclose(np.sum(model(PIXELS), axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        ({"resample": 1}, "resample = 1"),
        ({"do_resize": False}, "do_resize"),
        ({"image_processor_type": "MobileViTImageProcessor"}, "MobileViT"),
        ({"image_processor_type": "BitImageProcessor", "crop_size": 40}, "crop_size"),
        ({"image_processor_type": "BitImageProcessor", "do_center_crop": False}, "do_center_crop"),
    ],
)
def test_load_rejects_unsupported_image_processor(processor, message, tmp_path):
    with pytest.raises(RennError, match=message):
        backbones.load(write_transformers_model(tmp_path, processor))


def test_load_rejects_unsupported_activation(tmp_path):
    with pytest.raises(RennError, match="hidden_act = 'gelu_new'"):
        backbones.load(write_transformers_model(tmp_path, model_type="vit", hidden_act="gelu_new"))


def test_load_rejects_weights_argument_for_hub_model(tmp_path):
    with pytest.raises(RennError, match="has its own weights"):
        backbones.load(write_timm_model(tmp_path), weights=None)
