"""The JSON API's reading half."""

import json
import mimetypes
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Path, Query, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse

from coral.api import Attempt
from coral.ledger.schema import NEVER
from coral.runs import scores, shapes
from coral.runs.library import Shelf
from coral.text import inert
from coral.web.catalogue import Catalogue, Moment, OpenRun, Seq, Skip
from coral.web.diffs import unquoted

PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg")
router = APIRouter(tags=["read"])
Count = Annotated[int, Query(ge=1, le=1000)]


@router.get("/runs")
def runs(request: Request, count: Count = 20, skip: Skip = 0) -> dict[str, shapes.Status]:
    """Each run's status by its key, which the other paths take. The first is the one that was asked for."""
    catalogue: Catalogue = request.app.state.catalogue
    return catalogue.statuses(count, skip)[0]


@router.get("/runs/{key}")
def status(run: OpenRun, at: Moment = None) -> shapes.Status:
    return run.status(at)


@router.get("/runs/{key}/events")
def events(
    run: OpenRun,
    count: Count = 100,
    before: Seq = NEVER,
    type: str | None = None,
    agent: str | None = None,
    fork: str | None = None,
) -> list[shapes.Event]:
    """Newest first."""
    return run.latest_events(count, before, type=type, agent=agent, fork=fork)


@router.get("/runs/{key}/events/{seq}")
def event(run: OpenRun, seq: Annotated[int, Path(ge=0)]) -> shapes.Event:
    return run.event(seq)


@router.get("/runs/{key}/attempts")
def attempts(
    run: OpenRun,
    count: Count = 20,
    skip: Skip = 0,
    recent: bool = False,
    agent: str | None = None,
    search: str | None = None,
    budget_class: Literal["real", "tune", "grader_error", "all"] = "real",
) -> list[Attempt]:
    """The best first, or the newest."""
    chosen = None if budget_class == "all" else budget_class
    return run.attempts(count, skip=skip, recent=recent, agent=agent, search=search, budget_class=chosen)


@router.get("/runs/{key}/attempts/{hash}")
def attempt(run: OpenRun, hash: str, diff: bool = False) -> dict[str, Any]:
    """With what only the operator may see, and the names of its logs."""
    found = run.attempt(hash)
    return {**vars(found), **run.details(found, diff=diff), "logs": list(map(inert, run.eval_logs(found)))}


@router.get("/runs/{key}/attempts/{hash}/logs/{name:path}", response_class=FileResponse)
def eval_log(run: OpenRun, hash: str, name: str) -> FileResponse:
    """A picture, or else plain text."""
    if not (path := {inert(each): path for each, path in run.eval_logs(run.attempt(hash)).items()}.get(name)):
        raise HTTPException(404, "That grading kept no such file.")
    headers = {
        "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    }
    if name.lower().endswith(".svg"):  # As a page of its own, its links could pass on the token in its URL.
        headers["Content-Disposition"] = "attachment"
    kind = mimetypes.guess_type(f"x{path.suffix}")[0] if name.lower().endswith(PICTURES) else None
    return FileResponse(path, media_type=kind or "text/plain", headers=headers)


@router.get("/runs/{key}/diff", response_class=PlainTextResponse)
def diff(run: OpenRun, head: str, base: str | None = None, path: str | None = None) -> str:
    """Between two commits. Large files are cut, at 2 MiB if `path` names one, plain or as Git quotes it."""
    return inert(run.diff(base, head, path and unquoted(path).replace("\0", "")))


@router.get("/runs/{key}/scores")
def score_history(run: OpenRun, by: scores.Grouping = "run") -> shapes.ScoreHistory:
    return run.score_history(by)


@router.get("/runs/{key}/library/{shelf}")
def library(
    run: OpenRun, shelf: Shelf, count: Count = 50, skip: Skip = 0, search: str = ""
) -> list[dict[str, Any]]:
    """Notes or skills, newest first."""
    found = run.library().newest(shelf, count, skip, search)
    return [
        {
            **{name: inert(getattr(each, name)) for name in ("name", "title")},
            "modified": each.modified,
            "text": each.text,
        }
        for each in found
    ]


@router.get("/runs/{key}/agents/{agent}/steps")
def steps(run: OpenRun, agent: str, before: Seq = 0, fork: str = "") -> Response:
    """The end of its trajectory, and the `before` that gives the steps ahead of those."""
    entries, earlier = run.steps(agent, before or None, fork=fork)
    return Response(json.dumps({"steps": entries, "before": earlier}), media_type="application/json")


@router.get("/runs/{key}/agents/{agent}/resources")
def resources(run: OpenRun, agent: str) -> dict[str, float]:
    return run.resources(agent)


@router.get("/runs/{key}/evolution")
def evolution(run: OpenRun, count: Count = 50, at: Moment = None) -> dict[str, Any]:
    """A swarm's Revisions, Proposals and Forks."""
    return run.evolution(count, at)


@router.get("/runs/{key}/reviews/{id}")
def review(run: OpenRun, id: str, diffs: bool = True) -> shapes.Review:
    return run.review(id, diffs=diffs)


@router.get("/runs/{key}/reviews/{id}/definition", response_class=PlainTextResponse)
def definition_diff(run: OpenRun, id: str) -> str:
    return inert(run.review(id, diffs=False)["definitionDiff"])


@router.get("/runs/{key}/plugins")
def plugins(run: OpenRun) -> list[dict[str, Any]]:
    return run.plugins()


@router.get("/runs/{key}/threads")
def threads(run: OpenRun, count: Count = 50, before: Seq = NEVER) -> list[dict[str, Any]]:
    return run.threads(count, before)


@router.get("/runs/{key}/thread")
def thread(run: OpenRun, id: str, count: Count = 200, after: Seq = 0) -> list[shapes.Event]:
    return run.thread(id, count, after)
