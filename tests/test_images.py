import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from renn_tf.errors import RennError
from renn_tf.facts import ImageFit
from renn_tf.images import compute_crop_box, read_image, read_image_shape, resize_pixels

COLOR_SHAPE, GRAYSCALE_SHAPE = (24, 32, 3), (24, 32, 1)
ROWS, COLUMNS = np.mgrid[:24, :32]
SCENE = np.stack([ROWS * 9 + 20, COLUMNS * 7 + 10, 200 - ROWS * 3 - COLUMNS * 2], axis=-1).astype(np.uint8)
RAMP = SCENE[..., 1]
# How a camera stores the scene under each EXIF orientation.
SCENE_BY_ORIENTATION = {
    2: SCENE[:, ::-1],
    3: SCENE[::-1, ::-1],
    4: SCENE[::-1],
    5: SCENE.swapaxes(0, 1),
    6: np.rot90(SCENE),
    7: SCENE[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(SCENE, -1),
}


def encode_image(image, image_format, **options):
    pillow_heif.register_heif_opener()
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return buffer.getvalue()


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(int) - expected.reshape(actual.shape)).mean()


@pytest.mark.parametrize("image_format", ["PNG", "BMP", "TIFF", "PPM", "JPEG2000"])
def test_read_image_decodes_lossless_format_exactly(image_format):
    image = read_image(encode_image(SCENE, image_format), COLOR_SHAPE)
    assert image.dtype == np.uint8
    np.testing.assert_array_equal(image, SCENE)


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "HEIF", "AVIF", "GIF"])
def test_read_image_detects_format_regardless_of_extension(image_format, tmp_path):
    path = tmp_path / "Фото été.PNG"
    path.write_bytes(encode_image(SCENE, image_format, quality=95))
    assert compute_mean_error(read_image(path, COLOR_SHAPE), SCENE) < 4


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
@pytest.mark.parametrize("orientation", SCENE_BY_ORIENTATION)
def test_read_image_applies_exif_orientation_once(image_format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert (
        compute_mean_error(
            read_image(
                encode_image(SCENE_BY_ORIENTATION[orientation], image_format, exif=exif.tobytes()),
                COLOR_SHAPE,
            ),
            SCENE,
        )
        < 5
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_read_image_ignores_corrupt_exif(image_format):
    assert (
        compute_mean_error(
            read_image(encode_image(SCENE, image_format, exif=b"Exif\0\0garbage!", quality=95), COLOR_SHAPE),
            SCENE,
        )
        < 4
    )


@pytest.mark.parametrize(
    "file_bytes",
    [
        encode_image(RAMP.astype(np.uint16) * 257, "PNG"),
        encode_image(RAMP.astype(np.uint16) * 257, "TIFF"),
        encode_image((RAMP.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        encode_image(RAMP.astype(np.float32) / 255, "TIFF"),
        b"P5 32 24 1023\n" + np.rint(RAMP / 255 * 1023).astype(">u2").tobytes(),
        b"P2\n# a comment\n32 24\n255\n" + " ".join(map(str, RAMP.ravel())).encode(),
    ],
    ids=["png16", "tiff16", "tiff16-big-endian", "tiff-float", "pgm10", "pgm-text"],
)
def test_read_image_scales_grayscale_by_bit_depth(file_bytes):
    np.testing.assert_array_equal(read_image(file_bytes, GRAYSCALE_SHAPE)[..., 0], RAMP)
    assert read_image_shape(file_bytes) == GRAYSCALE_SHAPE


def encode_16_bit_color_png(values):
    def make_chunk(chunk_type, payload):
        checksum = zlib.crc32(chunk_type + payload)
        return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", checksum)

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = make_chunk(b"IHDR", struct.pack(">IIBBBBB", 32, 24, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + make_chunk(b"IDAT", zlib.compress(rows)) + make_chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "file_bytes",
    [
        encode_image(RAMP.astype(np.uint16) * 4, "PNG"),
        encode_image(RAMP.astype(np.uint16) * 16, "TIFF"),
        b"P5 32 24 65535\n" + RAMP.astype(">u2").tobytes(),
        encode_16_bit_color_png(SCENE.astype(np.uint16) * 16),
    ],
    ids=["png-10-bit", "tiff-12-bit", "pgm-8-bit", "color-12-bit"],
)
def test_read_image_rejects_unscaled_16_bit_file(file_bytes):
    with pytest.raises(RennError, match="multiply 10-bit values by 64"):
        read_image(file_bytes, GRAYSCALE_SHAPE)


def test_read_image_accepts_full_range_16_bit_color():
    np.testing.assert_array_equal(
        read_image(encode_16_bit_color_png(SCENE.astype(np.uint16) * 257), COLOR_SHAPE), SCENE
    )


@pytest.mark.parametrize(
    ("size", "shape", "crop", "box"),
    [
        ((640, 480), (224, 224), 0.875, (110, 30, 530, 450)),
        ((375, 500), (224, 224), 0.95, (9, 72, 365, 428)),
        ((100, 100), (10, 20), 1.0, (0, 25, 100, 75)),
        ((1, 9), (8, 8), 0.3, (0, 4, 1, 5)),
    ],
)
def test_compute_crop_box_returns_centered_integer_box(size, shape, crop, box):
    assert compute_crop_box(size, shape, crop) == box


def test_read_image_crops_upright_image_with_requested_filter():
    exif = Image.Exif()
    exif[0x0112] = 6
    fit = ImageFit(crop=0.5, interpolation="bicubic")
    expected = Image.fromarray(SCENE[6:18, 10:22]).resize((5, 5), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(
        read_image(encode_image(SCENE_BY_ORIENTATION[6], "PNG", exif=exif), (5, 5, 3), fit), expected
    )
    np.testing.assert_array_equal(resize_pixels(SCENE, (5, 5, 3), fit), expected)


def test_read_image_rejects_floats_outside_unit_range():
    with pytest.raises(RennError, match="outside 0 to 1"):
        read_image(encode_image(RAMP.astype(np.float32), "TIFF"), GRAYSCALE_SHAPE)


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_read_image_converts_cmyk(image_format):
    assert (
        compute_mean_error(
            read_image(encode_image(Image.fromarray(SCENE).convert("CMYK"), image_format), COLOR_SHAPE), SCENE
        )
        < 4
    )


def test_read_image_applies_color_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    assert (
        compute_mean_error(
            read_image(encode_image(SCENE[..., ::-1], "PNG", icc_profile=swapped), COLOR_SHAPE), SCENE
        )
        < 1
    )


def test_read_image_ignores_corrupt_color_profile():
    assert (
        compute_mean_error(read_image(encode_image(SCENE, "PNG", icc_profile=b"junk"), COLOR_SHAPE), SCENE)
        == 0
    )


def make_palette_image():
    image = Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    image.putpalette([200, 0, 0, 40, 40, 40])
    return image


@pytest.mark.parametrize(
    "file_bytes",
    [
        encode_image(np.array([[[200, 0, 0, 0], [40, 40, 40, 255]]], np.uint8), "PNG"),
        encode_image(np.array([[[9, 0], [40, 255]]], np.uint8), "PNG"),
        encode_image(make_palette_image(), "PNG", transparency=0),
        encode_image(make_palette_image(), "GIF", transparency=0),
        encode_image(np.array([[9, 40 * 257]], np.uint16), "PNG", transparency=9),
    ],
    ids=["rgba", "gray-alpha", "palette", "gif", "png16"],
)
def test_read_image_makes_transparent_pixels_white(file_bytes):
    assert read_image(file_bytes, (1, 2, 3)).tolist() == [[[255] * 3, [40] * 3]]


def test_read_image_stretches_large_image_without_cropping():
    large_image = Image.fromarray(SCENE).resize((900, 1600), Image.Resampling.BILINEAR)
    assert compute_mean_error(read_image(encode_image(large_image, "JPEG"), COLOR_SHAPE), SCENE) < 2


@pytest.mark.parametrize("shape", [(10, 50, 3), (7, 7, 1)])
def test_resize_pixels_matches_read_image(shape):
    np.testing.assert_array_equal(resize_pixels(SCENE, shape), read_image(encode_image(SCENE, "PNG"), shape))


def test_resize_pixels_resizes_horizontally_first():
    tall = np.random.default_rng(0).integers(0, 256, (640, 200, 3), np.uint8)
    narrowed = resize_pixels(tall, (640, 28, 3))
    np.testing.assert_array_equal(resize_pixels(tall, (28, 28, 3)), resize_pixels(narrowed, (28, 28, 3)))


def test_resize_pixels_supports_any_channel_count():
    bands = np.concatenate([SCENE, SCENE], axis=2)
    np.testing.assert_array_equal(resize_pixels(bands, (8, 8, 6))[..., 3:], resize_pixels(SCENE, (8, 8, 3)))
    with pytest.raises(RennError, match="6 channels"):
        resize_pixels(bands, (8, 8, 3))


@pytest.mark.parametrize(
    "file_bytes",
    [
        b"",
        b"<html>Not found</html>",
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n",
        *(encode_image(SCENE, image_format)[:-40] for image_format in ("JPEG", "PNG", "WEBP", "HEIF", "PPM")),
        None,
    ],
    ids=["empty", "html", "eps", "jpeg", "png", "webp", "heic", "ppm", "missing"],
)
def test_read_image_names_invalid_file_in_printable_error(file_bytes, tmp_path):
    path = tmp_path / "bad\x1b[2J.jpg"
    if file_bytes is not None:
        path.write_bytes(file_bytes)
    with pytest.raises(RennError, match=r"bad\\x1b\[2J\.jpg") as error:
        read_image(path, COLOR_SHAPE)
    assert str(error.value).isprintable()


@pytest.mark.parametrize("side", [8193, 10_900, 60_000])
@pytest.mark.filterwarnings("error")
def test_read_image_rejects_pixel_count_in_header(side):
    file_bytes = encode_image(RAMP, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + file_bytes[24:29]
    with pytest.raises(RennError, match="more than 67,108,864 pixels"):
        read_image(
            file_bytes[:12] + header + struct.pack(">I", zlib.crc32(header)) + file_bytes[33:],
            GRAYSCALE_SHAPE,
        )


def make_jpeg_header(width, height, **options):
    """Return a small JPEG whose frame header declares another size."""
    declared_size = struct.pack(">BHH", 8, height, width)
    return encode_image(SCENE, "JPEG", **options).replace(struct.pack(">BHH", 8, 24, 32), declared_size)


def test_read_image_decodes_200_megapixel_jpeg():
    pillow_limit = Image.MAX_IMAGE_PIXELS
    file_bytes = encode_image(Image.new("L", (16_320, 12_240), 77), "JPEG")
    assert compute_mean_error(read_image(file_bytes, GRAYSCALE_SHAPE), np.full(GRAYSCALE_SHAPE, 77)) < 1
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("file_bytes", "shape"),
    [
        (make_jpeg_header(20_000, 20_000), COLOR_SHAPE),
        (make_jpeg_header(12_000, 9000, progressive=True), COLOR_SHAPE),
        # The first scan holds one component of three.
        (
            make_jpeg_header(12_000, 9000).replace(
                b"\xff\xda\0\x0c\3\1\0\2\x11\3\x11", b"\xff\xda\0\x08\1\1\0"
            ),
            COLOR_SHAPE,
        ),
        (make_jpeg_header(12_000, 9000), (4096, 4096, 3)),
    ],
    ids=["baseline", "progressive", "multi_scan", "full_scale"],
)
def test_read_image_rejects_jpeg_that_needs_too_much_memory(file_bytes, shape):
    with pytest.raises(RennError, match=r"has more than [0-9,]+ pixels.*format=JPEG"):
        read_image(file_bytes, shape)


@pytest.mark.parametrize("orientation", SCENE_BY_ORIENTATION)
def test_read_image_strips_match_single_pass(orientation, monkeypatch):
    monkeypatch.setattr("renn_tf.images._STRIP_PIXELS", 100)
    exif = Image.Exif()
    exif[0x0112] = orientation
    cropped = Image.fromarray(SCENE).crop(compute_crop_box((32, 24), (5, 5), 0.7))
    expected = cropped.resize((5, 17), Image.Resampling.BILINEAR).resize((5, 5), Image.Resampling.BILINEAR)
    actual = read_image(
        encode_image(SCENE_BY_ORIENTATION[orientation], "PNG", exif=exif), (5, 5, 3), ImageFit(crop=0.7)
    )
    np.testing.assert_array_equal(actual, expected)


def test_read_image_rejects_png_with_wrong_checksum():
    original, altered = (encode_image(pixels, "PNG", compress_level=0) for pixels in (SCENE, 255 - SCENE))
    trailer_size = 16  # the CRC-32 of the last IDAT chunk, and the IEND chunk
    with pytest.raises(RennError, match="checksum"):
        read_image(altered[:-trailer_size] + original[-trailer_size:], COLOR_SHAPE)
