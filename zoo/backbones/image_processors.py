"""Read the `preprocessor_config.json` of a model that the transformers library saved."""

from dataclasses import dataclass

import msgspec
import numpy as np

from renn_tf.facts import ImageFit, Interpolation
from renn_tf.zoo.backbones.hub_files import make_unsupported_error, read_config

# Pillow's resampling filter codes.
_BILINEAR = 2
_BICUBIC = 3
_FILTERS: dict[int, Interpolation] = {_BILINEAR: "bilinear", _BICUBIC: "bicubic"}
_CONVNEXT_MIN_UNCROPPED_SIZE = 384


class _Size(msgspec.Struct):
    shortest_edge: int | None = None
    height: int | None = None
    width: int | None = None


class _Config(msgspec.Struct):
    size: int | _Size
    image_processor_type: str = ""
    feature_extractor_type: str = ""
    do_resize: bool = True
    resample: int | None = None
    do_center_crop: bool | None = None
    crop_size: int | _Size = 224
    crop_pct: float | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | list[float] | None = None
    image_std: float | list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class ImageProcessor:
    """The input's (height, width), its image fit, and its normalization on the scale 0..255."""

    size: tuple[int, int]
    fit: ImageFit
    mean: np.ndarray
    std: np.ndarray


def read_image_processor(name: str, default_family: str) -> ImageProcessor:
    """Parse the model's image processor config. `default_family` applies if the file specifies no type."""
    config = read_config(name, "preprocessor_config.json", _Config)
    processor_type = config.image_processor_type or config.feature_extractor_type or default_family
    family = (
        processor_type.removesuffix("Fast").removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    )
    if not config.do_resize:
        raise make_unsupported_error(name, "do_resize", False)
    if family == "ViT":
        size, crop = _get_height_and_width(name, "size", config.size), None
    elif family == "ConvNext":
        size, crop = _get_convnext_geometry(name, config)
    elif family == "Bit":
        size, crop = _get_bit_geometry(name, config)
    else:
        raise make_unsupported_error(name, "image_processor_type", processor_type)

    resample = config.resample
    if resample is None:
        resample = _BICUBIC if family == "Bit" else _BILINEAR
    if resample not in _FILTERS:
        raise make_unsupported_error(name, "resample", resample)
    mean, std = _get_normalization(name, config)
    return ImageProcessor(size=size, fit=ImageFit(crop, _FILTERS[resample]), mean=mean, std=std)


def _get_convnext_geometry(name: str, config: _Config) -> tuple[tuple[int, int], float | None]:
    shortest_edge = _get_shortest_edge(name, config.size)
    if shortest_edge >= _CONVNEXT_MIN_UNCROPPED_SIZE:
        return (shortest_edge, shortest_edge), None
    return (shortest_edge, shortest_edge), config.crop_pct or 0.875


def _get_bit_geometry(name: str, config: _Config) -> tuple[tuple[int, int], float | None]:
    """Return the size and crop fraction: BiT resizes the shortest edge to `size`, then crops the center."""
    has_center_crop = config.do_center_crop is not False
    if not has_center_crop and isinstance(config.size, _Size) and config.size.shortest_edge is None:
        return _get_height_and_width(name, "size", config.size), None
    if not has_center_crop:  # each image would keep its aspect ratio
        raise make_unsupported_error(name, "do_center_crop", False)
    shortest_edge = _get_shortest_edge(name, config.size)
    height, width = _get_height_and_width(name, "crop_size", config.crop_size)
    if height != width or height > shortest_edge:
        raise make_unsupported_error(name, "crop_size", (height, width))
    return (height, width), height / shortest_edge


def _get_height_and_width(name: str, setting: str, size: int | _Size) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if size.height is None or size.width is None:
        raise make_unsupported_error(name, setting, msgspec.to_builtins(size))
    return size.height, size.width


def _get_shortest_edge(name: str, size: int | _Size) -> int:
    if isinstance(size, int):
        return size
    if size.shortest_edge is None:
        raise make_unsupported_error(name, "size", msgspec.to_builtins(size))
    return size.shortest_edge


def _get_normalization(name: str, config: _Config) -> tuple[np.ndarray, np.ndarray]:
    factor = config.rescale_factor if config.do_rescale else 1.0
    if factor <= 0:
        raise make_unsupported_error(name, "rescale_factor", factor)
    if not config.do_normalize:
        return np.zeros(1), np.ones(1) / factor
    if config.image_mean is None or config.image_std is None:
        raise make_unsupported_error(name, "image_mean or image_std", None)
    return np.atleast_1d(config.image_mean) / factor, np.atleast_1d(config.image_std) / factor
