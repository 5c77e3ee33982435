"""A name that could be a class or an exclusion label is never decided silently."""

import numpy as np
import pytest

from renn_tf import RennError, data
from renn_tf.cli.options import data as data_options
from renn_tf.data.provenance import get_public_provenance
from tests.data.readers.test_arrays import X, Y
from tests.data.readers.test_image_directory import write_class_directories, write_image
from tests.data.test_split_restoration import make_model_stub

STATUSES = ["cancelled", "paid", "pending"]


def count_images(loaded):
    return sum(map(len, loaded.splits))


def write_table(directory, header, format_cells):
    for index in range(12):
        write_image(directory, f"images/{index}.png")
    rows = [f"{index}.png,{format_cells(index % 3)}" for index in range(12)]
    (directory / "labels.csv").write_text("\n".join([header, *rows]))
    return directory


def write_npz(directory, **arrays):
    np.savez(directory / "images.npz", x=X[:12], **arrays)
    return directory / "images.npz"


def write_directories(directory):
    write_class_directories(directory, STATUSES)
    return directory


SOURCES = {
    "directories": write_directories,
    "cells": lambda path: write_table(path, "file,label", STATUSES.__getitem__),
    "one_hot_columns": lambda path: write_table(
        path, "file,cancelled,paid,pending", ["1,0,0", "0,1,0", "0,0,1"].__getitem__
    ),
    "status_column": lambda path: write_table(
        path, "file,label,status", lambda label: f"{STATUSES[label]},{STATUSES[label]}"
    ),
    "string_array": lambda path: write_npz(path, y=STATUSES * 4),
    "class_names": lambda path: write_npz(path, y=[0, 1, 2] * 4, class_names=STATUSES),
}


@pytest.fixture(params=SOURCES)
def source(request, tmp_path):
    return SOURCES[request.param](tmp_path)


def test_load_rejects_undecided_name(source):
    with pytest.raises(RennError, match=r"'cancelled' could be .*`include_classes`.*`exclude_classes`"):
        data.load(source)


def test_load_keeps_included_class(source):
    loaded = data.load(source, include_classes=["cancelled"])
    assert (loaded.class_names, count_images(loaded)) == (STATUSES, 12)


def test_load_drops_excluded_class(source):
    loaded = data.load(source, exclude_classes=["Cancelled"])
    assert (loaded.class_names, count_images(loaded)) == (STATUSES[1:], 8)


@pytest.mark.parametrize("parameter", ["include_classes", "exclude_classes"])
def test_load_for_reuses_recorded_decision(parameter, source):
    training_data = data.load(source, **{parameter: "cancelled"})
    reloaded = data_options.load_data_for_model(make_model_stub(training_data), str(source))
    assert reloaded.test.checksum() == training_data.test.checksum()


def test_load_for_excludes_undecided_names_for_model_without_decisions(source):
    training_data = data.load(source, exclude_classes="cancelled")
    model = make_model_stub(training_data)
    for key in ("excluded_classes", "split_hashes"):
        del model.data_origin[key]
    assert (
        data_options.load_data_for_model(model, str(source)).test.checksum() == training_data.test.checksum()
    )


@pytest.mark.parametrize(
    ("directories", "ambiguous_name", "expected_classes"),
    [
        (("glass", "paper", "unsorted"), "unsorted", ["glass", "paper", "unsorted"]),
        (("no_label", "ok", "torn"), "no_label", ["no_label", "ok", "torn"]),
        (("mislabeled", "ok", "unlabeled"), "unlabeled", ["mislabeled", "ok", "unlabeled"]),
        (("bad", "good", "skipped"), "skipped", ["bad", "good", "skipped"]),
        (("cancelled", "paid/2023", "paid/2024"), "cancelled", ["cancelled", "paid"]),
        (("bus", "car", "train/diesel", "train/steam"), "bus", ["bus", "car", "train"]),
    ],
)
def test_load_requires_decision_on_directory(directories, ambiguous_name, expected_classes, tmp_path):
    write_class_directories(tmp_path, directories)
    with pytest.raises(RennError, match=f"{ambiguous_name!r} could be a class"):
        data.load(tmp_path)
    assert data.load(tmp_path, include_classes=ambiguous_name).class_names == expected_classes


@pytest.mark.parametrize(
    ("options", "expected_classes"),
    [
        ({"include_classes": "-1"}, ["-1", "0", "1"]),
        ({"exclude_classes": "-1"}, ["0", "1"]),
        ({"include_classes": "-1", "exclude_classes": "1"}, ["-1", "0"]),
    ],
)
def test_from_arrays_selects_numeric_labels(options, expected_classes):
    assert data.from_arrays(X, Y - 1, **options).class_names == expected_classes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude_classes": ["dgo"]}, r"exclude_classes=\['dgo'\]"),
        ({"include_classes": ["cat"]}, "included already"),
        ({"include_classes": ["cat"], "exclude_classes": ["cat"]}, "must not share"),
    ],
)
def test_load_rejects_ineffective_selection(options, message, tmp_path):
    write_class_directories(tmp_path)
    with pytest.raises(RennError, match=message):
        data.load(tmp_path, **options)


def test_public_provenance_omits_names_of_excluded_identities(tmp_path):
    write_class_directories(tmp_path, ("ana", "bo", "cy", "rejected"))
    origin = data.load(tmp_path, groups=2, exclude_classes=["ana", "rejected"]).origin()
    assert get_public_provenance(origin)["excluded_classes"] == ["rejected"]


@pytest.mark.parametrize("filename", ["3.pgm.bad", "a.JPG.bak", "a.png~", "a.jpg_original", "a.bak"])
def test_load_skips_backup_file(filename, tmp_path):
    write_class_directories(tmp_path)
    write_image(tmp_path, f"cat/{filename}")
    assert count_images(data.load(tmp_path)) == 8


@pytest.mark.parametrize("filename", ["subject01.happy", "a.jpg.rf.0a1b.jpg", "a.jpg?width=64", "bad"])
def test_load_reads_image_with_unusual_name(filename, tmp_path):
    write_class_directories(tmp_path)
    write_image(tmp_path, f"cat/{filename}")
    assert count_images(data.load(tmp_path)) == 9
