"""The randomness of the exported encoder, called as an app calls it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

from renn_tf.client.device import Device
from renn_tf.export.entropy_checks import make_invalid_entropy
from tests.export.bundles import KERNELS, export_untrained, load_raw_encoder, make_entropy, make_images

PROTECTED_EXPORTS = {
    "renn": lambda: export_untrained(),
    "renn float16": lambda: export_untrained("renn", "float16"),
    "renn int8": lambda: export_untrained("renn", "int8", calibrated=True),
    "bounded": lambda: export_untrained("bounded"),
    "bounded int8": lambda: export_untrained("bounded", "int8", calibrated=True),
    "noisy": lambda: export_untrained("noisy"),
}

KEY_SCRIPT = """
import random, sys
import numpy as np
from renn_tf.client.device import Device
random.seed(0)
np.random.seed(0)
device = Device(sys.argv[1])
print(device.encode(np.zeros((2, *device.manifest.image_shape)))[1].tolist())
assert "tensorflow" not in sys.modules and "keras" not in sys.modules
"""


def test_keys_differ_across_processes_despite_seed():
    command = [sys.executable, "-c", KEY_SCRIPT, export_untrained().path]
    keys = np.concatenate([json.loads(subprocess.check_output(command)) for _ in range(2)]).reshape(4, -1)
    distances = np.linalg.norm(keys[:, None] - keys, axis=-1)
    assert distances[np.triu_indices(4, 1)].min() > 1e-3


@pytest.mark.parametrize("options", [{"d": 2}, {}, pytest.param({"d": 16}, marks=pytest.mark.slow)], ids=str)
def test_keys_are_uniform_over_orthogonal_matrices(options):
    device, count = Device(export_untrained("renn", **options).path), 1500
    d = device.manifest.d
    _, keys = device.encode(
        make_images(1).repeat(count, axis=0), make_entropy(count, device.manifest.entropy_size)
    )
    np.testing.assert_allclose(keys @ keys.transpose(0, 2, 1), np.tile(np.eye(d), (count, 1, 1)), atol=1e-5)
    assert stats.binomtest(int((np.linalg.det(keys) > 0).sum()), count).pvalue > 1e-3

    # Each entry is one coordinate of a uniform point on the sphere.
    entry = stats.beta((d - 1) / 2, (d - 1) / 2, loc=-1, scale=2)
    assert stats.ks_1samp(keys.reshape(count, -1), entry.cdf).pvalue.min() > 1e-3 / d**2
    # The trace depends on the entries jointly. A reflection of the plane has trace 0, which rounding smears.
    haar = stats.ortho_group.rvs(d, size=count, random_state=0)
    traces = [np.trace(matrices, axis1=1, axis2=2).astype(float).round(3) for matrices in (keys, haar)]
    assert stats.ks_2samp(*traces).pvalue > 1e-3


def test_key_recovers_input_feature_for_any_entropy():
    device = Device(export_untrained().path)
    features, keys = device.encode(
        make_images(1).repeat(2, axis=0), make_entropy(2, device.manifest.entropy_size)
    )
    first, second = keys.transpose(0, 2, 1) @ features
    np.testing.assert_allclose(first[0], second[0], atol=1e-5)
    assert np.abs(first[1:] - second[1:]).max() > 1e-3


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("variant", PROTECTED_EXPORTS)
def test_encoder_returns_nan_for_unfilled_entropy_range(variant, kernels):
    report = PROTECTED_EXPORTS[variant]()
    encode, size = load_raw_encoder(report, kernels), report.manifest.entropy_size
    spans = [(0, size), *(span for span in report.manifest.entropy_layout.values() if span[1] > span[0])]
    for start, stop in spans:
        for value in (0.0, 0.25, 1.0):
            entropy = make_entropy(1, size)
            entropy[:, start:stop] = value
            assert np.isnan(encode(image=make_images(1), entropy=entropy)["features"]).all(), (start, value)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("variant", PROTECTED_EXPORTS)
def test_encoder_accepts_single_0_or_1_with_black_image(variant, kernels):
    report = PROTECTED_EXPORTS[variant]()
    encode, size, d = load_raw_encoder(report, kernels), report.manifest.entropy_size, report.manifest.d
    for position in {*range(min(size, 64)), *range(0, size, 23), size - 1}:
        for value in (0.0, 1.0):
            entropy = make_entropy(1, size)
            entropy[0, position] = value
            result = encode(image=0 * make_images(1), entropy=entropy)
            assert np.isfinite(result["features"]).all()
            np.testing.assert_allclose(result["key"][0] @ result["key"][0].T, np.eye(d), atol=1e-5)


@pytest.mark.parametrize("variant", PROTECTED_EXPORTS)
def test_entropy_layout_partitions_entropy(variant):
    manifest = PROTECTED_EXPORTS[variant]().manifest
    used = [entry for span in manifest.entropy_layout.values() for entry in range(*span)]
    assert sorted(used) == list(range(manifest.entropy_size))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("variant", PROTECTED_EXPORTS)
def test_encoder_returns_nan_for_invalid_entropy(variant, kernels):
    report = PROTECTED_EXPORTS[variant]()
    encode = load_raw_encoder(report, kernels)
    for mistake, row in make_invalid_entropy(report.manifest.entropy_size, seed=1).items():
        assert np.isnan(encode(image=make_images(1), entropy=row)["features"]).all(), mistake
