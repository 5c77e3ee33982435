"""Launch the `tensorflow_model_server` on the PATH, with the flags that the deployment files use."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import urllib3

from renn_tf.client.local_processor import read_meta_graph
from renn_tf.client.manifest import Manifest
from renn_tf.errors import RennError
from renn_tf.export.deploy import SERVING_IMAGE, make_serving_flags, write_configs
from renn_tf.export.serving.model_repository import find_versions
from renn_tf.export.serving.ports import Endpoints, get_port, listen

PROGRAM = "tensorflow_model_server"
_STARTUP_TIMEOUT_SECONDS = 300


@contextmanager
def run_tf_serving(
    bundle: str | os.PathLike[str], port: int = 0, grpc_port: int = 0
) -> Iterator[tuple[Endpoints, subprocess.Popen[bytes]]]:
    """Run TF Serving on a bundle within the block. Yield its endpoints and process once it is ready.

    It listens on every interface. Its configuration is regenerated, since the one in a bundle could name any
    directory, and thus a graph that has not passed the op allowlist.
    """
    manifest = Manifest.load(bundle, check="server")
    if not manifest.servers:
        raise RennError("This bundle runs only on the device, so TF Serving would have nothing to load.")
    program = shutil.which(PROGRAM)
    if program is None:
        raise RennError(
            f"{PROGRAM} is not on the PATH. Use the development server, or run the image {SERVING_IMAGE} "
            "with the bundle's deploy/compose.yaml."
        )
    server_directory = (manifest.root / "server").resolve()
    versions = find_versions(server_directory)
    for directory in versions.values():
        read_meta_graph(directory)
    with listen(port) as rest_listener, listen(grpc_port) as grpc_listener:
        port = get_port(rest_listener)
        grpc_port = get_port(grpc_listener)

    with tempfile.TemporaryDirectory(prefix="renn-serve-") as config_directory:
        # TF Serving also reads "+7" or " 7" as a version, so it sees only links to the checked directories.
        for (name, version), directory in versions.items():
            Path(config_directory, "models", name).mkdir(parents=True, exist_ok=True)
            Path(config_directory, "models", name, str(version)).symlink_to(directory)
        write_configs(
            Path(config_directory), sorted({name for name, _ in versions}), f"{config_directory}/models"
        )
        process = subprocess.Popen([program, *make_serving_flags(config_directory, port, grpc_port)])
        try:
            endpoints = Endpoints.from_ports(port, grpc_port)
            _wait_until_available(
                process, f"{endpoints.url}/v1/models/{manifest.name}/versions/{manifest.version}"
            )
            yield endpoints, process
        finally:
            process.terminate()
            process.wait()


def _wait_until_available(process: subprocess.Popen[bytes], status_url: str) -> None:
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while process.poll() is None:
        with suppress(urllib3.exceptions.HTTPError):
            if b'"AVAILABLE"' in urllib3.request("GET", status_url, retries=False, timeout=5).data:
                return
        if time.monotonic() > deadline:
            raise RennError(
                f"{PROGRAM} did not load the model in {_STARTUP_TIMEOUT_SECONDS} s. Its log says why."
            )
        time.sleep(0.1)
    raise RennError(f"{PROGRAM} stopped with status {process.returncode}. Its log says why.")
