"""The development server's HTTP routes: TF Serving's REST API, and the files of the web client."""

import asyncio
import re
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from renn_tf.export.serving import rest_json
from renn_tf.export.serving.model_repository import ModelRepository, RequestError

_ROUTE = re.compile(
    r"/v1/models/(?P<model>[^/:]+)(/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(?P<suffix>:predict|/metadata|)"
)
_HTTP_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 413,
    "INTERNAL": 500,
}
_LOOPBACK_ORIGIN = re.compile(r"https?://(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?")
_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": "Authorization, Content-Type",
    "Access-Control-Max-Age": "7200",
}
# Dispatching to a thread costs more than a small round. Below these limits, the event loop runs the request
# inline.
_MAX_INLINE_SECONDS = 0.005
_MAX_INLINE_BYTES = 2**20


class _Route(NamedTuple):
    """A parsed request path. `suffix` is ":predict", "/metadata", or empty for the status."""

    model: str
    version: int | None
    label: str | None
    suffix: str


def add_model_routes(application: web.Application, repository: ModelRepository, workers: Executor) -> None:
    """Add the routes under `/v1/`. Slow work runs in `workers`, so that it does not block the event loop."""
    application.router.add_route("*", "/v1/{rest:.*}", _ModelHandler(repository, workers).handle)


class _ModelHandler:
    def __init__(self, repository: ModelRepository, workers: Executor) -> None:
        self._repository = repository
        self._workers = workers

    async def handle(self, request: web.Request) -> web.Response:
        """Serve non-browser clients and loopback origins. Reject other origins, which can reach loopback."""
        origin = request.headers.get("Origin")
        if origin is None:
            return await self._make_response(request)
        if _LOOPBACK_ORIGIN.fullmatch(origin):
            if request.method == "OPTIONS":
                response = web.Response(status=204, headers=_PREFLIGHT_HEADERS)
            else:
                response = await self._make_response(request)
            response.headers.update({"Access-Control-Allow-Origin": origin, "Vary": "Origin"})
            return response
        # The server's own web client, through a tunnel.
        _, _, origin_host = origin.partition("://")
        if origin_host == request.host or request.headers.get("Sec-Fetch-Site") == "same-origin":
            return await self._make_response(request)
        return _make_error_response(
            403, "The development server accepts cross-origin requests only from loopback."
        )

    async def _make_response(self, request: web.Request) -> web.Response:
        route = _parse_route(request.method, request.path)
        if route is None:
            return _make_error_response(400, f"Malformed request: {request.method} {request.path[:200]}")
        try:
            reply = await self._dispatch_request(route, await self._read_body(request))
        except web.RequestPayloadError, ConnectionError:
            response = _make_error_response(400, "The request body is truncated or has an invalid encoding.")
            response.force_close()  # the start of the next request is unknown
            return response
        except RequestError as error:
            return _make_error_response(_HTTP_STATUSES[error.code], str(error))
        return web.Response(body=reply, content_type="application/json")

    async def _read_body(self, request: web.Request) -> bytes:
        """Return the body. An oversized one is rejected by its declared size, or else while streaming."""
        await self._check_size(request.content_length or 0)
        chunks = []
        size = 0
        while chunk := await request.content.readany():
            chunks.append(chunk)
            size += len(chunk)
            await self._check_size(size)
        return b"".join(chunks)

    async def _check_size(self, size: int) -> None:
        if size > self._repository.max_body_size:
            await self._run_in_worker(lambda: self._repository.check_size(size))

    async def _dispatch_request(self, route: _Route, body: bytes) -> bytes:
        flat_request = self._parse_small_request(route, body)
        if flat_request is None:
            return await self._run_in_worker(lambda: self._handle_blocking(route, body))
        if flat_request.runner.seconds_per_row * len(flat_request.rows) < _MAX_INLINE_SECONDS:
            return rest_json.predict_rows(flat_request.runner, flat_request.rows)
        return await self._run_in_worker(
            lambda: rest_json.predict_rows(flat_request.runner, flat_request.rows)
        )

    def _parse_small_request(self, route: _Route, body: bytes) -> rest_json.FlatRequest | None:
        """Return the request if it can be parsed without blocking, or else None."""
        if route.suffix != ":predict" or route.version is None or len(body) >= _MAX_INLINE_BYTES:
            return None
        version = self._repository.get_loaded_version(route.model, route.version)
        return None if version is None else rest_json.parse_flat_request(version, body)

    def _handle_blocking(self, route: _Route, body: bytes) -> bytes:
        if not route.suffix and not route.label:
            return rest_json.format_status(
                self._repository.get_availability(route.model), route.model, route.version
            )
        version = self._repository.find_version(route.model, route.version, route.label)
        if route.suffix == ":predict":
            return rest_json.predict(version, body)
        return rest_json.format_metadata(version, route.model)

    async def _run_in_worker[Result](self, function: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._workers, function)


def _parse_route(method: str, path: str) -> _Route | None:
    match = _ROUTE.fullmatch(path)
    if match is None:
        return None
    expected_method = "POST" if match["suffix"] == ":predict" else "GET"
    if method != expected_method:
        return None
    version = None if match["version"] is None else int(match["version"])
    return _Route(match["model"], version, match["label"], match["suffix"])


def _make_error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": message}, status=status)


def add_static_routes(application: web.Application, directory: Path) -> None:
    """Serve the files in `directory` at `/`. Neither `..` nor a symlink can escape it."""
    root = directory.resolve()

    async def send_file(request: web.Request) -> web.FileResponse:
        try:
            file = (root / (request.match_info["path"] or "index.html")).resolve()
            is_served = file.is_relative_to(root) and file.is_file()
        except ValueError, OSError, RuntimeError:
            is_served = False
        if not is_served:
            raise web.HTTPNotFound
        # A cached web client would keep a previous export's encoder.
        return web.FileResponse(file, headers={"Cache-Control": "no-cache"})

    application.router.add_get("/{path:.*}", send_file)
