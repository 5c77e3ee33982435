"""The bundles that the `.ci/phone` tests share, and the checks that run on every other runtime."""

import functools
import json
import os
import select
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from renn_tf import export, zoo
from renn_tf.client import known_answer
from renn_tf.export.entropy_checks import make_invalid_entropy
from renn_tf.modular import combine_shares
from tests.ci.phone import worker
from tests.export.bundles import load_sample
from tests.models.factories import mark_trained

# The export options of each variant. With data, export also fits a familiarity score.
EXPORT_OPTIONS = {
    "on_device": {"android": True, "data": True},
    "on_device int8": {"quantize": "int8", "data": True},
    "renn": {"android": True},
    "renn float16": {"quantize": "float16"},
    "renn int8 weights": {"quantize": "int8"},
    "renn int8": {"quantize": "int8", "data": True},
    "bounded": {"android": True},
    "bounded int8": {"quantize": "int8", "data": True},
    "masked": {"android": True},
    "masked int8": {"quantize": "int8", "data": True},
}
PRESETS = {"renn": "lenet_fashion_mnist", "bounded": "lenet_fashion_mnist_bounded"}
CALL_TIMEOUT_SECONDS = 120  # one call may have to compile its file

_temporary_directory = tempfile.TemporaryDirectory(prefix="renn-phones-")


@functools.cache
def get_model(method):
    if method in PRESETS:
        return zoo.load(PRESETS[method])
    new_model = zoo.build("lenet", (28, 28, 1), 10, method, width=0.25, class_names=load_sample().class_names)
    new_model.compile("adam", "sparse_categorical_crossentropy")
    new_model.fit(load_sample().train.dataset(32, shuffle=True), verbose=0, shuffle=False)
    return new_model


@functools.cache
def export_bundle(variant):
    options = dict(EXPORT_OPTIONS[variant])
    if "data" in options:
        options["data"] = replace(
            load_sample(), train=load_sample().train.sample(600), test=load_sample().test.sample(16)
        )
    return export.save_bundle(
        mark_trained(get_model(variant.split()[0])),
        tempfile.mkdtemp(dir=_temporary_directory.name),
        trust_server=True,
        **options,
    )


@contextmanager
def start_runtime(python, mode, **environment):
    """Yield `run(path, inputs)`, which runs a file in a subprocess."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [*python, worker.__file__, mode], **pipes, env={**os.environ, **environment}
    ) as child:

        def run(path, inputs):
            worker.dump(str(path), inputs, child.stdin)
            if not select.select([child.stdout], [], [], CALL_TIMEOUT_SECONDS)[0]:
                child.kill()
                raise TimeoutError(f"{path} did not run within {CALL_TIMEOUT_SECONDS} s.")
            return worker.load(child.stdout)[1]

        try:
            yield run
        finally:
            child.kill()


def iter_test_vector_calls(manifest):
    """Yield each device file's path, its inputs in the test vector, and its outputs with their tolerances."""
    directory = manifest.root / "test_vector"
    index = json.loads((directory / "index.json").read_text())["tensors"]

    def read_tensor(name):
        return np.fromfile(directory / index[name]["file"], "<f4").reshape(index[name]["shape"])

    def read_output(name):
        return read_tensor(name), index[name]["relative_tolerance"]

    inputs = {"image": read_tensor("image")}
    *request_stages, last_stage = manifest.stages
    for round_index, stage in enumerate(request_stages):
        suffix = f"_{round_index}" if round_index else ""
        outputs = {name: read_output(name + suffix) for name in ("features", "key")}
        yield stage.path, {**inputs, "entropy": read_tensor(f"entropy{suffix}")}, outputs
        inputs = {"features": read_tensor(f"processed{suffix}"), "key": read_tensor(f"key{suffix}")}
    yield last_stage.path, inputs, {"scores": read_output("scores")}


def check_test_vector(manifest, run):
    """Check the test vector as docs/formats.md specifies."""
    for path, inputs, outputs in iter_test_vector_calls(manifest):
        results = run(path, inputs)
        for name, (expected, tolerance) in outputs.items():
            assert tolerance < 0.01 or manifest.quantize == "int8"
            actual = np.reshape(results[name], expected.shape).astype(np.float32)
            if name == "features" and manifest.encoding == "shares":
                np.testing.assert_array_equal(actual[0, 0], expected[0, 0])
                actual = combine_shares(actual)[0]
                expected = combine_shares(expected)[0]
            assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected), (path, name)


def is_all_non_finite(features):
    """Return True if every value is NaN, or the maximum float to which some kernels clamp NaN."""
    return not (np.abs(features) < np.finfo(np.float32).max).any()


def check_protection(manifest, run):
    """Assert that the known-answer test passes, and that invalid entropy gives non-finite features."""
    assert manifest.known_answer
    known_answer.check_runtime(manifest, run)
    for path, inputs, _ in list(iter_test_vector_calls(manifest))[:-1]:
        for defect, row in make_invalid_entropy(inputs["entropy"].shape[1]).items():
            assert is_all_non_finite(run(path, {**inputs, "entropy": row})["features"]), (path, defect)


def bind_bundle_root(manifest, run):
    return lambda path, inputs: run(manifest.root / path, inputs)
