import pytest

from renn_tf import data
from renn_tf.data.dataset import concatenate_splits
from renn_tf.errors import RennError
from tests.data.readers.test_image_directory import write_image

TRUE_LABELS = {1: "cat", 2: "dog", 3: "cat", 4: "dog", 5: "dog", 6: "cat"}


def format_rows(template, image_ids=TRUE_LABELS):
    return "".join(
        template.format(
            n=n, y=TRUE_LABELS[n], dog=int(TRUE_LABELS[n] == "dog"), cat=int(TRUE_LABELS[n] == "cat")
        )
        + "\n"
        for n in image_ids
    )


VALID_TABLE = "file,label\n" + format_rows("00{n}.png,{y}")


def write_dataset(root, table, directory="images", name="labels.csv"):
    for image_id in TRUE_LABELS:
        write_image(root, f"{directory}/00{image_id}.png", image_id)
    (root / name).write_bytes(table if isinstance(table, bytes) else table.encode())
    return root


def get_labels_by_pixel_value(loaded, *splits):
    images, labels, _ = concatenate_splits(*splits or (loaded.train, loaded.validation, loaded.test)).arrays()
    return {int(x[0, 0, 0]): loaded.class_names[y] for x, y in zip(images, labels, strict=True)}


@pytest.mark.parametrize(
    "table",
    [
        VALID_TABLE,
        VALID_TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_TABLE.replace(",", "\t"),
        VALID_TABLE.partition("\n")[2],
        "sep=;\nPhotos, May;\n;\nTier;Datei\n" + format_rows("{y};00{n}.PNG", reversed(TRUE_LABELS)),
        "file,cat,dog\n-,(0/1),(0/1)\n" + format_rows("00{n}.png,{cat},{dog}"),
        "id,label\n" + format_rows("{n}E+00,{y}"),
        "id,breed\n" + format_rows("{n}.0,{y}"),
        ",path,width,class_id,class_name\n" + format_rows("{n},./images/00{n}.png,8,{dog},{y}"),
        format_rows("C:\\Users\\ana\\set\\images\\00{n}.png, {y}"),
        "filename, cat, dog\n" + format_rows("00{n}.png, {cat}, {dog}"),
        VALID_TABLE.replace("1.png,cat", "1.png,Cat ") + "file,label\n002.png,dog\n",
    ],
    ids=[
        "clean",
        "excel",
        "tabs",
        "bare",
        "european",
        "units",
        "exponent",
        "ids",
        "pandas",
        "windows",
        "one-hot",
        "typed",
    ],
)
def test_load_reads_common_table_formats(table, tmp_path):
    loaded = data.load(write_dataset(tmp_path / "set", table))
    assert get_labels_by_pixel_value(loaded) == TRUE_LABELS
    assert loaded.test.checksum() == data.load(write_dataset(tmp_path / "clean", VALID_TABLE)).test.checksum()


@pytest.mark.parametrize("source", ["", "labels.csv"])
@pytest.mark.parametrize("directory", [".", "a/b"])
def test_load_accepts_directory_or_table_and_logs_unlisted_images(source, directory, tmp_path, caplog):
    write_image(write_dataset(tmp_path, VALID_TABLE, directory), f"{directory}/new.png")
    assert get_labels_by_pixel_value(data.load(tmp_path / source)) == TRUE_LABELS
    assert "1 image(s) with no label" in caplog.text and "new.png" in caplog.text


@pytest.mark.parametrize("name", ["{}.csv", "{}/metadata.csv"])
def test_load_resolves_filenames_per_split_table(name, tmp_path):
    for split, pixel_values in (("train", (1, 2)), ("test", (4, 3))):
        for index, pixel_value in enumerate(pixel_values):
            write_image(tmp_path, f"{split}/{index}.png", pixel_value)
        table = "".join(
            f"{index}.png,{TRUE_LABELS[pixel_value]}\n" for index, pixel_value in enumerate(pixel_values)
        )
        (tmp_path / name.format(split)).write_text(table)
    loaded = data.load(tmp_path)
    assert get_labels_by_pixel_value(loaded, loaded.train) == {1: "cat", 2: "dog"}
    assert get_labels_by_pixel_value(loaded, loaded.test) == {3: "cat", 4: "dog"}


