"""The JSON API's steering half. A refusal is a 409 with `{"error": why}`."""

import threading
from concurrent.futures import Future
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from coral.api import Run
from coral.runs import shapes
from coral.web.catalogue import OpenRun

router = APIRouter(prefix="/runs/{key}", tags=["steer"])


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Message(_Body):
    to: list[str] = Field(min_length=1)
    text: str
    fork: str | None = None


class Stop(_Body):
    now: bool = False


class Restart(_Body):
    session: Literal["fork", "new"] | None = None


class Reason(_Body):
    reason: str = ""


class NewFork(_Body):
    source: str = Field(description="A Proposal or a Revision; or a Fork whose tests are still to run.")
    grants: list[str] = Field([], description="The name of each request that you grant.")
    tests: bool = True
    wait: bool = Field(True, description="Whether to answer only after its tests.")


class Denial(_Body):
    frontier: int
    reason: str = ""


class Approval(Denial):
    override: bool = False
    restore_workspaces: bool = False


@router.post("/messages")
def send(run: OpenRun, body: Message) -> dict[str, str]:
    return {
        "event": run.send_to_fork(body.fork, body.to, body.text)
        if body.fork
        else run.send(body.to, body.text)
    }


@router.post("/stop", status_code=202)
def stop(run: OpenRun, body: Stop | None = None) -> None:
    """Answers once the run has begun to stop."""
    run.stop(now=bool(body and body.now), wait=False)


@router.post("/agents/{agent}/stop")
def stop_agent(run: OpenRun, agent: str) -> None:
    run.stop_agent(agent)


@router.post("/agents/{agent}/restart")
def restart_agent(run: OpenRun, agent: str, body: Restart | None = None) -> None:
    run.restart_agent(agent, body.session if body else None)


@router.post("/calls/{call}/allow")
def allow_call(run: OpenRun, call: str) -> None:
    run.decide_call(call, True)


@router.post("/calls/{call}/deny")
def deny_call(run: OpenRun, call: str, body: Reason | None = None) -> None:
    run.decide_call(call, False, body.reason if body else "")


@router.post("/forks")
def fork(run: OpenRun, body: NewFork) -> shapes.ForkFacts:
    if body.wait:
        return run.fork(body.source, tests=body.tests, grants=body.grants)
    created: Future[str] = Future()

    def make() -> None:
        try:
            with Run(run.folder.path) as own:
                own.fork(body.source, tests=body.tests, grants=body.grants, on_created=created.set_result)
        except Exception as error:
            if not created.done():  # After that, the Fork's own page shows that its tests have not run.
                created.set_exception(error)

    (maker := threading.Thread(target=make, daemon=True)).start()
    fork_id = created.result()
    # Until its tests begin, its page would take it for a Fork at rest.
    while maker.is_alive() and fork_id not in run.status()["swarm"]["testingForks"]:
        maker.join(0.05)
    made = run.review(fork_id, diffs=False)["fork"]
    assert made
    return made


@router.post("/forks/{fork}/approve")
def approve(run: OpenRun, fork: str, body: Approval) -> dict[str, str]:
    return {"revisionId": run.approve(fork, **body.model_dump())}


@router.post("/forks/{fork}/deny")
def deny(run: OpenRun, fork: str, body: Denial) -> None:
    run.deny(fork, **body.model_dump())
