import logging
import os
import tracemalloc
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from renn_tf import data
from renn_tf.cli.options import data as data_options
from renn_tf.errors import RennError
from renn_tf.images import read_image


def write_image(root, name, pixel_value=100, size=(8, 6), mode="RGB", image_format="PNG"):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.new("L", size, pixel_value)
    # The last row is unique to each file, since duplicate images are kept in one split.
    for column, value in enumerate(zlib.crc32(name.encode()).to_bytes(4, "big")):
        image.putpixel((column, size[1] - 1), value)
    image.convert(mode).save(path, image_format)
    return path


def write_class_directories(root, classes=("cat", "dog"), count=4, **options):
    for class_index, name in enumerate(classes):
        for index in range(count):
            write_image(root, f"{name}/{index}.png", 50 * class_index, **options)


def get_labeled_pixel_values(split):
    images, labels, _ = split.arrays()
    return sorted(zip(labels.tolist(), images[:, 0, 0, 0].tolist(), strict=True))


def test_load_skips_and_counts_unrelated_files(tmp_path, caplog):
    decomposed = unicodedata.normalize("NFD", "é10")
    write_image(tmp_path, "é2/A.JPG", 10)
    write_image(tmp_path, "é2/holiday/no extension", 10, image_format="TIFF")
    write_image(tmp_path, f"{decomposed}/猫.png", 20, size=(30, 5), image_format="BMP")
    write_image(tmp_path, f"{decomposed}/b.pgm", 20, mode="L", image_format="PPM")
    write_image(tmp_path, ".ipynb_checkpoints/a.png")
    write_image(tmp_path, "__MACOSX/é2/a.png")
    for filename in ("README.txt", "é2/._A.JPG", "é2/Thumbs.db", "é2/A.MOV"):
        (tmp_path / filename).write_text("not an image")
    os.symlink(tmp_path, tmp_path / "é2/up")
    (tmp_path / "empty").mkdir()
    with caplog.at_level(logging.INFO, "renn_tf"):
        loaded = data.load(tmp_path)
    assert loaded.class_names == ["é2", "é10"] and loaded.image_shape == (64, 64, 3)
    assert (
        get_labeled_pixel_values(loaded.train) == get_labeled_pixel_values(loaded.test) == [(0, 10), (1, 20)]
    )
    assert "Skipped 7 hidden or unrelated" in caplog.text
    assert "no images, and so are not classes: ['empty']" in caplog.text


def test_load_keeps_small_grayscale_shape_by_default(tmp_path):
    write_class_directories(tmp_path, mode="L")
    assert data.load(tmp_path).image_shape == (6, 8, 1)
    assert data.load(tmp_path, (4, 4)).image_shape == (4, 4, 1)
    assert data.load(tmp_path, (4, 5, 3)).test.arrays()[0].shape == (2, 4, 5, 3)


@pytest.mark.parametrize(("prefix", "held_out"), [("", "test"), ("", "Val"), ("unzipped/", "Testing")])
def test_load_keeps_source_split_that_lacks_class(prefix, held_out, tmp_path):
    write_class_directories(tmp_path / f"{prefix}Train", count=10)
    write_image(tmp_path, f"{prefix}{held_out}/dog/x.png", 222)
    loaded = data.load(tmp_path)
    assert get_labeled_pixel_values(loaded.test) == [(1, 222)]
    assert get_labeled_pixel_values(loaded.validation) == [(0, 0), (1, 50)] and len(loaded.train) == 18


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("training_set", None, "test_set"),
        ("train_dataset", "validation_dataset", "test_dataset"),
        ("train", None, "eval"),
        ("train", "val", "eval"),
        ("train/train", None, "test/test"),
        ("seg_train/seg_train", None, "seg_test/seg_test"),
        ("TrainData/images", "DevSet/images", "test2017/images"),
    ],
)
def test_load_infers_split_from_directory_name(train, validation, test, tmp_path):
    write_class_directories(tmp_path / train, count=10)
    write_image(tmp_path, f"{test}/dog/x.png", 222)
    if validation:
        write_image(tmp_path, f"{validation}/cat/x.png", 111)
    loaded = data.load(tmp_path)
    assert loaded.class_names == ["cat", "dog"] and get_labeled_pixel_values(loaded.test) == [(1, 222)]
    assert get_labeled_pixel_values(loaded.validation) == ([(0, 111)] if validation else [(0, 0), (1, 50)])


def test_load_logs_and_excludes_sibling_of_splits(tmp_path, caplog):
    write_class_directories(tmp_path / "training_set")
    write_image(tmp_path, "single_prediction/a.png")
    assert data.load(tmp_path).class_names == ["cat", "dog"]
    assert "single_prediction" in caplog.text


@pytest.mark.parametrize(
    "directories",
    [
        ("car", "train"),
        ("invalid", "valid"),
        ("dev", "live", "test"),
        ("bullet_train", "freight_train"),
        ("kitchen", "test_tube", "train_station/platform"),
        ("cat/images", "dog/images"),
    ],
)
def test_load_accepts_class_with_split_keyword_or_subdirectories(directories, tmp_path):
    write_class_directories(tmp_path, directories)
    assert data.load(tmp_path).class_names == [directory.partition("/")[0] for directory in directories]


