import gzip
import shutil
import struct

import numpy as np
import pytest

from renn_tf import data
from renn_tf.data.loader import SAMPLE_PATH
from renn_tf.errors import RennError

X = np.random.default_rng(0).integers(0, 256, (60, 6, 8, 3), dtype=np.uint8)
Y = np.arange(60) % 3
NAMES = np.array(["ant", "bee", "cow"])
VALID_ARRAYS = {"x_train": X[:45], "y_train": Y[:45], "x_test": X[45:], "y_test": Y[45:]}


def load_npz(tmp_path, arrays, **options):
    np.savez(tmp_path / "set.npz", **arrays)
    return data.load(tmp_path / "set.npz", **options)


def test_sample_is_small_balanced_and_licensed():
    sample = data.load("sample")
    assert (len(sample.train), len(sample.validation), len(sample.test)) == (5400, 600, 1000)
    assert sample.image_shape == (28, 28, 1) and sample.class_names[9] == "Ankle boot"
    assert np.bincount(sample.test.labels).tolist() == [100] * 10
    assert SAMPLE_PATH.stat().st_size < 5_000_000
    assert "Zalando" in SAMPLE_PATH.with_name("LICENSE.txt").read_text()


@pytest.mark.parametrize(
    ("convert_images", "convert_labels"),
    [
        (lambda x: x, lambda y: y),
        (lambda x: x / 255, lambda y: y.astype(float)),
        (lambda x: x.astype(np.float32), lambda y: y[:, None]),
        (lambda x: x.astype(np.uint16) * 257, lambda y: np.eye(3)[y]),
        (lambda x: x.transpose(0, 3, 1, 2), lambda y: NAMES[y]),
        (lambda x: x.astype(int), lambda y: NAMES[y].astype(bytes)),
        (np.asfortranarray, lambda y: y + 1),
    ],
    ids=["clean", "unit-floats", "column", "one-hot", "channels-first", "bytes", "from-one"],
)
def test_load_npz_accepts_common_array_formats(convert_images, convert_labels, tmp_path):
    arrays = {
        key.capitalize(): (convert_images if key[0] == "x" else convert_labels)(value)
        for key, value in VALID_ARRAYS.items()
    }
    images, actual_labels, private = load_npz(tmp_path, arrays).test.arrays()
    np.testing.assert_array_equal(images, X[45:])
    np.testing.assert_array_equal(actual_labels, Y[45:])
    assert images.dtype == np.uint8 and private is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x_train": np.array([X[0], X[1, :3]], object)}, "could run code"),
        ({"x_train": X[:45] / 127.5 - 1}, "Undo any normalization"),
        ({"x_test": X[45:] / 255}, "different scales"),
        ({"x_test": X[45:, :3]}, "differ in shape"),
        ({"x_train": X[:45].reshape(45, -1), "x_test": X[45:].reshape(15, -1)}, "height, width"),
        ({"y_train": Y[:44]}, "45 images and 44 labels"),
        ({"y_train": Y[:45] / 2}, "integers"),
        ({"y_train": Y[:45] * 0, "y_test": Y[45:] * 0}, "only the class '0'"),
        ({"class_names": NAMES[:2]}, r"must lie in 0\.\.1"),
        ({"class_names": NAMES[[0, 1, 1]]}, "'bee' occurs twice"),
        ({"private_train": Y[:45]}, "its own private labels"),
        ({"y_train": np.array([b"\xe9"] * 45), "y_test": np.array([b"a"] * 15)}, "is not UTF-8"),
        ({"y_train": np.where(Y[:45], "ant", "nan"), "y_test": NAMES[Y[45:]]}, "row 0 .* is 'nan'"),
        ({"x": X}, "both x and x_train"),
    ],
)
def test_load_npz_rejects_invalid_arrays(overrides, message, tmp_path):
    with pytest.raises(RennError, match=message):
        load_npz(tmp_path, VALID_ARRAYS | overrides)


