"""Synthesize blank, very dark and badly blurred images from training images."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

_MAX_PIXEL = 255
_MAX_NOISE_STDDEV = 8.0  # in pixel values
_MAX_DARK_NOISE_STDDEV = 3.0
_MAX_SHADING = 0.3  # the relative change in brightness across a blank image
_GAIN_RANGE = (0.01, 0.1)
_BLUR_SIGMA_RANGE = (0.05, 0.2)  # as a fraction of the height and of the width


def degrade_images(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 copy of `images` in which each is blank, very dark or badly blurred, at random."""
    degradations: list[Callable[[np.ndarray, np.random.Generator], np.ndarray]] = [
        _make_blank_image,
        _darken_image,
        _blur_image,
    ]
    degraded = [degradations[rng.integers(len(degradations))](image, rng) for image in images]
    return np.clip(np.rint(degraded), 0, _MAX_PIXEL).astype(np.uint8)


def blur_images(images: np.ndarray, sigma_fraction: float) -> np.ndarray:
    """Apply a Gaussian blur whose sigma is `sigma_fraction` of the height and of the width."""
    height, width, _ = images.shape[-3:]
    sigmas = (sigma_fraction * height, sigma_fraction * width)
    return ndimage.gaussian_filter(images.astype(np.float32), sigmas, axes=(-3, -2))


def _make_blank_image(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width, channel_count = image.shape
    # The range exceeds [0, 255], so that clipping often gives black, white or a saturated color.
    gray, *color = rng.uniform(-0.15, 1.15, 1 + channel_count) * _MAX_PIXEL
    saturation = np.clip(rng.uniform(-0.5, 1.5), 0, 1)
    background = np.clip(gray + saturation * (np.array(color) - gray), 0, _MAX_PIXEL)
    rows, columns = np.mgrid[:height, :width]
    center_row, center_column = rng.random(2)
    squared_distances = (rows / height - center_row) ** 2 + (columns / width - center_column) ** 2
    shading = 1 - max(rng.uniform(-_MAX_SHADING, _MAX_SHADING), 0) * squared_distances
    return _add_noise(background * shading[..., None], _MAX_NOISE_STDDEV, rng)


def _darken_image(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return _add_noise(image * rng.uniform(*_GAIN_RANGE), _MAX_DARK_NOISE_STDDEV, rng)


def _blur_image(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    sigma_fraction = np.exp(rng.uniform(*np.log(_BLUR_SIGMA_RANGE)))
    return _add_noise(blur_images(image, sigma_fraction), _MAX_DARK_NOISE_STDDEV, rng)


def _add_noise(image: np.ndarray, max_stddev: float, rng: np.random.Generator) -> np.ndarray:
    """Add Gaussian sensor noise. A third of the images get none, as after a camera's denoising."""
    stddev = max(rng.uniform(-max_stddev / 2, max_stddev), 0)
    return image + rng.normal(0, stddev, image.shape)
