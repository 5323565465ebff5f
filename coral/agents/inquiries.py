"""What an agent may read. Each answer holds only what its scope does."""

from __future__ import annotations

import threading
import time
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from coral.context import Handler, RunContext
from coral.errors import Refused
from coral.grading.queue import GradingQueue
from coral.runs import report
from coral.runs.library import Library, NoteQuery
from coral.sandbox import paths
from coral.sandbox.channel import Stream
from coral.sandbox.wire import CHUNK, STDOUT
from coral.types import Attempt

MAX_LISTED = 1000
STILL_PENDING = 2
_PENDING_SECONDS = 1800


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True, str_max_length=20_000)
    as_json: bool = False


class Lookup(Request):
    hash: str = Field(max_length=100)


class _Show(Lookup):
    diff: bool = False


class _Wait(Lookup):
    timeout: float | None = Field(None, ge=0, le=10**9)


class _Log(Request):
    count: int = 20
    recent: bool = False
    agent: str | None = Field(None, max_length=200)
    search: str | None = Field(None, max_length=200)
    budget_class: Literal["real", "tune", "grader_error"] | None = "real"


class _Skills(Request):
    read: str | None = None


class _Notes(_Skills):
    search: str | None = None
    recent: int | None = None
    history: bool = False
    diff: str | None = None
    status: str | None = None
    audit: bool = False


class Inquiries:
    def __init__(self, context: RunContext, queue: GradingQueue, agent_id: str) -> None:
        self.awaited: list[str] = []
        """The commits whose results its requests are waiting for."""
        self.last_active = 0.0
        self._context = context
        self._queue = queue
        self._agent_id = agent_id
        # One at a time, so that many open requests cannot multiply the host's memory use.
        self._reading = threading.Lock()

    def handlers(self) -> dict[str, Handler]:
        return {
            "wait": self._wait,
            "log": self._log,
            "show": self._show,
            "notes": self._notes,
            "skills": self._skills,
        }

    def find(self, prefix: str) -> Attempt:
        return self._context.scopes.find_attempt(self._agent_id, prefix)

    def is_awaiting_grade(self) -> bool:
        definition = self._context.definition
        limit = definition.agents.grader_pending_max_age
        limit = max(_PENDING_SECONDS, definition.grader.wait_seconds) if limit is None else limit
        return any(
            (attempt.agent_id == self._agent_id or attempt.commit_hash in self.awaited)
            and time.time() - datetime.fromisoformat(attempt.timestamp).timestamp() < limit
            for attempt in self._context.state.pending()
        )

    def _wait(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Wait.model_validate(request)
        commit = self.find(wanted.hash).commit_hash
        default, done = self._context.definition.grader.wait_seconds, threading.Event()
        stream.on_close(done.set)
        self.awaited.append(commit)
        try:
            self._queue.wait_for(commit, default if wanted.timeout is None else wanted.timeout, done)
        finally:
            self.last_active = time.monotonic()
            self.awaited.remove(commit)
        attempt = self.find(commit)
        reply(
            stream, self._describe(attempt, wanted.as_json, {}), STILL_PENDING * (attempt.status == "pending")
        )

    def _log(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Log.model_validate(request)
        if wanted.count > MAX_LISTED:
            raise Refused(
                f"At most {MAX_LISTED} attempts are listed at once. All are in {paths.PUBLIC}/attempts."
            )
        with self._reading:
            peers = self._context.scopes.peers(self._agent_id)
            attempts = self._context.state.attempts(**wanted.model_dump(exclude={"as_json"}), among=peers)
            reply(stream, report.as_json(attempts) if wanted.as_json else report.attempt_table(attempts))

    def _show(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Show.model_validate(request)
        attempt = self.find(wanted.hash)
        with self._reading:
            more = (
                {"diff": self._context.store.diff(attempt.parent_hash, attempt.commit_hash)}
                if wanted.diff
                else {}
            )
            reply(stream, self._describe(attempt, wanted.as_json, more))

    def _notes(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Notes.model_validate(request)
        with self._reading:
            reply(
                stream,
                self._library().notes(NoteQuery(**wanted.model_dump(exclude={"as_json"})), wanted.as_json),
            )

    def _skills(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Skills.model_validate(request)
        with self._reading:
            reply(stream, self._library().skills(wanted.read, wanted.as_json))

    def _library(self) -> Library:
        state, peers = self._context.state, self._context.scopes.peers(self._agent_id)
        island = state.agent(self._agent_id).island
        return Library(self._context.folder, [island], lambda prefix: state.find_attempt(prefix, peers))

    def _describe(self, attempt: Attempt, as_json: bool, more: dict[str, str]) -> str:
        if (self._context.folder.public.eval_logs / attempt.commit_hash).is_dir():
            more["eval_logs"] = f"{paths.PUBLIC}/eval_logs/{attempt.commit_hash}"
        if as_json:
            return report.as_json({**vars(attempt), **more})
        hint = f"\nWait for its result with: coral wait {attempt.commit_hash[:12]}"
        return report.attempt_text(attempt, more) + hint * (attempt.status == "pending")


def reply(stream: Stream, text: str, exit_code: int = 0) -> None:
    data = text.encode(errors="replace") + b"\n"
    for offset in range(0, len(data), CHUNK):
        stream.send_packet(STDOUT, data[offset : offset + CHUNK])
    stream.send(exit=exit_code)
