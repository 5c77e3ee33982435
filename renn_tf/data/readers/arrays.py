"""Convert in-memory image and label arrays to `Examples`, with uint8 pixels in channels-last order."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from renn_tf.data.class_selection import ClassSelection
from renn_tf.data.duplicates import compute_fingerprints
from renn_tf.data.examples import Examples
from renn_tf.data.labels import drop_excluded_rows, parse_class_names, parse_labels
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, ImageFit
from renn_tf.images import PIXEL_OVERSHOOT, is_in_pixel_range, resize_pixels

MAX_BYTES = 16 * 2**30

_MIN_PEAK_VALUE = 32  # out of 255. A dataset with no pixel this bright has a different value range
_RESCALE_REMEDY = "Scale the pixels to 0..255 yourself, and save them as uint8."

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Arrays:
    """A source's unprocessed arrays. Each mapping is keyed by split ID."""

    images: Mapping[int, ArrayLike]
    labels: Mapping[int, ArrayLike]
    private: Mapping[int, ArrayLike] = field(default_factory=dict)
    class_names: ArrayLike | None = None
    private_names: ArrayLike | None = None
    multi_label: bool = False


def read_arrays(
    arrays: Arrays, image_shape: Sequence[int] | None, fit: ImageFit, selection: ClassSelection
) -> Examples:
    """Concatenate the arrays of all splits, and resize the images to `image_shape`.

    Images that already have that height and width are not cropped, which matches the client.
    """
    images = _validate_split_arrays("images", arrays.images)
    pixels = convert_to_uint8(list(images.values()))
    split_ids = np.repeat(list(images), [len(split_array) for split_array in images.values()])
    all_labels = _concatenate_labels("labels", arrays.labels, images)
    rows, values, names = drop_excluded_rows(all_labels, parse_class_names(arrays.class_names), selection)
    labels = parse_labels(values, names, multi_label=arrays.multi_label)
    private = None
    if arrays.private:
        private_values = _concatenate_labels("private labels", arrays.private, images)[rows]
        private = parse_labels(
            private_values, parse_class_names(arrays.private_names), allow_rare_multi_label=True
        )
    if len(rows) < len(pixels):
        pixels = pixels[rows]

    if image_shape is None:
        shape = pixels.shape[1:]
    elif len(image_shape) < 3:
        shape = (*image_shape, pixels.shape[3])  # keep the source's channel count
    else:
        shape = tuple(image_shape)[:3]
    is_resized = shape[:2] != pixels.shape[1:3]
    return Examples(
        images=_resize_images(pixels, shape, fit if is_resized else STRETCH),
        labels=labels,
        split_ids=split_ids[rows],
        fingerprints=compute_fingerprints(image.tobytes() for image in pixels),
        private=private,
        fit=fit if is_resized else None,
        lacks_marked=len(rows) < len(split_ids),
    )


def _resize_images(pixels: np.ndarray, shape: tuple[int, ...], fit: ImageFit) -> np.ndarray:
    if shape == pixels.shape[1:]:
        return pixels
    if len(pixels) * math.prod(shape) > MAX_BYTES:
        raise RennError(
            f"At shape {shape}, {len(pixels):,} images exceed the limit of {MAX_BYTES >> 30} GiB for arrays. "
            "Choose a smaller size, or use an image directory, which is streamed."
        )
    resized = np.empty((len(pixels), *shape), np.uint8)
    for row, image in enumerate(pixels):
        resized[row] = resize_pixels(image, shape, fit)
    return resized


def _validate_split_arrays(description: str, arrays: Mapping[int, ArrayLike]) -> dict[int, np.ndarray]:
    """Return each split's array, after checking that the arrays can be concatenated."""
    try:
        split_arrays = {split_id: np.asarray(array) for split_id, array in arrays.items()}
    except ValueError:
        raise RennError(
            f"The {description} differ in size. Resize them, or use an image directory."
        ) from None
    for split_array in split_arrays.values():
        if split_array.ndim == 0 or not split_array.size:
            raise RennError(f"One split has no {description}: its array has the shape {split_array.shape}.")
    if len({split_array.shape[1:] for split_array in split_arrays.values()}) > 1:
        shapes = ", ".join(str(split_array.shape) for split_array in split_arrays.values())
        raise RennError(f"The splits' {description} differ in shape: {shapes}.")
    return split_arrays


