import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from renn_tf.client import wire
from renn_tf.client.transport.rest import make_request_body
from renn_tf.errors import RennError

MAX_RELATIVE_ERRORS = {"float32": 0, "float16": 2**-11, "int8": 0.5001 / 127}


def test_pack_rows_matches_documented_layout():
    (row,) = wire.pack_rows(np.array([[[254.0, -2.0], [0.0, 100.0]]]), 7, "int8")
    assert row == b"R1\x02\x00" + struct.pack("<fq4b", 2.0, 7, 127, -1, 0, 50)


@pytest.mark.parametrize("payload", wire.PAYLOADS)
def test_pack_rows_scales_each_row_separately(payload):
    magnitudes = np.array([1e-20, 1, 1e30, 0], np.float32)[:, None, None]
    features = np.random.default_rng(0).standard_normal((4, 3, 50), np.float32) * magnitudes
    original = features.copy()
    restored = wire.unpack_rows(wire.pack_rows(features, 7, payload), 7, (3, 50))
    peaks = np.abs(features).max(axis=(1, 2), keepdims=True)
    assert (np.abs(restored - features) <= MAX_RELATIVE_ERRORS[payload] * 1.001 * peaks).all()
    np.testing.assert_array_equal(features, original)


def test_int8_request_is_ten_times_smaller_than_json_numbers():
    features = np.random.default_rng(0).standard_normal((1, 3, 14 * 14 * 32), np.float32)
    json_body = json.dumps({"instances": features.tolist()}, separators=(",", ":"))
    assert len(json_body) >= 10 * len(make_request_body(wire.pack_rows(features, 7, "int8")))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_pack_rows_rejects_non_finite_features(value):
    with pytest.raises(RennError, match="not sent"):
        wire.pack_rows(np.array([[[1.0, value]]]), 7, "int8")


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 39), st.binary(max_size=8), st.integers(0, 40))
def test_unpack_rows_returns_finite_values_or_raises_on_corruption(offset, junk, length):
    (row,) = wire.pack_rows(np.ones((1, 2, 3)), 7)
    corrupted = (row[:offset] + junk + row[offset + len(junk) :])[: 40 - length % 3 * length]
    try:
        features = wire.unpack_rows([corrupted], 7, (2, 3))
    except RennError as error:
        assert "server" in str(error)
    else:
        assert len(corrupted) == len(row)
        assert np.isfinite(features).all()


@pytest.mark.parametrize(
    "name", ["", "..", "a/b", "a:b", 'a"b', "a b", "a\n", "-a", "$(a)", "é", "a" * 64, 5]
)
def test_check_name_rejects_name_that_needs_escaping(name):
    with pytest.raises(RennError, match="`name` must be 1 to 63"):
        wire.check_name(name)


@pytest.mark.parametrize("version", [0, -1, 2**53, True, 1.0, "1/../2"])
def test_check_version_requires_positive_integer(version):
    with pytest.raises(RennError, match="`version` must be an integer"):
        wire.check_version(version)
