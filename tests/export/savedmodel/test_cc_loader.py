"""Processors under TensorFlow's C++ loader. `.ci/older-tensorflow` points this at an older TensorFlow."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from renn_tf import convert, zoo
from renn_tf.client import receipts, wire
from renn_tf.client.allowed_ops import iter_nodes
from renn_tf.client.local_processor import read_meta_graph
from renn_tf.export.savedmodel import write_saved_model
from tests.server_helpers import strip_receipts

pytestmark = pytest.mark.slow

VERSION = 1_800_000_000_000


def build_all_layers_model(method="renn"):
    image = keras.Input((8, 8, 1))
    x = start = layers.Conv2D(4, 3, padding="same", name="stem")(image)
    x = layers.Conv2D(4, 3, groups=2)(layers.ZeroPadding2D(1)(x))
    x = layers.DepthwiseConv2D(3, padding="same", dilation_rate=2)(
        layers.ReLU()(layers.BatchNormalization()(x))
    )
    x = layers.Concatenate()([layers.Add()([x, start]), start])
    x = layers.Dropout(0.5)(layers.AveragePooling2D(2)(layers.MaxPooling2D()(x)))
    x = layers.Dense(3, name="logits")(layers.GlobalAveragePooling2D()(x))
    options = {"d": 5} if method == "renn" else {}
    return convert(keras.Model(image, layers.Softmax()(x)), "stem", "logits", method=method, **options)


MODELS = {
    "every_layer": build_all_layers_model,
    "lenet": lambda: zoo.build("lenet", (8, 8, 1), 4, width=0.125),
    "resnet": lambda: zoo.build("resnet20", (8, 8, 3), 4, d=2, width=0.25),
    "plain": lambda: zoo.build("resnet20", (8, 8, 3), 4, method="plain", width=0.25),
}


def make_job(directory, signature, shape, pieces):
    definition = read_meta_graph(directory).signature_def[signature]
    (input_info,), (output_info,) = definition.inputs.values(), definition.outputs.values()
    return {
        "directory": str(directory),
        "input": input_info.name,
        "output": output_info.name,
        "strings": wire.is_bytes_signature(signature),
        "shape": shape,
        "pieces": [base64.b64encode(piece).decode() for piece in pieces],
    }


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """Run every model in one new process. Return its report, and for each model what Keras computes."""
    server, jobs, expected = tmp_path_factory.mktemp("server"), {}, {}
    fingerprints, requests = {}, {}
    for name, build in MODELS.items():
        keras.utils.set_random_seed(0)
        model = build()
        directory, fingerprints[name] = write_saved_model(model, server, name, VERSION)
        _, d, n = model.processor.input_shape
        features = 5 * np.random.default_rng(0).standard_normal((2, d, n), np.float32)
        rows = [row for payload in wire.PAYLOADS for row in wire.pack_rows(features, VERSION, payload)]
        requests[name] = rows
        received = wire.unpack_rows(rows, VERSION, (d, n))
        expected[name] = np.asarray(model.processor(received))
        jobs[name, "floats"] = make_job(directory, "serving_default", (2, d, n), [features.tobytes()])
        jobs[name, "bytes"] = make_job(directory, "bytes", (7,), [*rows, b"junk"])
        jobs[name, "long row"] = make_job(directory, "serving_default", (1, d, 2 * n), [features.tobytes()])
        jobs[name, "matrix of strings"] = make_job(directory, "bytes", (1, 2), rows[:2])
    masked = build_all_layers_model("masked")
    directory, fingerprints["masked"] = write_saved_model(masked, server, "masked", VERSION)
    expected["masked"] = []
    for round_index, round_spec in enumerate(masked.protocol().rounds):
        shares = np.random.default_rng(0).integers(-(2**23), 2**23, (2, 1, round_spec.shapes["features"][2]))
        expected["masked"].append(round_spec.exact(shares))
        requests["masked", round_index] = wire.pack_shares(shares, VERSION)
        jobs["masked", round_index] = make_job(
            directory, wire.get_signature_name(round_index), (2,), requests["masked", round_index]
        )

    python = os.environ.get("RENN_LOADER_PYTHON", sys.executable)
    script = Path(__file__).with_name("cc_loader.py")
    process = subprocess.run(
        [python, script], input=json.dumps([*jobs.values()]), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    results = dict(zip(jobs, report["results"], strict=True))
    report |= {"fingerprints": fingerprints, "requests": requests}
    return {**report, "results": results, "expected": expected, "server": server, "log": process.stderr}


def test_loader_has_expected_version_and_no_python_packages(loaded):
    assert loaded["version"] == os.environ.get("RENN_LOADER_VERSION", tf.__version__)
    assert not {"keras", "tensorflow", "renn_tf"} & set(loaded["modules"])
    assert "NodeDef mentions attribute" not in loaded["log"]  # which an older loader only logs, and ignores


@pytest.mark.parametrize("name", MODELS)
def test_signatures_match_keras(loaded, name):
    expected = loaded["expected"][name]
    peaks = np.abs(expected).max(axis=(1, 2), keepdims=True)
    assert (peaks > 0).all()
    (floats,) = map(base64.b64decode, loaded["results"][name, "floats"]["pieces"])
    assert (
        np.abs(np.frombuffer(floats, "<f4").reshape(expected[:2].shape) - expected[:2]) <= 1e-4 * peaks[:2]
    ).all()

    *rows, error_reply = map(base64.b64decode, loaded["results"][name, "bytes"]["pieces"])
    for request, reply in zip(loaded["requests"][name], rows, strict=True):
        receipts.check_receipt(request, reply, 0, loaded["fingerprints"][name][0])
    errors = np.abs(wire.unpack_rows(strip_receipts(rows), VERSION, expected.shape[1:]) - expected) / peaks
    assert (errors.max(axis=(1, 2)) <= np.repeat([1e-4, 6e-4, 4.1e-3], 2)).all()
    assert error_reply[3] == wire.Status.MALFORMED


@pytest.mark.parametrize("name", [*MODELS, "masked"])
def test_fingerprint_covers_all_functions_with_kernels(loaded, name):
    library = read_meta_graph(loaded["server"] / name / str(VERSION)).graph_def.library
    with_kernels = [
        function
        for function in library.function
        if any(
            node.op == "Const" and len(node.attr["value"].tensor.tensor_content) > 64
            for node in function.node_def
        )
    ]
    assert with_kernels
    assert all("Fingerprint" in {node.op for node in function.node_def} for function in with_kernels)


def test_share_rounds_are_exact(loaded):
    assert len(loaded["expected"]["masked"]) == 2
    for round_index, expected in enumerate(loaded["expected"]["masked"]):
        rows = list(map(base64.b64decode, loaded["results"]["masked", round_index]["pieces"]))
        for request, reply in zip(loaded["requests"]["masked", round_index], rows, strict=True):
            receipts.check_receipt(request, reply, round_index, loaded["fingerprints"]["masked"][round_index])
        np.testing.assert_array_equal(
            wire.unpack_shares(strip_receipts(rows), VERSION, expected.shape[1:]), expected
        )


@pytest.mark.parametrize("case", ["long row", "matrix of strings"])
def test_graph_rejects_wrong_shape(loaded, case):
    assert "is not compatible with expected shape" in loaded["results"]["lenet", case]["error"]


def test_graph_does_not_request_xla(loaded):
    graph = read_meta_graph(loaded["server"] / f"every_layer/{VERSION}").graph_def
    assert not any("_XlaMustCompile" in part.attr for part in (*iter_nodes(graph), *graph.library.function))
    assert "Compiled cluster using XLA" not in loaded["log"]