def _concatenate_labels(
    description: str, arrays: Mapping[int, ArrayLike], images: dict[int, np.ndarray]
) -> np.ndarray:
    if arrays.keys() != images.keys():
        raise RennError(f"Every split needs its own images and its own {description}.")
    split_arrays = _validate_split_arrays(description, arrays)
    for split_id, split_array in split_arrays.items():
        if len(split_array) != len(images[split_id]):
            raise RennError(
                f"One split has {len(images[split_id])} images and {len(split_array)} {description}."
            )
    return np.concatenate([split_arrays[split_id] for split_id in images])


def convert_to_uint8(split_arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the images of all splits as uint8 `(n, height, width, channels)`.

    Raises `RennError` if their value range is ambiguous.
    """
    if split_arrays[0].ndim not in (3, 4):
        raise RennError(
            "Images must have the shape (n, height, width[, channels]). Received: "
            f"shape={split_arrays[0].shape}"
        )
    for split_array in split_arrays:
        if split_array.dtype.kind not in "buif":
            raise RennError(f"Images must have a numeric dtype. Received: dtype={split_array.dtype}")
    # An all-zero split is consistent with any range.
    max_values = {_infer_max_value(split_array) for split_array in split_arrays if split_array.any()}
    if len(max_values) > 1:
        raise RennError("The splits' pixels are on different scales, such as 0..1 and 0..255. Use one.")
    max_value = max_values.pop() if max_values else 255

    images = np.concatenate(split_arrays)
    low = float(images.min())
    high = float(images.max())
    range_description = f"The pixels span {low:g} to {high:g}"
    if 0 < high * 255 / max_value < _MIN_PEAK_VALUE:
        raise RennError(
            f"{range_description}, so their range is ambiguous: in 0..{max_value} they are nearly black. "
            f"{_RESCALE_REMEDY}"
        )
    if low < 0 or high > 1.001 * max_value:
        log.warning("%s. They are read as 0..%d, and clipped to it.", range_description, max_value)

    if images.dtype != np.uint8 or max_value != 255:
        scaled = images * np.float32(255 / max_value)
        np.clip(scaled, 0, 255, out=scaled)
        images = np.rint(scaled, out=scaled).astype(np.uint8)
    if images.ndim == 3:
        images = images[..., None]
    has_channels_first = images.shape[1] in (1, 3) and images.shape[3] > 4
    if has_channels_first:
        images = images.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images)


def _infer_max_value(images: np.ndarray) -> int:
    """Return the maximum pixel value of the array's scale: 1 (also for a binary mask), 255 or 65535."""
    low = float(images.min())
    high = float(images.max())
    if images.dtype.kind == "u" and images.dtype.itemsize == 2 and high > 255:
        return 65535
    if images.dtype == np.uint8:  # uint8 means 0..255, unless the images are binary masks
        is_mask = high == 1 and np.ptp(images.reshape(len(images), -1), axis=1).any()
        return 1 if is_mask else 255

    max_value = 1 if high <= 1 + PIXEL_OVERSHOOT else 255
    if not is_in_pixel_range(low, high, max_value):
        raise RennError(
            "Pixels must lie in 0..255 or 0..1. Undo any normalization: the models include their own. "
            f"Received: min={low:g}, max={high:g}"
        )
    if max_value == 255 and images.dtype.kind == "f":
        peaks = images.max(axis=tuple(range(1, images.ndim)))
        unit_range_count = np.count_nonzero((peaks > 0) & (peaks <= 1 + PIXEL_OVERSHOOT))
        if unit_range_count > len(images) / 100:
            raise RennError(
                f"The pixel range is ambiguous: {unit_range_count} of {len(images)} images lie in 0..1, and "
                f"the others reach {high:g}. {_RESCALE_REMEDY}"
            )
    return max_value
