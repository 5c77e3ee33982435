"""Write a model's processor as a SavedModel for TF Serving.

The weights are constants in the graph. So a loader has no checkpoint to restore, the graph needs no file I/O
op, and TensorFlow constant-folds everything that depends only on the weights at load time.
"""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from renn_tf._utils.internals import clear_xla_attributes
from renn_tf.client import protos, wire
from renn_tf.client.allowed_ops import check_ops, iter_nodes
from renn_tf.errors import RennError
from renn_tf.export.savedmodel.bytes_signature import ServedRound, process_rows
from renn_tf.export.savedmodel.fingerprint import (
    FINGERPRINT_BYTES,
    Weight,
    compute_fingerprint,
    get_graph_weights,
)
from renn_tf.facts import Encoding
from renn_tf.models.protocol import Protocol, Round

if TYPE_CHECKING:
    from renn_tf.models import SplitModel

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
_FEATURES = "features"  # the input and the output of a numeric signature
# A protobuf message holds less than 2 GiB, of which 16 MiB are reserved for the graph's ops.
MAX_WEIGHT_BYTES = 2**31 - 2**24
_BYTES_PER_WEIGHT = 4  # float32, or int32 for shares


class SavedVersion(NamedTuple):
    """A version's directory, and the manifest's `fingerprints` for it."""

    directory: Path
    fingerprints: list[str]


def check_processor_size(model: SplitModel) -> None:
    """Raise `RennError` if the servers' weights cannot fit in a SavedModel. No kernel is read or copied."""
    weight_bytes = _BYTES_PER_WEIGHT * model.count_server_weights()
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise RennError(
            f"The processor's weights must take at most {MAX_WEIGHT_BYTES:,} bytes, since a SavedModel is "
            "one protobuf message of under 2 GiB. Move `encoder_until` or `processor_until` so that the "
            f"servers get fewer weights. Received: weight_bytes={weight_bytes:,}"
        )


def write_saved_model(
    model: SplitModel,
    directory: str | os.PathLike[str],
    name: str,
    version: int,
    protocol: Protocol | None = None,
) -> SavedVersion:
    """Write `directory/name/version` with its warm-up records. A model with no round writes nothing.

    The directory appears atomically, since TF Serving polls for versions and would load a partial one.
    """
    target = Path(directory, wire.check_name(name), str(wire.check_version(version)))
    if target.exists():
        raise RennError(f"{target} exists, and a version never changes once written. Use a new version.")
    rounds = []
    fingerprints = []
    for index, round_spec in enumerate((protocol or model.protocol()).rounds):
        served_round, fingerprint = _trace_round(round_spec, index, version, model.servers, model.encoding)
        rounds.append(served_round)
        fingerprints.append(fingerprint)
    if not rounds:
        return SavedVersion(target, [])
    saved_model = _build_saved_model(rounds)
    check_ops(saved_model, "The processor")

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as scratch_directory:
        version_directory = Path(scratch_directory, "model")
        (version_directory / WARM_UP_FILE).parent.mkdir(parents=True)
        (version_directory / "saved_model.pb").write_bytes(saved_model.SerializeToString(deterministic=True))
        _write_warm_up(version_directory / WARM_UP_FILE, name, rounds)
        version_directory.rename(target)
    return SavedVersion(target, fingerprints)


