"""The web origin that may call a model's server (CORS)."""

import re
from pathlib import Path

from renn_tf.errors import RennError

_ORIGIN = re.compile(
    r"(?P<scheme>https?)://"
    r"(?P<host>[a-z0-9]([a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:]+\])"
    r"(:(?P<port>[0-9]{1,5}))?/?"
)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_ALLOW_ORIGIN_DIRECTIVE = re.compile(
    r"""^\s*add_header\s+Access-Control-Allow-Origin\s+["']?(https?://[^\s"';$]+)["'\s;]""", re.MULTILINE
)


def check_origin(origin: str) -> str:
    """Validate `origin`, and return it in the serialized form that browsers compare."""
    match = _ORIGIN.fullmatch(origin.strip().lower())
    if match is None or int(match["port"] or 0) > 65_535:
        raise RennError(
            "`page_origin` must be https://HOST or https://HOST:PORT, in ASCII, with no path and no "
            f"wildcard. Received: page_origin={origin!r:.100}"
        )
    scheme_and_host = f"{match['scheme']}://{match['host']}"
    if match["port"] is None or int(match["port"]) == _DEFAULT_PORTS[match["scheme"]]:
        return scheme_and_host
    return f"{scheme_and_host}:{int(match['port'])}"


def read_allowed_origin(bundle: Path) -> str | None:
    """Return the origin that a bundle's `deploy/nginx.conf` allows, or None if it names none."""
    file = bundle / "deploy" / "nginx.conf"
    if not file.is_file():
        return None
    match = _ALLOW_ORIGIN_DIRECTIVE.search(file.read_text(encoding="utf-8", errors="replace"))
    return None if match is None else check_origin(match[1])
