"""A stored file that fails its checksum is rejected, and never read with corrupt contents."""

import gzip
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from renn_tf import RennError, data, zoo
from renn_tf.training.checkpoint import Checkpoint
from renn_tf.training.settings import Settings
from renn_tf.zoo import backbones
from renn_tf.zoo.loading import PRESET_DIRECTORY
from tests.data.readers.test_image_directory import write_class_directories

IMAGES = np.random.default_rng(0).integers(0, 256, (90, 32, 32), np.uint8)
LABELS = np.arange(90, dtype=np.uint8) % 2


def replace_bytes(path, old, new):
    file_bytes = path.read_bytes()
    assert old in file_bytes
    path.write_bytes(file_bytes.replace(old, new, 1))


@pytest.mark.parametrize(
    "load_model",
    [zoo.load, backbones.load, lambda path: backbones.load("MobileNet", weights=str(path))],
    ids=["model", "source", "weights"],
)
def test_load_rejects_corrupt_keras_file(load_model, tmp_path):
    path = tmp_path / "model.keras"
    preset_path = PRESET_DIRECTORY / "lenet_fashion_mnist.keras"
    with zipfile.ZipFile(preset_path) as preset, zipfile.ZipFile(path, "w") as uncompressed:
        for name in preset.namelist():
            uncompressed.writestr(name, preset.read(name))
    file_bytes = bytearray(path.read_bytes())
    file_bytes[len(file_bytes) // 2] ^= 1
    path.write_bytes(file_bytes)
    with pytest.raises(RennError, match=r"'model\.weights\.h5' fails its CRC-32"):
        load_model(path)


def test_load_rejects_npz_with_corrupt_shape(tmp_path):
    path = tmp_path / "images.npz"
    np.savez(path, x=IMAGES, y=LABELS)
    replace_bytes(path, b"(90, 32, 32)", b"(90, 32, 12)")
    with pytest.raises(RennError, match=r"'x\.npy' fails its CRC-32"):
        data.load(path)


def test_checkpoint_rejects_corrupt_dtype(tmp_path):
    path = tmp_path / "checkpoint.npz"
    Checkpoint(Settings({}, {}, {}, {}), [], [IMAGES.astype(np.float32)]).write(path)
    replace_bytes(path, b"<f4", b"<f2")
    with pytest.raises(RennError, match="is damaged"):
        Checkpoint.parse(path.read_bytes(), path)


def test_load_rejects_corrupt_gzip_file(tmp_path):
    for name, array in (("train-images-idx3-ubyte.gz", IMAGES), ("train-labels-idx1-ubyte.gz", LABELS)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (tmp_path / name).write_bytes(gzip.compress(header + array.tobytes(), compresslevel=0))
    replace_bytes(tmp_path / name, b"\0\1\0\1", b"\1\1\1\1")
    with pytest.raises(RennError, match="CRC check failed"):
        data.load(tmp_path)


def test_load_rejects_png_with_failed_checksum(tmp_path):
    write_class_directories(tmp_path)
    path = tmp_path / "cat/corrupt.png"
    Image.fromarray(IMAGES[0]).save(path)
    file_bytes = path.read_bytes()
    chunk = file_bytes[file_bytes.index(b"IDAT") : file_bytes.index(b"IEND") - 8]
    replace_bytes(path, zlib.crc32(chunk).to_bytes(4), bytes(4))
    with pytest.raises(RennError, match=r"corrupt\.png.*checksum"):
        data.load(tmp_path)
