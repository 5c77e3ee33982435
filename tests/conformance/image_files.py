"""The image files that the conformance table names."""

import io
import struct
import zlib

import numpy as np
from PIL import ExifTags, Image


def _make_noise(height, width, channels, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def _make_blocks(height, width, channels=3):
    """Return 8 x 8 blocks, which survive both resizing and JPEG compression."""
    return _make_noise(height // 8, width // 8, channels).repeat(8, axis=0).repeat(8, axis=1)


def _encode_image(pixels, image_format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


def _make_rotated_jpeg():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return _encode_image(_make_blocks(32, 48), "JPEG", exif=exif, quality=100, subsampling=0)


def _make_transparent_png():
    pixels = _make_blocks(24, 24, 4)
    pixels[..., 3] = np.where(pixels[..., 3] < 128, 0, 255)
    return _encode_image(pixels)


def _make_blank_png(size):
    """Return a valid square 1-bit PNG, without allocating its pixels as Pillow would."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", size, size, 1, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(bytes(size * (1 + (size + 7) // 8)), level=1),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


IMAGE_FILES = {
    "noise": _encode_image(_make_noise(12, 12, 3)),
    "other_noise": _encode_image(_make_noise(12, 12, 3, seed=1)),
    "noise_as_bmp": _encode_image(_make_noise(12, 12, 3), "BMP"),
    "noise_with_alpha": _encode_image(
        np.pad(_make_noise(12, 12, 3), [(0, 0), (0, 0), (0, 1)], constant_values=255)
    ),
    **{f"noise_{seed}": _encode_image(_make_noise(12, 12, 3, seed)) for seed in range(2, 11)},
    "black": _encode_image(np.zeros((12, 12, 3), np.uint8)),
    "wide": _encode_image(_make_blocks(40, 72)),
    "tall": _encode_image(_make_blocks(72, 40)),
    "tiny": _encode_image(_make_noise(3, 5, 3)),
    "grayscale": _encode_image(_make_blocks(24, 24)[..., 0]),
    "transparent": _make_transparent_png(),
    "exif_rotated": _make_rotated_jpeg(),
    "119_megapixels": _make_blank_png(10_900),
    "text": b"This is not an image.",
    "empty": b"",
}
