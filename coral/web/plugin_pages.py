"""The dashboard's pages about plugins, and the endpoint at which a plugin gets input from outside."""

import contextlib
import secrets
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from coral.api import CoralError, Run
from coral.web.catalogue import OpenRun
from coral.web.guard import policy
from coral.web.launch import input_path
from coral.web.rendering import page

router = APIRouter()
# What a browser or a tunnel may have added for some other purpose.
_WITHHELD = ("cookie", "authorization", "proxy-authorization", "referer")


@router.get("/runs/{key}/plugins")
def plugins(request: Request, run: OpenRun) -> Response:
    return page(request, run, "plugins.html", plugins=run.plugins())


@router.get("/runs/{key}/plugins/{id}")
def plugin(request: Request, run: OpenRun, id: str) -> Response:
    found = run.plugin(id)
    return page(
        request,
        run,
        "plugin.html",
        plugin=found,
        input_path=input_path(run.folder.path, id, run.input_key(id)),
    )


@router.get("/runs/{key}/plugins/{id}/page")
def frame(request: Request, run: OpenRun, id: str) -> Response:
    found = next((each for each in run.plugins() if each["id"] == id), None)
    if not found:
        raise HTTPException(404, "There is no such plugin.")
    origin = request.app.state.frames.origin(request, run.folder.path, id)
    response = page(request, run, "frame.html", plugin=found, origin=origin)
    response.headers["Content-Security-Policy"] = policy(f"frame-src {origin}")
    return response


@router.post("/inputs/{key}/{id}/{input_key}/{path:path}")
async def receive(request: Request, key: str, id: str, input_key: str, path: str) -> Response:
    """Its key is the only credential here, so the answers tell nothing of this machine."""

    def find_run() -> Path | None:
        with (
            contextlib.suppress(HTTPException, CoralError),
            Run(request.app.state.catalogue.find(key)) as run,
        ):
            return (
                run.folder.path
                if secrets.compare_digest(input_key.encode(), run.input_key(id).encode())
                else None
            )
        return None

    def feed(folder: Path, body: bytes) -> Response:
        headers = {name: value for name, value in request.headers.items() if name not in _WITHHELD}
        with contextlib.suppress(CoralError), Run(folder) as run:
            answer = run.feed_plugin(id, path, body, headers)
            return Response(answer.body, answer.status, media_type="text/plain")
        return Response(status_code=503)

    if not (folder := await run_in_threadpool(find_run)):
        return Response(status_code=401)
    return await run_in_threadpool(feed, folder, await request.body())
