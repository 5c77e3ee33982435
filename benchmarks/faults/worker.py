"""Run the benchmark for one release. It is a script, so that it can import the baseline checkout.

It must therefore work with the API of both releases. Its arguments are the directory of the network and the
images, and a directory for its bundles. It reads a task and a method per line, and replies in JSON.
"""

import base64
import collections
import functools
import inspect
import json
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING

import keras
import numpy as np
from tensorflow.core.protobuf import saved_model_pb2

from renn_tf import RennError, convert, export
from renn_tf.client import Client, allowed_ops, device
from renn_tf.client.manifest import Manifest
from renn_tf.export import serving

if TYPE_CHECKING or hasattr(allowed_ops, "iter_nodes"):
    from renn_tf.client.allowed_ops import iter_nodes
    from renn_tf.client.local_processor import Servable
else:  # the names in the baseline checkout
    from renn_tf.client.allowed_ops import all_nodes as iter_nodes
    from renn_tf.client.local import Servable

type Rows = list[bytes]
# Given a signature's name and the request rows, return the reply rows.
type Responder = Callable[[str, Rows], Rows]

CUTS = ("first_pool", "logits")
TRANSPORT_FAULT_COUNTS = {"replayed": 200, "swapped": 200, "request_bit": 100, "reply_bit": 100}
CORRUPTED_SERVER_COUNT = 10  # each has a different bit flipped
IMAGES_PER_SERVER = 10
OTHER_WEIGHTS_IMAGE_COUNT = 100
CHILD_COUNT = 4
IMAGES_PER_CHILD = 25
CHILD_TIMEOUT_SECONDS = 20
CALLS_PER_SAMPLE = 20
FINGERPRINT = slice(-24, -16)  # of a reply


