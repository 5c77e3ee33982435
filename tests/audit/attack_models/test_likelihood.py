import numpy as np
import pytest
from scipy import special

from renn_tf.audit.attack_models.likelihood import compute_log_likelihoods, compute_log_sphere_mean
from renn_tf.audit.simulation.phase_geometry import sample_orthogonal_matrices, sample_phases


@pytest.mark.parametrize(("d", "n", "power"), [(2, 4, 10), (4, 4, 31), (5, 8, 7), (8, 4, 3)])
def test_log_likelihoods_match_monte_carlo_average(d, n, power):
    rng = np.random.default_rng(0)
    variance = 1 / (1 + power)
    codes = sample_phases(rng, 30, n) * np.float32(np.sqrt(n * power * variance))
    components = rng.standard_normal((3, d, n))
    components[:, 0] = codes[:3] + np.sqrt(variance) * components[:, 0]
    features = (sample_orthogonal_matrices(rng, 3, d) @ components).astype(np.float32)

    for request, actual in zip(features, compute_log_likelihoods(features, codes, variance), strict=True):
        projections = sample_phases(rng, 200_000, d) @ request
        squared_norms = np.sum(projections**2, axis=1, keepdims=True)
        expected = special.logsumexp(
            squared_norms / 2 - (squared_norms - 2 * projections @ codes.T) / (2 * variance), axis=0
        )
        assert np.abs(special.softmax(actual) - special.softmax(expected)).sum() / 2 < 0.03


def test_log_sphere_mean_matches_bessel_function_without_quadratic_term():
    norms = np.array([0.1, 1, 5, 50, 500])
    actual = compute_log_sphere_mean(np.zeros((1, 3)), np.array([[norms, 0 * norms, 0 * norms]]))[0]
    expected = np.log(special.ive(0.5, norms)) + norms - 0.5 * np.log(norms)
    assert np.ptp(actual - expected) < 0.03


def test_log_likelihoods_are_rotation_invariant_down_to_tiny_variance():
    rng = np.random.default_rng(0)
    features = rng.standard_normal((6, 3, 8), dtype=np.float32)
    rotated = sample_orthogonal_matrices(rng, 6, 3) @ features
    codes = features[:, 0]
    np.testing.assert_allclose(
        compute_log_likelihoods(rotated, codes, 0.1), compute_log_likelihoods(features, codes, 0.1), atol=0.01
    )
    assert compute_log_likelihoods(rotated, codes, 1e-5).argmax(axis=1).tolist() == list(range(6))
