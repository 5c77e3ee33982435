"""The label formats of annotation tools and public datasets."""

import numpy as np
import pytest
from PIL import Image

from renn_tf import data
from renn_tf.data.dataset import concatenate_splits
from renn_tf.errors import RennError
from tests.data.readers.test_arrays import NAMES, X, Y
from tests.data.readers.test_image_directory import write_class_directories, write_image
from tests.data.readers.test_table import get_labels_by_pixel_value

COUNT = 20
TRUE_LABELS = {image_id: "cat" if image_id % 3 else "dog" for image_id in range(1, COUNT + 1)}
MULTI_HOT_LABELS = {
    image_id: [image_id % 2, int(image_id % 3 == 0), int(image_id % 5 > 0)] for image_id in TRUE_LABELS
}


@pytest.fixture
def load_table(tmp_path):
    """Write the images 1.png to 20.png, and return a function that writes their table and loads it."""
    for image_id in TRUE_LABELS:
        write_image(tmp_path, f"images/{image_id}.png", image_id)

    def load(header, format_row, name="labels.csv", **options):
        lines = [header, *(format_row(image_id) for image_id in TRUE_LABELS)]
        (tmp_path / name).write_text("\n".join(lines))
        return data.load(tmp_path, **options)

    return load


def get_multi_hot_by_pixel_value(loaded):
    images, labels, _ = concatenate_splits(loaded.train, loaded.validation, loaded.test).arrays()
    return dict(zip(images[:, 0, 0, 0].tolist(), labels.tolist(), strict=True))


def format_multi_hot(image_id, delimiter=","):
    return delimiter.join(map(str, MULTI_HOT_LABELS[image_id]))


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/1/0a1b2c3d-{}.png",
        "/data/local-files/?d=set%2Fimages%2F{}.png",
        "https://example.org/images/{}.png?signature=a",
    ],
)
def test_load_ignores_label_studio_task_ids(url, load_table):
    def format_row(image_id):
        task = COUNT + 1 - image_id
        return f"{task},1,{TRUE_LABELS[image_id]},{task},{url.format(image_id)},2.5"

    assert (
        get_labels_by_pixel_value(load_table("annotation_id,annotator,choice,id,image,lead_time", format_row))
        == TRUE_LABELS
    )


@pytest.mark.parametrize(
    ("header", "template", "message"),
    [
        ("id,url,label", "{n},https://example.org/x{n}.jpg,{y}", "possibly by chance.*`file_column`"),
        ("task_id,id,label", "{other},{n},{y}", "'task_id' or 'id'.*`file_column`"),
    ],
)
def test_load_requires_file_column_for_ambiguous_numeric_ids(header, template, message, load_table):
    def format_line(image_id):
        return template.format(n=image_id, other=COUNT + 1 - image_id, y=TRUE_LABELS[image_id])

    with pytest.raises(RennError, match=message):
        load_table(header, format_line)
    assert get_labels_by_pixel_value(load_table(header, format_line, file_column="ID")) == TRUE_LABELS
    with pytest.raises(RennError, match="has no column 'scan'"):
        load_table(header, format_line, file_column="scan")


def test_load_selects_label_column_by_header_or_index(load_table):
    def format_row(image_id):
        return f"{image_id}.png,ana,{TRUE_LABELS[image_id]}"

    with pytest.raises(RennError, match=r"'owner', 'animal'.*`label_column`"):
        load_table("file,owner,animal", format_row)
    assert (
        get_labels_by_pixel_value(load_table("file,owner,animal", format_row, label_column="Animal"))
        == TRUE_LABELS
    )
    assert (
        get_labels_by_pixel_value(load_table("", format_row, file_column="1", label_column="3"))
        == TRUE_LABELS
    )
    for name, message in (
        ("kind", "no column 'kind'. Its columns are 'file', "),
        ("file", "is the file column"),
    ):
        with pytest.raises(RennError, match=message):
            load_table("file,owner,animal", format_row, label_column=name)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("", "line 7: 'b' of '6.png' is ''"), ("2", "line 7: 'b'"), ("-1", "line 7: .*unsure")],
)
def test_load_reports_line_of_non_boolean_cell(cell, message, load_table):
    with pytest.raises(RennError, match=message):
        load_table(
            "file,a,b,c", lambda n: f"6.png,0,{cell},1" if n == 6 else f"{n}.png,{format_multi_hot(n)}"
        )


@pytest.mark.parametrize(
    ("header", "cell"),
    [("Remarks", "checked"), ("partition", "{three}"), ("is_valid", "{two}"), ("target", "{two}")],
)
def test_load_rejects_extra_column_next_to_binary_labels(header, cell, load_table):
    def format_row(image_id):
        return f"{image_id}.png,{format_multi_hot(image_id)}," + cell.format(
            two=image_id % 2, three=image_id % 3
        )

    with pytest.raises(RennError, match=f"'{header}'.*`label_column`"):
        load_table(f"file,a,b,c,{header}", format_row)
    assert (
        get_multi_hot_by_pixel_value(
            load_table(f"file,a,b,c,{header}", format_row, label_column=["a", "b", "c"])
        )
        == MULTI_HOT_LABELS
    )


def test_load_parses_boolean_words_and_floats(load_table):
    def format_row(image_id):
        a, b, c = MULTI_HOT_LABELS[image_id]
        return f"{image_id}.png,{bool(a)},{b}.0,{'Yes' if c else 'No'}"

    assert get_multi_hot_by_pixel_value(load_table("file,a,b,c", format_row)) == MULTI_HOT_LABELS


