"""The entropy guard's detection of invalid entropy, and its false positive rate."""

import numpy as np
import pytest
from scipy import stats

from renn_tf import RennError, layers
from renn_tf.export.entropy_checks import make_invalid_entropy
from renn_tf.layers import entropy_validation
from renn_tf.layers.entropy_validation import MIN_ENTROPY_SIZE, is_valid_entropy

INVALID_TRANSFORMS = {
    "float16": lambda uniform: uniform.astype(np.float16),
    "RAND_MAX of 32767": lambda uniform: np.floor(uniform * 32768) / 32767,
    "16 bits over 65535": lambda uniform: np.floor(uniform * 65536) / 65535,
    "six decimals": lambda uniform: np.floor(uniform * 1e6) / 1e6,
    "middle half": lambda uniform: uniform / 2 + 0.25,
    "24 bits over 2^23": lambda uniform: uniform * 2,
    "clipped normals": lambda uniform: stats.norm.ppf(uniform).clip(0, 1),
    "bit patterns read as floats": lambda uniform: (uniform * 2**24).astype(np.uint32).view(np.float32),
    "infinity": lambda uniform: np.where(uniform == uniform.max(axis=1, keepdims=True), np.inf, uniform),
}


@pytest.mark.parametrize("size", [MIN_ENTROPY_SIZE, 3001])
def test_is_valid_entropy_rejects_export_cases(size):
    samples = [make_invalid_entropy(size, seed) for seed in range(50)]
    for case_name in samples[0]:
        assert not np.any(is_valid_entropy(np.concatenate([sample[case_name] for sample in samples]))), (
            case_name
        )


@pytest.mark.parametrize("case_name", INVALID_TRANSFORMS)
def test_is_valid_entropy_rejects_invalid_transforms(case_name):
    uniform = np.random.default_rng(0).random((200, MIN_ENTROPY_SIZE))
    assert not np.any(is_valid_entropy(INVALID_TRANSFORMS[case_name](uniform).astype(np.float32)))


@pytest.mark.parametrize("size", [4, 42, MIN_ENTROPY_SIZE, 1000])
@pytest.mark.parametrize("bit_count", [23, 24, 32])
def test_is_valid_entropy_accepts_uniform_values(size, bit_count):
    integers = np.random.default_rng(0).integers(0, 2**bit_count, (1000, size))
    assert np.all(is_valid_entropy((integers / 2**bit_count).astype(np.float32)))


@pytest.mark.parametrize("size", [4, 42, MIN_ENTROPY_SIZE])
def test_bin_count_limits_are_tightest_within_tail_probability(size):
    min_count, max_count = entropy_validation.compute_bin_count_limits(size)
    count = stats.binom(size, 1 / 8)
    assert count.cdf(min_count - 1) <= 1e-14 < count.cdf(min_count)
    assert count.sf(max_count) <= 1e-14 < count.sf(max_count - 1)


def test_grid_distance_has_mean_assumed_by_hoeffding_bound():
    values = np.arange(2**23, dtype=np.float32) / np.float32(2**23)
    for denominator in entropy_validation._GRID_DENOMINATORS:
        scaled = values * np.float32(denominator)
        mean_distance = np.abs(scaled - np.floor(scaled + np.float32(0.5))).mean(dtype=np.float64)
        assert mean_distance == pytest.approx(1 / 4, abs=1e-4)


def test_void_if_constant_rejects_short_range():
    with pytest.raises(RennError, match="at least 4 values"):
        layers.VoidIfConstant([(0, 3)])
