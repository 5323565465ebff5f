"""The pages of a swarm's run."""

from fastapi import APIRouter, Request, Response

from coral.api import Run
from coral.blueprint import grants
from coral.ledger.schema import NEVER
from coral.web import graphs
from coral.web.catalogue import Moment, OpenRun, Seq
from coral.web.rendering import page

router = APIRouter(prefix="/runs/{key}")
_ROWS = 40
_RECORDS = 25
_AGENT_BOX = (140, 44)
_RECORD_BOX = (176, 52)


def overview(request: Request, run: Run, at: int | None) -> Response:
    now = run.status()
    status = run.status(at) if at else now
    definition = status["swarm"]["definition"]
    routes = [(route["from"], route["to"]) for route in definition["routes"]]
    return page(
        request,
        run,
        "swarm.html",
        now=now,
        status=status,
        entries={agent["id"]: agent for agent in definition["agents"]},
        routes=routes,
        undrawn=max(len(set(routes)) - graphs.MAX_ROUTES, 0),
        sends_to={
            agent["id"]: [to for sender, to in routes if sender == agent["id"]] for agent in status["agents"]
        },
        layout=graphs.ring([agent["id"] for agent in definition["agents"]], routes, *_AGENT_BOX),
        box=_AGENT_BOX,
        threads=run.threads(6, at + 1 if at else NEVER),
        moment=at and run.event(at),
        last=run.state.last_seq(),
    )


@router.get("/evolution")
def evolution(request: Request, run: OpenRun, at: Moment = None) -> Response:
    found = run.evolution(_RECORDS, at)
    kinds = [found[kind] for kind in ("revisions", "proposals", "forks")]
    # Each kind is cut off at a point of its own, and the page ends at the latest of those.
    start = max((each[-1]["seq"] for each in kinds if len(each) == _RECORDS), default=0)
    everything = (each for kind in kinds for each in kind if each["seq"] >= start)
    records = {
        each.get("id") or each["forkId"]: each for each in sorted(everything, key=lambda each: each["seq"])
    }
    approved_first = sorted(
        records, key=lambda id: records[id]["status"] not in ("approved", "active", "past")
    )
    parents = {
        id: next(filter(None, map(records[id].get, ("sourceId", "fromFork", "base"))), None)
        for id in approved_first
    }
    layout = graphs.tree(parents, *_RECORD_BOX)
    return page(
        request,
        run,
        "evolution.html",
        records=records,
        layout=layout,
        box=_RECORD_BOX,
        earlier=start - 1 if start else None,
    )


@router.get("/reviews/{id}")
def review(request: Request, run: OpenRun, id: str) -> Response:
    now = run.status()  # First, or a Fork whose tests end meanwhile would be held as it was before.
    found = run.review(id)
    return page(
        request,
        run,
        "review.html",
        now=now,
        review=found,
        asked=run.requests(found["id"]),
        is_optional=lambda name: grants.Request.named(name, "").is_optional,
    )


@router.get("/threads")
def threads(request: Request, run: OpenRun, before: Seq = NEVER) -> Response:
    found = run.threads(_ROWS + 1, before)
    return page(request, run, "threads.html", threads=found[:_ROWS], more=len(found) > _ROWS)


@router.get("/thread")
def thread(request: Request, run: OpenRun, id: str, after: Seq = 0) -> Response:
    found = run.thread(id, _ROWS + 1, after)
    return page(request, run, "thread.html", events=found[:_ROWS], more=len(found) > _ROWS)


@router.get("/commits")
def commits(request: Request, run: OpenRun, agent: str = "", head: str = "") -> Response:
    ids = [agent] if agent else list(run.state.heads())
    size = _ROWS if agent else max(min(8, 300 // max(len(ids), 1)), 1)
    found = {each: run.commits(each, size + 1, head) for each in ids}
    timelines = {
        each: [(commit, run.event(commit.seq)) for commit in made[:size]] for each, made in found.items()
    }
    return page(
        request,
        run,
        "commits.html",
        timelines=timelines,
        more={each for each in ids if len(found[each]) > size},
    )


@router.get("/commits/{hash}")
def commit(request: Request, run: OpenRun, hash: str) -> Response:
    return page(request, run, "commit.html", commit=run.commit(hash, diff=True))
