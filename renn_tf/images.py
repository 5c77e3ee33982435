"""Decode an image file into a model's input. Training and the client both use this module.

The image is rotated by its EXIF orientation, composited onto white where it is transparent, resized as an
`ImageFit` specifies, and converted to 8-bit sRGB or grayscale.
"""

import functools
import io
import math
import os
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, JpegImagePlugin

from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, ImageFit

# A decoded pixel takes 4 bytes, so a small file can take gigabytes. These limits are checked on the header.
MAX_PIXELS = 8192 * 8192  # a 64 MP image fits
# For a file that may decode at a reduced scale, which must then be within `MAX_PIXELS`. A 200 MP image fits.
MAX_SCALABLE_PIXELS = 4 * MAX_PIXELS
# These decoders hold several copies of the image.
_MAX_PIXELS_BY_FORMAT = {"JPEG2000": MAX_PIXELS // 4, "WEBP": MAX_PIXELS // 2, "AVIF": MAX_PIXELS // 2}
MAX_SIDE = 65_535  # as in JPEG. Resizing takes memory for each row, however narrow

# Pillow's other plugins are excluded: EPS, for example, would execute the file as a program.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "HEIF")
_FORMAT_NAMES = "JPEG, PNG, HEIC, AVIF, WebP, TIFF, PGM, PPM, BMP, GIF or JPEG 2000"
# The transpose that undoes each EXIF orientation.
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The orientations that apply each of these operations to the stored image.
_SWAPS_AXES = (5, 6, 7, 8)
_REVERSES_COLUMNS = (2, 3, 7, 8)
_REVERSES_ROWS = (3, 4, 6, 7)
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_MAX_12_BIT_VALUE = 4095
_STRIP_PIXELS = 2**20  # a decoded image is converted in strips of this size, and never copied in full
_JPEG_START_OF_SCAN = b"\xff\xda"

_OPEN_LOCK = threading.Lock()  # opening a file changes process-wide settings, such as the warning filters
# A small file can decode to a gigabyte, so only one thread at a time decodes an image above this size.
_LARGE_IMAGE_PIXELS = 16_000_000
_LARGE_IMAGE_LOCK = threading.Lock()

type Box = tuple[int, int, int, int]  # left, top, right, bottom
type ImageSource = str | os.PathLike[str] | bytes

PIXEL_OVERSHOOT = 0.1  # the fraction of the maximum value by which resampling may exceed the pixel range


class NotAnImageError(RennError):
    """The file is in none of the supported image formats."""


class UnscaledImageError(RennError):
    """A 16-bit file seems to hold values of 12 bits or fewer, which would be read as nearly black."""


def read_image(
    source: ImageSource, shape: Sequence[int], fit: ImageFit = STRETCH, *, may_be_dark: bool = False
) -> np.ndarray:
    """Decode an image from a path or from bytes, to uint8 of `shape` (height, width, 1 or 3).

    The format is detected from the bytes, never from the file name. For an animation, the first frame is
    read.

    Args:
        fit: Whether the image is stretched or cropped, and the filter that resizes it.
        may_be_dark: Accept a 16-bit image whose values all fit in 12 bits. Otherwise it is rejected, since
            its file does not record whether it is dark, or comes from a sensor with fewer bits.

    Example:
        >>> Image.new("RGB", (640, 480), "white").save("photo.jpg")
        >>> read_image("photo.jpg", (28, 28, 1)).shape
        (28, 28, 1)
    """
    if shape[2] not in (1, 3):
        raise RennError(f"An image file has 1 or 3 channels, and this model takes {shape[2]}. Pass arrays.")
    with open_image(source) as image:
        # A JPEG far larger than needed is decoded at a fraction of its size, in a fraction of the time.
        draft_size = math.ceil(4 * max(shape[:2]) / (fit.crop or 1))
        image.draft(None, (draft_size, draft_size))
        _check_size(image, source, MAX_PIXELS)
        is_large = image.width * image.height > _LARGE_IMAGE_PIXELS
        with _LARGE_IMAGE_LOCK if is_large else nullcontext():
            if has_16_bits(image) and not may_be_dark:
                _check_16_bit_range(image, source)
            image.load()
            if image.format == "PNG":
                _verify_png_checksums(source)
            return _fit_image(image, shape, fit)


def read_image_shape(source: ImageSource) -> tuple[int, int, int]:
    """Return (height, width, 1 or 3) from the header alone, without decoding the pixels."""
    with open_image(source) as image:
        return get_image_shape(image)


def get_image_shape(image: Image.Image) -> tuple[int, int, int]:
    """Return (height, width, 1 or 3) of an open image."""
    is_grayscale = image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")
    return image.height, image.width, 1 if is_grayscale else 3


def has_16_bits(image: ImageFile.ImageFile) -> bool:
    """Return True if an open image, not yet decoded, is stored with 16 bits per value."""
    if image.mode.startswith("I"):
        return _get_grayscale_bit_depth(image) == 16
    # Pillow truncates 16-bit color to 8 bits as it decodes. Only the decoder's arguments show the depth.
    arguments = str(image.tile[0][3]) if image.tile else ""
    return any(marker in arguments for marker in (";16B", ";16L", ";16N", "65535"))


def compute_crop_box(size: tuple[int, int], shape: Sequence[int], crop: float) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) of the region of an upright image that becomes the input.

    The Kotlin and browser clients repeat this arithmetic, in this order and in 64-bit floats.

    Args:
        size: The image's (width, height).
        shape: The input's (height, width, ...).
        crop: The retained fraction of each dimension of the largest box with the input's aspect ratio.

    Example:
        >>> compute_crop_box((640, 480), (224, 224, 3), 0.875)
        (110, 30, 530, 450)
    """
    image_width, image_height = size
    height, width = shape[:2]
    scale = crop * min(image_width / width, image_height / height)
    box_width = max(1, math.floor(width * scale + 0.5))
    box_height = max(1, math.floor(height * scale + 0.5))
    left = (image_width - box_width) // 2
    top = (image_height - box_height) // 2
    return left, top, left + box_width, top + box_height


def resize_pixels(pixels: np.ndarray, shape: Sequence[int], fit: ImageFit = STRETCH) -> np.ndarray:
    """Resize one uint8 array (height, width, channels) to `shape`, as `read_image` would its PNG file.

    Example:
        >>> resize_pixels(np.zeros((480, 640, 3), "uint8"), (28, 28, 1)).shape
        (28, 28, 1)
    """
    channels = pixels.shape[2]
    if channels in (1, 3, 4) and shape[2] in (1, 3):
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels)
        return _fit_image(image, shape, fit)
    if channels != shape[2]:
        raise RennError(f"Images with {channels} channels cannot be converted to {shape[2]} channels.")
    planes = [resize_pixels(pixels[..., [index]], (*shape[:2], 1), fit) for index in range(channels)]
    return np.concatenate(planes, axis=2)


@contextmanager
def open_image(source: ImageSource) -> Iterator[ImageFile.ImageFile]:
    """Open an image lazily. Any error inside the block becomes a `RennError` that names the file."""
    _register_heic()
    name = _format_source(source)
    try:
        # Pillow warns about malformed metadata, which is unused, and about sizes, which are checked below.
        with _OPEN_LOCK, warnings.catch_warnings(action="ignore"):
            image = _open_header(source)
        with image:
            _check_size(image, source, _get_max_pixels(image))
            yield image
    except RennError:
        raise
    except Image.DecompressionBombError:
        raise RennError(f"{name} has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except MemoryError:
        raise RennError(f"{name} is too large for the available memory. Scale it down first.") from None
    except Image.UnidentifiedImageError:
        raise NotAnImageError(f"{name} is damaged, or is not a {_FORMAT_NAMES} image.") from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise RennError(f"{name} cannot be opened: {error.strerror}.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise RennError(f"{name} cannot be read: {reason}. Replace or remove it.") from error


def _open_header(source: ImageSource) -> ImageFile.ImageFile:
    """Open a file lazily. The caller holds `_OPEN_LOCK`, and checks the size."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        return Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        # Pillow's limit is below the size of a 200 MP image, and can only be set for the whole process.
        pillow_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_SCALABLE_PIXELS
        try:
            return Image.open(file, formats=("JPEG", "HEIF"))
        except Image.UnidentifiedImageError:
            raise error from None
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit


