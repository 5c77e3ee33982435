"""The development server's gRPC Predict service."""

import math
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from renn_tf.client import protos
from renn_tf.export.serving.model_repository import ModelRepository, RequestError, SignatureRunner
from renn_tf.export.serving.parse_limits import check_protobuf_fields
from renn_tf.export.serving.ports import HOST, listen

_POLL_SECONDS = 0.1
_STOP_GRACE_SECONDS = 1
_RESTART_GRACE_SECONDS = 30


@contextmanager
def serve_grpc(repository: ModelRepository, workers: Executor, port: int) -> Iterator[int]:
    """Serve Predict on loopback within the block, and yield the port.

    gRPC fixes its message size limit at startup, so the server restarts if a new version raises the limit.
    """
    listen(port).close()  # gRPC's own error does not say why a port is unavailable
    size_limit = repository.max_body_size
    server, port = _start_server(repository, workers, port, size_limit)
    stopped = threading.Event()

    def track_size_limit() -> None:
        nonlocal server, size_limit
        while not stopped.wait(_POLL_SECONDS):
            if repository.max_body_size > size_limit:
                size_limit = repository.max_body_size
                server.stop(_RESTART_GRACE_SECONDS).wait()
                server, _ = _start_server(repository, workers, port, size_limit)

    thread = threading.Thread(target=track_size_limit, name="renn-serve-grpc-limit", daemon=True)
    thread.start()
    try:
        yield port
    finally:
        stopped.set()
        thread.join()
        server.stop(_STOP_GRACE_SECONDS).wait()


def _start_server(
    repository: ModelRepository, workers: Executor, port: int, size_limit: int
) -> tuple[grpc.Server, int]:
    def handle(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return _predict(repository, body)
        except RequestError as error:
            return context.abort(grpc.StatusCode[error.code], str(error))

    methods = {"Predict": grpc.unary_unary_rpc_method_handler(handle)}
    options = [("grpc.max_receive_message_length", size_limit), ("grpc.so_reuseport", 0)]
    server = grpc.server(
        workers, [grpc.method_handlers_generic_handler(protos.SERVICE, methods)], options=options
    )
    port = server.add_insecure_port(f"{HOST}:{port}")
    server.start()
    return server, port


def _predict(repository: ModelRepository, body: bytes) -> bytes:
    repository.check_size(len(body))
    check_protobuf_fields(body, protos.PredictRequest.DESCRIPTOR, repository.max_rows)
    try:
        request = protos.PredictRequest.FromString(body)
    except DecodeError as error:
        raise RequestError("The message is not a PredictRequest.") from error
    spec = request.model_spec
    if not spec.name:
        raise RequestError("Missing ModelSpec name")
    pinned_version = spec.version.value if spec.HasField("version") else None
    version = repository.find_version(spec.name, pinned_version, spec.version_label)
    runner = version.get_signature(spec.signature_name)
    if list(request.inputs) != [runner.input]:
        raise RequestError(
            f"The signature's only input is {runner.input!r}. Received: inputs={list(request.inputs)[:8]}"
        )
    if list(request.output_filter) not in ([], [runner.output]):
        raise RequestError(f"The signature's only output is {runner.output!r}.")

    result = runner.run(_read_tensor(request.inputs[runner.input], runner))
    response = protos.PredictResponse(
        model_spec=protos.make_model_spec(spec.name, version.number, runner.signature)
    )
    protos.fill_tensor(response.outputs[runner.output], result.tolist() if runner.takes_bytes else result)
    return response.SerializeToString()


def _read_tensor(tensor: protos.Tensor, runner: SignatureRunner) -> list[bytes] | np.ndarray:
    shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
    runner.check_shape(shape)
    count = math.prod(shape)
    if runner.takes_bytes:
        if tensor.dtype != protos.DT_STRING:
            raise RequestError(f"Input {runner.input!r} must be DT_STRING.")
        if len(tensor.string_val) == count:
            return list(tensor.string_val)
    else:
        if tensor.dtype != protos.DT_FLOAT:
            raise RequestError(f"Input {runner.input!r} must be DT_FLOAT.")
        raw_bytes = tensor.tensor_content
        if len(raw_bytes) == count * np.float32().itemsize:
            return np.frombuffer(raw_bytes, "<f4").reshape(shape)
        if len(tensor.float_val) == count:
            return np.fromiter(tensor.float_val, np.float32, count).reshape(shape)
    raise RequestError(f"Input {runner.input!r} must hold the {count} values that its shape requires.")
