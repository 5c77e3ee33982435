"""The export's validation must be able to fail."""

import dataclasses

import numpy as np
import pytest

from renn_tf import RennError, export
from renn_tf.client.device import Device
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.export import validation
from renn_tf.export.litert import steps
from renn_tf.layers import VoidIfConstant
from tests.export.bundles import build_untrained_model, export_untrained, make_images
from tests.methods.masked import networks


def test_save_bundle_rejects_files_that_differ_from_keras(tmp_path, monkeypatch):
    model = build_untrained_model("plain")
    original_step = steps._make_decoder_step(model.protocol())

    def reverse_scores(features, key):
        return {"scores": original_step.function(features, key)["scores"][:, ::-1]}

    monkeypatch.setattr(
        steps, "_make_decoder_step", lambda _: dataclasses.replace(original_step, function=reverse_scores)
    )
    with pytest.raises(RennError, match="decoder's scores and Keras's differ"):
        export.save_bundle(model, tmp_path / "bundle", trust_server=True)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("submodel", ["encoder", "processor"])
def test_compare_with_keras_detects_one_percent_weight_error(submodel):
    bundle, original = export_untrained().path, build_untrained_model()
    model = type(original).from_config(original.get_config())
    model.set_weights(original.get_weights())
    arguments = (model, model.protocol(), Device(bundle), LocalProcessor(bundle), make_images(5))
    assert validation.compare_with_keras(*arguments) < 1e-4
    kernel = next(weight for weight in getattr(model, submodel).weights if weight.name == "kernel")
    kernel.assign(1.01 * kernel)
    with pytest.raises(RennError, match=f"{submodel}'s features and Keras's differ"):
        validation.compare_with_keras(*arguments)


def test_save_bundle_rejects_encoder_without_entropy_guard(tmp_path, monkeypatch):
    model = build_untrained_model("noisy")
    monkeypatch.setattr(VoidIfConstant, "call", lambda self, inputs: inputs[0] + 0 * inputs[1][0, 0])
    with pytest.raises(RennError, match="only NaN for invalid entropy"):
        export.save_bundle(model, tmp_path, trust_server=True)


def test_compare_with_keras_limits_masked_int8_error_to_quarter(monkeypatch):
    model, bundle = networks.get_masked_model(), networks.get_export_report().path
    device = Device(bundle)
    device.manifest = dataclasses.replace(device.manifest, quantize="int8")
    scores = np.asarray(model(make_images(5)))
    monkeypatch.setattr(validation, "compute_keras_scores", lambda *_: scores / 1.3)
    with pytest.raises(RennError, match=r"differ by 0\.3, and at most 0\.25"):
        validation.compare_with_keras(model, model.protocol(), device, LocalProcessor(bundle), make_images(5))