def _get_max_pixels(image: ImageFile.ImageFile) -> int:
    if image.format == "HEIF" or _is_single_scan_jpeg(image):  # HEIF scales through an embedded thumbnail
        return MAX_SCALABLE_PIXELS
    return _MAX_PIXELS_BY_FORMAT.get(image.format or "", MAX_PIXELS)


def _is_single_scan_jpeg(image: ImageFile.ImageFile) -> bool:
    """Return True for a newly opened single-scan JPEG. libjpeg buffers any other at full size."""
    if not isinstance(image, JpegImagePlugin.JpegImageFile) or image.info.get("progressive") or not image.fp:
        return False
    # Pillow stops after the first scan's header, which has 8 bytes and 2 for each component in that scan.
    position = image.fp.tell()
    image.fp.seek(max(position - 8 - 2 * image.layers, 0))
    marker = image.fp.read(len(_JPEG_START_OF_SCAN))
    image.fp.seek(position)
    return marker == _JPEG_START_OF_SCAN


def _check_size(image: Image.Image, source: ImageSource, max_pixels: int) -> None:
    if image.width * image.height > max_pixels or max(image.size) > MAX_SIDE:
        raise RennError(
            f"{_format_source(source)} has more than {max_pixels:,} pixels, or {MAX_SIDE:,} on a side. "
            f"Scale it down. Received: size={image.width}x{image.height}, format={image.format}"
        )


def _verify_png_checksums(source: ImageSource) -> None:
    """Check the CRC-32 of the pixel data, which Pillow's decoder skips. `verify` needs its own open file."""
    with open_image(source) as image:
        image.verify()


def _format_source(source: ImageSource) -> str:
    return "The image" if isinstance(source, bytes) else repr(os.fspath(source))


