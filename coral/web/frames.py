"""Plugins' own pages. Each has an origin whose name is a secret, and whose scripts can reach nothing else.

The name is the only credential, so a page needs no token in its links and is never given the dashboard's.
"""

from __future__ import annotations

import hmac
import re
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from coral.api import CoralError, Run
from coral.web.launch import key_of

HOST = re.compile(r"([0-9a-f]{32})\.localhost(:\d+)?")
_MAX_FORM = 1024**2
_START = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<style>:root { color-scheme: light dark; font: 14px/1.5 system-ui, sans-serif }</style>
"""


class Frames:
    def __init__(self, token: str) -> None:
        self._token = token.encode()
        self._pages: dict[str, tuple[Path, str]] = {}

    def origin(self, request: Request, run: Path, plugin_id: str) -> str:
        name = hmac.new(self._token, f"{key_of(run)}/{plugin_id}".encode(), "sha256").hexdigest()[:32]
        self._pages[name] = (run, plugin_id)
        return f"http://{name}.localhost:{request.url.port or 80}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        response = await self._answer(request)
        port = request.url.port or 80
        response.headers.update(
            {
                "Content-Security-Policy": (
                    "sandbox allow-scripts allow-forms allow-same-origin; default-src 'none'; "
                    "base-uri 'none'; "
                    "script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src 'self' data: blob:; "
                    "connect-src 'self'; form-action 'self'; "
                    f"frame-ancestors http://127.0.0.1:{port} http://localhost:{port}"
                ),
                # The content policy covers neither WebRTC nor looking up names ahead of need. Only the host
                # can redirect, as it does after a form.
                "Connection-Allowlist": "(response-origin); webrtc=block; redirects=allow",
                "X-DNS-Prefetch-Control": "off",
                "X-Content-Type-Options": "nosniff",
                "Referrer-Policy": "same-origin",
                "Cache-Control": "no-store",
            }
        )
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        headers, named = request.headers, HOST.fullmatch(request.headers["host"])
        if not (found := self._pages.get(named[1] if named else "")):
            return PlainTextResponse("There is no such page. Open it from the dashboard.", 404)
        # As a tab of its own it could send itself anywhere. In a frame, the dashboard's policy forbids that.
        is_own = headers.get("sec-fetch-site", "same-origin") == "same-origin"
        destination = headers.get("sec-fetch-dest")
        if destination == "document" or not (is_own or (destination == "iframe" and request.method == "GET")):
            return PlainTextResponse("A plugin's page is shown only inside the dashboard.", 403)
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _MAX_FORM:
            return PlainTextResponse("A form must state its length, and may hold 1 MiB.", 413)
        form = (await request.body()).decode(errors="replace")
        try:
            return await run_in_threadpool(_relay, *found, request, form)
        except CoralError as error:
            return PlainTextResponse(str(error).encode(errors="replace"), 400)


def _relay(path: Path, plugin_id: str, request: Request, form: str) -> Response:
    home = f"/extensions/{plugin_id}"
    named = re.fullmatch(rf"{re.escape(home)}(?:/([^/]+))?/?", request.url.path)
    with Run(path) as run:
        if named and request.method == "GET" and not named[1]:
            return HTMLResponse(_START.encode() + run.render_plugin(plugin_id).body)
        if named and request.method == "GET":
            answer = run.read_plugin(plugin_id, named[1], request.url.query)
            return Response(answer.body, answer.status, media_type=answer.content_type)
        if named and named[1] and request.method == "POST":
            run.act_on_plugin(plugin_id, named[1], form or request.url.query)
            return RedirectResponse(home, 303)
    return PlainTextResponse("There is no such page.", 404)
