import numpy as np
import pytest
import tensorflow as tf

from renn_tf.client import Client
from renn_tf.client.allowed_ops import ALLOWED_OPS
from renn_tf.client.local_processor import LocalProcessor, Servable
from renn_tf.errors import RennError
from renn_tf.export import serving
from tests.server_helpers import edit_graph, edit_manifest, get_tiny_bundle


@pytest.mark.parametrize("row_count", [0, 1, 70])
def test_local_processor_matches_keras(row_count):
    tiny = get_tiny_bundle()
    expected = np.asarray(tiny.model.processor(tiny.make_features(70)))[:row_count]
    np.testing.assert_allclose(
        tiny.processor(tiny.make_features(70)[:row_count]), expected, rtol=1e-4, atol=1e-3
    )


def test_local_processor_rejects_wrong_feature_shape():
    with pytest.raises(RennError, match=r"Received: shape=\(2, 5\)"):
        get_tiny_bundle().processor(np.zeros((2, 5)))


def inject_into_graph(graph, target):
    with tf.Graph().as_default() as extra_graph:
        tf.io.write_file(str(target), "x", name="write")
    graph.node.extend(extra_graph.as_graph_def().node)
    next(node for node in graph.node if node.op == "EnsureShape").input.append("^write")


def inject_into_function(graph, target):
    @tf.function(autograph=False)
    def write():
        tf.io.write_file(str(target), "x")

    graph.library.function.append(write.get_concrete_function().function_def)


def inject_as_call_target(graph, _):
    graph.node.add(name="call", op="PartitionedCall").attr["f"].func.name = "WriteFile"


def inject_behind_same_named_function(graph, _):
    graph.library.function.add().signature.name = "WriteFile"
    graph.node.add(name="call", op="WriteFile")


@pytest.mark.parametrize(
    "inject",
    [inject_into_graph, inject_into_function, inject_as_call_target, inject_behind_same_named_function],
)
def test_loaders_reject_graph_with_file_write_op(tmp_path, inject):
    bundle, target = get_tiny_bundle().copy(tmp_path), tmp_path / "written"
    with edit_graph(bundle) as meta_graph:
        inject(meta_graph.graph_def, target)
    for load in (LocalProcessor, Client, lambda bundle: serving.running(bundle).__enter__()):
        with pytest.raises(RennError, match="outside the allow-list: 'WriteFile'"):
            load(bundle)
    assert not target.exists()


def test_allow_list_has_only_registered_ops_without_side_effects():
    definitions = [tf.Graph().op_def_for_type(op) for op in ALLOWED_OPS]
    assert {op.name for op in definitions if op.is_stateful} == {"StatefulPartitionedCall"}
    string_input_ops = {op.name for op in definitions if any(arg.type == tf.string for arg in op.input_arg)}
    assert string_input_ops == {"DecodePaddedRaw", "Fingerprint", "StringLength", "Substr"}


def test_local_processor_rejects_truncated_saved_model(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    (file,) = bundle.glob("server/*/*/saved_model.pb")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(RennError, match="SHA-256"):
        LocalProcessor(bundle)
    with pytest.raises(RennError, match="not a SavedModel"):
        Servable(file.parent)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda meta_graph: meta_graph.signature_def.pop("bytes"), "lacks the signatures"),
        (lambda meta_graph: meta_graph.graph_def.node.pop(0), "not a graph that TensorFlow can load"),
        (lambda meta_graph: meta_graph.signature_def["bytes"].inputs["request"].Clear(), "not a graph"),
    ],
)
def test_local_processor_rejects_invalid_graph(tmp_path, damage, expected):
    bundle = get_tiny_bundle().copy(tmp_path)
    with edit_graph(bundle) as meta_graph:
        damage(meta_graph)
    with pytest.raises(RennError, match=expected):
        LocalProcessor(bundle)


def test_local_processor_rejects_shapes_that_differ_from_manifest(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    edit_manifest(
        bundle, round_shapes=[{**get_tiny_bundle().manifest.round_shapes[0], "processed": [1, 3, 9]}]
    )
    with pytest.raises(RennError, match=r"does not match manifest\.json"):
        LocalProcessor(bundle)