@functools.cache
def _register_heic() -> None:
    from pillow_heif import register_heif_opener

    register_heif_opener()


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation. `ImageOps.exif_transpose` rewrites all tags, and fails on bad ones."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except SyntaxError, struct.error:  # EXIF data that cannot be parsed; the pixels are still valid
        return 1
    return int(orientation) if orientation in _ORIENTATION_TRANSPOSES else 1


def _crop_upright(image: Image.Image, orientation: int, box: Box) -> Image.Image:
    """Return a box of the upright image, without transposing the rest of it."""
    left, top, right, bottom = box
    if orientation in _SWAPS_AXES:
        left, top, right, bottom = top, left, bottom, right
    if orientation in _REVERSES_COLUMNS:
        left, right = image.width - right, image.width - left
    if orientation in _REVERSES_ROWS:
        top, bottom = image.height - bottom, image.height - top
    region = image.crop((left, top, right, bottom))
    return (
        region.transpose(_ORIENTATION_TRANSPOSES[orientation])
        if orientation in _ORIENTATION_TRANSPOSES
        else region
    )


def _split_into_strips(box: Box) -> Iterator[Box]:
    left, top, right, bottom = box
    row_count = max(_STRIP_PIXELS // (right - left), 1)
    for start in range(top, bottom, row_count):
        yield left, start, right, min(start + row_count, bottom)


def _get_grayscale_bit_depth(image: Image.Image) -> int:
    """Return the bit depth of a high-bit-depth grayscale image. Only TIFF can declare fewer than 16."""
    tags = getattr(image, "tag_v2", {})
    return min(tags.get(ExifTags.Base.BitsPerSample, (16,))[0], 16)


def _check_16_bit_range(image: Image.Image, source: ImageSource) -> None:
    max_value = 0
    for box in _split_into_strips((0, 0, *image.size)):
        values = np.asarray(image.crop(box))
        if values.ndim == 3:  # Pillow keeps only the upper 8 bits of 16-bit color
            max_value = max(max_value, 256 * int(values[..., :3].max()) + 255)
        else:
            max_value = max(max_value, int(values.max()))
    if 0 < max_value <= _MAX_12_BIT_VALUE:
        raise UnscaledImageError(
            f"{_format_source(source)} has 16 bits, and no value above {max_value:,} of 65,535, so it "
            "would be read as nearly black. Scale it to its file's range: multiply 10-bit values by 64, "
            "and 12-bit values by 16. Or save it with 8 bits."
        )


def _convert_to_8_bits(image: Image.Image, bit_depth: int) -> Image.Image:
    """Scale high-bit-depth grayscale by its bit depth. Pillow's own conversion clips it to white."""
    if image.mode == "F":
        max_value = 1
    elif image.mode.startswith("I"):
        max_value = 2**bit_depth - 1
    else:
        return image
    values = np.asarray(image)
    if not (values.min() >= 0 and values.max() <= max_value):
        raise ValueError(f"its values are outside 0 to {max_value}")
    grayscale = np.rint(values * np.float32(255 / max_value)).astype(np.uint8)
    if "transparency" in image.info:
        grayscale[values == image.info["transparency"]] = 255
    return Image.fromarray(grayscale)


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Return the image in mode L, RGB or CMYK, with white where it was transparent."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB")


def _fit_image(decoded: Image.Image, shape: Sequence[int], fit: ImageFit) -> np.ndarray:
    """Return the upright, opaque, 8-bit image as an array of `shape`."""
    height, width, channels = shape
    orientation = _read_orientation(decoded)
    size = (decoded.height, decoded.width) if orientation in _SWAPS_AXES else decoded.size
    box = (0, 0, *size) if fit.crop is None else compute_crop_box(size, shape, fit.crop)
    bit_depth = _get_grayscale_bit_depth(decoded) if decoded.mode.startswith("I") else 8
    resample = _FILTERS[fit.interpolation]

    # Each pass rounds, and Pillow may choose their order. The other clients resize horizontally first.
    strips = []
    for strip_box in _split_into_strips(box):
        strip = _remove_transparency(
            _convert_to_8_bits(_crop_upright(decoded, orientation, strip_box), bit_depth)
        )
        strips.append(strip.resize((width, strip.height), resample))
    image = Image.new(strips[0].mode, (width, sum(strip.height for strip in strips)))
    for index, strip in enumerate(strips):
        image.paste(strip, (0, index * strips[0].height))
    image = image.resize((width, height), resample)

    profile = decoded.info.get("icc_profile")
    if profile and image.mode != "L":
        # Like image viewers, ignore a profile that is corrupt or is for another color space.
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return np.array(image.convert("L" if channels == 1 else "RGB")).reshape(height, width, channels)


def is_in_pixel_range(low: float, high: float, max_value: float) -> bool:
    """Return True if values from `low` to `high` fit [0, `max_value`], allowing for `PIXEL_OVERSHOOT`."""
    return low >= -PIXEL_OVERSHOOT * min(max_value, high) and high <= (1 + PIXEL_OVERSHOOT) * max_value
