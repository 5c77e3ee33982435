"""A loopback server that follows a script of the conformance table, and then responds correctly."""

import base64
import json
import struct
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import numpy as np

from renn_tf.client import receipts, wire
from tests.server_helpers import make_receipt

SLOW_CHUNK_COUNT = 200  # the number of writes in a slow response
CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Headers": "Authorization, Content-Type",
    "Access-Control-Expose-Headers": "Retry-After",
}


class Step(msgspec.Struct, forbid_unknown_fields=True):
    """The server's behavior for one request. With no field set, it responds correctly.

    Attributes:
        status, headers, body: A response that replaces the correct one. The body is repeated
            `body_repeat_count` times.
        fault: The name of a method of `Faults`, which makes the reply's rows.
        delivery: The name of a method of `Deliveries`, which writes the reply.
        seconds: The total duration of a slow delivery. It then completes correctly, so a client that ignores
            its timeout returns a prediction, and no test has to measure time.
        repeat_count: The number of consecutive requests that get this step.
    """

    status: int = 200
    headers: dict[str, str] = {}
    body: str | None = None
    body_repeat_count: int = 1
    fault: str = "return_correct_row"
    delivery: str = "send_plain"
    seconds: float = 0.0
    repeat_count: int = 1


def flip_bit(row, position):
    return row[:position] + bytes([row[position] ^ 1]) + row[position + 1 :]


class Faults:
    """Builds the reply rows for one request row. Each method that `cases.json` names injects one fault."""

    def __init__(self, server, request, round_index):
        self.server, self.request, self.round_index = server, request, round_index
        self.correct_row = self.compute_reply(request)
        self.reply_body = self.correct_row[: -receipts.RECEIPT.size]
        self.fingerprint = server.manifest.fingerprints[round_index]

    def compute_reply(self, request):
        return self.server.processor.exchange([request], self.round_index)[0]

    def append_receipt(self, reply_body):
        return [reply_body + make_receipt(self.request, reply_body, self.round_index, self.fingerprint)]

    def return_correct_row(self):
        return [self.correct_row]

    def flip_bit_in_reply(self):
        return [flip_bit(self.correct_row, wire.HEADER.size)]

    def flip_bit_in_last_value(self):
        return [flip_bit(self.correct_row, len(self.reply_body) - 1)]

    def flip_bit_in_request(self):
        return [self.compute_reply(flip_bit(self.request, len(self.request) - 2))]

    def swap_words_in_reply(self):
        start = wire.HEADER.size
        first, second = self.correct_row[start : start + 4], self.correct_row[start + 4 : start + 8]
        return [self.correct_row[:start] + second + first + self.correct_row[start + 8 :]]

    def replay_first_reply(self):
        """Return the reply to the first request that this server received in this round."""
        return [self.compute_reply(self.server.first_rows[self.round_index])]

    def use_other_round(self):
        receipt = make_receipt(self.request, self.reply_body, self.round_index + 1, self.fingerprint)
        return [self.reply_body + receipt]

    def use_other_weights(self):
        other_fingerprint = flip_bit(bytes.fromhex(self.fingerprint), 7).hex()
        return [
            self.reply_body + make_receipt(self.request, self.reply_body, self.round_index, other_fingerprint)
        ]

    def drop_receipt(self):
        return [self.reply_body]

    def drop_row(self):
        return []

    def repeat_row(self):
        return [self.correct_row, self.correct_row]

    def truncate_row(self):
        return [self.correct_row[:-1]]

    def pad_row(self):
        return [self.correct_row + b"\0"]

    def return_empty_row(self):
        return [b""]

    def use_other_magic(self):
        return self.append_receipt(b"R9" + self.reply_body[2:])

    def use_other_payload(self):
        return self.append_receipt(
            self.reply_body[:2] + bytes([wire.get_payload_code("int8")]) + self.reply_body[3:]
        )

    def use_other_version(self):
        return [self.make_status_row(wire.Status.OTHER_VERSION, self.server.manifest.version + 1)]

    def set_status_malformed(self):
        return [self.make_status_row(wire.Status.MALFORMED, self.server.manifest.version)]

    def set_status_not_finite(self):
        return self.append_receipt(self.make_status_row(wire.Status.NOT_FINITE, self.server.manifest.version))

    def set_status_unknown(self):
        return [self.make_status_row(9, self.server.manifest.version)]

    def set_wrong_scale(self):
        return self.append_receipt(self.reply_body[:4] + struct.pack("<f", 2) + self.reply_body[8:])

    def set_nan_value(self):
        return self.append_receipt(self.reply_body[:-4] + struct.pack("<f", np.nan))

    def set_wrong_sums(self):
        """Simulate a server with faulty memory: its receipt is valid, and its sums are wrong."""
        size = len(self.reply_body) - wire.HEADER.size
        return self.append_receipt(self.reply_body[: wire.HEADER.size] + np.random.default_rng(0).bytes(size))

    def make_status_row(self, status, version):
        return wire.HEADER.pack(wire.MAGIC, self.request[2], status, 1.0, version)


