"""Parse server URLs and credentials, and reject settings that would expose a request."""

import ipaddress
import os
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field

import urllib3

from renn_tf.errors import RennError

type FilePath = str | os.PathLike[str]

_DEFAULT_PORTS = {"http": 80, "https": 443, "grpc": 8500, "grpcs": 443}


@dataclass(frozen=True)
class Address:
    """A parsed server URL. `prefix` is the path under which a proxy serves `/v1/`.

    Example:
        >>> Address.parse("https://a.example/team/")
        Address(scheme='https', host='a.example', port=443, prefix='/team')
    """

    scheme: str
    host: str
    port: int
    prefix: str

    @classmethod
    def parse(cls, server: str) -> Address:
        """Parse `http://`, `https://`, `grpc://` or `grpcs://`, then `HOST[:PORT]`, with no network I/O."""
        if "@" in server:
            raise RennError("A server URL must not contain a user or password. Pass `authorization` instead.")
        invalid_url_error = RennError(
            "A server URL must have the form http://HOST:PORT, or the same with https, grpc or grpcs, "
            f"without the model's route. Received: server={server!r:.100}"
        )
        try:
            url = urllib3.util.parse_url(server.strip())
        except urllib3.exceptions.LocationParseError:
            raise invalid_url_error from None
        if url.scheme not in _DEFAULT_PORTS or not url.host or url.query or url.fragment:
            raise invalid_url_error
        port = _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
        address = cls(url.scheme, url.host, port, prefix=(url.path or "").rstrip("/"))
        if "/v1/models/" in f"{address.prefix}/" or (address.prefix and address.is_grpc):
            raise invalid_url_error
        return address

    @property
    def is_grpc(self) -> bool:
        """Whether the protocol is gRPC instead of REST."""
        return self.scheme in ("grpc", "grpcs")

    @property
    def uses_tls(self) -> bool:
        """Whether the connection uses TLS."""
        return self.scheme in ("https", "grpcs")

    @property
    def is_loopback(self) -> bool:
        """Whether the host is this machine."""
        host = self.canonical_host
        if isinstance(host, str):
            return host == "localhost"
        return host.is_loopback

    @property
    def canonical_host(self) -> str | ipaddress.IPv4Address | ipaddress.IPv6Address:
        """The host in canonical form, as far as that is possible without a DNS lookup."""
        try:
            ip_address = ipaddress.ip_address(self.host.strip("[]"))
        except ValueError:
            return self.host.lower().rstrip(".")
        return getattr(ip_address, "ipv4_mapped", None) or ip_address

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}:{self.port}{self.prefix}"


@dataclass(frozen=True)
class Endpoint:
    """One server, with its own Authorization header and trusted certificates."""

    address: Address
    authorization: str | None = field(repr=False)
    ca_file: FilePath | None

    def __post_init__(self) -> None:
        if self.authorization and not (self.authorization.isascii() and self.authorization.isprintable()):
            raise RennError("`authorization` must be one line of ASCII, such as 'Bearer TOKEN'.")
        if self.ca_file is None:
            return
        if not self.address.uses_tls:
            raise RennError(f"`ca_file` is set, but {self.address} has no TLS. Use https or grpcs.")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(self.ca_file)
        except OSError as error:
            raise RennError(f"Cannot read PEM certificates from {self.ca_file}: {error.strerror}") from error


def parse_servers(servers: str | Sequence[str], server_count: int) -> list[Address]:
    """Return the addresses of `server_count` servers. Each needs TLS and a distinct host."""
    urls = [servers] if isinstance(servers, str) else servers
    addresses = [Address.parse(url) for url in urls]
    if len(addresses) != server_count:
        requirements = {
            0: "runs on the device, and takes no server",
            1: "takes 1 server",
            2: "takes 2 servers, whose operators must not collude",
        }
        raise RennError(f"This bundle {requirements[server_count]}. Received: {len(addresses)}")
    for address in addresses:
        if not (address.uses_tls or address.is_loopback):
            raise RennError(
                f"{address} has no TLS, so a network attacker could read and modify requests. Use https or "
                "grpcs. Plain http and grpc are only for loopback."
            )
    # For development, each port on loopback counts as a host.
    hosts = {address.port if address.is_loopback else address.canonical_host for address in addresses}
    if len(hosts) < server_count:
        raise RennError(
            f"{' and '.join(map(str, addresses))} are one host, which would see both shares. "
            "Use servers of separate operators, or for development two ports on loopback."
        )
    return addresses


def parse_endpoints(
    servers: str | Sequence[str],
    server_count: int,
    authorization: str | Sequence[str | None] | None,
    ca_file: FilePath | Sequence[FilePath | None] | None,
) -> list[Endpoint]:
    """Pair each server with its authorization and CA file, from the arguments of `Client`."""
    addresses = parse_servers(servers, server_count)

    authorizations = [authorization] if isinstance(authorization, str) else authorization
    authorizations = authorizations or [None] * server_count
    if len(authorizations) != server_count:
        raise RennError(
            f"`authorization` needs an entry for each of the {server_count} servers, empty if it needs "
            "none, because one operator must not receive another's credentials. Received: "
            f"{len(authorizations)}"
        )

    ca_files = [ca_file] if ca_file is None or isinstance(ca_file, str | os.PathLike) else list(ca_file)
    if len(ca_files) == 1:
        ca_files *= server_count
    if len(ca_files) != server_count:
        raise RennError(
            f"`ca_file` must be one file for all servers, or one for each of the {server_count}. Received: "
            f"{len(ca_files)}"
        )
    return [
        Endpoint(address, header or None, ca_path or None)
        for address, header, ca_path in zip(addresses, authorizations, ca_files, strict=True)
    ]
