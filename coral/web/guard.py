"""What every request must show, and what every response forbids.

There is no cookie, since every port of loopback would be sent it. Each link carries the token instead.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coral.sandbox.wire import MAX_PLUGIN_BODY
from coral.web.frames import HOST, Frames

MAX_BODY = 1024**2
REST_PATHS = re.compile(r"/(health|tools|shutdown|harnesses)(/.*)?", re.DOTALL)
_OWN = ("script", "style", "img", "connect")


def policy(*more: str) -> str:
    forbidden = (f"{kind} 'none'" for kind in ("default-src", "base-uri", "frame-ancestors"))
    return "; ".join([*forbidden, *(f"{kind}-src 'self'" for kind in _OWN), "form-action 'self'", *more])


_HEADERS = {
    "Content-Security-Policy": policy(),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self, app: ASGIApp, frames: Frames, token: str, origins: Sequence[str] = ()) -> None:
        """`origins` may call the REST API from a page, if they have the token."""
        self._origins = origins
        self._for_origins = CORSMiddleware(
            self._answer, origins, ("GET", "POST", "DELETE"), ("Authorization", "Content-Type")
        )
        self._frames = frames
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._for_origins if self._is_invited(Request(scope)) else self._answer)(scope, receive, send)

    def _is_invited(self, request: Request) -> bool:
        return request.headers.get("origin") in self._origins and bool(
            REST_PATHS.fullmatch(request.scope["path"])
        )

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        if HOST.fullmatch((request := Request(scope)).headers.get("host", "")):
            return await self._frames(scope, receive, send)
        app = self._app
        if refusal := self._refusal(request):
            status, why = refusal
            is_rest = REST_PATHS.fullmatch(scope["path"])
            app = (
                JSONResponse({"ok": False, "error": why}, status)
                if is_rest
                else PlainTextResponse(why, status)
            )
        return await app(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        headers = request.headers
        if request.method == "POST" and request.scope["path"].startswith("/inputs/"):
            # That route checks a plugin's own key, and a webhook comes by a tunnel's name.
            return _too_long(request, MAX_PLUGIN_BODY)
        # Any port, for the sake of SSH tunnels. Another name would be a site that points its DNS here.
        if not re.fullmatch(r"(127\.0\.0\.1|localhost)(:\d+)?", host := headers.get("host", "")):
            return 403, "The dashboard answers only to 127.0.0.1 and localhost."
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        from_elsewhere = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_link
        from_elsewhere |= headers.get("origin", f"http://{host}") != f"http://{host}"
        if from_elsewhere and not self._is_invited(request):
            return 403, "The dashboard takes no requests from other origins."
        given = request.query_params.get("token") or headers.get("authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(given.encode(), self._token):
            return 401, "This needs the token. Open the whole URL that coral printed."
        return _too_long(request, MAX_BODY)


def _too_long(request: Request, limit: int) -> tuple[int, str] | None:
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > limit:
        return 413, f"A request must state its length, and may hold {limit >> 20} MiB."
    return None
