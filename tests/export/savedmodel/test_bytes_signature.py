import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from renn_tf.client import receipts, wire
from renn_tf.client.wire import Status
from renn_tf.export.savedmodel.bytes_signature import ServedRound, process_rows
from tests.server_helpers import get_tiny_bundle, strip_receipts


def pack_features(features, payload="float32"):
    return wire.pack_rows(features, get_tiny_bundle().manifest.version, payload)


def unpack_replies(rows, size):
    return wire.unpack_rows(strip_receipts(rows), get_tiny_bundle().manifest.version, (3, size))


def test_bytes_signature_replies_in_payload_of_each_row():
    tiny = get_tiny_bundle()
    rows = [
        pack_features(tiny.make_features(1, seed), payload)[0] for seed, payload in enumerate(wire.PAYLOADS)
    ]
    replies = tiny.processor.exchange(rows)
    exact = tiny.processor(wire.unpack_rows(rows, tiny.manifest.version, (3, tiny.manifest.feature_size)))
    for reply, payload, result, error in zip(replies, wire.PAYLOADS, exact, (1e-5, 6e-4, 4e-3), strict=True):
        assert len(reply) == wire.get_row_size(12, payload) + receipts.RECEIPT.size
        np.testing.assert_allclose(
            unpack_replies([reply], 4)[0], result, rtol=0, atol=error * np.abs(result).max()
        )


@pytest.mark.parametrize(
    ("corrupt", "status"),
    [
        (lambda row: b"", Status.MALFORMED),
        (lambda row: row[:9], Status.MALFORMED),
        (lambda row: row[:16], Status.MALFORMED),
        (lambda row: row[:-1], Status.MALFORMED),
        (lambda row: row + b"\0", Status.MALFORMED),
        (lambda row: row + row[16:], Status.MALFORMED),
        (lambda row: b"R2" + row[2:], Status.MALFORMED),
        (lambda row: row[:2] + b"\x01" + row[3:], Status.MALFORMED),
        (lambda row: row[:2] + b"\xff" + row[3 : 16 + (len(row) - 16) // 4], Status.MALFORMED),
        (lambda row: row[:8] + struct.pack("<q", 7) + row[16:], Status.OTHER_VERSION),
        (lambda row: row[:8] + struct.pack("<q", 7) + row[16:99], Status.OTHER_VERSION),
        (lambda row: row[:-4] + struct.pack("<f", np.nan), Status.NOT_FINITE),
        (lambda row: row[:4] + struct.pack("<f", np.inf) + row[8:], Status.NOT_FINITE),
        (lambda row: row[:16] + struct.pack("<f", 3e38) * ((len(row) - 16) // 4), Status.NOT_FINITE),
    ],
)
def test_bytes_signature_isolates_invalid_row(corrupt, status):
    tiny = get_tiny_bundle()
    first, middle, last = pack_features(tiny.make_features(3))
    computed = [first, middle, last] if status == Status.NOT_FINITE else [first, last]
    clean = tiny.processor.exchange(computed)  # the last bit of a sum can depend on the size of the batch
    replies = tiny.processor.exchange([first, corrupt(middle), last])
    receipt_size = receipts.RECEIPT.size if status == Status.NOT_FINITE else 0
    assert (len(replies[1]), replies[1][3]) == (16 + receipt_size, status)
    assert replies[::2] == [clean[0], clean[-1]]


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 40), st.binary(max_size=20), st.none() | st.integers(0, 300))
def test_bytes_signature_never_fails_batch(offset, junk, length):
    tiny = get_tiny_bundle()
    valid_row, second_row = pack_features(tiny.make_features(2), "int8")
    malformed_row = (second_row[:offset] + junk + second_row[offset + len(junk) :])[:length]
    assert (
        tiny.processor.exchange([malformed_row, valid_row])[1]
        == tiny.processor.exchange([second_row, valid_row])[1]
    )


@pytest.mark.parametrize("neighbor", [0, 1e6, np.nan])
def test_signatures_keep_rows_independent(neighbor):
    tiny = get_tiny_bundle()
    features = tiny.make_features(4)
    expected = tiny.processor(features[:1])
    features[1:] *= neighbor
    np.testing.assert_allclose(tiny.processor(features)[:1], expected, atol=1e-5 * np.abs(expected).max())
    rows = pack_features(np.nan_to_num(features), "int8")
    batched, single = (unpack_replies(tiny.processor.exchange(batch)[:1], 4) for batch in (rows, rows[:1]))
    np.testing.assert_allclose(batched, single, rtol=1e-4)


def test_process_rows_skips_processor_for_malformed_rows():
    batch_sizes, valid_rows = [], wire.pack_rows(np.ones((2, 3, 5)), 1)

    def process(features):
        batch_sizes.append(len(features))
        return features, tf.zeros(8, tf.uint8)

    served_round = ServedRound(process, (3, 5), (3, 5), index=0, version=1, encoding="numbers")
    rows = [b""] * 30 + [valid_rows[0], valid_rows[1][:16], valid_rows[1]]
    assert strip_receipts(process_rows(tf.constant(rows), served_round).numpy()[[30, 32]]) == valid_rows
    process_rows(tf.constant([b""] * 32), served_round)
    assert batch_sizes == [2, 0]
    assert {row[3] for row in get_tiny_bundle().processor.exchange([b""] * 32)} == {Status.MALFORMED}


def test_bytes_signature_accepts_empty_batch():
    assert get_tiny_bundle().processor.exchange([]) == []


@pytest.mark.slow
def test_bytes_signature_handles_only_invalid_rows_under_onednn():
    """TF Serving turns oneDNN on automatically on a CPU with AVX-512."""
    script = (
        "import sys; from renn_tf.client.local_processor import LocalProcessor;"
        "print([row[3] for row in LocalProcessor(sys.argv[1]).exchange([b'', b'junk'])])"
    )
    command = [sys.executable, "-c", script, get_tiny_bundle(multi_label=True).bundle]
    output = subprocess.check_output(command, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}, text=True)
    assert output.strip() == str([Status.MALFORMED.value] * 2)
