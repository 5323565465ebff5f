"""HTTP from inside a sandbox: to the gateway, or through the host's proxy."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

from coral.errors import Refused
from coral.sandbox import paths
from coral.sandbox.builtin.halting import Halt

_WEB_SECONDS = 120


class ModelError(Exception):
    """With no status, the answer broke off."""

    def __init__(self, text: str, status: int = 0, retry_after: str = "", is_final: bool = False) -> None:
        super().__init__(text)
        self.status = status
        self.may_pass = not is_final and (status in (0, 408, 409, 429) or status >= 500)
        self.wait = min(int(retry_after), 60) if retry_after.isdecimal() else None


@contextlib.contextmanager
def request(url: str, halt: Halt, body: object = None, **headers: str) -> Iterator[HTTPResponse]:
    """A bare path is the gateway's. Any other URL goes to the proxy, so none can reach a local port."""
    connection, target = (
        (HTTPConnection("127.0.0.1", paths.GATEWAY_PORT), url) if url.startswith("/") else _by_proxy(url)
    )
    headers = {name.replace("_", "-"): value for name, value in headers.items()} | {"user-agent": "coral"}
    with contextlib.closing(connection):
        connection.connect()
        line = connection.sock
        with halt.by(lambda: line.shutdown(socket.SHUT_RDWR)):
            if body is None:
                connection.request("GET", target, headers=headers)
            else:
                headers["content-type"] = "application/json"
                connection.request("POST", target, json.dumps(body).encode(), headers)
            with connection.getresponse() as response:
                yield response


def _by_proxy(url: str) -> tuple[HTTPConnection, str]:
    parts = urlsplit(quote(url, safe="%/:?#[]@!$&'()*+,;="))._replace(fragment="")
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise Refused("Only http and https URLs can be fetched.")
    if "http_proxy" not in os.environ:
        raise Refused("This sandbox may reach no host. Its operator can grant one in sandbox.allow_hosts.")
    if parts.scheme == "http":
        return HTTPConnection("127.0.0.1", paths.PROXY_PORT, timeout=_WEB_SECONDS), parts.geturl()
    connection = HTTPSConnection("127.0.0.1", paths.PROXY_PORT, timeout=_WEB_SECONDS)
    connection.set_tunnel(parts.hostname, parts.port or 443)
    return connection, parts._replace(scheme="", netloc="").geturl() or "/"


def require_success(response: HTTPResponse) -> None:
    if response.status != 200:
        said = response.read(2000).decode(errors="replace")
        wait, is_final = (
            response.getheader("retry-after", ""),
            response.getheader("x-should-retry") == "false",
        )
        raise ModelError(f"{response.status} {said}", response.status, wait, is_final)


def stream(path: str, body: object, halt: Halt, **headers: str) -> Iterator[dict[str, Any]]:
    """The data of each server-sent event."""
    with request(path, halt, body, **headers) as response:
        require_success(response)
        for line in response:
            if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                event = json.loads(data)
                if event.get("error"):
                    raise ModelError(json.dumps(event["error"]))
                yield event
