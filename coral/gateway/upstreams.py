"""Where model calls go, and with which key. Both are the operator's environment's, never a blueprint's."""

from __future__ import annotations

import functools
import os
import re
import socket
import urllib.request
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

from coral.errors import CoralError

_DEFAULT_URLS = {
    "anthropic": "https://api.anthropic.com",
    "openai": "https://api.openai.com/v1",
    "composio": "https://backend.composio.dev",
}
_SHORTEST_SECRET = 12
_on_sent: ContextVar[Callable[[socket.socket], object]] = ContextVar("on_sent")


class Upstream:
    def __init__(self, provider: str) -> None:
        self.key_name, self.url_name = f"{provider.upper()}_API_KEY", f"{provider.upper()}_BASE_URL"
        self.has_answered = False
        self._provider = provider
        self._key = os.environ.get(self.key_name, "").strip()
        self.is_custom = bool(os.environ.get(self.url_name, "").strip())
        url = (os.environ.get(self.url_name, "").strip() or _DEFAULT_URLS[provider]).rstrip("/")
        # By their SDKs' conventions, OpenAI's address ends in /v1 and Anthropic's does not.
        self.url = url.removesuffix("/v1") + "/v1" if provider == "anthropic" else url

    def fault(self) -> str | None:
        """Why it cannot be used. The text never quotes either variable."""
        if not self._key and not self.is_custom:
            return (
                f"{self.key_name} is not set. Export it, or {self.url_name} for a server that needs no key."
            )
        if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[^\s?#@]*)?", self.url):
            return (
                f"{self.url_name} must be an address such as http://localhost:8080/v1, with no login in it."
            )
        if not re.fullmatch("[!-~]*", self._key):
            return f"{self.key_name} holds a space or a character that no key has. Copy it again."
        if self._key.startswith("sk-ant-oat"):
            return f"{self.key_name} is a subscription's token, which coral never sends through its gateway."
        return None

    def require(self) -> None:
        if fault := self.fault():
            raise CoralError(fault)

    def post(
        self,
        path: str,
        headers: Mapping[str, str],
        body: bytes,
        seconds: float = 900,
        on_sent: Callable[[socket.socket], object] = id,
        method: str = "POST",
    ) -> urllib3.BaseHTTPResponse:
        own = {"content-type": "application/json", "accept-encoding": "identity"}
        if self._provider == "anthropic":
            own["anthropic-version"] = headers.get("anthropic-version", "2023-06-01")
        if self._key:
            bearer = self._provider == "openai"
            own |= {"authorization": f"Bearer {self._key}"} if bearer else {"x-api-key": self._key}
        _on_sent.set(on_sent)
        # A redirect is not followed: it would take the key elsewhere.
        return self._pool.urlopen(
            method,
            self.url + path.removeprefix("/v1"),
            body=body or None,
            headers={**headers, **own},
            preload_content=False,
            redirect=False,
            retries=False,
            timeout=urllib3.Timeout(connect=min(seconds, 30), read=seconds),
        )

    def redact(self, data: bytes) -> bytes:
        """Some servers quote the key in an error. A short one is a placeholder, and may be any word."""
        return data.replace(self._key.encode(), b"[key]") if len(self._key) >= _SHORTEST_SECRET else data

    @functools.cached_property
    def _pool(self) -> urllib3.PoolManager:
        parts = urlsplit(self.url)
        is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        proxy = urllib.request.getproxies().get(parts.scheme)
        if not proxy or is_local or urllib.request.proxy_bypass(parts.netloc):
            pool = urllib3.PoolManager(maxsize=128)
        else:
            login = urllib3.util.parse_url(proxy).auth
            headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
            pool = urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=128)
        pool.pool_classes_by_scheme = {
            scheme: _telling(kind) for scheme, kind in pool.pool_classes_by_scheme.items()
        }
        return pool


def _telling(pool: Any) -> Any:
    """urllib3 shows no socket until an answer has begun, and a call must be cut off before that too."""

    def getresponse(connection: Any) -> Any:
        _on_sent.get()(connection.sock)
        return pool.ConnectionCls.getresponse(connection)

    connection = type("Connection", (pool.ConnectionCls,), {"getresponse": getresponse})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})
