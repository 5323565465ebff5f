"""Which hosts a sandbox may reach, and dialling them safely."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from coral.errors import Refused

Resolver = Callable[..., list[Any]]

_NAT64 = ipaddress.ip_network("64:ff9b::/96")
CONNECT_SECONDS = 30


@dataclass(frozen=True)
class Route:
    host: str
    """A name, or `*.name` for all below it."""
    ports: tuple[int, ...] = (80, 443)
    private: bool = False
    """Whether it may be a loopback, link-local or private address: only if the operator named it."""
    authorization: str | None = None
    """A header that the host adds. The sandbox then speaks plain HTTP, and never sees the secret."""
    tls: bool = False
    """Whether the host turns that plain HTTP into HTTPS."""
    via: str | None = None
    """The URL of the proxy that the host itself must use."""

    def matches(self, host: str, port: int) -> bool:
        named = host == self.host or (self.host.startswith("*.") and host.endswith(self.host[1:]))
        return named and port in self.ports


def granted_routes(entries: Iterable[str], grants: Mapping[str, str]) -> Iterator[Route]:
    """`--yes` names no host, so it opens no private address."""
    for entry in entries:
        host, _, port = entry.partition(":")
        yield Route(
            host, (int(port),) if port else Route.ports, grants.get(f"host:{entry}") in ("named", "override")
        )


class Policy:
    def __init__(self, routes: Iterable[Route], resolve: Resolver = socket.getaddrinfo) -> None:
        self._routes = list(routes)
        self._resolve = resolve

    def route(self, host: str, port: int) -> Route:
        """Decided before any look-up, since a DNS query alone can carry data out."""
        for route in self._routes:
            if route.matches(host.lower().removesuffix("."), port):
                return route
        raise Refused("it is not in sandbox.allow_hosts")

    def dial(self, route: Route, host: str, port: int) -> socket.socket:
        """Resolves the name once and dials that very address, so that the answer cannot change between."""
        addresses = [str(found[4][0]) for found in self._resolve(host, port, type=socket.SOCK_STREAM)]
        if not route.private and not all(map(_is_public, addresses)):
            raise Refused("it is at a private address, which only a host named with --grant may be")
        failure: OSError = OSError("no address")
        for address in addresses:
            try:
                return socket.create_connection((address, port), CONNECT_SECONDS)
            except OSError as error:
                failure = error
        raise failure


def _is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        embedded = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or embedded or address
    return address.is_global and not address.is_multicast
