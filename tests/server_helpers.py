"""Tiny bundles, TLS certificates and a scripted HTTP server for the client and serving tests."""

import base64
import functools
import json
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import keras
import numpy as np
from tensorflow.core.protobuf import saved_model_pb2

from renn_tf import export, zoo
from renn_tf.client import receipts
from renn_tf.client.local_processor import LocalProcessor
from renn_tf.client.manifest import Manifest
from renn_tf.export.output_directory import hash_files
from tests.models.factories import make_seeded_entropy, mark_trained

IMAGE_SHAPE = (8, 8, 1)
_temporary_directory = tempfile.TemporaryDirectory(prefix="renn-tests-")


def make_images(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *IMAGE_SHAPE), np.uint8)


def build_tiny_model(seed=0, **options):
    """Return an untrained LeNet with scaled logits, so that different images get clearly different scores."""
    keras.utils.set_random_seed(seed)
    model = zoo.build("lenet", IMAGE_SHAPE, 4, width=0.125, **options)
    features, _ = model.encoder(
        [make_images(16).astype("float32"), make_seeded_entropy(16, model.entropy_size)]
    )
    last_kernel = [weight for weight in model.processor.weights if weight.ndim == 2][-1]
    last_kernel.assign(last_kernel * round(1 / float(np.std(model.processor(features), axis=0).mean())))
    return mark_trained(model)


@dataclass(frozen=True)
class ExportedBundle:
    model: keras.Model
    bundle: Path
    manifest: Manifest
    processor: LocalProcessor

    def make_features(self, count, seed=0):
        shape = (count, self.manifest.d, self.manifest.feature_size)
        return np.random.default_rng(seed).standard_normal(shape, np.float32)

    def get_route(self, call=":predict"):
        return f"/v1/models/{self.manifest.name}/versions/{self.manifest.version}{call}"

    def copy(self, directory):
        return Path(shutil.copytree(self.bundle, directory / "bundle"))


@functools.cache
def get_tiny_bundle(multi_label=False):
    """Return a d = 3 bundle, or with `multi_label` a plain one with escape sequences in its class names."""
    names = ["hat", "\x1b[2Jglasses", "[bold]tie", "écharpe"]
    model = (
        build_tiny_model(method="plain", multi_label=True, class_names=names)
        if multi_label
        else build_tiny_model()
    )
    bundle = Path(_temporary_directory.name, f"multi-label-{multi_label}")
    export.save_bundle(model, bundle, name="tiny", trust_server=True)
    return ExportedBundle(model, bundle, Manifest.load(bundle), LocalProcessor(bundle))


def edit_manifest(bundle, **fields):
    file = bundle / "manifest.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **fields}))


@contextmanager
def edit_graph(bundle, directory=None):
    """Yield a processor's `MetaGraphDef`, then save it and update the hashes, as a bundle's author could."""
    file = (directory or Manifest.load(bundle).saved_model) / "saved_model.pb"
    saved_model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    yield saved_model.meta_graphs[0]
    file.write_bytes(saved_model.SerializeToString())
    edit_manifest(
        bundle, files={path: digest for path, digest in hash_files(bundle).items() if path != "manifest.json"}
    )


@functools.cache
def get_certificate_directory(owner="test"):
    """Return a directory with an owner's self-signed tls.crt and tls.key for 127.0.0.1."""
    directory = Path(_temporary_directory.name, f"tls-{owner}")
    directory.mkdir()
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        f"-subj /CN={owner} -addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt"
    )
    subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


@contextmanager
def reserve_closed_port():
    """Yield a reserved port on which nothing listens."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def parse_request_rows(body):
    return [base64.b64decode(row["b64"]) for row in json.loads(body)["instances"]]


def make_receipt(request, reply, round_index, fingerprint):
    """Return the receipt that a correct server appends to `reply`."""
    checksums = receipts.compute_checksum(request), receipts.compute_checksum(reply)
    return receipts.RECEIPT.pack(round_index, bytes.fromhex(fingerprint), *checksums)


def strip_receipts(replies):
    return [reply[: -receipts.RECEIPT.size] for reply in replies]


def make_reply_body(rows):
    return json.dumps({"predictions": [{"b64": base64.b64encode(row).decode()} for row in rows]}).encode()


@contextmanager
def run_scripted_server(*script):
    """Run an HTTP server that records requests, follows `script`, and then responds correctly.

    A step is `(status, body)`, `(status, body, headers)`, or a function of the request handler.
    """
    steps, requests, processor = list(script), [], get_tiny_bundle().processor

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self):
            with suppress(ConnectionError):  # the client disconnects when it rejects a reply
                super().handle()

        def do_POST(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append({"path": self.path, "headers": self.headers, "body": self.body})
            requests[-1]["peer"] = self.client_address
            step = steps.pop(0) if steps else (200, make_reply_body(self.compute_correct_rows()))
            step(self) if callable(step) else self.reply(*step)

        do_GET = do_POST

        def compute_correct_rows(self):
            return processor.exchange(parse_request_rows(self.body))

        def reply(self, status, body, headers=()):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", requests
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