def test_load_rejects_files_that_are_not_datasets(tmp_path):
    with pytest.raises(RennError, match=r"keys=\['scans'\]"):
        load_npz(tmp_path, {"scans": X})
    path = tmp_path / "set.npz"
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(RennError, match="is corrupt"):
        data.load(path)
    with pytest.raises(RennError, match=r"no file or directory 'absent\.npz'"):
        data.load("absent.npz")


def test_load_npz_aligns_multi_hot_and_private_labels_with_images(tmp_path):
    loaded = load_npz(
        tmp_path, {"x": X, "y": np.where(X[:, 0, :4, 0] > 127, 1, -1), "private": X[:, 1, 1, 1] % 5}
    )
    images, labels, private = loaded.train.arrays(limit=20, seed=3)
    assert loaded.multi_label and loaded.train.private_labels.ndim == 1 and len(images) == 20
    np.testing.assert_array_equal(labels, images[:, 0, :4, 0] > 127)
    np.testing.assert_array_equal(private, images[:, 1, 1, 1] % 5)


def make_indexed_images(class_count, images_per_class):
    count = class_count * images_per_class
    images = (np.arange(count) + 0x8000).astype("<u2").view(np.uint8).reshape(count, 1, 2, 1)
    return images, np.repeat(np.arange(class_count), images_per_class)


def get_image_ids(split):
    return set(split.arrays()[0].reshape(-1, 2).view("<u2").ravel() - 0x8000)


def test_from_arrays_samples_stratified_splits_with_paper_fractions():
    loaded = data.from_arrays(*make_indexed_images(40, 10))
    image_ids = [get_image_ids(split) for split in (loaded.train, loaded.validation, loaded.test)]
    assert [len(ids) for ids in image_ids] == [300, 40, 60] and len(set.union(*image_ids)) == 400
    assert set(np.bincount(loaded.test.labels)) == {1, 2} and set(np.bincount(loaded.validation.labels)) == {
        1
    }
    assert get_image_ids(data.from_arrays(*make_indexed_images(40, 10)).test) == image_ids[2]
    assert get_image_ids(data.from_arrays(*make_indexed_images(40, 10), split_seed=1).test) != image_ids[2]


def test_from_arrays_keeps_training_image_in_every_class():
    assert data.from_arrays(*make_indexed_images(3, 2)).train.labels.tolist() == [0, 1, 2]
    with pytest.raises(RennError, match="too few images"):
        data.from_arrays(*make_indexed_images(3, 1))