class Deliveries:
    """Writes a response. Each method that `cases.json` names is one delivery mode."""

    def __init__(self, handler, step, body):
        self.handler, self.step, self.body = handler, step, body
        self.write = handler.wfile.write

    def format_headers(self, **framing):
        headers = {"Content-Type": "application/json", **CORS_HEADERS, **self.step.headers}
        headers |= {name.replace("_", "-"): value for name, value in framing.items()}
        lines = [
            f"HTTP/1.1 {self.step.status} Scripted",
            *(f"{name}: {value}" for name, value in headers.items()),
        ]
        return "\r\n".join([*lines, "", ""]).encode()

    def wait(self, seconds):
        if self.handler.server.stopping.wait(seconds):
            raise ConnectionAbortedError

    def write_slowly(self, data):
        for chunk in np.array_split(np.frombuffer(data, np.uint8), SLOW_CHUNK_COUNT):
            self.write(chunk.tobytes())
            self.wait(self.step.seconds / SLOW_CHUNK_COUNT)

    def send_plain(self):
        self.write(self.format_headers(Content_Length=len(self.body)) + self.body)

    def send_chunked(self):
        self.write(self.format_headers(Transfer_Encoding="chunked"))
        for chunk in (self.body[:10], self.body[10:], b""):
            self.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def send_until_closed(self):
        self.write(self.format_headers(Connection="close") + self.body)
        self.disconnect()

    def send_delayed(self):
        self.wait(self.step.seconds)
        self.send_plain()

    def send_slow_body(self):
        padded = self.body + b" " * SLOW_CHUNK_COUNT
        self.write(self.format_headers(Content_Length=len(padded)))
        self.write_slowly(padded)

    def send_slow_headers(self):
        self.write_slowly(self.format_headers(Content_Length=len(self.body)))
        self.write(self.body)

    def disconnect(self):
        self.handler.close_connection = True

    def send_truncated(self):
        self.write(self.format_headers(Content_Length=len(self.body)) + self.body[:20])
        self.disconnect()

    def send_endless(self):
        self.write(self.format_headers(Content_Length=2**40))
        while not self.handler.server.stopping.is_set():
            self.write(b" " * 65_536)
        self.disconnect()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a client disconnects when it rejects a reply
            super().handle()

    def do_OPTIONS(self):
        Deliveries(self, Step(status=204), b"").send_plain()

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        server.paths.append(self.path)
        server.bodies.append(body)
        step = server.steps.pop(0) if server.steps else Step()

        request = json.loads(body)
        round_index = int(request["signature_name"].partition("_")[2] or 0)
        (row,) = (base64.b64decode(instance["b64"]) for instance in request["instances"])
        server.first_rows.setdefault(round_index, row)
        if step.body is not None or step.status != 200:
            reply = ((step.body or "") * step.body_repeat_count).encode()
        else:
            rows = getattr(Faults(server, row, round_index), step.fault)()
            predictions = [{"b64": base64.b64encode(reply_row).decode()} for reply_row in rows]
            reply = json.dumps({"predictions": predictions}, indent=4).encode()  # TF Serving indents too
        getattr(Deliveries(self, step, reply), step.delivery)()

    def log_message(self, *_):
        pass


@contextmanager
def run_mock_server(manifest, processor, script, ssl_context=None):
    """Yield a server with its `url`, and the `paths` and `bodies` of the requests that it has received."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}"
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        server.manifest, server.processor = manifest, processor
        server.steps = [step for step in script for _ in range(step.repeat_count)]
        server.paths, server.bodies, server.first_rows = [], [], {}
        server.stopping = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
