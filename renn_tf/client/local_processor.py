"""Run a bundle's processor in this process. Unlike the rest of the client, this loads TensorFlow."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from renn_tf.client import wire
from renn_tf.client.allowed_ops import check_ops
from renn_tf.client.errors import sanitize_text
from renn_tf.client.manifest import MANIFEST, Manifest
from renn_tf.errors import RennError

_CALLER_THREAD_ONLY = -1  # a value of `inter_op_parallelism_threads`


class RowShapes(NamedTuple):
    """The shape of the values in one request row of a round, and in one reply row."""

    request: tuple[int, ...]
    reply: tuple[int, ...]


def read_meta_graph(directory: Path) -> meta_graph_pb2.MetaGraphDef:
    """Return the graph of an exported processor, after checking its ops against the allow-list."""
    file = directory / "saved_model.pb"
    if not file.is_file():
        raise RennError(f"{file} is missing. Copy the entire directory again, or remove it.")
    try:
        saved_model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    except DecodeError as error:
        raise RennError(f"{file} is damaged: it is not a SavedModel. Export the bundle again.") from error
    check_ops(saved_model, file)
    for meta_graph in saved_model.meta_graphs:
        if _has_processor_signatures(meta_graph):
            return meta_graph
    raise RennError(f"{file} lacks the signatures of a processor. Export the bundle again.")


def _has_processor_signatures(meta_graph: meta_graph_pb2.MetaGraphDef) -> bool:
    """Return True if there are two signatures for each round, each with one input and one output."""
    signatures = meta_graph.signature_def
    round_count = len(signatures) // 2
    expected_names = {
        wire.get_signature_name(index, numeric) for index in range(round_count) for numeric in (True, False)
    }
    if not expected_names or set(signatures) != expected_names:
        return False
    return all(len(definition.inputs) == len(definition.outputs) == 1 for definition in signatures.values())


class Servable:
    """One version's SavedModel, loaded. Only the graph that was checked runs, and no other file is read.

    Attributes:
        signatures: Each signature's definition, by its name.
        row_shapes: The shapes of each round.
    """

    def __init__(self, directory: Path) -> None:
        meta_graph = read_meta_graph(directory)
        # Copy them, because a submessage keeps its entire parent alive, including the weights.
        self.signatures = {
            name: meta_graph_pb2.SignatureDef.FromString(definition.SerializeToString())
            for name, definition in meta_graph.signature_def.items()
        }
        try:
            with tf.Graph().as_default() as graph:
                tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
            self._io_tensors = {
                name: _get_io_tensors(graph, definition) for name, definition in self.signatures.items()
            }
            self.row_shapes = [self._get_row_shapes(index) for index in range(len(self.signatures) // 2)]
        except (ValueError, TypeError, KeyError, tf.errors.OpError) as error:
            raise RennError(
                f"{directory} is not a graph that TensorFlow can load: {sanitize_text(str(error))}"
            ) from error
        # A processor is one chain of ops, so a thread pool would only add scheduling overhead.
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=_CALLER_THREAD_ONLY)
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        self._pid = os.getpid()

    def run(self, signature: str, values: np.ndarray | list[bytes]) -> np.ndarray:
        """Run a signature on any number of rows, in chunks, so that memory stays bounded."""
        if os.getpid() != self._pid:
            raise RennError(
                "TensorFlow would hang in a forked process, so the processor cannot run here. Pass "
                "`server` to the client, or create the client after the fork."
            )
        input_tensor, output_tensor = self._io_tensors[signature]
        starts = range(0, max(len(values), 1), wire.MAX_ROWS)
        try:
            chunks = [
                self._session.run(output_tensor, {input_tensor: values[start : start + wire.MAX_ROWS]})
                for start in starts
            ]
        except tf.errors.OpError as error:
            raise RennError(f"The processor failed: {sanitize_text(error.message)}") from error
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)

    def check_shapes(self, manifest: Manifest) -> None:
        """Raise `RennError` unless this is a processor for the manifest's device files."""
        expected_shapes = []
        for shapes in manifest.round_shapes:
            component_count = manifest.d // manifest.servers
            request = (component_count, shapes["features"][2])
            reply = (component_count, shapes["processed"][2])
            expected_shapes.append(RowShapes(request, reply))
        if self.row_shapes != expected_shapes:
            raise RennError(
                f"{manifest.saved_model} does not match {MANIFEST}: its rounds are {self.row_shapes!s:.200}, "
                f"and not {expected_shapes!s:.200}. Export the bundle again."
            )

    def _get_row_shapes(self, round_index: int) -> RowShapes:
        input_tensor, output_tensor = self._io_tensors[wire.get_signature_name(round_index, numeric=True)]
        return RowShapes(tuple(map(int, input_tensor.shape[1:])), tuple(map(int, output_tensor.shape[1:])))


def _get_io_tensors(graph: tf.Graph, signature: meta_graph_pb2.SignatureDef) -> tuple[tf.Tensor, tf.Tensor]:
    """Return a signature's input tensor and output tensor."""
    (input_info,) = signature.inputs.values()
    (output_info,) = signature.outputs.values()
    return graph.get_tensor_by_name(input_info.name), graph.get_tensor_by_name(output_info.name)


class LocalProcessor:
    """A bundle's processor, called as `features (batch, d, n) -> features (batch, d, m)`.

    It simulates all of a bundle's servers. For a bundle without servers, nothing is loaded.

    Example:
        >>> manifest = Manifest.load("bounded-bundle")
        >>> features = np.ones((2, manifest.d, manifest.feature_size))
        >>> LocalProcessor("bounded-bundle")(features).shape == (2, manifest.d, manifest.processed_size)
        True
    """

    def __init__(self, bundle: str | os.PathLike[str]) -> None:
        self._manifest = Manifest.load(bundle, check="server")
        if self._manifest.rounds:
            self._servable = Servable(self._manifest.saved_model)
            self._servable.check_shapes(self._manifest)

    def __call__(self, features: ArrayLike, round: int = 0) -> np.ndarray:
        shapes = self._manifest.round_shapes[round]
        expected_shape = tuple(shapes["features"][1:])
        array = np.asarray(features, np.float32)
        if array.shape[1:] != expected_shape:
            raise RennError(
                f"`features` must be a batch of shape {expected_shape}. Received: shape={array.shape}"
            )
        rows = array.reshape(-1, *self._servable.row_shapes[round].request)
        replies = self._servable.run(wire.get_signature_name(round, numeric=True), rows)
        return replies.reshape(-1, *shapes["processed"][1:])

    def exchange(self, rows: list[bytes], round: int = 0) -> list[bytes]:
        """Map request rows in the wire format to reply rows, as a server does."""
        return self._servable.run(wire.get_signature_name(round), rows).tolist()
