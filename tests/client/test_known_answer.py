import dataclasses
import json

import numpy as np
import pytest

from renn_tf import RennError
from renn_tf.client import known_answer
from renn_tf.client.device import Device
from renn_tf.client.manifest import DECODER, ENCODER, PACKER
from renn_tf.export.litert.tolerance import make_runner
from renn_tf.export.test_vectors import record_known_answer
from tests.ci.phone.worker import load_compiled_model
from tests.export.bundles import KERNELS, copy_bundle, export_untrained, make_entropy, make_images
from tests.methods.masked import networks
from tests.server_helpers import edit_manifest

BUNDLES = {
    "renn": lambda: export_untrained(),
    "renn float16": lambda: export_untrained("renn", "float16"),
    "renn int8": lambda: export_untrained("renn", "int8", calibrated=True),
    "bounded": lambda: export_untrained("bounded"),
    "bounded int8": lambda: export_untrained("bounded", "int8", calibrated=True),
    "noisy": lambda: export_untrained("noisy"),
    "masked": lambda: networks.get_export_report(),
}


def check_with_fault(manifest, path, output, fault):
    correct_run = make_runner(manifest.read, KERNELS["xnnpack"])

    def run(file, inputs):
        outputs = correct_run(file, inputs)
        return {**outputs, output: fault(outputs[output])} if file == path else outputs

    known_answer.check_runtime(manifest, run)


@pytest.mark.parametrize("bundle_name", BUNDLES)
def test_known_answer_is_compact_and_passes_on_reference_kernels(bundle_name):
    manifest = BUNDLES[bundle_name]().manifest
    assert set(manifest.known_answer) == {path for path in manifest.files if path.startswith("device/")}
    assert len(json.dumps(manifest.known_answer)) < 500 * len(manifest.known_answer)
    known_answer.check_runtime(manifest, make_runner(manifest.read, KERNELS["reference"]))


@pytest.mark.parametrize("bundle_name", BUNDLES)
def test_float16_arithmetic_returns_nan_and_fails_known_answer(bundle_name):
    manifest = BUNDLES[bundle_name]().manifest
    encode = load_compiled_model(str(manifest.root / ENCODER), "float16")
    for seed in range(50):
        entropy_values = make_entropy(1, manifest.entropy_size, seed)
        assert np.isnan(encode(image=make_images(1, seed=seed), entropy=entropy_values)["features"]).all()
    with pytest.raises(RennError, match=f"computes {ENCODER} incorrectly"):
        known_answer.check_runtime(manifest, lambda _, inputs: encode(**inputs))


@pytest.mark.parametrize(
    ("bundle_name", "path", "output", "fault"),
    [
        ("renn", ENCODER, "key", lambda key: np.eye(3, dtype="float32")[None]),
        ("renn int8", ENCODER, "key", lambda key: key.round(1)),
        ("renn int8", ENCODER, "features", lambda features: features[:, ::-1]),
        ("renn", ENCODER, "features", lambda features: np.append(features.ravel()[:-1], np.nan)),
        ("bounded", ENCODER, "features", lambda features: 1.01 * features),
        ("renn", DECODER, "scores", lambda scores: scores[:, ::-1]),
        ("renn", PACKER, "features", np.negative),
        ("masked", "device/step_1.tflite", "features", lambda shares: shares + np.eye(*shares.shape[1:])),
        ("masked", ENCODER, "features", lambda shares: shares[:, [0, 0]]),
        ("masked", ENCODER, "key", np.zeros_like),
    ],
)
def test_check_runtime_names_faulty_file(bundle_name, path, output, fault):
    with pytest.raises(RennError, match=f"computes {path} incorrectly"):
        check_with_fault(BUNDLES[bundle_name]().manifest, path, output, fault)


def test_check_runtime_tolerates_rounding_of_second_share_across_modulus():
    def perturb_second_share(shares):
        shares = shares.astype(float)
        shares[0, 1, ::7] += 1 - 2**24
        return shares

    check_with_fault(networks.get_export_report().manifest, ENCODER, "features", perturb_second_share)


def test_device_checks_known_answer_on_load_if_present(tmp_path):
    bundle, manifest = copy_bundle(export_untrained(), tmp_path), export_untrained().manifest
    edit_manifest(bundle, known_answer=export_untrained("bounded").manifest.known_answer)
    with pytest.raises(RennError, match="not the known answer"):
        Device(bundle)
    for invalid_entry in (
        {ENCODER: 1},
        {ENCODER: {"key": {"sums": [1], "tolerance": 1}}},
        {DECODER: {"scores": {}}},
    ):
        edit_manifest(bundle, known_answer=invalid_entry)
        with pytest.raises(RennError, match="damaged"):
            Device(bundle)
    known_answer.check_runtime(dataclasses.replace(manifest, known_answer=None), run=pytest.fail)


def test_check_accepts_omitted_entry_only_for_non_finite_output():
    manifest = export_untrained().manifest
    legacy = dataclasses.replace(manifest, known_answer={**manifest.known_answer, DECODER: {}})
    check_with_fault(legacy, DECODER, "scores", lambda scores: scores * np.nan)
    with pytest.raises(RennError, match=f"no entry for the output `scores` of {DECODER}"):
        check_with_fault(legacy, DECODER, "scores", np.copy)


def test_record_writes_null_for_output_that_is_non_finite_under_other_rounding(monkeypatch):
    manifest = export_untrained().manifest
    run = make_runner(manifest.read)

    def run_with_nan_scores(path, inputs):
        return {"scores": np.full((1, 4), np.nan)} if path == DECODER else run(path, inputs)

    monkeypatch.setattr("renn_tf.export.test_vectors.make_perturbed_runners", lambda _: [run_with_nan_scores])
    assert record_known_answer(manifest)[DECODER] == {"scores": None}


def test_device_rejects_infinite_tolerance(tmp_path):
    bundle, entries = copy_bundle(export_untrained(), tmp_path), export_untrained().manifest.known_answer
    unbounded = {"scores": {**entries[DECODER]["scores"], "tolerance": np.inf}}
    edit_manifest(bundle, known_answer={**entries, DECODER: unbounded})
    with pytest.raises(RennError, match=r"is damaged.*tolerance"):
        Device(bundle)
