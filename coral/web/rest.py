"""The REST API of `coral serve`. A fault is `{"ok": false, "error": why}`."""

import asyncio
from typing import Annotated, Any, Self

from fastapi import APIRouter, BackgroundTasks, Depends, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool

import coral
from coral import json_text
from coral.api.served_harness import ServedHarness
from coral.api.serving import Harnesses
from coral.errors import Refused, Unanswered
from coral.text import problem_text

router = APIRouter(tags=["harnesses"])
Reply = dict[str, Any]


class _Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def of(cls, body: Reply) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise Refused(problem_text(error)) from error


class _Task(_Shape):
    task: str
    context: Any = None
    in_background: bool = Field(False, alias="async")


class _Decision(_Shape):
    allow: bool
    reason: str = ""


class _Branch(_Shape):
    name: str = Field(pattern=r"^[^\x00]+$")
    force: bool = False


async def _body(request: Request) -> Reply:
    """Whatever its content type, since `curl -d` sends another."""
    if not isinstance(body := json_text.parse(await request.body() or b"{}", "The request"), dict):
        raise Refused("The request should be a JSON object.")
    return body


async def _all(request: Request) -> Any:
    return request.app.state.harnesses


async def _one(request: Request, id: str) -> Any:
    return request.app.state.harnesses[id]


Body = Annotated[Reply, Depends(_body)]
All = Annotated[Harnesses, Depends(_all)]
One = Annotated[ServedHarness, Depends(_one)]


@router.get("/health")
async def health() -> Reply:
    return {"ok": True, "version": coral.__version__}


@router.get("/tools")
async def tools() -> Reply:
    return {"ok": True, "tools": Harnesses.tools()}


@router.post("/harnesses")
async def create(harnesses: All, body: Body) -> Reply:
    # In threads of their own, since an image may take minutes, and other requests must not wait for that.
    return {"ok": True, "id": (await asyncio.to_thread(harnesses.create_from, body)).id}


@router.get("/harnesses")
def listing(harnesses: All) -> Reply:
    found = [each.summary() for each in harnesses.all()]
    return {"ok": True, "ids": [each["id"] for each in found], "harnesses": found}


@router.get("/harnesses/{id}")
def status(harness: One) -> Reply:
    return {"ok": True, **harness.status()}


@router.delete("/harnesses/{id}")
def close(harness: One) -> Reply:
    harness.close()
    return {"ok": True, "id": harness.id}


@router.post("/harnesses/{id}/run")
async def run(harness: One, body: Body) -> Reply:
    asked = _Task.of(body)
    pending = await run_in_threadpool(harness.begin, asked.task, asked.context)
    if asked.in_background:
        return {"ok": True, "id": harness.id, "started": True, "async": True}
    if (answered := await asyncio.wrap_future(pending)).answer is None:
        raise Unanswered(answered.error)
    return {"ok": True, "id": harness.id, "answer": answered.answer}


@router.post("/harnesses/{id}/cancel")
def cancel(harness: One) -> Reply:
    return {"ok": True, "id": harness.id, "cancelled": harness.cancel()}


@router.post("/harnesses/{id}/reset")
def reset(harness: One) -> Reply:
    harness.reset()
    return {"ok": True, "id": harness.id}


@router.get("/harnesses/{id}/messages")
def messages(harness: One) -> Reply:
    return {"ok": True, "id": harness.id, "messages": harness.messages()}


@router.post("/harnesses/{id}/tools/{name}")
async def call(harness: One, name: str, body: Body) -> Reply:
    """A tool that fails has still been called, so that is a 200 too."""
    answered = await asyncio.wrap_future(await run_in_threadpool(harness.begin_call, name, body))
    return (
        {"ok": False, "error": answered.error}
        if answered.answer is None
        else {"ok": True, "result": answered.answer}
    )


@router.post("/harnesses/{id}/approvals/{call_id}")
def decide(harness: One, call_id: str, body: Body) -> Reply:
    decision = _Decision.of(body)
    harness.decide(call_id, decision.allow, decision.reason)
    return {"ok": True, "id": harness.id, "allowed": decision.allow}


@router.get("/harnesses/{id}/diff", response_class=Response)
def diff(harness: One) -> Response:
    """Not JSON, since a patch need not be UTF-8."""
    return Response(harness.diff(), media_type="text/x-diff")


@router.post("/harnesses/{id}/branch")
def branch(harness: One, body: Body) -> Reply:
    asked = _Branch.of(body)
    return {"ok": True, **harness.branch(asked.name, force=asked.force)}


@router.post("/shutdown")
async def shutdown(request: Request, afterwards: BackgroundTasks) -> Reply:
    afterwards.add_task(request.app.state.shut_down)
    return {"ok": True}
