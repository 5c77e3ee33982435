import pytest

from renn_tf import RennError
from renn_tf.zoo.class_names import read_class_names


def parse_file(tmp_path, file_text):
    path = tmp_path / "labels, final.txt"
    path.write_bytes(file_text if isinstance(file_text, bytes) else file_text.encode())
    return read_class_names(str(path))


@pytest.mark.parametrize(
    "content",
    [
        "snowy owl\ncat\n7 Up\n",
        "snowy owl \r\ncat\r\n\r\n7 Up".encode("utf-8-sig"),
        "0 snowy owl\n1 cat\n2 7 Up\n",
        "0  snowy owl\n1\tcat\n2  7 Up\n",
        "2: 7 Up\n0: snowy owl\n1:cat\n",
        "0,snowy owl\n1,cat\n2,7 Up\n",
        "00. snowy owl\n01) cat\n02 - 7 Up\n",
    ],
)
def test_read_class_names_accepts_plain_and_indexed_lines(content, tmp_path):
    assert parse_file(tmp_path, content) == ["snowy owl", "cat", "7 Up"]


@pytest.mark.parametrize("names", [["20 km/h", "30 km/h"], ["0", "1"], ["0.5 l", "1.5 l"], ["0-9", "10-19"]])
def test_read_class_names_keeps_numbers_within_names(names, tmp_path):
    assert parse_file(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 owl\n2 cat\n", "from 1 to 2, which do not index its 2 classes from 0"),
        ("0 person\n1 bicycle\n3 motorcycle\n", "from 0 to 3"),
        ("0 owl\n1 cat\ndog\n", "'dog' does not"),
        ("é\nç\n".encode("cp1252"), "not UTF-8"),
        ("\n", "no class names"),
    ],
)
def test_read_class_names_rejects_invalid_file(content, message, tmp_path):
    with pytest.raises(RennError, match=message):
        parse_file(tmp_path, content)


def test_read_class_names_parses_comma_separated_list():
    names = [f"class {index}" for index in range(100)]
    assert read_class_names(", ".join(names)) == names


def test_read_class_names_rejects_missing_file():
    with pytest.raises(RennError, match="there is no file 'absent'"):
        read_class_names("absent")