def test_load_skips_unlabeled_and_submission_tables(tmp_path, caplog):
    write_image(write_dataset(tmp_path, VALID_TABLE, "train_images", "train.csv"), "test_images/9.png", 9)
    (tmp_path / "test.csv").write_text("file\n9.png\n")
    (tmp_path / "sample_submission.csv").write_text("file,label\n9.png,cat\n")
    assert get_labels_by_pixel_value(data.load(tmp_path)) == TRUE_LABELS
    assert "test.csv" in caplog.text


def test_load_reads_split_column_with_multi_label_columns(tmp_path):
    table = (
        "file,split,dog,pet\n" + format_rows("00{n}.png,train,{dog},1", range(1, 6)) + "006.png,test,0,1\n"
    )
    loaded = data.load(write_dataset(tmp_path, table))
    images, labels, _ = loaded.test.arrays()
    assert (loaded.class_names, images[:, 0, 0, 0].tolist(), labels.tolist()) == (
        ["dog", "pet"],
        [6],
        [[0, 1]],
    )


def test_load_rejects_table_that_contradicts_class_directories(tmp_path):
    for image_id, label in TRUE_LABELS.items():
        write_image(tmp_path, f"agree/{label}/00{image_id}.png", image_id)
        write_image(tmp_path, f"differ/part_{image_id // 4}/00{image_id}.png", image_id)
    for name in ("agree", "differ"):
        (tmp_path / name / "labels.csv").write_text(VALID_TABLE)
    with pytest.raises(RennError, match="define different classes"):
        data.load(tmp_path / "differ")
    for source in ("agree", "differ/labels.csv"):
        assert get_labels_by_pixel_value(data.load(tmp_path / source)) == TRUE_LABELS


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (VALID_TABLE + "007.png,cat\n", "line 8: there is no image '007.png'"),
        ("id,label\n9,cat\n" + format_rows("{n},{y}"), "line 2: there is no image '9'"),
        (VALID_TABLE + "../outside.png,cat\n", "line 8: there is no image"),
        (VALID_TABLE + "001.png,dog\n", "line 8: .* listed before, with another label"),
        (VALID_TABLE.replace("2.png,dog", "2.png,#N/A"), "line 3: '002.png' has no label"),
        (
            format_rows("00{n}.png,{dog}").replace("3.png,0", "3.png,about 1"),
            "line 3: all other labels are integers",
        ),
        ("file,age\n" + format_rows("00{n}.png,{n}.5"), "line 2: .* integer"),
        ("file,animal,owner\n" + format_rows("00{n}.png,{y},ana"), "label column of .* is ambiguous"),
        (format_rows("00{n}.png"), "no label column"),
        ("person,group\nana,staff\n", "no images in class directories|only the class"),
        (VALID_TABLE.replace("cat", "ç").encode("cp1252"), r"not UTF-8 text: see line 2.*CSV UTF-8"),
        (VALID_TABLE.encode("utf-16"), "not UTF-8"),
        (VALID_TABLE.encode("utf-16-le"), "as UTF-16 does"),
        (
            VALID_TABLE.replace("3.png,cat", "3.png,cat;dog"),
            "line 4: 'cat;dog' could be one class or several",
        ),
        (
            VALID_TABLE.replace("3.png,cat", '3.png,"{""choices"": [""cat""]}"'),
            "line 4: .* has a list for a label",
        ),
    ],
)
def test_load_rejects_invalid_or_ambiguous_table(table, message, tmp_path):
    write_image(tmp_path, "outside.png")
    with pytest.raises(RennError, match=message):
        data.load(write_dataset(tmp_path / "set", table))


def test_load_requires_paths_for_repeated_filenames(tmp_path):
    write_image(write_dataset(tmp_path, VALID_TABLE), "thumbnails/001.png", 99)
    with pytest.raises(RennError, match=r"line 2: '001\.png' could be .*images.* or .*thumbnails"):
        data.load(tmp_path / "labels.csv")
    write_dataset(tmp_path, format_rows("images/00{n}.png,{y}"))
    assert get_labels_by_pixel_value(data.load(tmp_path / "labels.csv")) == TRUE_LABELS


def test_load_rejects_same_filename_from_other_split(tmp_path):
    write_dataset(tmp_path, VALID_TABLE, "train", "train.csv")
    for image_id in TRUE_LABELS:
        write_image(tmp_path, f"test/00{image_id}.png", 100 + image_id)
    assert get_labels_by_pixel_value(data.load(tmp_path)) == TRUE_LABELS
    (tmp_path / "train/004.png").unlink()
    with pytest.raises(RennError, match=r"line 5: the only '004\.png' is .*test.*another split"):
        data.load(tmp_path)
