"""Freivalds' check of the servers' linear operations."""

import numpy as np
import pytest
from keras import layers

from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.client.manifest import DECODER
from renn_tf.export.reference import make_seeded_entropy
from tests.methods.masked.networks import convert_layers, get_export_report, make_images


def center(values):
    return ((np.asarray(values, "float64") + 2**23) % 2**24 - 2**23).astype("float32")


def run_single_round(model, x, corrupt=lambda replies: replies):
    protocol = model.protocol()
    (single_round,) = protocol.rounds
    shares, key = single_round.send(x, make_seeded_entropy(len(x), single_round.shapes["entropy"][1]))
    return np.asarray(
        protocol.decode(center(corrupt(single_round.exact(np.asarray(shares)).astype("float64"))), key)
    )


@pytest.mark.parametrize(
    "build_layers",
    [
        lambda: [layers.Conv2D(5, (2, 3), 2, "same")],
        lambda: [layers.Conv2D(6, 3, groups=2, dilation_rate=2)],
        lambda: [layers.Flatten(), layers.Dense(700)],  # more filters than one block of the combination
    ],
    ids=["strided", "grouped", "wide"],
)
def test_single_error_invalidates_only_affected_image(build_layers):
    model = convert_layers(*build_layers())
    x = np.random.default_rng(0).normal(size=(60, 9, 10, 4)).astype("float32")

    def corrupt(replies):
        rng = np.random.default_rng(1)
        for row in range(1, len(replies)):
            # 2^23 would pass a check modulo 2^24 half of the time, and 2^13 is a thousandth of the range.
            error = (2**23, 2**13, -(2**20))[row % 3]
            replies[row, rng.integers(2), rng.integers(replies.shape[2])] += error
        return replies

    assert np.isfinite(run_single_round(model, x)).all()
    scores = run_single_round(model, x, corrupt)
    assert np.isfinite(scores[0]).all() and np.isnan(scores[1:]).all()


def test_check_detects_zero_and_swapped_replies():
    model = convert_layers(layers.Flatten(), layers.Dense(8))
    x = np.random.default_rng(0).normal(size=(4, 9, 10, 4)).astype("float32")
    assert np.isnan(run_single_round(model, x, np.zeros_like)).all()
    assert np.isnan(run_single_round(model, x, lambda replies: replies[:, :, [1, 0, 2, 3, 4, 5, 6, 7]])).all()


@pytest.mark.parametrize("kernel", ["ones", "he_normal", "zeros"])
def test_check_accepts_constant_inputs_and_filters(kernel):
    """Rounding errors then all have the same sign, which is the worst case for the tolerance."""
    model = convert_layers(layers.Conv2D(8, 3, kernel_initializer=kernel), shape=(3, 3, 2048))
    x = np.ones((6, 3, 3, 2048), "float32") * np.float32([0, 1, -3, 1e-20, 1e20, 255])[:, None, None, None]
    assert np.isfinite(run_single_round(model, x)).all()


@pytest.mark.parametrize("faulty_round", range(3))
def test_exported_check_returns_nan_without_skipping_requests(faulty_round):
    device = Device(get_export_report().path)
    processor = LocalProcessor(get_export_report().path)
    requests = []

    def process(shares, round_index):
        requests.append(shares)
        replies = processor(shares, round_index).astype("float64")
        if round_index == faulty_round:
            replies[1, 1, 0] += shares[1, 1, 0]  # one weight of the second server is off by 1
        return center(replies)

    inputs = {"image": make_images(2)}
    for round_index, shapes in enumerate(device.manifest.round_shapes):
        outputs = device.run_stage(
            round_index, inputs, make_seeded_entropy(2, shapes["entropy"][1], round_index=round_index)
        )
        inputs = {"features": process(outputs["features"], round_index), "key": outputs["key"]}
    scores = device.run_stage(3, inputs)["scores"]
    assert np.isfinite(scores[0]).all() and np.isnan(scores[1]).all()
    assert len(requests) == 3 and min(np.std(share) for shares in requests for share in shares[1]) > 2**21


def test_known_answer_test_covers_scores():
    assert "scores" in get_export_report().manifest.known_answer[DECODER]
