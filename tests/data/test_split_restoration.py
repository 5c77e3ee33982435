"""A model is never tested on its training images."""

from types import SimpleNamespace

import numpy as np
import pytest

from renn_tf import data
from renn_tf.cli.options import data as data_options
from renn_tf.data.class_mapping import match_model
from renn_tf.errors import RennError
from renn_tf.facts import STRETCH, ImageFit
from tests.data.readers.test_arrays import X, Y
from tests.data.readers.test_image_directory import write_class_directories, write_image


def make_model_stub(loaded, fit=STRETCH):
    return SimpleNamespace(
        image_shape=loaded.image_shape,
        num_classes=loaded.num_classes,
        class_names=loaded.class_names,
        multi_label=False,
        image_fit=fit,
        data_origin=loaded.origin(),
    )


def test_split_seed_defaults_to_model_seed_and_rejects_other_values(tmp_path):
    write_class_directories(tmp_path, count=10)
    training_data = data.load(tmp_path, split_seed=5)
    model = make_model_stub(training_data)
    assert (
        data_options.load_data_for_model(model, str(tmp_path)).test.checksum()
        == training_data.test.checksum()
    )
    with pytest.raises(RennError, match="Load the data with `split_seed=5`"):
        match_model(data.load(tmp_path), model)


def test_match_model_ignores_seed_without_random_splits(tmp_path):
    for split in ("train", "val", "test"):
        write_class_directories(tmp_path, (f"{split}/cat", f"{split}/dog"))
    assert len(match_model(data.load(tmp_path), make_model_stub(data.load(tmp_path, split_seed=5))).test) == 8


def test_match_model_without_hashes_rejects_grown_directory_and_accepts_moved(tmp_path):
    write_class_directories(tmp_path / "images", count=10)
    model = make_model_stub(data.load(tmp_path / "images"))
    del model.data_origin["split_hashes"]
    (tmp_path / "moved").mkdir()
    moved = (tmp_path / "images").rename(tmp_path / "moved/images")
    assert len(match_model(data.load(moved, (4, 4)), model).test) == 3
    write_image(moved, "cat/00.png")
    with pytest.raises(RennError, match="have changed since the model was trained"):
        match_model(data.load(moved), model)


def test_match_model_applies_model_image_fit_to_files(tmp_path):
    write_class_directories(tmp_path)
    fit = ImageFit(crop=0.5)
    stretched, cropped = data.load(tmp_path, (4, 4)), data.load(tmp_path, (4, 4), fit=fit)
    matched = match_model(stretched, make_model_stub(stretched, fit))
    np.testing.assert_array_equal(matched.test.arrays()[0], cropped.test.arrays()[0])
    assert (matched.test.arrays()[0] != stretched.test.arrays()[0]).any()


def test_match_model_rejects_arrays_resized_with_other_fit():
    fit = ImageFit(crop=0.5)
    resized, native = data.from_arrays(X, Y, image_shape=(4, 4)), data.from_arrays(X, Y)
    with pytest.raises(RennError, match=r"fit=model\.image_fit"):
        match_model(resized, make_model_stub(resized, fit))
    assert match_model(native, make_model_stub(native, fit)).test.checksum() == native.test.checksum()


@pytest.mark.parametrize("option", ["file_column", "label_column", "data_dir", "manual_dir"])
def test_load_rejects_inapplicable_option(option, tmp_path):
    write_class_directories(tmp_path)
    for source in (tmp_path, "sample"):
        with pytest.raises(RennError, match=f"`{option}`"):
            data.load(source, **{option: "x"})
