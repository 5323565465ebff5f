"""The pages of a task's run."""

import re
from collections import Counter

from fastapi import APIRouter, HTTPException, Request, Response

from coral.api import Run
from coral.runs import scores
from coral.runs.library import Shelf
from coral.text import inert
from coral.web import charts, graphs
from coral.web.catalogue import OpenRun, Skip
from coral.web.queries import PICTURES
from coral.web.rendering import page

router = APIRouter(prefix="/runs/{key}")
_ROWS = 50
_IMPROVEMENTS = 6
_BOX = (132, 44)


def overview(request: Request, run: Run, by: scores.Grouping, over: charts.Axis, close_up: bool) -> Response:
    now = run.status()
    seed = now["seed"]["score"] if now["seed"] else None
    total = {"seconds": now["seconds"], "cost_usd": now["spent"]["cost_usd"]}.get(over) or 0
    return page(
        request,
        run,
        "task.html",
        now=now,
        seed=seed,
        chart=charts.chart(run.score_history(by), over, close_up, seed, total),
        by=by,
        over=over,
        close_up=close_up,
        improvements=scores.improvements(run.state, _IMPROVEMENTS + 1),
        shown=_IMPROVEMENTS,
        sign=run.state.run().sign,
    )


@router.get("/attempts")
def attempts(
    request: Request, run: OpenRun, skip: Skip = 0, search: str = "", agent: str = "", order: str = "best"
) -> Response:
    found = run.attempts(
        _ROWS + 1,
        skip=skip,
        recent=order != "best",
        agent=agent or None,
        search=search,
        budget_class=None if order == "all" else "real",
    )
    return page(
        request,
        run,
        "attempts.html",
        attempts=found[:_ROWS],
        more=len(found) > _ROWS,
        skip=skip,
        size=_ROWS,
        order=order,
    )


@router.get("/attempts/{hash}")
def attempt(request: Request, run: OpenRun, hash: str) -> Response:
    found = run.attempt(hash)
    logs = [inert(name) for name in run.eval_logs(found)]
    return page(
        request,
        run,
        "attempt.html",
        attempt=found,
        parent=found.parent_hash and run.attempt(found.parent_hash),
        children=scores.children(run.state, found.commit_hash, 10),
        details=run.details(found, diff=True),
        logs=logs,
        pictures=[name for name in logs if name.lower().endswith(PICTURES)],
        sign=run.state.run().sign,
    )


@router.get("/lineage")
def lineage(request: Request, run: OpenRun, focus: str = "") -> Response:
    centre = run.attempt(focus) if focus else run.state.best() or run.state.attempt(run.state.run().seed)
    family = {
        each["attempt"].commit_hash: each
        for each in (scores.family(run.state, centre.commit_hash) if centre else ())
    }
    parents = {commit: each["attempt"].parent_hash for commit, each in family.items()}
    return page(
        request,
        run,
        "lineage.html",
        centre=centre,
        family=family,
        drawn=Counter(parents.values()),
        layout=graphs.tree(parents, *_BOX),
        box=_BOX,
        builds=scores.builds(run.state, 30),
    )


@router.get("/library/{shelf}")
def library(
    request: Request, run: OpenRun, shelf: Shelf, skip: Skip = 0, search: str = "", name: str = ""
) -> Response:
    if name:
        # A link spells out the bytes of a name that are not UTF-8.
        raw = re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda match: chr(int(match[1], 16)), name)
        for document in run.library().documents(shelf, {name, raw}):
            facts = {"cited": document.cited(run.attempt), "doubts": list(document.doubts(run.attempt))}
            return page(request, run, "document.html", shelf=shelf, document=document, **facts)
        raise HTTPException(404, "That is no longer there.")
    found = run.library().newest(shelf, _ROWS + 1, skip, search)
    rows = [(document, document.cited(run.attempt)[:3]) for document in found[:_ROWS]]
    return page(
        request, run, "library.html", shelf=shelf, rows=rows, more=len(found) > _ROWS, skip=skip, size=_ROWS
    )
