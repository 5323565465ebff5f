"""Serves one connection that a sandbox made to its proxy port."""

from __future__ import annotations

import base64
import contextlib
import http.client
import re
import socket
import ssl
from collections.abc import Callable
from urllib.parse import SplitResult, unquote, urlsplit

from coral.errors import Refused
from coral.network.policy import CONNECT_SECONDS, Policy, Route
from coral.sandbox.channel import Stream, splice
from coral.sandbox.wire import CHUNK, Wire

_MAX_HEAD = 64 * 1024
_MAX_INDEX_PAGE = 64 * 1024**2
_REQUEST_LINE = re.compile(r"([A-Z]{1,16}) ([!-~]+) HTTP/1\.[01]")
_HEADER = re.compile(r"([\w-]+):[ \t]*+([^\0\r\n]*)")
_HOST_NAME = re.compile(r"[\w.:-]{1,253}")
_HOP_HEADERS = {"connection", "keep-alive", "proxy-authorization", "proxy-connection", "host"}
_PASSED_TO_SOURCES = {"accept", "range", "if-range", "user-agent"}


def basic_authorization(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


class Proxy:
    def __init__(self, policy: Policy, on_refusal: Callable[[str, str], object]) -> None:
        self._policy = policy
        self._on_refusal = on_refusal

    def __call__(self, stream: Stream, _request: object) -> None:
        try:
            method, url, headers, early = _read_head(stream)
            host, port = url.hostname or "", url.port or (443 if method == "CONNECT" else 80)
            if not _HOST_NAME.fullmatch(host) or url.scheme not in ("", "http"):
                raise ValueError("the address is not valid")
        except ValueError as error:
            return _answer(stream, 400, f"not a proxy request: {error}")
        try:
            route = self._policy.route(host, port)
            if route.authorization and method not in ("GET", "HEAD"):
                raise Refused("a package source with a login takes only plain GET and HEAD requests")
            tunnel = method == "CONNECT" or route.tls
            with self._dial(route, host, port, tunnel) as upstream:
                stream.on_close(lambda: _hang_up(upstream))
                target = (
                    url.geturl() if route.via and not tunnel else url._replace(scheme="", netloc="").geturl()
                )
                own = {"Host": url.netloc.rpartition("@")[2], **({} if tunnel else _proxy_login(route))}
                if route.authorization:
                    return _fetch_with_login(stream, upstream, route, method, target or "/", headers, own)
                if method == "CONNECT":
                    stream.write(b"HTTP/1.1 200 Connected\r\n\r\n")
                else:
                    kept = [(name, value) for name, value in headers if name.lower() not in _HOP_HEADERS]
                    upstream.sendall(_head(f"{method} {target or '/'} HTTP/1.1", [*own.items(), *kept]))
                upstream.sendall(early)
                upstream.settimeout(None)
                splice(
                    stream, Wire(upstream.recv, upstream.sendall), lambda: upstream.shutdown(socket.SHUT_WR)
                )
        except Refused as refusal:
            self._on_refusal(f"{host}:{port}", str(refusal))
            _answer(stream, 403, f"coral refused {host}:{port}: {refusal}")
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            _answer(stream, 502, f"coral could not reach {host}:{port}: {error}")
        return None

    def _dial(self, route: Route, host: str, port: int, tunnel: bool) -> socket.socket:
        if not route.via:
            return self._policy.dial(route, host, port)
        via = urlsplit(route.via)
        connection = http.client.HTTPConnection(via.hostname or "", via.port or 80, timeout=CONNECT_SECONDS)
        if tunnel:
            connection.set_tunnel(host, port, _proxy_login(route))
        connection.connect()
        return connection.sock


def _fetch_with_login(
    stream: Stream,
    upstream: socket.socket,
    route: Route,
    method: str,
    target: str,
    headers: list[tuple[str, str]],
    own: dict[str, str],
) -> None:
    """Adds the operator's login, and points the source's links back through this proxy."""
    if route.tls:
        upstream = ssl.create_default_context().wrap_socket(upstream, server_hostname=route.host)
    passed = [(name, value) for name, value in headers if name.lower() in _PASSED_TO_SOURCES]
    links = re.compile(rf"https://{re.escape(route.host)}(:{route.ports[0]})?(?=/)".encode())
    plain = f"http://{route.host}:{route.ports[0]}".encode()
    with upstream, http.client.HTTPResponse(upstream, method=method) as response:
        login = ("Authorization", str(route.authorization))
        upstream.sendall(_head(f"{method} {target} HTTP/1.1", [*own.items(), *passed, login]))
        response.begin()
        is_page = method == "GET" and re.search("html|json", response.headers.get_content_type())
        dropped = (
            _HOP_HEADERS | {"transfer-encoding", "set-cookie"} | ({"content-length"} if is_page else set())
        )
        kept = [(name, value) for name, value in response.getheaders() if name.lower() not in dropped]
        stream.write(links.sub(plain, _head(f"HTTP/1.1 {response.status} {response.reason}", kept)))
        if is_page:
            stream.write(links.sub(plain, response.read(_MAX_INDEX_PAGE)))
        while data := response.read(CHUNK):
            stream.write(data)


def _proxy_login(route: Route) -> dict[str, str]:
    via = urlsplit(route.via or "")
    if via.username is None:
        return {}
    return {"Proxy-Authorization": basic_authorization(unquote(via.username), unquote(via.password or ""))}


def _read_head(stream: Stream) -> tuple[str, SplitResult, list[tuple[str, str]], bytes]:
    data = b""
    while b"\r\n\r\n" not in data:
        if len(data) >= _MAX_HEAD or not (more := stream.read(_MAX_HEAD - len(data))):
            raise ValueError("its head is incomplete or too long")
        data += more
    head, _, early = data.partition(b"\r\n\r\n")
    first, *lines = head.decode("latin-1").split("\r\n")
    request, headers = _REQUEST_LINE.fullmatch(first), [_HEADER.fullmatch(line) for line in lines]
    if not request or not all(headers):
        raise ValueError("it is not HTTP/1.1")
    url = urlsplit(("//" if request[1] == "CONNECT" else "") + request[2])
    return request[1], url, [(header[1], header[2]) for header in headers if header], early


def _head(first: str, headers: list[tuple[str, str]]) -> bytes:
    """One request a connection, so that a second cannot reach a host that was not checked."""
    lines = [first, *(f"{name}: {value}" for name, value in headers), "Connection: close", "", ""]
    return "\r\n".join(lines).encode("latin-1")


def _answer(stream: Stream, status: int, text: str) -> None:
    body = text.encode() + b"\n"
    first = f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}"
    stream.write(_head(first, [("Content-Length", str(len(body)))]) + body)


def _hang_up(upstream: socket.socket) -> None:
    with contextlib.suppress(OSError):
        upstream.shutdown(socket.SHUT_RDWR)
