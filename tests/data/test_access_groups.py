import numpy as np
import pytest

from renn_tf import data
from renn_tf.data.access_groups import read_group_table
from renn_tf.errors import RennError

IDENTITIES = ["Ana", "O'Neil, Zoë", "007"]
VALID_TABLE = 'person,group\nAna,staff\n"O\'Neil, Zoë",guest\n007,staff\n'


def make_face_data(**options):
    identities = np.repeat(np.arange(38), 20)
    images = (
        np.stack([identities, np.arange(len(identities)) % 20], axis=1).astype(np.uint8).reshape(-1, 1, 2)
    )
    return data.from_arrays(images, identities, **options)


def get_identity_group_pairs(loaded):
    return {
        pair
        for split in (loaded.train, loaded.test)
        for pair in zip(split.private_labels, split.labels, strict=True)
    }


@pytest.mark.parametrize("count", [2, 4, 8])
def test_random_groups_are_balanced_and_seeded_with_private_identity(count):
    loaded = make_face_data(groups=count)
    pairs = get_identity_group_pairs(loaded)
    sizes = np.bincount([group for _, group in pairs])
    assert len(pairs) == 38 and len(sizes) == loaded.num_classes == count and np.ptp(sizes) <= 1
    assert (
        pairs
        == get_identity_group_pairs(make_face_data(groups=count))
        != get_identity_group_pairs(make_face_data(groups=count, split_seed=1))
    )
    images, _, private = loaded.test.arrays()
    np.testing.assert_array_equal(private, images[:, 0, 0, 0])
    np.testing.assert_array_equal(images, make_face_data().test.arrays()[0])
    assert np.bincount(private).tolist() == [3] * 38 and len(loaded.private_names) == 38


@pytest.mark.parametrize("count", [1, 39])
def test_random_groups_reject_out_of_range_count(count):
    with pytest.raises(RennError, match=r"`groups` must be in \[2, 38\]"):
        make_face_data(groups=count)


def test_group_table_defines_class_names(tmp_path):
    path = tmp_path / "groups.csv"
    path.write_text("".join(f"{identity},{'lab' if identity < 5 else 'hall'}\n" for identity in range(38)))
    loaded = make_face_data(groups=path)
    assert loaded.class_names == ["hall", "lab"]
    np.testing.assert_array_equal(loaded.train.labels, loaded.train.private_labels < 5)


def parse_table(tmp_path, table_text, identities=IDENTITIES):
    path = tmp_path / "groups.csv"
    path.write_bytes(table_text if isinstance(table_text, bytes) else table_text.encode())
    return read_group_table(path, identities)


@pytest.mark.parametrize(
    "content",
    [
        VALID_TABLE,
        VALID_TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        VALID_TABLE.replace("\n", "\r"),
        VALID_TABLE.partition("\n")[2],
        "sep=;\nList, May;;\n;;\nName;Gruppe;\nAna;staff;\n;;\nO'Neil, Zoë;guest;\n7;staff;\nTotal;3;\n",
        "Ana\tstaff\nO’Neil, Zoe\u0308\tguest\n7.0\tstaff\n",
        'Group, Person\nstaff, ANA\u00a0\nguest, "o\'neil,  zoë"\nStaff., 007\nstaff, Ana\nguest, Bo\n',
        ',Name,E-mail,Access_Group\n0,Ana,a@x,staff\n1,"O\'Neil, Zoë","z@x\nz@y",guest\n2,007,,staff\n',
    ],
    ids=["clean", "excel", "old-mac", "no-header", "european", "unicode-text", "typed", "pandas"],
)
def test_read_group_table_accepts_spreadsheet_formats(content, tmp_path):
    assert parse_table(tmp_path, content) == ["staff", "guest", "staff"]


def test_read_group_table_distinguishes_row_numbers_from_numeric_identities(tmp_path):
    identities = ["1", "2", "3"]
    assert parse_table(tmp_path, "No.,Person,Group\n1,3,a\n2,1,b\n3,2,c\n", identities) == ["b", "c", "a"]
    assert parse_table(tmp_path, "1.0,2.0\n2E+00,1\n03,2E+00\n", identities) == ["2", "1", "2"]
    with pytest.raises(RennError, match=r"identity column of .* is ambiguous"):
        parse_table(tmp_path, "No.,Badge,Group\n1,3,a\n2,1,b\n3,2,c\n", identities)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_TABLE.replace("007,staff\n", ""), "no row for 1 of the identities, such as '007'"),
        (VALID_TABLE + "ana,guest\n", "line 5: 'Ana' is in both 'staff' and 'guest'"),
        (VALID_TABLE.replace("Ana,staff", "Ana,"), "line 2: 'Ana' has no group"),
        (VALID_TABLE.replace("Ana,staff", "Ana,#N/A"), "line 2: 'Ana' has no group"),
        (
            VALID_TABLE.replace("group", "room,desk").replace("staff", "staff,4"),
            "group column of .* is ambiguous",
        ),
        (VALID_TABLE.encode("cp1252"), "CSV UTF-8"),
        ("", "such as 'Ana'"),
    ],
)
def test_read_group_table_rejects_invalid_or_ambiguous_table(content, message, tmp_path):
    with pytest.raises(RennError, match=message):
        parse_table(tmp_path, content)
