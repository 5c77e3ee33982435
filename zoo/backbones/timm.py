"""Read a model that timm saved: a plain ResNet, a Wide ResNet or a ResNeXt."""

import re
from typing import cast, get_args

import msgspec
import numpy as np
from safetensors.numpy import load_file

from renn_tf.errors import RennError
from renn_tf.facts import ImageFit, Interpolation
from renn_tf.zoo.backbones.hub_files import get_file, make_unsupported_error, read_config
from renn_tf.zoo.backbones.model_spec import HubModelSpec
from renn_tf.zoo.backbones.pytorch_resnet import POOLS, ResNet

# Other variants, such as those with blur pooling, can have the same tensors but compute another function.
_ARCHITECTURES = re.compile(r"resnet\d+|wide_resnet\d+_2|resnext\d+_\d+x\d+d")
# The arguments of timm's ResNet that affect only training, or that the tensor shapes determine.
_IGNORED_ARGUMENTS = {
    "base_width",
    "cardinality",
    "drop_block_rate",
    "drop_path_rate",
    "drop_rate",
    "in_chans",
    "layers",
    "num_classes",
    "zero_init_last",
}


class _PretrainedConfig(msgspec.Struct):
    """timm's `pretrained_cfg`, with timm's own defaults."""

    input_size: tuple[int, int, int] = (3, 224, 224)
    mean: list[float] = msgspec.field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: list[float] = msgspec.field(default_factory=lambda: [0.229, 0.224, 0.225])
    interpolation: str = "bicubic"
    crop_pct: float = 0.875
    crop_mode: str = "center"
    label_offset: int | None = None
    label_names: list[str] | None = None


class _Config(msgspec.Struct):
    architecture: str
    pretrained_cfg: _PretrainedConfig | None = None
    global_pool: str = "avg"
    model_args: dict[str, object] = {}
    label_names: list[str] | None = None


def read_timm(name: str) -> HubModelSpec:
    """Return the model's spec, or raise `RennError` if an unsupported setting would change its outputs."""
    config = read_config(name, "config.json", _Config)
    if not _ARCHITECTURES.fullmatch(config.architecture):
        raise RennError(
            f"{name} is not one of timm's plain ResNets or ResNeXts, such as hf://timm/resnet18.a1_in1k. "
            "Load it with keras-hub, and pass that model to renn_tf.convert."
        )
    # Early releases of timm wrote these settings at the top of the file.
    pretrained_config = config.pretrained_cfg or read_config(name, "config.json", _PretrainedConfig)
    for argument, value in config.model_args.items():
        if argument not in _IGNORED_ARGUMENTS:
            raise make_unsupported_error(name, f"model_args.{argument}", value)
    if config.global_pool not in POOLS:
        raise make_unsupported_error(name, "global_pool", config.global_pool)
    if pretrained_config.label_offset:
        raise make_unsupported_error(name, "label_offset", pretrained_config.label_offset)

    tensors = load_file(get_file(name, "model.safetensors"))
    head = None
    if "fc.weight" in tensors:
        head = tensors.pop("fc.weight").T, tensors.pop("fc.bias")
    channels, height, width = pretrained_config.input_size
    if tensors["conv1.weight"].shape[1] != channels:
        raise RennError(
            f"The config of {name} declares {channels} channels, but its weights take "
            f"{tensors['conv1.weight'].shape[1]}."
        )
    return HubModelSpec(
        name=config.architecture,
        shape=(height, width, channels),
        fit=_parse_image_fit(name, pretrained_config),
        mean=255 * np.array(pretrained_config.mean),
        std=255 * np.array(pretrained_config.std),
        body=ResNet(tensors, config.global_pool),
        head=head,
        class_names=config.label_names or pretrained_config.label_names,
    )


def _parse_image_fit(name: str, pretrained_config: _PretrainedConfig) -> ImageFit:
    if pretrained_config.interpolation not in get_args(Interpolation):
        raise make_unsupported_error(name, "interpolation", pretrained_config.interpolation)
    interpolation = cast(Interpolation, pretrained_config.interpolation)
    if not 0 < pretrained_config.crop_pct <= 1:
        raise make_unsupported_error(name, "crop_pct", pretrained_config.crop_pct)
    if pretrained_config.crop_mode == "center":
        return ImageFit(crop=pretrained_config.crop_pct, interpolation=interpolation)
    if pretrained_config.crop_mode == "squash" and pretrained_config.crop_pct == 1:
        return ImageFit(crop=None, interpolation=interpolation)
    raise make_unsupported_error(name, "crop_mode", pretrained_config.crop_mode)