def _trace_round(
    round_spec: Round, index: int, version: int, servers: int, encoding: Encoding
) -> tuple[ServedRound, str]:
    """Return a round traced with its weights as constants, and the fingerprint of those weights."""
    _, d, feature_size = round_spec.shapes["features"]
    request_shape = (d // servers, feature_size)
    reply_shape = (d // servers, round_spec.shapes["processed"][2])
    arrays = [keras.ops.convert_to_numpy(variable) for variable in round_spec.variables]
    weights: list[Weight] = []

    def process(features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        constants = [tf.constant(array) for array in arrays]
        with keras.StatelessScope(list(zip(round_spec.variables, constants, strict=True))):
            result = tf.cast(round_spec.process(features), tf.float32)
        weights.extend(get_graph_weights(tf.compat.v1.get_default_graph()))
        return result, compute_fingerprint([weight.tensor for weight in weights])

    def make_empty_outputs() -> tuple[tf.Tensor, tf.Tensor]:
        return tf.zeros((0, *reply_shape)), tf.zeros(FINGERPRINT_BYTES, tf.uint8)

    def run(features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # oneDNN's fused convolutions give an empty batch the wrong shape, and the next op then fails.
        result, fingerprint = tf.cond(tf.size(features) > 0, lambda: process(features), make_empty_outputs)
        return tf.ensure_shape(result, (None, *reply_shape)), fingerprint

    function = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec((None, *request_shape)))
    expected = compute_fingerprint([tf.constant(weight.value) for weight in weights])
    weights.clear()  # the function keeps this list alive
    served_round = ServedRound(
        process=function,
        request_shape=request_shape,
        reply_shape=reply_shape,
        index=index,
        version=version,
        encoding=encoding,
    )
    return served_round, expected.numpy().tobytes().hex()


def _build_saved_model(rounds: list[ServedRound]) -> saved_model_pb2.SavedModel:
    """Return the `SavedModel` message, with two signatures for each round: for tensors, and for bytes.

    The rounds must be traced already: inside a bare graph, `==` on tensors silently means `is`.
    """
    signatures = {}
    with tf.Graph().as_default() as graph:
        for served_round in rounds:
            # TF Serving does not validate a request against its signature's shape, so the graph does.
            features = tf.compat.v1.placeholder(tf.float32, (None, *served_round.request_shape), _FEATURES)
            processed, _ = served_round.process(tf.ensure_shape(features, features.shape))
            name = wire.get_signature_name(served_round.index, numeric=True)
            signatures[name] = _make_signature(_FEATURES, features, _FEATURES, processed)

            rows = tf.compat.v1.placeholder(tf.string, (None,), wire.INPUT)
            replies = tf.ensure_shape(process_rows(tf.ensure_shape(rows, rows.shape), served_round), (None,))
            signatures[wire.get_signature_name(served_round.index)] = _make_signature(
                wire.INPUT, rows, wire.OUTPUT, replies
            )

    saved_model = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta_graph = saved_model.meta_graphs.add(graph_def=graph.as_graph_def(), signature_def=signatures)
    meta_graph.meta_info_def.tags.append(tf.saved_model.SERVING)
    meta_graph.meta_info_def.tensorflow_version = tf.__version__
    # Keras requests XLA for a grouped convolution. TF Serving has no XLA, and the default kernel works.
    for node in (*iter_nodes(meta_graph.graph_def), *meta_graph.graph_def.library.function):
        clear_xla_attributes(node)
    return saved_model


def _make_signature(
    input_name: str, input_tensor: tf.Tensor, output_name: str, output_tensor: tf.Tensor
) -> meta_graph_pb2.SignatureDef:
    def to_tensor_info(tensor: tf.Tensor) -> meta_graph_pb2.TensorInfo:
        return meta_graph_pb2.TensorInfo(
            name=tensor.name, dtype=tensor.dtype.as_datatype_enum, tensor_shape=tensor.shape.as_proto()
        )

    return meta_graph_pb2.SignatureDef(
        inputs={input_name: to_tensor_info(input_tensor)},
        outputs={output_name: to_tensor_info(output_tensor)},
        method_name=tf.saved_model.PREDICT_METHOD_NAME,
    )


def _write_warm_up(path: Path, name: str, rounds: list[ServedRound]) -> None:
    """Write a noise request for each signature and payload in use, so no user data reaches the server."""
    requests = []
    for served_round in rounds:
        version = served_round.version
        noise = np.random.default_rng(0).standard_normal((1, *served_round.request_shape), np.float32)
        if served_round.encoding == "shares":
            rows = wire.pack_shares(np.rint(noise), version)
        else:
            rows = [wire.pack_rows(noise, version, payload)[0] for payload in wire.PAYLOADS]
            numeric_signature = wire.get_signature_name(served_round.index, numeric=True)
            requests.append(protos.make_predict_request(name, version, numeric_signature, _FEATURES, noise))
        for row in rows:
            requests.append(
                protos.make_predict_request(
                    name, version, wire.get_signature_name(served_round.index), wire.INPUT, [row]
                )
            )
    with tf.io.TFRecordWriter(str(path)) as writer:
        for request in requests:
            record = protos.PredictionLog(predict_log=protos.PredictionLog.PredictLog(request=request))
            writer.write(record.SerializeToString())
