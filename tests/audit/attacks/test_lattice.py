import numpy as np
import pytest
from scipy import stats

from renn_tf import export
from renn_tf.audit.attack import NotApplicable
from renn_tf.audit.attacks.lattice import find_lattice_axes, run_lattice_attack
from renn_tf.audit.simulation.budget import BUDGETS
from renn_tf.audit.simulation.simulator import simulate
from renn_tf.audit.simulation.target_loading import load_target
from renn_tf.client.device import Device
from renn_tf.export.litert import device_files
from tests.export.bundles import (
    export_trained_int8,
    export_untrained,
    get_trained_model,
    load_sample,
    make_entropy,
    make_noise_data,
)


def compute_min_angles(axes, keys):
    return np.arccos(np.abs(axes @ keys[:, :, :1]).max(axis=(1, 2)).clip(0, 1))


@pytest.mark.parametrize(("d", "tolerance"), [(2, 0.01), (3, 0.01), (8, 0.01), (16, 0.2)])
def test_find_lattice_axes_recovers_rotated_lattice(d, tolerance):
    """A large d needs many differences, which accumulate float32 rounding errors. Chance is then 1 rad."""
    scales = np.append(0.05, np.full(d - 1, 0.03))
    components = np.random.default_rng(0).normal(0, 25, (4, d, 3000)).round() * scales[:, None]
    keys = stats.ortho_group.rvs(d, size=4, random_state=0)
    axes, actual_scales = find_lattice_axes(np.float32(keys @ components))
    assert compute_min_angles(axes, keys).max() < tolerance
    np.testing.assert_allclose(actual_scales[:, :-1], 0.03, rtol=tolerance)
    assert np.all(np.abs(actual_scales[:, -1] - 0.03) > 0.002)


def test_find_lattice_axes_returns_d_axes_for_degenerate_requests():
    axes, _ = find_lattice_axes(np.stack([np.zeros((3, 40)), np.ones((3, 40))]))
    np.testing.assert_allclose(axes @ axes.transpose(0, 2, 1), [np.eye(3)] * 2, atol=1e-5)


@pytest.mark.slow
def test_lattice_attack_recovers_phase_without_dither(tmp_path, monkeypatch):
    monkeypatch.setattr(device_files, "DITHER_STEPS", 0.0)
    export.save_bundle(get_trained_model(), tmp_path, quantize="int8", data=load_sample(), trust_server=True)
    view = simulate(load_target(tmp_path), load_sample(), BUDGETS["tiny"], seed=0).views[0]
    first_phases = run_lattice_attack(view.context).phases[:, :1]
    assert np.mean(compute_min_angles(first_phases, view.truth.keys[: len(first_phases)]) < 0.01) > 0.9


@pytest.mark.slow
def test_exported_dither_removes_lattice():
    device, images = Device(export_trained_int8().path), load_sample().test.arrays(100)[0]
    features, keys = device.encode(images, make_entropy(100, device.manifest.entropy_size))
    errors = compute_min_angles(find_lattice_axes(features)[0], keys)
    assert np.mean(errors < 0.05) < 0.05
    assert np.median(errors) > 0.4

    # Even at the true phase, no scale from 1/1000 to 1/100 of the range stands out from the noise.
    input_features = (keys.transpose(0, 2, 1) @ features)[:20, 0].ravel().astype(np.float64)
    counts, _ = np.histogram(input_features, 2**14)
    assert np.abs(np.fft.rfft(counts, 2**16))[400:4000].max() / input_features.size < 5 / np.sqrt(
        input_features.size
    )


@pytest.mark.slow
def test_lattice_attack_skips_float_bundle():
    target = load_target(export_untrained().path)
    context = simulate(target, make_noise_data(), BUDGETS["tiny"], seed=0).views[0].context
    with pytest.raises(NotApplicable, match="not an int8 file"):
        run_lattice_attack(context)
