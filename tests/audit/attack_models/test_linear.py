import numpy as np
import pytest

from renn_tf.audit.attack_models.linear import compute_principal_axes, fit_projection


@pytest.mark.parametrize("rows", [30, 200], ids=["few rows", "many rows"])
def test_principal_axes_are_orthonormal_and_match_svd(rows):
    scales = np.geomspace(10, 0.1, 60, dtype=np.float32)
    vectors = 3 + scales * np.random.default_rng(0).standard_normal((rows, 60), np.float32)
    axes = compute_principal_axes(vectors, 8)
    np.testing.assert_allclose(axes @ axes.T, np.eye(8), atol=1e-4)
    singular_values = np.linalg.svd(vectors, compute_uv=False)[:8]
    assert np.sum((vectors @ axes.T) ** 2) == pytest.approx(np.sum(singular_values**2), rel=0.01)
    project, coordinates = fit_projection(vectors, 8)
    np.testing.assert_allclose(coordinates, vectors @ axes.T, atol=1e-2)
    np.testing.assert_allclose(project(vectors[:3] + 1), (vectors[:3] + 1) @ axes.T, atol=1e-2)


@pytest.mark.parametrize("value", [0.0, 2.0])
def test_principal_axes_of_identical_rows_have_rank_one(value):
    axes = compute_principal_axes(np.full((5, 40), value, np.float32), 4)
    assert axes.shape == (1, 40) and np.linalg.norm(axes) == pytest.approx(value / 2)
