import json
import shutil

import pytest

from renn_tf import RennError
from renn_tf.client.manifest import Manifest
from tests.export.bundles import copy_bundle, export_untrained


@pytest.fixture
def bundle(tmp_path):
    return copy_bundle(export_untrained(), tmp_path)


def edit_fields(bundle, **changes):
    path = bundle / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_load_checks_only_requested_files(bundle):
    (bundle / "device").rename(bundle / "moved")
    assert Manifest.load(bundle, check="server").saved_model.is_dir()
    with pytest.raises(RennError, match=r"decoder\.tflite is missing"):
        Manifest.load(bundle)
    (bundle / "moved").rename(bundle / "device")
    shutil.rmtree(bundle / "server")
    assert Manifest.load(bundle).d == 3
    with pytest.raises(RennError, match="is missing"):
        Manifest.load(bundle, check="server")


@pytest.mark.parametrize(
    ("pattern", "target"), [("*/encoder.tflite", "device"), ("**/saved_model.pb", "server")]
)
def test_load_detects_flipped_bit(bundle, pattern, target):
    file = next(bundle.glob(pattern))
    file_bytes = bytearray(file.read_bytes())
    file_bytes[len(file_bytes) // 2] ^= 1
    file.write_bytes(file_bytes)
    with pytest.raises(RennError, match=f"{file.name} is damaged"):
        Manifest.load(bundle, check=target)


def test_load_detects_file_from_other_export(bundle):
    shutil.copy(export_untrained("renn", "float16").path / "device/encoder.tflite", bundle / "device")
    with pytest.raises(RennError, match="comes from another export"):
        Manifest.load(bundle)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 4}, "Upgrade renn-tf"),
        ({"format_version": None}, "not a bundle's manifest"),
        ({"name": "../../etc"}, "is damaged: .*name"),
        ({"version": "1"}, "is damaged: Expected `int`, got `str`.*version"),
        ({"d": True}, r"is damaged: Expected `int`, got `bool`.*\.d`"),
        ({"shapes": {"image": [1]}}, "shapes lack the image"),
        ({"files": {"device/../../outside": "0"}}, "is damaged: .*files"),
        ({"files": {"/absolute": "0"}}, "is damaged: .*files"),
        ({"files": {}}, "does not list device/decoder.tflite"),
        ({"rounds": 2}, "disagree"),
        ({"servers": 2}, "disagree"),
        ({"servers": 0}, "disagree"),
        ({"encoding": "shares"}, "encoding and servers disagree"),
        ({"encoding": "words"}, "is damaged: .*encoding"),
        ({"fingerprints": []}, "rounds and fingerprints disagree"),
        ({"fingerprints": ["not hex"]}, "is damaged: .*fingerprints"),
        ({"guarantee": {"bits": 1}}, "is damaged: .*proof"),
        ({"image_fit": {"crop": 2}}, "is damaged: `crop` must be"),
        ({"familiarity": {"file": "device/other", "limit": 0, "kept": 0.9}}, "does not run"),
        ({"d": 4}, "disagree"),
        ({"class_names": ["one"]}, "disagree"),
        ({"feature_shape": [5]}, "disagree"),
    ],
    ids=str,
)
def test_load_rejects_invalid_field(bundle, changes, message):
    edit_fields(bundle, **changes)
    with pytest.raises(RennError, match=message):
        Manifest.load(bundle)


@pytest.mark.parametrize(
    "file_bytes", [b"", b'{"format_version": 1', b"\xff\x00\xfe", b"[" * 100000], ids=len
)
def test_load_rejects_invalid_json(bundle, file_bytes):
    (bundle / "manifest.json").write_bytes(file_bytes)
    with pytest.raises(RennError, match="not valid JSON"):
        Manifest.load(bundle)


def test_load_ignores_unknown_fields_and_byte_order_mark(bundle):
    original = Manifest.load(bundle)
    edit_fields(bundle, added_later=1, root="/elsewhere")
    path = bundle / "manifest.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert Manifest.load(bundle) == original


@pytest.mark.parametrize(("name", "shape"), [("image", [1, 40_000, 40_000, 3]), ("entropy", [1, 2**40])])
def test_load_rejects_oversized_shape_before_allocation(bundle, name, shape):
    edit_fields(bundle, shapes=Manifest.load(bundle).shapes | {name: shape})
    with pytest.raises(RennError, match="exceeds the limits of 16,777,216 pixels"):
        Manifest.load(bundle, check=None)


def test_load_rejects_path_that_is_not_bundle(bundle):
    with pytest.raises(RennError, match="There is no bundle at"):
        Manifest.load(bundle / "nowhere")
    for path in (bundle / "device", bundle / "manifest.json"):
        with pytest.raises(RennError, match="is not a bundle"):
            Manifest.load(path)
