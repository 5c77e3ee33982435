"""A simulated mobile link to loopback servers, with a latency and a shared bandwidth."""

import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# Chunks in flight, each with its arrival time.
type ChunkQueue = queue.SimpleQueue[tuple[float, bytes]]


class Link:
    """A lossless link. `round_trip` is in seconds, and `bandwidth` in bits per second per direction."""

    def __init__(self, round_trip: float, bandwidth: float) -> None:
        self._delay = round_trip / 2
        self._bandwidth = bandwidth
        self._idle_at = {"up": 0.0, "down": 0.0}  # when each direction finishes its queued data
        self._lock = threading.Lock()

    @contextmanager
    def proxy(self, url: str) -> Iterator[str]:
        """Yield a URL that reaches the server at `url` through this link."""
        url_prefix, _, port = url.rpartition(":")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            _run_in_background(self._accept, listener, int(port))
            yield f"{url_prefix}:{listener.getsockname()[1]}"

    def _accept(self, listener: socket.socket, port: int) -> None:
        while True:
            client, _ = listener.accept()
            server = socket.create_connection(("127.0.0.1", port))
            for source, sink, direction in ((client, server, "up"), (server, client, "down")):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                in_flight: ChunkQueue = queue.SimpleQueue()
                _run_in_background(self._receive, source, in_flight, direction)
                _run_in_background(_deliver, in_flight, sink)

    def _receive(self, source: socket.socket, in_flight: ChunkQueue, direction: str) -> None:
        while chunk := source.recv(16_384):
            with self._lock:
                sent_at = max(self._idle_at[direction], time.monotonic()) + 8 * len(chunk) / self._bandwidth
                self._idle_at[direction] = sent_at
            in_flight.put((sent_at + self._delay, chunk))


def _deliver(in_flight: ChunkQueue, sink: socket.socket) -> None:
    while True:
        arrival_time, chunk = in_flight.get()
        time.sleep(max(0.0, arrival_time - time.monotonic()))
        sink.sendall(chunk)


def _run_in_background(function: Callable[..., None], *arguments: object) -> None:
    def run() -> None:
        with suppress(OSError):  # a peer closed the connection
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()
