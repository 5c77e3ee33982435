"""A Hugging Face hub on loopback that serves one directory, with injectable faults."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

NAME = "hf://tests/model"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        filename = self.path.rpartition("/")[2]
        path = self.server.directory / filename
        fault = self.server.faults.get(filename)
        if isinstance(fault, tuple):
            self.send_headers(*fault)
            return
        if not path.is_file():
            self.send_headers(404, {"X-Error-Code": "EntryNotFound"})
            return
        body = path.read_bytes()
        if filename.endswith(".json"):
            etag = hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()
        else:
            etag = hashlib.sha256(body).hexdigest()
        self.send_headers(200, {"ETag": f'"{etag}"', "Content-Length": len(body)})
        if self.command == "GET":
            faulty_bodies = {"truncate": b"", "corrupt": body[:-1] + bytes([body[-1] ^ 1])}
            self.wfile.write(faulty_bodies.get(fault, body))

    do_HEAD = do_GET

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": "0" * 40, "Content-Length": 0, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_directory(directory, cache_directory, monkeypatch):
    """Yield a dict from a filename to its fault: (status, headers), "truncate" or "corrupt"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.directory = directory
        server.faults = {}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for module in (file_download, _http):  # skip the backoff delays
            time_stub = SimpleNamespace(**{**vars(module.time), "sleep": lambda seconds: None})
            monkeypatch.setattr(module, "time", time_stub)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server.faults
        finally:
            server.shutdown()
            thread.join()
