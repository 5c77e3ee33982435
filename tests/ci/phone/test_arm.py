"""The device files on the aarch64 builds of LiteRT and the oldest supported TensorFlow Lite, under qemu."""

import shutil

import numpy as np
import pytest

from renn_tf import RennError
from renn_tf.client import known_answer
from tests.ci.phone.jvm import TOOLS
from tests.ci.phone.runtime_checks import (
    EXPORT_OPTIONS,
    bind_bundle_root,
    check_protection,
    check_test_vector,
    export_bundle,
    iter_test_vector_calls,
    start_runtime,
)

# The runtime picks its kernels by this file, and crashes on an x86 one. These are a Cortex-A76's values.
CPUINFO = """\
processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    root = tmp_path_factory.mktemp("sysroot")
    shutil.copytree("/usr/aarch64-linux-gnu/lib", root / "lib")
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text(CPUINFO)
    variables = ["-E", f"PYTHONPATH={TOOLS}/arm/wheels", "-E", f"LD_LIBRARY_PATH={TOOLS}/arm/lib"]
    return ["qemu-aarch64-static", "-cpu", "cortex-a76", "-L", root, *variables, TOOLS / "arm/bin/python3.11"]


@pytest.fixture(scope="module", params=["ai_edge_litert", "tflite_runtime"])
def runtime_name(request):
    return request.param


@pytest.fixture(scope="module")
def arm(python, runtime_name):
    with start_runtime(python, runtime_name) as run:
        yield run


@pytest.mark.parametrize("variant", EXPORT_OPTIONS)
def test_arm_passes_test_vector_and_known_answer(variant, arm, runtime_name):
    manifest = export_bundle(variant).manifest
    if (variant, runtime_name) == ("on_device int8", "tflite_runtime"):
        # TensorFlow Lite 2.14 runs this file and gives wrong scores, so a client must not start on it.
        with pytest.raises(RennError, match="not the known answer"):
            known_answer.check_runtime(manifest, bind_bundle_root(manifest, arm))
        return
    check_test_vector(manifest, bind_bundle_root(manifest, arm))
    check_protection(manifest, bind_bundle_root(manifest, arm))


def test_arm_float16_arithmetic_returns_nan_features(python):
    with start_runtime(python, "float16") as run:
        for variant in ("renn", "renn int8", "bounded", "masked"):
            manifest = export_bundle(variant).manifest
            for path, inputs, _ in list(iter_test_vector_calls(manifest))[:-1]:
                assert np.isnan(run(manifest.root / path, inputs)["features"]).all(), (variant, path)
            with pytest.raises(RennError, match="not the known answer"):
                known_answer.check_runtime(manifest, bind_bundle_root(manifest, run))
