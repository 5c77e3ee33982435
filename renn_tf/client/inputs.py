"""Read and validate all of a call's images before sending any, so that a bad one cannot abort it midway."""

import os
from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from renn_tf.client.manifest import Manifest
from renn_tf.errors import RennError
from renn_tf.images import PIXEL_OVERSHOOT, ImageSource, is_in_pixel_range, read_image

type ImageInputs = ArrayLike | ImageSource | Sequence[ImageSource]

_MAX_STANDARDIZED_VALUE = 16  # no pixel is this many standard deviations from the mean
_PIXEL_RANGE_RULE = "A bundle takes pixels in 0..255, and rescales them itself."


def read_pixels(images: ImageInputs, manifest: Manifest) -> np.ndarray:
    """Return `(batch, H, W, C)` pixels in 0..255, from files, from files' bytes or from an array."""
    shape = manifest.image_shape
    files = [images] if _is_file(images) else images
    if isinstance(files, Sequence) and all(map(_is_file, files)):
        pixels = [read_image(cast(ImageSource, file), shape, manifest.image_fit) for file in files]
        return np.array(pixels, np.uint8).reshape(-1, *shape)

    array = _to_array(images, shape)
    if array.dtype != np.uint8 and array.size:
        for index, image in enumerate(array):
            _check_range(image, index)
    return array


def _is_file(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _to_array(images: ImageInputs, shape: tuple[int, ...]) -> np.ndarray:
    rule = f"This bundle takes files, or pixels of shape (batch, {', '.join(map(str, shape))})"
    try:
        array = np.asarray(images)
    except ValueError as error:
        raise RennError(f"{rule}. Received: images of different shapes") from error
    if array.dtype.kind not in "uif":
        raise RennError(f"{rule}. Received: {type(images).__name__} of {array.dtype}")
    if array.shape[1:] != shape:
        hint = " Add a batch axis with `[None]`." if array.shape == shape else ""
        raise RennError(f"{rule}. Received: shape={array.shape}.{hint}")
    return array


def _check_range(image: np.ndarray, index: int) -> None:
    """Reject an image that is not finite or not in 0..255, since the model would misclassify it."""
    if not np.isfinite(image).all():
        raise RennError(f"Pixels must be finite. Received: NaN or infinity in images[{index}]")
    min_value = float(image.min())
    max_value = float(image.max())
    observed_range = f"The pixels of images[{index}] lie between {min_value:.3g} and {max_value:.3g}"
    if image.dtype.kind != "f":
        if min_value < 0 or max_value > 255:
            raise RennError(
                f"{observed_range}. {_PIXEL_RANGE_RULE} Convert them to 8 bits, or pass the files."
            )
        return

    if min_value >= -PIXEL_OVERSHOOT and 0 < max_value <= 1 + PIXEL_OVERSHOOT:
        raise RennError(
            f"{observed_range}, so they seem to be floats in 0..1. {_PIXEL_RANGE_RULE} Multiply them by 255. "
            "If the image really is that dark, pass the pixels as uint8."
        )
    is_standardized = min_value < 0 and max_value < _MAX_STANDARDIZED_VALUE
    is_centered = not is_in_pixel_range(min_value, min(max_value, 255), 255)
    if is_standardized or is_centered:
        raise RennError(
            f"{observed_range}, so they seem to be normalized. {_PIXEL_RANGE_RULE} Remove that step."
        )
    if not is_in_pixel_range(min_value, max_value, 255):
        raise RennError(f"{observed_range}, so they seem to have more than 8 bits. {_PIXEL_RANGE_RULE}")
