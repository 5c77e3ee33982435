"""Tiny keras-hub models with random weights. tests/ci has the real ViT and DINOv2."""

import json
import sys
import zipfile

import huggingface_hub
import keras_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from renn_tf import RennError, convert, export, zoo
from renn_tf.client import Client
from renn_tf.conversion.keras_hub import rebuild_with_builtin_layers
from renn_tf.facts import ImageFit
from renn_tf.zoo import backbones
from renn_tf.zoo.backbones.hub_files import find_file
from renn_tf.zoo.transfer import is_transformer
from tests.zoo import mock_hub

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3)).astype("float32")


def perturb_weights(model):
    """Add noise to every weight. Zero biases and unit scales would hide a weight that is not copied."""
    rng = np.random.default_rng(0)
    model.set_weights([weight + rng.normal(0, 0.2, weight.shape) for weight in model.get_weights()])
    return model


def make_vit(**options):
    sizes = {"patch_size": 4, "num_layers": 2, "num_heads": 2, "hidden_dim": 8, "mlp_dim": 12}
    return keras_hub.models.ViTBackbone((8, 8, 3), **sizes, **options)


def make_dinov2(**options):
    sizes = {"patch_size": 4, "num_layers": 2, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 12}
    options = {"image_shape": (8, 8, 3), "position_embedding_shape": (12, 12), **options}
    return keras_hub.models.DINOV2Backbone(**sizes, **options)


@pytest.fixture(scope="module")
def classifier():
    converter = keras_hub.layers.ViTImageConverter(
        image_size=(8, 8), scale=[0.01, 0.02, 0.03], offset=-1.0, interpolation="bicubic"
    )
    preprocessor = keras_hub.models.ViTImageClassifierPreprocessor(converter)
    model = perturb_weights(keras_hub.models.ViTImageClassifier(make_vit(), 3, preprocessor))
    return model, np.asarray(model(preprocessor(PIXELS)))


@pytest.mark.parametrize(
    "make_backbone",
    [
        lambda: make_vit(use_class_token=False, use_patch_bias=False, use_mha_bias=False, dropout_rate=0.1),
        make_dinov2,
        lambda: make_dinov2(num_register_tokens=2, use_swiglu_ffn=True),
    ],
    ids=["vit-without-extras", "dinov2", "registers-swiglu"],
)
def test_rebuilt_transformer_matches_keras_hub_tokens(make_backbone):
    backbone = perturb_weights(make_backbone())
    images = PIXELS / 255
    expected = backbone({"images": images} if isinstance(backbone.input, dict) else images)
    rebuilt = rebuild_with_builtin_layers(backbone, (8, 8, 3))
    np.testing.assert_allclose(rebuilt(images), expected, atol=1e-5)
    assert is_transformer(rebuilt)


def test_rebuilt_transformer_interpolates_positions_like_keras_hub():
    small, native = make_dinov2(), make_dinov2(image_shape=(12, 12, 3))
    weights = zip(small.weights, native.weights, strict=True)
    for source_weight, target_weight in weights:
        if source_weight.shape == target_weight.shape:
            target_weight.assign(source_weight)
    native.embeddings.interpolated_position_embeddings.assign(small.embeddings.position_embeddings)
    images = PIXELS / 255
    np.testing.assert_allclose(
        rebuild_with_builtin_layers(native, (8, 8, 3))(images), small({"images": images}), atol=1e-5
    )


@pytest.mark.slow
def test_converted_vit_runs_on_device_without_keras_hub(classifier, tmp_path):
    source, expected = classifier
    convert(source, method="on_device").save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert b"keras_hub" not in archive.read("config.json")
    export.save_bundle(zoo.load(tmp_path / "model.keras"), tmp_path / "bundle")
    client = Client(tmp_path / "bundle")
    np.testing.assert_allclose(client.predict(PIXELS.astype("uint8")), expected, atol=1e-4)
    assert client.manifest.image_fit == ImageFit(1.0, "bicubic")


def test_load_preset_includes_preprocessing(classifier, tmp_path, monkeypatch):
    source, expected = classifier
    source.save_to_preset(tmp_path)
    model = backbones.load(tmp_path)
    np.testing.assert_allclose(model(PIXELS), expected, atol=1e-5)
    assert model.image_fit == ImageFit(1.0, "bicubic")

    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(RennError, match=r"needs keras-hub.*renn-tf\[hub\]"):
        backbones.load(tmp_path)


