"""No change to a dataset moves a model's training images into its test split."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from renn_tf import RennError, data, zoo
from renn_tf.cli.options import data as data_options
from renn_tf.data.class_mapping import match_model
from renn_tf.data.provenance import get_public_provenance
from tests.cli.helpers import run_cli
from tests.data.readers.test_image_directory import write_class_directories, write_image
from tests.data.test_duplicates import get_image_set
from tests.data.test_split_restoration import make_model_stub


@pytest.fixture
def training_data(tmp_path):
    """The data in `images`, with a copy in `renamed`."""
    write_class_directories(tmp_path / "images", count=20)
    shutil.copytree(tmp_path / "images", tmp_path / "renamed")
    return data.load(tmp_path / "images")


def make_bundle_stub(loaded):
    manifest = make_model_stub(loaded)
    manifest.data_origin = get_public_provenance(loaded.origin())
    return manifest


def make_stored_model_stub(loaded):
    model = make_model_stub(loaded)
    del model.data_origin["split_hashes"]
    return model


@pytest.mark.parametrize(
    "change_directory",
    [
        lambda path: write_image(path, "cat/00.png"),
        lambda path: (path / "cat/0.png").unlink(),
        lambda path: (path / "cat/0.png").rename(path / "dog/relabeled.png"),
    ],
    ids=["added", "removed", "relabeled"],
)
def test_match_model_restores_split_of_renamed_data(change_directory, training_data, tmp_path):
    change_directory(tmp_path / "renamed")
    changed = data.load(tmp_path / "renamed")
    assert get_image_set(changed.test) & get_image_set(training_data.train)
    restored = match_model(changed, make_model_stub(training_data))
    assert not get_image_set(restored.test) & (
        get_image_set(training_data.train) | get_image_set(training_data.validation)
    )
    assert get_image_set(training_data.test) & set().union(
        *map(get_image_set, changed.splits)
    ) <= get_image_set(restored.test)
    assert sum(map(len, restored.splits)) == sum(map(len, changed.splits))


def test_match_model_keeps_labels_of_moved_images(training_data, tmp_path):
    write_image(tmp_path / "renamed", "cat/00.png", 0)
    model = make_model_stub(data.load(tmp_path / "images", groups=2))
    for split in match_model(data.load(tmp_path / "renamed", groups=2), model).splits:
        images, _, private_labels = split.arrays()
        np.testing.assert_array_equal(images[:, 0, 0, 0], 50 * private_labels)


def test_match_model_rejects_edited_images(training_data, tmp_path):
    for index in range(20):
        write_image(tmp_path / "renamed", f"cat/{index}.png", 1)
    with pytest.raises(RennError, match="could be edited versions"):
        match_model(data.load(tmp_path / "renamed"), make_model_stub(training_data))


def test_match_model_accepts_disjoint_data(training_data, tmp_path):
    write_class_directories(tmp_path / "new", count=20, size=(9, 6))
    new_data = data.load(tmp_path / "new")
    assert match_model(new_data, make_model_stub(training_data)).test.checksum() == new_data.test.checksum()


@pytest.mark.parametrize("make_stub", [make_bundle_stub, make_stored_model_stub])
def test_load_for_without_hashes_rejects_changed_test_split(make_stub, training_data, tmp_path):
    model, source = make_stub(training_data), str(tmp_path / "renamed")
    assert data_options.load_data_for_model(model, source).test.checksum() == training_data.test.checksum()
    write_image(tmp_path / "renamed", "cat/00.png")
    with pytest.raises(RennError, match="may contain training images"):
        data_options.load_data_for_model(model, source)
    assert sum(map(len, data_options.load_data_for_model(model, source, uses_test_split=False).splits)) == 41


def test_match_model_rejects_restored_split_for_bundle(training_data, tmp_path):
    write_image(tmp_path / "renamed", "cat/00.png")
    changed = data.load(tmp_path / "renamed")
    fine_tuning_data = match_model(changed, make_model_stub(training_data))
    with pytest.raises(RennError, match="may contain training images"):
        match_model(changed, make_bundle_stub(fine_tuning_data))


@pytest.mark.parametrize(
    ("make_stub", "expected_count"),
    [(make_model_stub, 1), (make_bundle_stub, 1), (make_stored_model_stub, 2)],
)
def test_match_model_removes_training_duplicate_from_own_test_split(make_stub, expected_count, tmp_path):
    write_class_directories(tmp_path / "train")
    write_image(tmp_path, "test/cat/new.png")
    shutil.copy(tmp_path / "train/cat/2.png", tmp_path / "test/cat/seen.png")
    loaded = data.load(tmp_path)
    assert len(match_model(loaded, make_stub(loaded)).test) == expected_count


def test_public_provenance_omits_hashes(training_data):
    assert training_data.origin()["split_hashes"]["train"] not in json.dumps(
        get_public_provenance(training_data.origin())
    )


@pytest.fixture
def data_with_backup(tmp_path):
    """The data that `images` gave while a backup file still counted as an image."""
    write_class_directories(tmp_path / "images", count=10)
    write_image(tmp_path, "images/cat/0.png.bak", 7)
    return data.load(tmp_path / "images").load_with_backups()


def test_match_model_keeps_split_of_stored_model_with_backup(data_with_backup, tmp_path):
    restored = match_model(data.load(tmp_path / "images"), make_stored_model_stub(data_with_backup))
    assert list(map(get_image_set, restored.splits)) == list(map(get_image_set, data_with_backup.splits))


def test_match_model_omits_backup_for_further_training(data_with_backup, tmp_path):
    model = make_stored_model_stub(data_with_backup)
    restored = match_model(data.load(tmp_path / "images"), model, uses_test_split=False)
    assert sum(map(len, restored.splits)) == 20
    for split, stored_split in zip(restored.splits, data_with_backup.splits, strict=True):
        assert get_image_set(split) <= get_image_set(stored_split)


def test_train_resumes_stored_run_with_exclusion_label_and_backup(tmp_path, eager, monkeypatch):
    write_class_directories(tmp_path / "images", ("cat", "dog", "skipped"), count=10, size=(8, 8))
    write_image(tmp_path, "images/cat/0.png.bak", size=(8, 8))
    command = ["train", "lenet", "--method", "plain", "--width", 0.03]
    command += ["--data", tmp_path / "images", "--out", tmp_path / "run"]
    stored_data = data.load(tmp_path / "images", exclude_classes="skipped").load_with_backups()
    with monkeypatch.context() as patch:
        legacy_data = replace(stored_data.without_hashes(), excluded_classes=())
        patch.setattr(data, "load", lambda *arguments, **options: legacy_data)
        run_cli(*command, "--epochs", 1)
    run_cli(*command, "--epochs", 2)
    assert len(json.loads((tmp_path / "run/history.json").read_text())) == 2


def test_train_with_new_class_inherits_split_and_decisions(tmp_path, eager):
    write_class_directories(tmp_path / "images", ("cat", "dog", "skipped"), count=10, size=(8, 8))
    options = ["--method", "plain", "--epochs", 1, "--data", tmp_path / "images"]
    run_cli(
        "train", "lenet", *options, "--width", 0.03, "--out", tmp_path / "first", "--exclude-class", "skipped"
    )
    seen_images = get_image_set(data.load(tmp_path / "images", exclude_classes="skipped").train)

    write_class_directories(tmp_path / "images", ("ant",), count=10, size=(8, 8))
    assert get_image_set(data.load(tmp_path / "images", exclude_classes="skipped").test) & seen_images
    run_cli("train", tmp_path / "first/model.keras", *options, "--out", tmp_path / "second")
    reloaded = data_options.load_data_for_model(
        zoo.load(tmp_path / "second/model.keras"), str(tmp_path / "images")
    )
    assert reloaded.class_names == ["ant", "cat", "dog"]
    assert len(reloaded.test) >= 3 and not get_image_set(reloaded.test) & seen_images
