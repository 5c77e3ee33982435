"""Read a model that the transformers library saved: ViT and DINOv2 through keras-hub, and ResNet."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import keras
import msgspec
import numpy as np
from safetensors import safe_open

from renn_tf._utils.types import Tensor
from renn_tf.conversion.keras_hub import rebuild_with_builtin_layers
from renn_tf.errors import RennError
from renn_tf.zoo.backbones.hub_files import get_file, make_unsupported_error, read_config
from renn_tf.zoo.backbones.image_processors import read_image_processor
from renn_tf.zoo.backbones.keras_hub import import_keras_hub
from renn_tf.zoo.backbones.model_spec import HubModelSpec
from renn_tf.zoo.backbones.pytorch_resnet import ResNet

# The default image processor of each model type.
_DEFAULT_PROCESSORS = {"vit": "ViT", "dinov2": "Bit", "dinov2_with_registers": "Bit", "resnet": "ConvNext"}
_DINOV2_SETTINGS = {"hidden_act": "gelu", "qkv_bias": True, "num_channels": 3, "layer_norm_eps": 1e-6}
# For each model type, the only supported value of each setting.
_REQUIRED_SETTINGS: dict[str, dict[str, object]] = {
    "vit": {"hidden_act": "gelu", "qkv_bias": True, "num_channels": 3},
    "dinov2": _DINOV2_SETTINGS,
    "dinov2_with_registers": _DINOV2_SETTINGS,
    "resnet": {
        "hidden_act": "relu",
        "num_channels": 3,
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    },
}
_PROBLEM_TYPES = (None, "single_label_classification", "multi_label_classification", "regression")


class _Config(msgspec.Struct):
    model_type: str
    architectures: list[str] = []
    id2label: dict[int, str] | None = None
    problem_type: str | None = None
    layer_norm_eps: float = 1e-12


def read_transformers(name: str) -> HubModelSpec:
    """Return the model's spec, or raise `RennError` if an unsupported setting would change its outputs."""
    config = read_config(name, "config.json", _Config)
    _check_settings(name, config)
    processor = read_image_processor(name, _DEFAULT_PROCESSORS[config.model_type])
    weights_path = get_file(name, "model.safetensors")
    is_classifier = any(
        architecture.endswith("ForImageClassification") for architecture in config.architectures
    )
    body: Callable[[Tensor], Tensor]
    if config.model_type == "resnet":
        body = ResNet(_read_resnet_tensors(weights_path))
    else:
        body = functools.partial(_apply_transformer, name, weights_path.parent, config, is_classifier)
    class_names = None
    if config.id2label:
        class_names = [config.id2label[index] for index in range(len(config.id2label))]
    return HubModelSpec(
        name=config.model_type,
        shape=(*processor.size, 3),
        fit=processor.fit,
        mean=processor.mean,
        std=processor.std,
        body=body,
        head=_read_head(weights_path, config.model_type) if is_classifier else None,
        class_names=class_names,
        multi_label=config.problem_type == "multi_label_classification",
        regression=config.problem_type == "regression",
    )


def _check_settings(name: str, config: _Config) -> None:
    """Reject unsupported settings. keras-hub ignores most of them, and would build a different network."""
    if config.model_type not in _REQUIRED_SETTINGS:
        raise RennError(
            f"{name} has the model type {config.model_type!r}, and only these types can be loaded by name: "
            f"{', '.join(_REQUIRED_SETTINGS)}. Load it with keras-hub, and pass that model to "
            "renn_tf.convert."
        )
    for architecture in config.architectures:
        if not architecture.endswith(("Model", "ForImageClassification")):
            raise make_unsupported_error(name, "architectures", config.architectures)
    if config.problem_type not in _PROBLEM_TYPES:
        raise make_unsupported_error(name, "problem_type", config.problem_type)
    settings = read_config(name, "config.json", dict[str, object])
    for setting, value in _REQUIRED_SETTINGS[config.model_type].items():
        if settings.get(setting, value) != value:
            raise make_unsupported_error(name, setting, settings[setting])


def _read_head(weights_path: Path, model_type: str) -> tuple[np.ndarray, np.ndarray]:
    key = "classifier.1" if model_type == "resnet" else "classifier"
    with safe_open(weights_path, framework="np") as file:
        return file.get_tensor(f"{key}.weight").T, file.get_tensor(f"{key}.bias")


def _apply_transformer(name: str, directory: Path, config: _Config, is_classifier: bool, x: Tensor) -> Tensor:
    """Return the input features of the model's classifier, or else its class token."""
    settings = {"layer_norm_epsilon": config.layer_norm_eps} if config.model_type == "vit" else {}
    backbone = import_keras_hub(name).models.Backbone.from_preset(str(directory), **settings)
    rebuilt = rebuild_with_builtin_layers(backbone, x.shape[1:])
    rebuilt.name = "transformer"
    tokens = rebuilt(x)
    first_token = keras.layers.Cropping1D((0, tokens.shape[1] - 1), name="first_token")(tokens)
    class_token = keras.layers.Flatten(name="class_token")(first_token)
    if config.model_type == "vit" or not is_classifier:
        return class_token
    if backbone.num_register_tokens:  # releases of transformers differ on whether these count as patches
        raise make_unsupported_error(name, "num_register_tokens", backbone.num_register_tokens)
    patches = keras.layers.Cropping1D((1, 0), name="patch_features")(tokens)
    mean_patch = keras.layers.GlobalAveragePooling1D(name="mean_patch")(patches)
    return keras.layers.Concatenate(name="features")([class_token, mean_patch])


def _read_resnet_tensors(weights_path: Path) -> dict[str, np.ndarray]:
    with safe_open(weights_path, framework="np") as file:
        keys = [key for key in file.keys() if not key.startswith("classifier.")]  # noqa: SIM118
        return {_to_timm_name(key): file.get_tensor(key) for key in keys}


def _to_timm_name(key: str) -> str:
    """Return timm's name for a tensor of a transformers ResNet."""
    key = key.removeprefix("resnet.")
    key = key.replace("embedder.embedder.convolution", "conv1")
    key = key.replace("embedder.embedder.normalization", "bn1")
    key = key.replace("shortcut.convolution", "downsample.0")
    key = key.replace("shortcut.normalization", "downsample.1")
    key = re.sub(r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}", key)
    key = re.sub(r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}", key)
    return re.sub(r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}", key)
