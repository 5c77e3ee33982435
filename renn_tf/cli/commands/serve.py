"""`renn serve`: serve a bundle's processor and web client."""

import logging
import signal
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from renn_tf.cli.startup import load_keras, suppress_native_stderr
from renn_tf.errors import RennError

if TYPE_CHECKING:
    from renn_tf.client.manifest import Manifest
    from renn_tf.export.serving import Endpoints

log = logging.getLogger(__name__)

_MAX_PORT = 65_535
_DEFAULT_GRPC_PORT = 8500


def command(
    bundle: Annotated[Path, typer.Argument(help="The directory that `renn export` wrote.")],
    port: Annotated[
        int, typer.Option(min=0, max=_MAX_PORT, help="The REST port; 0 selects a free port.")
    ] = 8501,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=_MAX_PORT, help="Also serve gRPC on this port, usually 8500.")
    ] = None,
    page_port: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=_MAX_PORT,
            help="Serve the web client on this port. By default it shares --port, or uses a free port if "
            "the model has a proven privacy bound.",
        ),
    ] = None,
    tf_serving: Annotated[
        bool, typer.Option("--tf-serving", help="Launch tensorflow_model_server from the PATH instead.")
    ] = False,
    max_rows: Annotated[
        int | None, typer.Option(min=1, help="The maximum rows per request. Default: 32, as in production.")
    ] = None,
) -> None:
    """Serve a bundle's processor and web client, by default with a development server on loopback."""
    from renn_tf.client.manifest import Manifest

    if tf_serving and (max_rows is not None or page_port is not None):
        raise RennError(
            "--max-rows and --page-port apply only to the development server, not to --tf-serving."
        )
    manifest = Manifest.load(bundle, check=None)
    if not manifest.servers and max_rows is not None:
        raise RennError("This bundle has no server, so --max-rows does not apply.")
    load_keras(onednn=False)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        if tf_serving:
            _run_tf_serving(manifest, port, _DEFAULT_GRPC_PORT if grpc_port is None else grpc_port)
        else:
            _run_development_server(manifest, port, grpc_port, page_port, max_rows)


def _run_tf_serving(manifest: Manifest, port: int, grpc_port: int) -> None:
    from renn_tf.export import serving

    with serving.run_tf_serving(manifest.root, port, grpc_port) as (endpoints, process):
        log.warning("TF Serving listens on every interface, with no TLS and no authentication.")
        _print_endpoints(manifest, endpoints)
        raise RennError(f"TF Serving stopped with status {process.wait()}. See its log.")


def _run_development_server(
    manifest: Manifest, port: int, grpc_port: int | None, page_port: int | None, max_rows: int | None
) -> None:
    from renn_tf.client.wire import MAX_ROWS
    from renn_tf.export import serving

    server = serving.running(
        manifest.root, port, grpc_port, max_rows=max_rows or MAX_ROWS, page_port=page_port
    )
    with ExitStack() as stack:
        with suppress_native_stderr():  # TensorFlow reports its search for a GPU as the first graph loads
            endpoints = stack.enter_context(server)
        _print_endpoints(manifest, endpoints)
        if manifest.servers > 1:
            log.info(
                "This bundle needs %d servers. To try it locally, start each on its own --port.",
                manifest.servers,
            )
        if endpoints.page_url:
            log.info("The bundle's web client is at %s", endpoints.page_url)
        if manifest.servers:
            log.info("This is a development server; deploy/ has the files for TF Serving. Ctrl-C stops it.")
        else:
            log.info("The model runs in the browser, and any web host can serve web/. Ctrl-C stops it.")
        threading.Event().wait()


def _print_endpoints(manifest: Manifest, endpoints: Endpoints) -> None:
    addresses = " and ".join(url for url in (endpoints.url, endpoints.grpc_url) if url)
    print(f"Serving {manifest.name} version {manifest.version} at {addresses}", flush=True)
