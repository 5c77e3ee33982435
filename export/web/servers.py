"""Validate the servers that the web client calls, and the origin that serves it."""

import re
from collections.abc import Sequence

from renn_tf.client.transport.endpoint import Address, parse_servers
from renn_tf.errors import RennError
from renn_tf.facts import Guarantee, protects

_SEPARATE_ORIGIN_REASON = (
    "Whoever serves the web client can read the image, which would void this model's privacy bound."
)


def check_servers(
    servers: str | Sequence[str], server_count: int, guarantee: Guarantee | None, page_origin: str | None
) -> list[Address]:
    """Return the addresses that the web client may call, or raise `RennError` if they are unsafe.

    Args:
        servers: The server URLs. If empty, the web client calls its own origin.
        server_count: The number of servers that the model needs.
        guarantee: The model's proven privacy bound. If there is one, no model server may serve the page.
        page_origin: The origin that will serve the web client, or None.
    """
    addresses = parse_page_servers(servers, server_count, guarantee)
    page_address = None if page_origin is None else Address.parse(page_origin)
    if page_address is not None and not (page_address.uses_tls or page_address.is_loopback):
        raise RennError(
            "`page_origin` has no TLS, so a network attacker could modify the page and read the image. Use "
            f"https. Received: page_origin={page_origin}"
        )
    if not protects(guarantee):
        return addresses
    if page_address is None:
        # The development server accepts any origin on loopback, so local testing needs no `page_origin`.
        if not all(address.is_loopback for address in addresses):
            raise RennError(
                f"{_SEPARATE_ORIGIN_REASON} So it needs its own origin, which the servers must allow. Pass "
                "`page_origin` as https://HOST."
            )
        return addresses
    for address in addresses:
        if _get_operator_id(address) == _get_operator_id(page_address):
            raise RennError(
                f"`page_origin` {page_origin} is on the host of the model server {address}. "
                f"{_SEPARATE_ORIGIN_REASON} Serve it from a host that no model server's operator controls."
            )
    return addresses


def parse_page_servers(
    servers: str | Sequence[str], server_count: int, guarantee: Guarantee | None
) -> list[Address]:
    """Parse the servers' URLs. An empty result means that the page calls its own origin, or no server."""
    if server_count == 0:
        if servers:
            raise RennError("This model has no server, so its web client calls none. Omit `servers`.")
        return []
    if not servers:
        if protects(guarantee) or server_count > 1:
            raise RennError(
                f"{_SEPARATE_ORIGIN_REASON} So the page cannot call its own origin. Pass `servers` with one "
                f"URL for each of the model's servers (it has {server_count}). To test with `renn serve`, "
                "use http://127.0.0.1:PORT."
            )
        return []
    addresses = parse_servers(servers, server_count)
    for address in addresses:
        is_local_http = address.scheme == "http" and address.is_loopback
        if address.scheme != "https" and not is_local_http:
            raise RennError(
                f"The web client needs https servers, or http on loopback. Received: server={address}"
            )
        if not re.fullmatch(r"[a-z0-9.-]+", address.host):
            raise RennError(
                "The page's Content Security Policy needs a host name or an IPv4 address. Received: "
                f"host={address.host!r}"
            )
    return addresses


def _get_operator_id(address: Address) -> str:
    """Return what must differ between two operators: the host, or on loopback, for development, the port."""
    return f":{address.port}" if address.is_loopback else str(address.canonical_host)