class ScriptedServer(ThreadingHTTPServer):
    """A server with a replaceable `responder`. It counts the body bytes."""

    def __init__(self, responder: Responder) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.responder = responder
        self.body_bytes = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """Ignore client disconnections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ScriptedServer

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(body)
        rows = [base64.b64decode(row["b64"]) for row in request["instances"]]
        replies = self.server.responder(request["signature_name"], rows)
        predictions = [{"b64": base64.b64encode(row).decode()} for row in replies]
        reply = json.dumps({"predictions": predictions}, separators=(",", ":")).encode()
        self.server.body_bytes += len(body) + len(reply)
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply))

    def log_message(self, *_: object) -> None:
        pass


class FaultInjector:
    """One method's bundle and healthy servers. The public methods are the benchmark's tasks."""

    def __init__(self, input_directory: Path, bundle_directory: Path, method: str) -> None:
        self.bundle = bundle_directory / method
        if not self.bundle.exists():
            model = convert(keras.saving.load_model(input_directory / "network.keras"), *CUTS, method=method)
            accepts_trust_server = "trust_server" in inspect.signature(export.save_bundle).parameters
            if accepts_trust_server:
                export.save_bundle(model, self.bundle, trust_server=True)
            else:
                export.save_bundle(model, self.bundle)
        self.manifest = Manifest.load(self.bundle)
        self.images = np.load(input_directory / "images.npy")
        self._stack = ExitStack()  # the servers last as long as the process
        self._rng = np.random.default_rng(0)
        self._unused_images = iter(self.images)

    @functools.cached_property
    def client(self) -> Client:
        """A client of real development servers, without retries."""
        servers = [
            self._stack.enter_context(serving.running(self.bundle)) for _ in range(self.manifest.servers)
        ]
        return Client(self.bundle, [server.url for server in servers], retries=0, timeout=600)

    @functools.cached_property
    def _healthy_responder(self) -> Responder:
        return _load_responder(self.manifest.saved_model)

    def count_false_alarms(self) -> dict[str, int]:
        """Count the images that raise an error without a fault."""
        alarms = 0
        for batch in np.array_split(self.images, len(self.images) // 25):
            try:
                self.client.predict(batch)
            except RennError:
                alarms += len(batch)
        return {"pictures": len(self.images), "alarms": alarms}

    def count_body_bytes(self) -> int:
        """Return the request and reply bytes of one image, over all servers."""
        with self._start_scripted_servers() as (client, servers):
            client.predict(self.images[:1])
            return sum(server.body_bytes for server in servers)

    def take_timing_sample(self) -> dict[str, float]:
        """Return the median wall time per image, and the CPU time of the client and its servers."""
        client = self.client
        seconds = []
        processor_start = time.process_time()
        for image in self.images[:CALLS_PER_SAMPLE]:
            start = time.perf_counter()
            client.predict(image[None])
            seconds.append(time.perf_counter() - start)
        processor_seconds = (time.process_time() - processor_start) / CALLS_PER_SAMPLE
        return {"seconds": statistics.median(seconds), "processor_seconds": processor_seconds}

    def inject_faults(self) -> dict[str, dict[str, int]]:
        """Return the call counts by fault and outcome."""
        outcomes: dict[str, list[str]] = collections.defaultdict(list)
        for fault, count in TRANSPORT_FAULT_COUNTS.items():
            batch_size = 2 if fault == "swapped" else 1
            outcomes[fault] = self._run_with_fault(
                functools.partial(self._make_transport_fault, fault), count, batch_size
            )
        for _ in range(CORRUPTED_SERVER_COUNT):
            corrupted = self._make_responder_with_kernels(self._flip_one_bit)
            outcomes["weight_bit"] += self._run_with_fault(lambda: corrupted, IMAGES_PER_SERVER)  # noqa: B023
            if self.manifest.method == "masked":
                failing = functools.partial(self._make_memory_fault, corrupted)
                outcomes["memory_bit"] += self._run_with_fault(failing, IMAGES_PER_SERVER)
        other_responder = self._make_responder_with_kernels(self._shuffle_kernels)
        outcomes["other_weights"] = self._run_with_fault(lambda: other_responder, OTHER_WEIGHTS_IMAGE_COUNT)
        outcomes["fork"] = self._run_after_fork()
        return {fault: collections.Counter(fault_outcomes) for fault, fault_outcomes in outcomes.items()}

    @contextmanager
    def _start_scripted_servers(self) -> Iterator[tuple[Client, list[ScriptedServer]]]:
        servers = [ScriptedServer(self._healthy_responder) for _ in range(self.manifest.servers)]
        urls = [f"http://127.0.0.1:{server.server_port}" for server in servers]
        with Client(self.bundle, urls, retries=0, timeout=600) as client:
            yield client, servers
        for server in servers:
            server.shutdown()
            server.server_close()

    def _run_with_fault(
        self, make_fault: Callable[[], Responder], count: int, batch_size: int = 1
    ) -> list[str]:
        """Make `count` calls, each with new images and a fault in one server."""
        outcomes = []
        with self._start_scripted_servers() as (client, servers):
            for _ in range(count):
                batch = np.stack([next(self._unused_images) for _ in range(batch_size)])
                labels = client.predict(batch).argmax(axis=1)
                faulty = servers[self._rng.integers(len(servers))]
                faulty.responder = make_fault()
                outcomes.append(_classify_outcome(client, batch, labels))
                faulty.responder = self._healthy_responder
        return outcomes

    def _make_transport_fault(self, fault: str) -> Responder:
        """Return a responder that has the transport fault `fault` in one random round."""
        index = self._rng.integers(self.manifest.rounds)
        target_signature = f"bytes_{index}" if index else "bytes"
        previous_replies = (
            self._record_replies(next(self._unused_images))[target_signature] if fault == "replayed" else []
        )

        def respond(signature: str, rows: Rows) -> Rows:
            if signature != target_signature:
                return self._healthy_responder(signature, rows)
            if fault == "replayed":
                return previous_replies
            if fault == "swapped":
                return self._healthy_responder(signature, rows)[::-1]
            if fault == "request_bit":
                return self._healthy_responder(signature, [self._flip_random_bit(row) for row in rows])
            return [self._flip_random_bit(row) for row in self._healthy_responder(signature, rows)]

        return respond

    def _record_replies(self, image: np.ndarray) -> dict[str, Rows]:
        """Return the first server's replies for `image`, by signature."""
        client, first = self._recorder
        replies = {}

        def record(signature: str, rows: Rows) -> Rows:
            replies[signature] = self._healthy_responder(signature, rows)
            return replies[signature]

        first.responder = record
        client.predict(image[None])
        return replies

    @functools.cached_property
    def _recorder(self) -> tuple[Client, ScriptedServer]:
        client, servers = self._stack.enter_context(self._start_scripted_servers())
        return client, servers[0]

    def _make_memory_fault(self, corrupted: Responder) -> Responder:
        """Return a responder with the correct fingerprint, but outputs from corrupted weights."""

        def respond(signature: str, rows: Rows) -> Rows:
            reply = bytearray(corrupted(signature, rows)[0])
            if getattr(self.manifest, "fingerprints", None):
                reply[FINGERPRINT] = self._healthy_responder(signature, rows)[0][FINGERPRINT]
            return [bytes(reply)]

        return respond

    def _make_responder_with_kernels(self, transform: Callable[[list[bytes]], list[bytes]]) -> Responder:
        """Return a responder for a SavedModel whose kernels were modified by `transform`."""
        saved = saved_model_pb2.SavedModel.FromString(
            (self.manifest.saved_model / "saved_model.pb").read_bytes()
        )
        nodes = [node for node in iter_nodes(saved.meta_graphs[0].graph_def) if node.op == "Const"]
        tensors = [node.attr["value"].tensor for node in nodes]
        kernels = [
            tensor for tensor in tensors if len(tensor.tensor_shape.dim) > 1 and tensor.ByteSize() > 1000
        ]
        changed = transform([kernel.tensor_content for kernel in kernels])
        for kernel, kernel_bytes in zip(kernels, changed, strict=True):
            kernel.tensor_content = kernel_bytes
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "saved_model.pb").write_bytes(saved.SerializeToString())
            return _load_responder(Path(directory))

    def _flip_one_bit(self, kernels: list[bytes]) -> list[bytes]:
        """Flip one of a weight's low 24 bits. The top 8 have no effect modulo 2^24."""
        target_index = self._rng.integers(len(kernels))
        words = np.frombuffer(kernels[target_index], np.uint32).copy()
        words[self._rng.integers(len(words))] ^= np.uint32(1 << self._rng.integers(24))
        return [*kernels[:target_index], words.tobytes(), *kernels[target_index + 1 :]]

    def _shuffle_kernels(self, kernels: list[bytes]) -> list[bytes]:
        return [self._rng.permutation(np.frombuffer(kernel, np.uint32)).tobytes() for kernel in kernels]

    def _flip_random_bit(self, row: bytes) -> bytes:
        corrupted = bytearray(row)
        corrupted[self._rng.integers(len(row))] ^= 1 << self._rng.integers(8)
        return bytes(corrupted)

    def _run_after_fork(self) -> list[str]:
        """Use one client concurrently from child processes that inherit its open connections."""
        context = multiprocessing.get_context("fork")
        images = self.images[: CHILD_COUNT * IMAGES_PER_CHILD]
        labels = self.client.predict(images).argmax(axis=1)
        results = context.SimpleQueue()

        def run_child(indices: np.ndarray) -> None:
            for index in indices:
                results.put(_classify_outcome(self.client, images[index][None], labels[index][None]))

        children = [
            context.Process(target=run_child, args=(indices,))
            for indices in np.split(np.arange(len(images)), CHILD_COUNT)
        ]
        for child in children:
            child.start()
        deadline = time.monotonic() + CHILD_TIMEOUT_SECONDS
        for child in children:
            child.join(max(deadline - time.monotonic(), 0))
            child.kill()
        outcomes = []
        while not results.empty():
            outcomes.append(results.get())
        del self.client  # the baseline release may leave unread replies on its connections
        return outcomes + ["hung"] * (len(images) - len(outcomes))


def _load_responder(directory: Path) -> Responder:
    servable = Servable(directory)
    return lambda signature, rows: servable.run(signature, rows).tolist()


def _classify_outcome(client: Client, images: np.ndarray, labels: np.ndarray) -> str:
    try:
        predicted_labels = client.predict(images).argmax(axis=1)
    except RennError:
        return "error"
    return "right" if (predicted_labels == labels).all() else "wrong"


def main(input_directory: Path, bundle_directory: Path) -> None:
    """Execute tasks until standard input closes."""
    rng = np.random.default_rng(1)
    device.draw_entropy = lambda rows, size: rng.random((rows, size), np.float32)  # for reproducibility
    get_injector = functools.cache(functools.partial(FaultInjector, input_directory, bundle_directory))
    for line in sys.stdin:
        task, method = line.split()
        run_task = getattr(get_injector(method), task)
        print(json.dumps(run_task()), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
