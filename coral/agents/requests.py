"""What an agent may ask of the host. Its channel is its identity: no request names who is asking."""

from __future__ import annotations

import tempfile
import threading
import time
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from coral.context import Handler, RunContext
from coral.errors import Refused
from coral.grading.queue import GradingQueue
from coral.ledger import events
from coral.runs import report
from coral.sandbox import paths
from coral.sandbox.channel import Stream
from coral.sandbox.wire import BYTES, CHUNK, STDOUT, Malformed
from coral.store import packs
from coral.types import Attempt

MAX_TITLE = 4000
MAX_LISTED = 1000
STILL_PENDING = 2
_PENDING_SECONDS = 1800


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class _Submit(_Request):
    title: str = Field(max_length=MAX_TITLE)
    tune: bool = False


class _Commit(_Request):
    commit: str = Field(pattern="^[0-9a-f]{40}$")


class _Lookup(_Request):
    hash: str = Field(max_length=100)
    as_json: bool = False


class _Show(_Lookup):
    diff: bool = False


class _Wait(_Lookup):
    timeout: float | None = Field(None, ge=0, le=10**9)


class _Log(_Request):
    count: int = 20
    recent: bool = False
    agent: str | None = Field(None, max_length=200)
    search: str | None = Field(None, max_length=200)
    budget_class: Literal["real", "tune", "grader_error"] | None = "real"
    as_json: bool = False


class AgentRequests:
    def __init__(self, context: RunContext, queue: GradingQueue, agent_id: str) -> None:
        self.submitted = 0
        self.awaited: list[str] = []
        """The commits whose results its requests are waiting for."""
        self.last_active = 0.0
        self._context = context
        self._queue = queue
        self._agent_id = agent_id
        # One of each at a time, so that many open requests cannot multiply the host's memory or disk use.
        self._submitting = threading.Lock()
        self._reading = threading.Lock()

    def handlers(self) -> dict[str, Handler]:
        own = {
            "submit": self._submit,
            "wait": self._wait,
            "log": self._log,
            "show": self._show,
            "resolve": self._resolve,
        }
        return {op: self._context.guarded(handler) for op, handler in own.items()}

    def is_awaiting_grade(self) -> bool:
        definition = self._context.definition
        limit = definition.agents.grader_pending_max_age
        limit = max(_PENDING_SECONDS, definition.grader.wait_seconds) if limit is None else limit
        return any(
            (attempt.agent_id == self._agent_id or attempt.commit_hash in self.awaited)
            and time.time() - datetime.fromisoformat(attempt.timestamp).timestamp() < limit
            for attempt in self._context.state.pending()
        )

    def _submit(self, stream: Stream, request: dict[str, Any]) -> None:
        """The client says what it wants, then which commit, then sends the pack. Each step can be refused."""
        context, wanted = self._context, _Submit.model_validate(request)
        if not wanted.title.strip():
            raise Refused('Say what you changed: coral eval -m "..."')
        with self._submitting:
            self._queue.check_room(self._agent_id, tune=wanted.tune)
            stream.send()
            commit = _Commit.model_validate(stream.receive()).commit
            earlier = context.state.attempt(commit)
            if earlier and earlier.budget_class in ("grader_error", "real" if wanted.tune else "tune"):
                stream.send(again=True)
                commit = _Commit.model_validate(stream.receive()).commit
            self._require_new(commit)
            stream.send(again=False)
            ancestors = self._receive_commit(stream, commit)
            parent = next(
                (ancestor for ancestor in ancestors if context.state.attempt(ancestor)), context.seed
            )
            event = events.AttemptSubmitted(
                commit_hash=commit,
                agent_id=self._agent_id,
                title=wanted.title,
                parent_hash=parent,
                tune=wanted.tune,
            )
            with context.ledger.transaction():
                self._queue.check_room(self._agent_id, tune=wanted.tune)
                self._require_new(commit)
                context.ledger.append(event, f"agent/{self._agent_id}")
            self.submitted, self.last_active = self.submitted + 1, time.monotonic()
        stream.send()

    def _require_new(self, commit: str) -> None:
        if self._context.state.attempt(commit):
            raise Refused(
                f"There are no changes to submit. See this commit's result with: coral wait {commit[:12]}"
            )

    def _receive_commit(self, stream: Stream, commit: str) -> list[str]:
        context = self._context
        limit, scratch = context.settings.max_commit_size, context.folder.scratch
        with tempfile.TemporaryFile(dir=scratch) as pack:
            while True:
                tag, data = stream.receive_packet()
                if tag != BYTES:
                    raise Malformed("a pack was expected")
                if not data:
                    return context.store.admit(
                        pack, commit, base=context.seed, limit=limit, quarantine=scratch
                    )
                if pack.tell() + len(data) > limit:
                    raise packs.too_large(limit)
                pack.write(data)

    def _wait(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted, state = _Wait.model_validate(request), self._context.state
        commit = state.find_attempt(wanted.hash).commit_hash
        default = self._context.definition.grader.wait_seconds
        done = threading.Event()
        stream.on_close(done.set)
        self.awaited.append(commit)
        try:
            self._queue.wait_for(commit, default if wanted.timeout is None else wanted.timeout, done)
        finally:
            self.last_active = time.monotonic()
            self.awaited.remove(commit)
        attempt = state.find_attempt(commit)
        _reply(
            stream,
            self._describe(attempt, wanted.as_json, {}),
            STILL_PENDING if attempt.status == "pending" else 0,
        )

    def _log(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Log.model_validate(request)
        if wanted.count > MAX_LISTED:
            raise Refused(
                f"At most {MAX_LISTED} attempts are listed at once. All are in {paths.PUBLIC}/attempts."
            )
        with self._reading:
            attempts = self._context.state.attempts(**wanted.model_dump(exclude={"as_json"}))
            _reply(stream, report.as_json(attempts) if wanted.as_json else report.attempt_table(attempts))

    def _show(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Show.model_validate(request)
        attempt = self._context.state.find_attempt(wanted.hash)
        with self._reading:
            more = (
                {"diff": self._context.store.diff(attempt.parent_hash, attempt.commit_hash)}
                if wanted.diff
                else {}
            )
            _reply(stream, self._describe(attempt, wanted.as_json, more))

    def _resolve(self, stream: Stream, request: dict[str, Any]) -> None:
        stream.send(commit=self._context.state.find_attempt(_Lookup.model_validate(request).hash).commit_hash)

    def _describe(self, attempt: Attempt, as_json: bool, more: dict[str, str]) -> str:
        if (self._context.folder.eval_logs / attempt.commit_hash).is_dir():
            more["eval_logs"] = f"{paths.PUBLIC}/eval_logs/{attempt.commit_hash}"
        if as_json:
            return report.as_json({**vars(attempt), **more})
        hint = (
            f"\nWait for its result with: coral wait {attempt.commit_hash[:12]}"
            if attempt.status == "pending"
            else ""
        )
        return report.attempt_text(attempt, more) + hint


def _reply(stream: Stream, text: str, exit_code: int = 0) -> None:
    data = text.encode() + b"\n"
    for offset in range(0, len(data), CHUNK):
        stream.send_packet(STDOUT, data[offset : offset + CHUNK])
    stream.send(exit=exit_code)
