"""The pages that tasks and swarms share."""

from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

from coral.ledger.schema import NEVER
from coral.ledger.storing import EVENT_TYPES
from coral.runs import scores, trajectory
from coral.web import charts, swarm_pages, task_pages
from coral.web.catalogue import Moment, OpenRun, Seq, Skip
from coral.web.rendering import Links, page

router = APIRouter()
_RUNS = 20
_EVENTS = 50
_STEPS_BYTES = 40_000


@router.get("/")
def home(request: Request) -> Response:
    return RedirectResponse(Links(request, None)(request.app.state.catalogue.home))


@router.get("/runs")
def runs(request: Request, skip: Skip = 0) -> Response:
    found, unreadable = request.app.state.catalogue.statuses(_RUNS, skip)
    more = len(request.app.state.catalogue.paths()) > skip + _RUNS
    return page(
        request,
        None,
        "runs.html",
        runs=found,
        benches=request.app.state.catalogue.benches(),
        unreadable=unreadable,
        skip=skip,
        size=_RUNS,
        more=more,
    )


@router.get("/runs/{key}")
def overview(
    request: Request,
    run: OpenRun,
    at: Moment = None,
    by: scores.Grouping = "run",
    over: charts.Axis = "seconds",
    close_up: bool = False,
) -> Response:
    if run.state.harness():
        seed, head = run.state.run().seed, next(iter(run.state.heads().values()))
        return page(request, run, "harness.html", base=seed, head=head, diff=run.diff(seed, head))
    return (
        swarm_pages.overview(request, run, at)
        if run.is_swarm
        else task_pages.overview(request, run, by, over, close_up)
    )


@router.get("/runs/{key}/agents/{agent}")
def agent(request: Request, run: OpenRun, agent: str, before: Seq = 0, fork: str = "") -> Response:
    steps, earlier = run.steps(agent, before or None, fork=fork, size=_STEPS_BYTES)
    now = run.status()
    return page(
        request,
        run,
        "agent.html",
        now=now,
        id=agent,
        fork=fork,
        agent=None if fork else next((each for each in now["agents"] if each["id"] == agent), None),
        resources={} if fork else run.resources(agent),
        steps=_by_id(trajectory.joined(steps)),
        earlier=earlier,
    )


def _by_id(steps: list[trajectory.Entry]) -> dict[str, trajectory.Entry]:
    """A step keeps its id as earlier ones leave the page."""
    found, seen = {}, Counter[str]()
    for step in steps:
        seen[name := f"{step['kind']}-{step['time']}"] += 1
        found[f"{name}-{seen[name]}"] = step
    return found


@router.get("/runs/{key}/agents/{agent}/turns/{turn}")
def turn(run: OpenRun, agent: str, turn: str, fork: str = "") -> Response:
    return PlainTextResponse(
        "".join(trajectory.render(run.trajectory(agent, turn, fork=fork), full=True))
        or "No step of this turn is kept."
    )


@router.get("/runs/{key}/events")
def events(
    request: Request, run: OpenRun, before: Seq = NEVER, type: str = "", agent: str = "", fork: str = ""
) -> Response:
    found = run.latest_events(_EVENTS + 1, before, type=type, agent=agent, fork=fork)
    forks = [each.id for each in run.lineage().forks(count=50)] if run.is_swarm else []
    return page(
        request,
        run,
        "events.html",
        events=found[:_EVENTS],
        more=len(found) > _EVENTS,
        types=sorted(EVENT_TYPES),
        forks=forks,
    )


@router.get("/runs/{key}/events/{seq}")
def event(request: Request, run: OpenRun, seq: Annotated[int, Path(ge=0)]) -> Response:
    return page(request, run, "event.html", event=run.event(seq), last=run.state.last_seq())
