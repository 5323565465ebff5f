"""Puts the pages and the JSON API together, and serves them."""

from __future__ import annotations

import contextlib
import socket
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

import coral
from coral import faults
from coral.api.run import stop_standby_hosts
from coral.errors import Busy, CoralError, NotFound, NotGranted, Refused
from coral.text import first_problem, key_name
from coral.web import (
    actions,
    bench_pages,
    pages,
    plugin_pages,
    queries,
    rendering,
    streams,
    swarm_pages,
    task_pages,
)
from coral.web.catalogue import Catalogue
from coral.web.frames import Frames
from coral.web.guard import REST_PATHS, Guard
from coral.web.launch import Address

if TYPE_CHECKING:
    from coral.api import Harnesses

_REST_STATUSES: dict[type, int] = {NotFound: 404, Busy: 409, NotGranted: 403, Refused: 400}


class _Server(uvicorn.Server):
    harnesses: Harnesses | None = None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Hosts first, so that a request which waits on one is answered.
        await run_in_threadpool(stop_standby_hosts)
        if self.harnesses:
            await run_in_threadpool(self.harnesses.stop)
        await super().shutdown(sockets)


def make_app(token: str, run: Path | None, harnesses: Harnesses | None = None) -> FastAPI:
    app = FastAPI(
        title="coral",
        version=coral.__version__,
        description="Requests need the launch's token, as `Authorization: Bearer TOKEN` or `?token=TOKEN`.",
        openapi_url="/api/openapi.json",
        docs_url=None,  # Those pages load scripts from the network.
        redoc_url=None,
    )
    app.state.token, app.state.catalogue, app.state.is_closing = (
        token,
        Catalogue(run, harnesses.folder if harnesses else None),
        bool,
    )
    app.state.harnesses = harnesses
    if harnesses:
        from coral.web import rest

        app.include_router(rest.router)
    app.state.frames = Frames(token)
    for router in (queries.router, actions.router, streams.router):
        app.include_router(router, prefix="/api")
    for router in (pages.router, task_pages.router, swarm_pages.router, plugin_pages.router):
        app.include_router(router, include_in_schema=False)
    app.include_router(bench_pages.router)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    for kind in (CoralError, OSError, sqlite3.Error, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    rendering.compile_templates()
    return app


def serve(
    address: Address, run: Path | None, harnesses: Harnesses | None = None, origins: Sequence[str] = ()
) -> None:
    """Until SIGINT or SIGTERM."""
    app = make_app(address.token, run, harnesses)
    config = uvicorn.Config(
        Guard(app, app.state.frames, address.token, origins),
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    server.harnesses = harnesses
    app.state.is_closing = lambda: server.should_exit
    app.state.shut_down = lambda: setattr(server, "should_exit", True)
    # asyncio turns off Nagle's delay only for a socket that names its protocol.
    listener = socket.socket(proto=socket.IPPROTO_TCP, fileno=address.listener.detach())
    with contextlib.suppress(KeyboardInterrupt):
        server.run([listener])


def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RequestValidationError):
        key, reason = first_problem(error)
        status, message = 422, f"{key_name(key[1:]) or 'The request'}: {reason}."
    else:
        assert isinstance(error, (CoralError, OSError, sqlite3.Error))
        is_refusal = isinstance(error, CoralError)
        status, message = (
            (404 if request.method == "GET" else 409) if is_refusal else 500,
            faults.explain(error),
        )
    message = message.encode(errors="replace").decode()
    if request.app.state.harnesses and REST_PATHS.fullmatch(request.scope["path"]):
        status = status if isinstance(error, HTTPException) else _REST_STATUSES.get(type(error), 500)
        return JSONResponse({"ok": False, "error": message}, status)
    if request.url.path.startswith("/api/"):
        return JSONResponse({"error": message}, status)
    response = rendering.page(request, None, "error.html", message=message)
    response.status_code = status
    return response
