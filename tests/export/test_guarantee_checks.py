"""Export measures the written files before it records a bound."""

import dataclasses

import numpy as np
import pytest

from renn_tf import RennError, export, facts, layers
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.export.guarantee_checks import check_guarantee
from tests.export.bundles import build_untrained_model, export_untrained, make_images
from tests.methods.masked import networks


def check_bundle(report, modify_features=None, **manifest_changes):
    """Run the check on a real bundle, with changes to its manifest or to what its files return."""
    device = Device(report.path)
    device.manifest = dataclasses.replace(device.manifest, **manifest_changes)
    run_stage = device.run_stage

    def run_modified_stage(index, inputs, entropy=None):
        outputs = run_stage(index, inputs, entropy)
        if index == 0 and modify_features is not None:
            outputs["features"] = modify_features(outputs["features"], outputs["key"], inputs["image"])
        return outputs

    device.run_stage = run_modified_stage
    check_guarantee(device, LocalProcessor(report.path), make_images(5))


def test_save_bundle_rejects_encoder_without_norm_limit(tmp_path, monkeypatch):
    model = build_untrained_model("bounded", d=1)
    monkeypatch.setattr(layers.NormLimit, "call", lambda self, code: code * 1000)
    with pytest.raises(RennError, match="signal-to-noise ratio"):
        export.save_bundle(model, tmp_path / "bundle")
    assert not any(tmp_path.iterdir())


def test_check_guarantee_rejects_understated_bits():
    guarantee = export_untrained("bounded").manifest.guarantee
    with pytest.raises(RennError, match="signal-to-noise ratio"):
        check_bundle(export_untrained("bounded"), guarantee={**guarantee, "bits": guarantee["bits"] - 0.1})


def test_check_guarantee_rejects_non_gaussian_noise():
    with pytest.raises(RennError, match="additive and Gaussian"):
        check_bundle(export_untrained("bounded"), lambda features, key, image: features.round(1))


def test_check_guarantee_rejects_pixels_in_counterpart():
    def add_pixel(features, key, image):
        return features + key[:, :, 1:2] * image[:, :1, :1, 0] / 255

    with pytest.raises(RennError, match="independent of the image"):
        check_bundle(export_untrained("bounded"), add_pixel)


@pytest.mark.parametrize(
    "guarantee",
    [
        facts.make_noisy_channel_guarantee(8, 4, 15),
        facts.make_secret_sharing_guarantee(),
        facts.make_on_device_guarantee(),
    ],
    ids=str,
)
def test_check_guarantee_rejects_bound_of_other_method(guarantee):
    with pytest.raises(RennError, match="do not keep the bound"):
        check_bundle(export_untrained(), guarantee=guarantee)


def test_check_guarantee_rejects_unmasked_share():
    def send_unmasked(features, key, image):
        values = (features[:, 1] - features[:, 0] + 2.0**23) % 2**24 - 2**23
        return np.stack([features[:, 0], values], axis=1)

    with pytest.raises(RennError, match="its own uniform mask"):
        check_bundle(networks.get_export_report(), send_unmasked)
