import io
import shutil

import numpy as np
import pytest
from PIL import Image

from renn_tf import data
from renn_tf.errors import RennError
from tests.data.readers.test_arrays import get_image_ids, make_indexed_images
from tests.data.readers.test_image_directory import write_class_directories, write_image


def make_noise_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8))


def get_image_set(split):
    return {image.tobytes() for image in split.arrays()[0]}


def copy_with_comment(path, copy_path):
    file_bytes = path.read_bytes()
    copy_path.write_bytes(file_bytes[:2] + b"\xff\xfe\x00\x06note" + file_bytes[2:])


@pytest.mark.parametrize(
    ("suffix", "copy_suffix", "copy"),
    [
        ("jpg", "jpg", shutil.copy),
        ("jpg", "jpg", copy_with_comment),
        ("png", "bmp", lambda path, copy: Image.open(io.BytesIO(path.read_bytes())).save(copy)),
    ],
    ids=["same-bytes", "other-metadata", "other-format"],
)
def test_random_split_keeps_duplicates_together(suffix, copy_suffix, copy, tmp_path):
    for index in range(40):
        directory = tmp_path / ("cat", "dog")[index % 2]
        directory.mkdir(exist_ok=True)
        make_noise_image(index).save(directory / f"{index}.{suffix}")
        copy(directory / f"{index}.{suffix}", directory / f"{index} - Copy.{copy_suffix}")
    loaded = data.load(tmp_path)
    splits = (loaded.train, loaded.validation, loaded.test)
    assert [len(split) for split in splits] == [60, 8, 12]
    assert sum(len(get_image_set(split)) for split in splits) == 40
    assert np.bincount(loaded.test.labels).tolist() == [6, 6]


@pytest.mark.parametrize("seed", range(10))
def test_random_split_keeps_training_image_in_every_class_with_duplicates(seed):
    rng = np.random.default_rng(seed)
    images, _ = make_indexed_images(6, 5)
    indices = rng.integers(0, 30, 60)
    labels = np.where(rng.random(60) < 0.9, indices // 5, 0)
    loaded = data.from_arrays(images[indices], labels, split_seed=seed)
    image_ids = [get_image_ids(split) for split in (loaded.train, loaded.validation, loaded.test)]
    assert sum(map(len, image_ids)) == len(set(indices))
    assert len(set(loaded.train.labels)) == loaded.num_classes


def test_load_warns_about_duplicates_across_splits_and_labels(tmp_path, caplog):
    write_class_directories(tmp_path / "train")
    write_image(tmp_path, "test/dog/new.png")
    shutil.copy(tmp_path / "train/cat/2.png", tmp_path / "test/dog/seen.png")
    assert len(data.load(tmp_path).test) == 2
    leak_warning, label_warning = caplog.messages
    assert "1 image(s) have a duplicate in another split of the source" in leak_warning
    assert "1 image(s) have a duplicate with a different label" in label_warning
    assert all("seen.png" in message and "cat/2.png" in message for message in caplog.messages)


def test_from_arrays_rejects_classes_of_single_repeated_image():
    images, labels = make_indexed_images(2, 1)
    with pytest.raises(RennError, match="at least 2 distinct images"):
        data.from_arrays(images.repeat(20, axis=0), labels.repeat(20))