def test_load_reads_celeba_attribute_list(load_table):
    def format_row(image_id):
        return f"{image_id}.png " + " ".join(f"{2 * flag - 1:2}" for flag in MULTI_HOT_LABELS[image_id])

    loaded = load_table(f"{COUNT}\r\nHat Glasses Smile ", format_row, "list_attr.txt")
    assert (
        loaded.class_names == ["Hat", "Glasses", "Smile"]
        and get_multi_hot_by_pixel_value(loaded) == MULTI_HOT_LABELS
    )


@pytest.mark.parametrize("delimiter", [" ", "\t"])
def test_load_reads_whitespace_delimited_list(delimiter, load_table):
    assert (
        get_labels_by_pixel_value(
            load_table("", lambda n: f"images/{n}.png{delimiter}{TRUE_LABELS[n]}", "all.txt")
        )
        == TRUE_LABELS
    )


def test_load_reads_tiny_imagenet_validation_list(tmp_path):
    write_class_directories(tmp_path / "train", ("cat/images", "dog/images"))
    for image_id in (1, 2, 3):
        write_image(tmp_path, f"val/images/val_{image_id}.png", image_id)
    lines = [f"val_{image_id}.png\t{TRUE_LABELS[image_id]}\t0\t{image_id}\t9\t9\n" for image_id in (1, 2, 3)]
    (tmp_path / "val/val_annotations.txt").write_text("".join(lines))
    (tmp_path / "wnids.txt").write_text("cat\ndog\n")
    loaded = data.load(tmp_path)
    assert get_labels_by_pixel_value(loaded, loaded.test) == {1: "cat", 2: "cat", 3: "dog"}
    write_image(tmp_path, "test/images/test_0.png")
    with pytest.raises(RennError, match="images with no labels, move its split out"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    ("header", "accepted_cells", "rejected_cells"),
    [
        ("label", "{y}", "Unlabeled"),
        ("label", "{y}", "__not_annotated__"),
        ("label,answer", "{y},accept", "cat,reject"),
        ("label,was_cancelled", "{y},False", ",True"),
        ("label,Confidence", "{y},1", "cat,0"),
        ("cat,dog,Unlabeled", "{cat},{dog},0", "0,0,1"),
    ],
)
def test_load_excludes_unlabeled_and_rejected_rows(
    header, accepted_cells, rejected_cells, load_table, caplog
):
    def format_row(image_id):
        is_cat = TRUE_LABELS[image_id] == "cat"
        cells = accepted_cells.format(y=TRUE_LABELS[image_id], cat=int(is_cat), dog=int(not is_cat))
        return f"{image_id}.png,{rejected_cells if image_id > 17 else cells}"

    loaded = load_table(f"file,{header}", format_row)
    assert loaded.class_names == ["cat", "dog"] and "Excluded 3 " in caplog.text
    assert get_labels_by_pixel_value(loaded) == {image_id: TRUE_LABELS[image_id] for image_id in range(1, 18)}


@pytest.mark.parametrize(
    ("directories", "classes"),
    [
        (("cat", "dog", "_unlabeled", "To label"), ["cat", "dog"]),
        (("labelled/cat", "labelled/dog", "unlabelled"), ["cat", "dog"]),
        (("train/cat", "train/dog", "train/Unlabeled", "rejected/cat"), ["cat", "dog"]),
        (("accepted", "rejected", "rework"), ["accepted", "rejected", "rework"]),
        (("glass", "trash", "unknown"), ["glass", "trash", "unknown"]),
    ],
)
def test_load_excludes_directory_of_unlabeled_images(directories, classes, tmp_path):
    write_class_directories(tmp_path, directories)
    loaded = data.load(tmp_path)
    assert loaded.class_names == classes
    assert len(loaded.train) + len(loaded.validation) + len(loaded.test) == 4 * len(classes)


def test_load_excludes_class_directory_images_rejected_by_table(tmp_path):
    write_class_directories(tmp_path)
    (tmp_path / "review.csv").write_text("file,label,status\ncat/1.png,cat,rejected\ndog/1.png,dog,done\n")
    loaded = data.load(tmp_path)
    assert len(loaded.train) + len(loaded.validation) + len(loaded.test) == 7


def test_from_arrays_treats_minus_one_as_ignore_index():
    labels_with_ignored = np.where(np.arange(60) < 6, -1, Y)
    loaded = data.from_arrays(X, labels_with_ignored, X, labels_with_ignored)
    assert loaded.class_names == ["0", "1", "2"]
    np.testing.assert_array_equal(loaded.test.arrays()[0], X[6:])

    named_data = data.from_arrays(
        X, labels_with_ignored + 1, X, labels_with_ignored + 1, class_names=["unlabelled", *NAMES]
    )
    assert named_data.class_names == NAMES.tolist() and named_data.test.labels.tolist() == Y[6:].tolist()
    assert data.from_arrays(X, np.where(Y, 1, -1)).class_names == ["-1", "1"]
    with pytest.raises(RennError, match="-1 could be a class"):
        data.from_arrays(X, Y - 1)


def test_load_accepts_dark_16_bit_frame_but_rejects_12_bit_data(tmp_path):
    def write_images(peaks):
        for index, peak in enumerate(peaks):
            (directory := tmp_path / ("cat", "dog")[index % 2]).mkdir(exist_ok=True)
            Image.fromarray(np.full((4, 4), peak - index, np.uint16)).save(directory / f"{index}.png")

    write_images([2570] + [60000] * 9)
    loaded = data.load(tmp_path)
    assert concatenate_splits(loaded.train, loaded.validation, loaded.test).arrays()[0].min() == 10
    write_images([4000] * 10)
    with pytest.raises(RennError, match=r"0\.png' has 16 bits, and no value above 4,000"):
        data.load(tmp_path)