def test_split_dataset_reshuffles_every_epoch():
    split = data.from_arrays(*make_indexed_images(4, 10)).train
    dataset = split.dataset(8, shuffle=True, seed=1)
    assert len(dataset) == 4 and dataset.element_spec[0].shape.as_list() == [None, 1, 2, 1]
    epochs = [[(int(x[0, 0, 0]), int(y)) for x, y in dataset.unbatch().as_numpy_iterator()] for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert (
        sorted(epochs[0]) == sorted(epochs[1]) == [(row, row // 10) for row in sorted(get_image_ids(split))]
    )


def write_idx(directory, filename_template, compress=lambda file_bytes: file_bytes):
    for prefix, rows in (("train", slice(45)), ("t10k", slice(45, 60))):
        for array_name, array in (("images", X[rows, ..., 0]), ("labels", Y[rows].astype(np.uint8))):
            file_bytes = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            (directory / filename_template.format(prefix, array_name, array.ndim)).write_bytes(
                compress(file_bytes)
            )


@pytest.mark.parametrize(
    ("filename_template", "compress"),
    [("{}-{}-idx{}-ubyte.gz", gzip.compress), ("{}-{}-idx{}-ubyte.gz", bytes), ("{}-{}.IDX{}-ubyte", bytes)],
)
def test_load_reads_plain_and_gzipped_idx(filename_template, compress, tmp_path):
    write_idx(tmp_path, filename_template, compress)
    (tmp_path / "._train-images-idx3-ubyte.gz").write_text("macOS")
    loaded = data.load(tmp_path)
    np.testing.assert_array_equal(loaded.test.arrays()[0], X[45:, ..., :1])
    assert loaded.class_names == ["0", "1", "2"] and loaded.test.labels.tolist() == Y[45:].tolist()


def test_load_reports_truncated_or_missing_idx_file(tmp_path):
    write_idx(tmp_path, "{}-{}-idx{}-ubyte", lambda file_bytes: file_bytes[:-1])
    with pytest.raises(RennError, match="train-images-idx3-ubyte' is not a valid IDX file"):
        data.load(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(RennError, match="t10k-labels"):
        data.load(tmp_path)


def test_from_arrays_clips_unit_range_overshoot(caplog):
    images = X / 255
    images[50, 0, 0] = 1.02, -0.01, 0.2
    expected = X[45:].copy()
    expected[5, 0, 0] = 255, 0, 51
    loaded = data.from_arrays(images[:45], Y[:45], images[45:], Y[45:])
    np.testing.assert_array_equal(loaded.test.arrays()[0], expected)
    assert "span -0.01 to 1.02" in caplog.text


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16, np.int64, np.float16])
def test_from_arrays_scales_binary_mask_to_255(dtype):
    mask = (X > 127).astype(dtype)
    np.testing.assert_array_equal(data.from_arrays(mask, Y, mask, Y).test.arrays()[0], 255 * (X > 127))


@pytest.mark.parametrize(
    "images",
    [
        X / 100,
        X // 64 + 0.0,
        np.concatenate([X[:59] / 255, X[59:]]),
        np.concatenate([X[:5] / 255, X[5:]]),
        X.astype(np.uint16) * 2,
        X.astype(np.uint16) * 16,
        X // 16,
    ],
    ids=["to-2.55", "to-3", "one-outlier", "a-few-unit", "nine-bits", "twelve-bits", "four-bits"],
)
def test_from_arrays_rejects_ambiguous_pixel_range(images):
    with pytest.raises(RennError, match=r"range.* is ambiguous"):
        data.from_arrays(images, Y)


def test_from_arrays_preserves_dim_pixels():
    dim_images = X // 4
    np.testing.assert_array_equal(data.from_arrays(dim_images, Y, dim_images, Y).test.arrays()[0], dim_images)


def test_from_arrays_rejects_single_irregular_one_hot_row(tmp_path):
    rows = np.eye(3)[Y]
    rows[7] = 0
    with pytest.raises(RennError, match="no class, such as row 7"):
        data.from_arrays(X, rows)
    rows[7] = 1
    with pytest.raises(RennError, match=r"such as row 7.*multi_label=True"):
        data.from_arrays(X, rows)
    assert data.from_arrays(X, rows, multi_label=True).multi_label
    assert load_npz(tmp_path, {"x": X, "y": rows, "multi_label": True}).multi_label


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train test_x test_y",
        "trainX trainY testX testY",
        "train_images train_labels test_images test_labels",
        "x y X_testing Y_testing",
        "train_set_x train_set_y val_data val_targets",
    ],
)
def test_load_npz_accepts_key_aliases_and_logs_unused_keys(keys, tmp_path, caplog):
    arrays = dict(zip(keys.split(), VALID_ARRAYS.values(), strict=True))
    images, labels, _ = load_npz(tmp_path, {**arrays, "extra": Y, "labels": NAMES}).test.arrays()
    np.testing.assert_array_equal(images, X[45:])
    np.testing.assert_array_equal(labels, Y[45:])
    assert "['extra', 'labels']" in caplog.text


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_load_rejects_archive_of_image_files(archive_format, tmp_path):
    (tmp_path / "images/cat").mkdir(parents=True)
    (tmp_path / "images/cat/1.jpg").touch()
    with pytest.raises(RennError, match="Extract it and pass the directory"):
        data.load(shutil.make_archive(tmp_path / "images", archive_format, tmp_path / "images"))
