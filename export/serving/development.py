"""A development server: TF Serving's API on loopback, without batching or TLS."""

import asyncio
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from aiohttp import web

from renn_tf import facts
from renn_tf.client import wire
from renn_tf.client.manifest import Manifest
from renn_tf.errors import RennError
from renn_tf.export.serving.grpc_service import serve_grpc
from renn_tf.export.serving.model_repository import ModelRepository
from renn_tf.export.serving.ports import Endpoints, get_port, listen
from renn_tf.export.serving.rest_routes import add_model_routes, add_static_routes

_WORKER_COUNT = 4  # each run is already multithreaded, and holds a batch's activations


@contextmanager
def running(
    bundle: str | os.PathLike[str],
    port: int = 0,
    grpc_port: int | None = None,
    static: str | os.PathLike[str] | None = None,
    max_rows: int = wire.MAX_ROWS,
    page_port: int | None = None,
) -> Iterator[Endpoints]:
    """Serve every version in a bundle from background threads, within the block.

    A bundle with no server has only its web client served.

    Args:
        port: For REST. Port 0 takes any free port.
        grpc_port: Without it there is no gRPC.
        static: A directory to serve at `/`, instead of the bundle's web client.
        max_rows: The maximum number of rows in a request. The default is that of production.
        page_port: Serve the web client on this port, separately from the model. With a proven bound, the
            bundle's web client always gets its own port, because its host can read the image.

    Example:
        >>> bundle = "bounded-bundle"
        >>> with serving.running(bundle) as server, Client(bundle, server.url) as client:
        ...     client.predict(["photo.jpg"]).shape
        (1, 10)
    """
    manifest = Manifest.load(bundle, check="server")
    web_directory = _find_web_directory(manifest) if static is None else Path(static)
    _check_requested_ports(manifest, web_directory is not None, grpc_port, page_port)
    if page_port is None and static is None and manifest.servers and facts.protects(manifest.guarantee):
        page_port = 0

    with ExitStack() as stack:
        listener = stack.enter_context(listen(port))
        application = web.Application()
        if manifest.servers:
            repository = ModelRepository(manifest, max_rows)
            stack.enter_context(repository.poll_in_background())
            workers = stack.enter_context(ThreadPoolExecutor(_WORKER_COUNT, "renn-serve"))
            add_model_routes(application, repository, workers)
            if grpc_port is not None:
                grpc_port = stack.enter_context(serve_grpc(repository, workers, grpc_port))

        if web_directory is None:
            page_port = None
        elif page_port is None:
            add_static_routes(application, web_directory)
            page_port = get_port(listener)
        else:
            page_port = stack.enter_context(_serve_web_client(web_directory, page_port))
        stack.enter_context(_serve_http(application, listener))
        yield Endpoints.from_ports(get_port(listener), grpc_port, page_port)


def _check_requested_ports(
    manifest: Manifest, has_web_client: bool, grpc_port: int | None, page_port: int | None
) -> None:
    """Raise `RennError` if a requested port would have nothing to serve."""
    if not manifest.servers and not has_web_client:
        raise RennError(
            "This bundle runs only on the device and has no web client, so there is nothing to serve. Use "
            "`renn predict`, or export it with a web client."
        )
    if not manifest.servers and (grpc_port is not None or page_port is not None):
        raise RennError(
            "This bundle has no server, so only its web client is served, on `port`. Omit `grpc_port` and "
            "`page_port`."
        )
    if page_port is not None and not has_web_client:
        raise RennError(
            "`page_port` requires a web client, and this bundle has none. Export it with one. Received: "
            f"page_port={page_port}"
        )


def _find_web_directory(manifest: Manifest) -> Path | None:
    directory = manifest.root / "web"
    return directory if directory.is_dir() and not directory.is_symlink() else None


@contextmanager
def _serve_web_client(directory: Path, port: int) -> Iterator[int]:
    application = web.Application()
    add_static_routes(application, directory)
    with listen(port) as listener, _serve_http(application, listener):
        yield get_port(listener)


@contextmanager
def _serve_http(application: web.Application, listener: socket.socket) -> Iterator[None]:
    """Run `application` on its own event loop, so that it also works inside a running one (a notebook)."""
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, read_bufsize=2**20)

    async def start() -> None:
        await runner.setup()
        await web.SockSite(runner, listener).start()

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="renn-serve-http", daemon=True)
    thread.start()
    try:
        asyncio.run_coroutine_threadsafe(start(), loop).result()
        yield
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
