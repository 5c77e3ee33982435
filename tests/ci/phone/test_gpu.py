"""The device files on LiteRT's own GPU accelerator, over the software Vulkan that comes with Chromium."""

import sys

import numpy as np
import pytest

from renn_tf.client.local_processor import LocalProcessor
from renn_tf.export.litert.compatibility import list_gpu_warnings
from renn_tf.export.litert.tolerance import make_runner
from tests.ci.phone.runtime_checks import (
    EXPORT_OPTIONS,
    bind_bundle_root,
    check_protection,
    check_test_vector,
    export_bundle,
    start_runtime,
)
from tests.export.bundles import load_sample, make_entropy
from tests.export.litert.unsupported_files import build_dequantized_dense

SWIFTSHADER = {
    "VK_ICD_FILENAMES": "/usr/lib/chromium/vk_swiftshader_icd.json",
    "LD_LIBRARY_PATH": "/usr/lib/chromium",
}


@pytest.fixture
def gpu():
    with start_runtime([sys.executable], "gpu", **SWIFTSHADER) as run:
        yield run


def compute_scores(manifest, run, processor, image):
    inputs = {"image": np.float32([image])}
    *request_stages, last_stage = manifest.stages
    for index, stage in enumerate(request_stages):
        outputs = run(stage.path, {**inputs, "entropy": make_entropy(*stage.inputs["entropy"], seed=index)})
        inputs = {"features": processor(outputs["features"], index), "key": outputs["key"]}
    return run(last_stage.path, inputs)["scores"]


@pytest.mark.parametrize("variant", EXPORT_OPTIONS)
def test_gpu_runs_every_file_that_passes_static_check(variant, gpu):
    manifest = export_bundle(variant).manifest
    check_protection(manifest, bind_bundle_root(manifest, gpu))
    check_test_vector(manifest, bind_bundle_root(manifest, gpu))
    assert export_bundle(variant).gpu_warnings == []

    # Int8 tolerances are wide on synthetic images, so real images are compared with the CPU too.
    processor = LocalProcessor(manifest.root)
    images = load_sample().test.arrays(8)[0]
    gpu_scores = [
        compute_scores(manifest, bind_bundle_root(manifest, gpu), processor, image) for image in images
    ]
    cpu = make_runner(manifest.read)
    cpu_scores = [compute_scores(manifest, cpu, processor, image) for image in images]
    is_calibrated = manifest.quantize == "int8" and "data" in EXPORT_OPTIONS[variant]
    np.testing.assert_allclose(gpu_scores, cpu_scores, atol=0.1 if is_calibrated else 2e-3)


def test_gpu_rejects_file_that_fails_static_check(gpu, tmp_path):
    file = tmp_path / "dense.tflite"
    file.write_bytes(build_dequantized_dense())
    assert list_gpu_warnings(file.read_bytes())
    with pytest.raises(EOFError):
        gpu(file, {"x": np.ones((1, 16), np.float32)})
