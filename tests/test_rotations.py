import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from scipy.spatial.transform import Rotation

from renn_tf import RennError, rotations


def make_seeded_keys(d, count=4000):
    entropy = np.random.default_rng(d).random((count, rotations.key_entropy_size(d)), "float32")
    return np.asarray(rotations.key_from_entropy(entropy, d))


@pytest.mark.parametrize("d", [2, 3, 5, 8, 16])
def test_key_from_entropy_is_orthogonal_and_haar_distributed(d):
    keys = make_seeded_keys(d)
    np.testing.assert_allclose(keys @ keys.swapaxes(1, 2), np.broadcast_to(np.eye(d), keys.shape), atol=3e-6)
    assert 0.47 < (np.linalg.det(keys) > 0).mean() < 0.53
    coordinate = stats.beta((d - 1) / 2, (d - 1) / 2, loc=-1, scale=2)
    for row, column in {(0, 0), (0, d - 1), (d - 1, 0), (d - 1, d - 1), (1, 1)}:
        assert stats.kstest(keys[:, row, column], coordinate.cdf).pvalue > 1e-3
    reference = stats.ortho_group.rvs(d, size=len(keys), random_state=0)
    traces = (np.trace(sample, axis1=1, axis2=2).round(4) for sample in (keys, reference))
    assert stats.ks_2samp(*traces).pvalue > 1e-3


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(arrays("float32", (1, 10), elements=st.floats(0, 1, width=32, allow_subnormal=False)))
def test_key_from_entropy_is_orthogonal_for_any_entropy(entropy):
    key = np.asarray(rotations.key_from_entropy(entropy, 3))[0]
    np.testing.assert_allclose(key @ key.T, np.eye(3), atol=1e-5)


def test_to_standard_normal_is_standard_and_uncorrelated():
    samples = np.asarray(rotations.to_standard_normal(np.random.default_rng(0).random((5000, 4), "float32")))
    assert stats.kstest(samples.ravel(), "norm").pvalue > 0.01
    np.testing.assert_allclose(np.cov(samples.T), np.eye(4), atol=0.06)


def test_random_keys_ignore_seeds():
    import keras

    samples = []
    for _ in range(2):
        keras.utils.set_random_seed(1)
        samples.append(rotations.random_keys(2, 3))
    assert np.abs(samples[0] - samples[1]).max() > 1e-3


def test_from_angle_matches_complex_multiplication():
    product = np.exp(0.7j) * (2 - 3j)
    np.testing.assert_allclose(rotations.from_angle(0.7) @ [2, -3], [product.real, product.imag], atol=1e-6)


def test_from_axis_angle_matches_scipy():
    axes, angles = np.array([[1.0, 2, 2], [0, 0, -4]]), np.array([0.4, 2.5])
    vectors = axes / np.linalg.norm(axes, axis=1, keepdims=True) * angles[:, None]
    np.testing.assert_allclose(
        rotations.from_axis_angle(axes, angles), Rotation.from_rotvec(vectors).as_matrix(), atol=1e-6
    )


def test_from_axis_angle_rejects_zero_axis():
    with pytest.raises(RennError, match="nonzero vector"):
        rotations.from_axis_angle([0, 0, 0], 1.0)


@pytest.mark.parametrize("d", [1, 17, 2.5, True, "3"])
def test_random_keys_rejects_invalid_d(d):
    with pytest.raises(RennError, match="from 2 to 16"):
        rotations.random_keys(1, d)
