"""Receipts from the exported graph: every type of fault must raise instead of giving a prediction."""

import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from renn_tf.client import Client, ServerError, receipts, wire
from renn_tf.client.allowed_ops import iter_nodes
from renn_tf.client.codec import Codec
from renn_tf.client.local_processor import Servable
from renn_tf.export.savedmodel.fingerprint import compute_fingerprint, get_graph_weights
from tests.export.bundles import copy_bundle
from tests.methods.masked import networks
from tests.server_helpers import edit_graph, get_tiny_bundle, make_images


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=40), st.sampled_from([1, 5001]))
def test_checksum_matches_documented_formula(chunk, repeat_count):
    row = chunk * repeat_count
    words = [int.from_bytes(row[start : start + 2], "little") for start in range(0, len(row), 2)]
    weighted_sum = sum(position * word for position, word in enumerate(words, 1))
    assert receipts.compute_checksum(row) == struct.pack("<II", sum(words) % 2**32, weighted_sum % 2**32)


@pytest.mark.parametrize("payload", wire.PAYLOADS)
def test_codec_detects_every_flipped_reply_bit(payload):
    tiny = get_tiny_bundle()
    codec = Codec(tiny.manifest, 0, payload)
    requests = codec.pack(tiny.make_features(1))
    (reply,) = tiny.processor.exchange(requests)
    assert (len(requests[0]), len(reply)) == (codec.request_size, codec.reply_size)
    codec.read(requests, [reply])
    for bit in range(8 * len(reply)):
        corrupted = (int.from_bytes(reply) ^ (1 << bit)).to_bytes(len(reply))
        with pytest.raises(ServerError):
            codec.read(requests, [corrupted])


def test_codec_detects_every_flipped_request_bit():
    tiny = get_tiny_bundle()
    codec = Codec(tiny.manifest, 0, "int8")
    (request,) = codec.pack(tiny.make_features(1))
    corrupted = [
        (int.from_bytes(request) ^ (1 << bit)).to_bytes(len(request)) for bit in range(8 * len(request))
    ]
    for reply in tiny.processor.exchange(corrupted):
        with pytest.raises(ServerError):
            codec.read([request], [reply])


def test_batched_rows_get_separate_receipts():
    tiny = get_tiny_bundle()
    codecs = [Codec(tiny.manifest, 0, payload) for payload in wire.PAYLOADS]
    requests = [codec.pack(tiny.make_features(1, seed))[0] for seed, codec in enumerate(codecs)]
    _, *replies = tiny.processor.exchange([b"junk", *requests])
    for codec, request, reply in zip(codecs, requests, replies, strict=True):
        codec.read([request], [reply])
        with pytest.raises(ServerError, match="another request"):
            codec.read(codec.pack(tiny.make_features(1, seed=9)), [reply])


def get_kernel_tensors(meta_graph):
    tensors = [node.attr["value"].tensor for node in iter_nodes(meta_graph.graph_def) if node.op == "Const"]
    return [tensor for tensor in tensors if len(tensor.tensor_shape.dim) == 4]


def flip_last_bit(tensor):
    tensor_bytes = tensor.tensor_content
    tensor.tensor_content = tensor_bytes[:-4] + bytes([tensor_bytes[-4] ^ 1]) + tensor_bytes[-3:]


def test_client_detects_flipped_low_bit_of_weight(tmp_path):
    bundle = get_tiny_bundle().copy(tmp_path)
    with edit_graph(bundle) as meta_graph:
        flip_last_bit(get_kernel_tensors(meta_graph)[0])
    with pytest.raises(ServerError, match="weights are not this bundle's") as caught:
        Client(bundle).predict(make_images(1))
    assert caught.value.reason == "other_weights"


def test_share_receipt_covers_kernels_of_each_round(tmp_path):
    report = networks.get_export_report()
    manifest, bundle = report.manifest, copy_bundle(report, tmp_path)
    with edit_graph(bundle) as meta_graph:
        for kernel in get_kernel_tensors(meta_graph):
            flip_last_bit(kernel)
    servable = Servable(bundle / manifest.saved_model.relative_to(manifest.root))
    for index, shapes in enumerate(manifest.round_shapes):
        codec = Codec(manifest, index)
        requests = codec.pack(np.zeros((1, 1, shapes["features"][2])))  # zeros keep the sums correct
        with pytest.raises(ServerError, match="weights are not this bundle's"):
            codec.read(requests, servable.run(wire.get_signature_name(index), requests).tolist())


def test_fingerprint_covers_every_weight_type():
    def compute_test_fingerprint(scalar=2.0, vector=3.0, integer=4, captured=5.0):
        captured_tensor = tf.fill((40, 40), captured)  # large enough to stay out of the function's own graph

        @tf.function(autograph=False)
        def compute_in_graph():
            _ = tf.constant(scalar) * tf.constant([1, vector]), tf.constant([[1, integer]]), -captured_tensor
            return compute_fingerprint(
                [weight.tensor for weight in get_graph_weights(tf.compat.v1.get_default_graph())]
            )

        return compute_in_graph().numpy().tobytes()

    changed_fingerprints = [
        compute_test_fingerprint(scalar=0.0),
        compute_test_fingerprint(vector=0.0),
        compute_test_fingerprint(integer=0),
        compute_test_fingerprint(captured=0.0),
    ]
    assert compute_test_fingerprint() == compute_test_fingerprint()
    assert len({compute_test_fingerprint(), *changed_fingerprints}) == 5


def test_fingerprint_is_constant_folded():
    tiny = get_tiny_bundle()
    servable = Servable(tiny.manifest.saved_model)
    input_tensor, output_tensor = servable._io_tensors[wire.SIGNATURE]
    options, run_metadata = tf.compat.v1.RunOptions(output_partition_graphs=True), tf.compat.v1.RunMetadata()
    servable._session.run(output_tensor, {input_tensor: [b""]}, options=options, run_metadata=run_metadata)
    executed_ops = {node.op for graph in run_metadata.partition_graphs for node in graph.node}
    assert "DecodePaddedRaw" in executed_ops
    assert "Fingerprint" not in executed_ops