def test_load_dinov2_classifier_uses_class_token_and_mean_patch(tmp_path):
    shapes = {
        "embeddings.cls_token": (1, 1, 8),
        "embeddings.mask_token": (1, 8),
        "embeddings.position_embeddings": (1, 10, 8),
        "embeddings.patch_embeddings.projection.weight": (8, 3, 4, 4),
        "embeddings.patch_embeddings.projection.bias": (8,),
        "encoder.layer.0.layer_scale1.lambda1": (8,),
        "encoder.layer.0.layer_scale2.lambda1": (8,),
    }
    for norm in ("layernorm", "encoder.layer.0.norm1", "encoder.layer.0.norm2"):
        shapes |= {f"{norm}.weight": (8,), f"{norm}.bias": (8,)}
    attention = ("attention.query", "attention.key", "attention.value", "output.dense")
    for dense in ("mlp.fc1", "mlp.fc2", *(f"attention.{suffix}" for suffix in attention)):
        shapes |= {f"encoder.layer.0.{dense}.weight": (8, 8), f"encoder.layer.0.{dense}.bias": (8,)}
    shapes = {f"dinov2.{key}": shape for key, shape in shapes.items()}
    shapes |= {"classifier.weight": (2, 16), "classifier.bias": (2,)}
    rng = np.random.default_rng(0)
    tensors = {key: rng.normal(0, 0.5, shape).astype("float32") for key, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    config = {
        "model_type": "dinov2",
        "architectures": ["Dinov2ForImageClassification"],
        "id2label": {"1": "dog", "0": "cat"},
        **{"image_size": 12, "patch_size": 4, "hidden_size": 8, "mlp_ratio": 1, "layerscale_value": 1},
        **{"num_hidden_layers": 1, "num_attention_heads": 2, "use_swiglu_ffn": False},
        **{"hidden_dropout_prob": 0, "drop_path_rate": 0},
    }
    processor = {"size": {"shortest_edge": 10}, "crop_size": 8, "image_mean": 0.5, "image_std": 0.25}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))

    backbone = keras_hub.models.Backbone.from_preset(str(tmp_path), image_shape=(8, 8, 3))
    tokens = np.asarray(backbone({"images": (PIXELS / 255 - 0.5) / 0.25}))
    features = np.concatenate([tokens[:, 0], tokens[:, 1:].mean(axis=1)], axis=1)
    expected = features @ tensors["classifier.weight"].T + tensors["classifier.bias"]
    model = backbones.load(tmp_path, output_kind="logits")
    np.testing.assert_allclose(model(PIXELS), expected, atol=1e-4)
    assert (model.class_names, model.image_fit) == (["cat", "dog"], ImageFit(0.8, "bicubic"))


def test_saved_keras_hub_classifier_converts(classifier, tmp_path):
    source, expected = classifier
    source.save(tmp_path / "vit.keras")
    model = convert(backbones.load(tmp_path / "vit.keras"), method="on_device")
    np.testing.assert_allclose(model(PIXELS), expected, atol=1e-5)


@pytest.fixture(scope="module")
def preset_directory(classifier, tmp_path_factory):
    directory = tmp_path_factory.mktemp("preset")
    classifier[0].save_to_preset(directory)
    return directory


@pytest.fixture
def hub_faults(preset_directory, tmp_path, monkeypatch):
    with mock_hub.serve_directory(preset_directory, tmp_path, monkeypatch) as faults:
        yield faults


def test_load_preset_downloads_classifier(classifier, hub_faults):
    np.testing.assert_allclose(backbones.load(mock_hub.NAME)(PIXELS), classifier[1], atol=1e-5)


def test_load_preset_downloads_sharded_weights(classifier, tmp_path, monkeypatch):
    classifier[0].save_to_preset(tmp_path / "preset", max_shard_size=3e-6)
    assert len(list((tmp_path / "preset").glob("model_*.weights.h5"))) > 1
    with mock_hub.serve_directory(tmp_path / "preset", tmp_path / "cache", monkeypatch):
        np.testing.assert_allclose(backbones.load(mock_hub.NAME)(PIXELS), classifier[1], atol=1e-5)


@pytest.mark.parametrize(
    ("filename", "fault", "message"),
    [
        ("task.json", (503, {}), "task.json.*503"),
        ("task.weights.h5", (503, {}), "task.weights.h5.*503"),
        ("image_converter.json", (429, {}), "image_converter.json.*429"),
        ("task.weights.h5", (404, {"X-Error-Code": "EntryNotFound"}), "has no task.weights.h5"),
        ("config.json", (401, {"X-Error-Code": "GatedRepo"}), "Cannot access gated repo"),
        ("config.json", (404, {"X-Error-Code": "RepoNotFound"}), "Repository Not Found"),
        ("model.weights.h5", "truncate", "model.weights.h5.*RemoteProtocolError"),
        ("model.weights.h5", "corrupt", "model.weights.h5' is corrupt"),
        ("task.json", "corrupt", "task.json' is corrupt"),
    ],
)
def test_load_preset_reports_hub_failure(filename, fault, message, hub_faults):
    hub_faults[filename] = fault
    with pytest.raises(RennError, match=message):
        backbones.load(mock_hub.NAME)


@pytest.mark.parametrize("headers", [{"X-Error-Code": "EntryNotFound"}, {}], ids=["hub", "mirror"])
def test_find_file_returns_none_for_404(headers, hub_faults):
    hub_faults["task.json"] = (404, headers)
    assert find_file(mock_hub.NAME, "task.json") is None


def test_find_file_offline_returns_none_only_for_cached_404(hub_faults, monkeypatch):
    find_file(mock_hub.NAME, "config.json")
    find_file(mock_hub.NAME, "absent.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert find_file(mock_hub.NAME, "absent.json") is None
    with pytest.raises(RennError, match=r"Cannot get task\.json"):
        find_file(mock_hub.NAME, "task.json")
