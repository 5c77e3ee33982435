import numpy as np
import pytest

from renn_tf.audit.simulation.phase_geometry import (
    SAME_OBJECT_ANGLE,
    compute_angles,
    compute_phase_rank,
    extend_to_basis,
    normalize,
    sample_phases,
)


@pytest.mark.parametrize(("d", "error", "expected"), [(2, 0.8088, 9.27), (3, 1.4733, 237.2)])
def test_phase_rank_matches_paper_values(d, error, expected):
    assert compute_phase_rank(np.array(error), d) == pytest.approx(expected, rel=1e-3)


def test_phase_rank_matches_closed_form_for_d_5():
    def compute_cap_area(angle):
        return 2 - 3 * np.cos(angle) + np.cos(angle) ** 3

    errors = np.array([SAME_OBJECT_ANGLE, 1.0, 1.58, 3.0])
    np.testing.assert_allclose(
        compute_phase_rank(errors, 5),
        compute_cap_area(errors) / compute_cap_area(SAME_OBJECT_ANGLE),
        rtol=1e-6,
    )


def test_compute_angles_returns_pi_for_opposite_phase():
    phase = normalize(np.array([[1.0, 2.0, 2.0]]))
    np.testing.assert_allclose(
        compute_angles(np.stack([phase, -phase], axis=1), phase), [[0, np.pi]], atol=1e-3
    )


def test_extend_to_basis_preserves_first_row():
    phases = sample_phases(np.random.default_rng(0), 5, 1, 4)
    bases = extend_to_basis(phases)
    np.testing.assert_array_equal(bases[:, :1], phases)
    np.testing.assert_allclose(bases @ bases.transpose(0, 2, 1), np.tile(np.eye(4), (5, 1, 1)), atol=1e-5)


def test_normalize_maps_zero_to_basis_vector_and_propagates_nan():
    result = normalize(np.array([[0.0, 0.0], [np.nan, 1.0]]))
    assert result[0].tolist() == [1, 0]
    assert np.isnan(result[1]).all()
