"""The options of every command that calls a bundle's servers."""

import os
from typing import Annotated

import typer

_AUTHORIZATION_VARIABLE = "RENN_AUTHORIZATION"
PANEL = "Server connection"

Servers = Annotated[
    list[str] | None,
    typer.Option(
        "--server",
        metavar="URL",
        help="https://HOST:PORT or grpcs://HOST:PORT; on loopback, also http or grpc. Pass it twice for a "
        "masked bundle. Without it, the processor runs locally.",
    ),
]
Authorization = Annotated[
    str | None,
    typer.Option(
        envvar=_AUTHORIZATION_VARIABLE,
        help="The Authorization header, one line per server. Prefer the variable: other users can "
        "read a command line.",
        rich_help_panel=PANEL,
    ),
]
CaFile = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        help="PEM certificates to trust for TLS. Pass it once for all servers, or once for each in their "
        "order, with '' for the system's certificates.",
        rich_help_panel=PANEL,
    ),
]


def parse_authorization(authorization: str | None, servers: list[str] | None) -> str | list[str] | None:
    """Convert --authorization to the form that `Client` takes."""
    if not servers and authorization == os.environ.get(_AUTHORIZATION_VARIABLE):
        return None  # the variable is set for other commands
    if authorization and servers and len(servers) > 1:
        return authorization.split("\n")
    return authorization
