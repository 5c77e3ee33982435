"""The two assumptions of the `bounded` method's proof, measured on the exported encoder."""

import math

import numpy as np
import pytest
from scipy import stats

from renn_tf.client.device import Device
from tests.export.bundles import SHAPE, export_untrained, load_raw_encoder, make_entropy, make_images

SAMPLE_COUNT = 4000


@pytest.fixture(
    params=[
        (None, False),
        pytest.param(("float16", False), marks=pytest.mark.slow),
        pytest.param(("int8", False), marks=pytest.mark.slow),
        ("int8", True),
    ],
    ids=str,
)
def report(request):
    return export_untrained("bounded", *request.param)


def separate_code_and_noise(encode, manifest, pixels, entropy):
    """Separate the code from the noise with two calls: shifting the Box-Muller angles by pi negates it."""
    start, stop = manifest.entropy_layout["noise"]
    shifted_entropy = entropy.copy()
    shifted_entropy[:, (start + stop) // 2 : stop] = (
        shifted_entropy[:, (start + stop) // 2 : stop] + 0.5
    ) % 1
    sent = []
    for row in (entropy, shifted_entropy):
        features, keys = encode(pixels, row)
        sent.append((keys.transpose(0, 2, 1) @ features)[:, 0] * math.sqrt(1 + manifest.guarantee["power"]))
    return (sent[0] + sent[1]) / 2, (sent[0] - sent[1]) / 2


def test_manifest_and_report_state_bound(report):
    bound = report.manifest.guarantee
    assert bound["code_size"] == report.manifest.feature_size
    assert bound["bits"] == pytest.approx(bound["code_size"] / 2 * math.log2(1 + bound["power"]))
    assert f"Bound: {bound['bits']:.4g} bits" in str(report)


@pytest.mark.parametrize("kernels", ["xnnpack", "reference"])
def test_encoder_enforces_norm_limit(report, kernels):
    run, manifest = load_raw_encoder(report, kernels), report.manifest

    def encode(image, entropy):
        result = run(image=image, entropy=entropy)
        return result["features"], result["key"]

    noise, dot = make_images(1)[0], np.zeros(SHAPE)
    dot[0, 0, 0] = 1e9
    valid_images = [noise, 0 * noise, 0 * noise + 255, 255 * (noise > 127)]
    extreme_images = [dot, -noise, 1e6 * noise, -1e12 * noise, 1e-30 * noise, 1e19 * noise, 1e35 * noise]
    max_squared_norm, squared_norms = manifest.feature_size * manifest.guarantee["power"], []
    for image in valid_images + extreme_images:
        code, _ = separate_code_and_noise(
            encode, manifest, np.float32(image[None]), make_entropy(1, manifest.entropy_size)
        )
        squared_norms.append(float((code**2).sum()))
    assert squared_norms[0] == pytest.approx(max_squared_norm, rel=0.01)
    assert np.isfinite(squared_norms[: len(valid_images)]).all()
    assert np.nanmax(squared_norms) <= max_squared_norm * (1 + 1e-4)


def test_encoder_noise_is_standard_normal_and_white(report):
    device = Device(report.path)
    entropy = make_entropy(SAMPLE_COUNT, device.manifest.entropy_size)
    code, noise = separate_code_and_noise(
        device.encode, device.manifest, make_images(1).repeat(SAMPLE_COUNT, axis=0), entropy
    )
    assert code.std(axis=0).max() < 1e-3
    assert noise.var() == pytest.approx(1, abs=4 * math.sqrt(2 / noise.size))
    np.testing.assert_allclose(np.cov(noise.T), np.eye(noise.shape[1]), atol=6 / math.sqrt(SAMPLE_COUNT))
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    assert len(np.unique(noise[:, 0].round(4))) > SAMPLE_COUNT / 2  # int8 would leave 256 values
