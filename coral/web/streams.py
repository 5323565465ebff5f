"""Server-sent events. The server polls the run, so it works the same beside any host, or none."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Request
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from coral.api import Run
from coral.ledger.schema import NEVER
from coral.web.catalogue import Seq

router = APIRouter(prefix="/runs/{key}", tags=["follow"])
_EVENT_SECONDS = 0.2
_CHANGE_SECONDS = 1.5
_CLOCK_SECONDS = 5
_BATCH = 500


class _Stream(StreamingResponse):
    media_type = "text/event-stream"


@router.get("/stream", response_class=_Stream)
def stream(
    request: Request,
    key: str,
    after: Seq = 0,
    last_event_id: Annotated[int | None, Header(ge=0, le=NEVER)] = None,
) -> _Stream:
    """Each event's envelope, with its sequence number as the id. It stays open across stops and resumes."""
    path = request.app.state.catalogue.find(key)

    async def lines(seq: int) -> AsyncIterator[str]:
        with Run(path) as run:
            yield ": open\n\n"
            while not request.app.state.is_closing():
                batch = await run_in_threadpool(list, itertools.islice(run.event_lines(seq), _BATCH))
                if batch:
                    yield "".join(f"id: {seq + n}\ndata: {line}\n\n" for n, line in enumerate(batch, 1))
                seq += len(batch)
                await asyncio.sleep(0 if batch else _EVENT_SECONDS)

    return _Stream(lines(after if last_event_id is None else last_event_id))


@router.get("/changes", response_class=_Stream)
def changes(request: Request, key: str) -> _Stream:
    """A message at first, and then one every second or two while anything that a page shows is changing."""
    path = request.app.state.catalogue.find(key)

    async def ticks() -> AsyncIterator[str]:
        with Run(path) as run:
            last = None
            while not request.app.state.is_closing():
                if (now := await run_in_threadpool(version, run)) != last:
                    yield f"data: {(last := now)}\n\n"
                await asyncio.sleep(_CHANGE_SECONDS)

    return _Stream(ticks())


def version(run: Run) -> str:
    """Trajectories, notes, states and the clock change with no event."""
    logs = sum(path.stat().st_size for path in run.folder.agent_logs.glob("*.jsonl"))
    return f"{run.state.last_seq()}-{logs}-{run.folder.is_live() and int(time.time() / _CLOCK_SECONDS)}"