@pytest.mark.parametrize("output_directory", ["run", "runs/first", "cat/run"])
@pytest.mark.parametrize(
    "marker_file", ["checkpoint.npz", "audit.json", "device/encoder.tflite", "device/model.tflite"]
)
def test_load_skips_output_directory_inside_data(output_directory, marker_file, tmp_path, caplog):
    write_class_directories(tmp_path)
    before = data.load(tmp_path)
    write_image(tmp_path, f"{output_directory}/curves.png")
    (tmp_path / output_directory / marker_file).parent.mkdir(exist_ok=True)
    (tmp_path / output_directory / marker_file).touch()
    after = data.load(tmp_path)
    assert (repr(after), after.train.checksum()) == (repr(before), before.train.checksum())
    assert "not classes" not in caplog.text


def test_cli_load_logs_class_names_with_escaped_control_characters(tmp_path, caplog):
    write_class_directories(tmp_path / "pets\x1b[2J", ("cat", "\x1b[31mdog"))
    with caplog.at_level(logging.INFO, "renn_tf"):
        data_options.load_data(str(tmp_path / "pets\x1b[2J"), None, None, None, None, None)
    assert r"Classes: '\x1b[31mdog', 'cat'" in caplog.messages
    assert all(message.isprintable() for message in caplog.messages)


def test_split_arrays_match_client_decoding_with_and_without_cache(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (90, 70, 3), dtype=np.uint8)
    write_class_directories(tmp_path / "train")
    Image.fromarray(noise).save(path := write_image(tmp_path, "test/cat/a.jpg"))
    split = data.load(tmp_path, (8, 8, 3)).test
    for _ in range(2):
        np.testing.assert_array_equal(split.arrays()[0][0], read_image(path, (8, 8, 3)))


def test_load_reports_corrupt_image(tmp_path):
    write_class_directories(tmp_path / "train")
    path = write_image(tmp_path, "test/cat/cut.bmp", image_format="BMP")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(RennError, match=r"cut\.bmp"):
        data.load(tmp_path).test.check()
    path.write_bytes(b"")
    with pytest.raises(RennError, match=r"cut\.bmp"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "no images in class directories"),
        (["cat/a.png", "cat/b.png"], "only the class 'cat'"),
        (["train/a.png", "test/b.png"], "needs a train directory"),
        (["train/cat/a.png", "test/Dog/b.png"], "no training images of the class 'Dog'"),
        (["training_set/a.png", "test_set/b.png", "more/c.png"], "needs a train directory"),
        (["train/cat/a.png", "train/dog/a.png", "test/b.png"], "test' has no class directories"),
        (["train/train/a.png", "test/test/b.png"], "test' has no class directories"),
        (["train/cat/a.png", "train/dog/a.png", "extra/cat/b.png"], "extra' contains the same classes"),
        (["pets_train/cat/a.png", "pets_train/dog/a.png", "more/a.png"], "training split or a class"),
        (["train/cat/a.png", "train_masks/cat/a.png"], "name the same split"),
        (
            ["a/cat/1.png", "a/dog/1.png", "b/cat/1.png", "b/dog/1.png"],
            "'a', 'b' contain the same subdirectories",
        ),
        (["cat/train/1.png", "cat/test/1.png", "dog/train/1.png"], "contain the same subdirectories"),
        (["cat/1.png", "dog/1.png", "copy/cat/1.png", "copy/dog/1.png"], "same classes as its parent"),
    ],
)
def test_load_rejects_invalid_layout(files, message, tmp_path):
    for name in files:
        write_image(tmp_path, name)
    with pytest.raises(RennError, match=message):
        data.load(tmp_path)


def test_load_memory_is_nearly_independent_of_image_count(tmp_path):
    def measure_peak_memory(count):
        write_class_directories(tmp_path / str(count), count=count)
        tracemalloc.start()
        try:
            split = data.load(tmp_path / str(count), (192, 192, 3)).train
            split.check()
            assert sum(len(images) for images, _ in split.batches(32)) == len(split)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(450) < 1.3 * measure_peak_memory(45)


def test_split_checksum_depends_on_content_but_not_location(tmp_path):
    write_class_directories(tmp_path / "a/train", count=20)
    write_class_directories(tmp_path / "a/val")
    write_class_directories(tmp_path / "a/test")
    before = data.load(tmp_path / "a").train.checksum()
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert data.load(moved).train.checksum() == before
    write_image(moved, "train/dog/17.png", 51)
    assert data.load(moved).train.checksum() != before

    images, labels, _ = data.load(moved).train.arrays()
    before = data.from_arrays(images, labels, images, labels).test.checksum()
    images[-1, -1, -1, -1] += 1
    assert data.from_arrays(images, labels, images, labels).test.checksum() != before
