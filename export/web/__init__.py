"""The web client: a static site that classifies an image in a phone's browser, with LiteRT.js."""

import base64
import hashlib
import json
import string
from collections.abc import Sequence
from pathlib import Path

import msgspec

from renn_tf.client.manifest import Manifest
from renn_tf.client.transport.endpoint import Address
from renn_tf.errors import RennError
from renn_tf.export import preconditions
from renn_tf.export.device_assets import copy_device_assets
from renn_tf.export.web.runtime import PACKAGES, read_runtime
from renn_tf.export.web.servers import check_servers, parse_page_servers

__all__ = [
    "DIRECTORY",
    "PACKAGES",
    "check_servers",
    "read_configured_servers",
    "read_runtime",
    "write_web_client",
]

DIRECTORY = "web"

_TEMPLATE_DIRECTORY = Path(__file__).with_name("page")
_SERVERS_FILE = "servers.json"


def write_web_client(
    manifest: Manifest, runtime: dict[str, bytes], servers: str | Sequence[str] = ()
) -> None:
    """Write `web/` into the bundle. It has its own copy of the device files, so any host can serve it.

    Args:
        runtime: The result of `read_runtime`.
        servers: The only URLs that the page calls. If empty, it calls its own origin.
    """
    preconditions.check_app_compatibility(manifest.image_shape, manifest.counterparts)
    addresses = parse_page_servers(servers, manifest.servers, manifest.guarantee)

    files = {file.name: file.read_bytes() for file in _TEMPLATE_DIRECTORY.iterdir()}
    start_script = files.pop("start.js")
    files["index.html"] = _render_index(start_script, addresses).encode()
    files[_SERVERS_FILE] = json.dumps([str(address) for address in addresses]).encode()
    for name, file_bytes in runtime.items():
        files[f"litert/{name}"] = file_bytes

    output_directory = manifest.root / DIRECTORY
    for path, file_bytes in files.items():
        (output_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / path).write_bytes(file_bytes)
    copy_device_assets(manifest, output_directory)


def read_configured_servers(bundle: Path) -> list[str]:
    """Return the URLs that a bundle's web client calls: none if it is absent or calls its own origin."""
    file = bundle / DIRECTORY / _SERVERS_FILE
    try:
        return msgspec.json.decode(file.read_bytes(), type=list[str])
    except FileNotFoundError:
        return []
    except msgspec.DecodeError as error:
        raise RennError(f"{file} is not a list of URLs. Delete it, and pass `servers`.") from error


def _render_index(start_script: bytes, addresses: list[Address]) -> str:
    """Return the HTML, with a Content Security Policy that allows its inline script and `addresses`."""
    template = string.Template((_TEMPLATE_DIRECTORY / "index.html").read_text(encoding="utf-8"))
    # A browser hashes the script after turning every line ending into a line feed.
    script = start_script.decode().replace("\r\n", "\n")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    origins = [f"{address.scheme}://{address.host}:{address.port}" for address in addresses]
    return template.substitute(
        start=script,
        start_hash=f"sha256-{digest}",
        origins=" ".join(["'self'", *origins]),
    )
