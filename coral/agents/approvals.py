"""Decides on the built-in harness's tool calls, and records each decision. No answer means no."""

from __future__ import annotations

import copy
import threading
import time
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from coral import json_text
from coral.context import Approval, RunContext
from coral.errors import NotFound, Refused
from coral.gateway.caller import Caller
from coral.harnesses.base import Harness
from coral.harnesses.builtin import Builtin
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.ledger.harness_events import ApprovalRequired, DecidedBy, ToolDecided, ToolRequested
from coral.sandbox.builtin.tools import CATALOGUE
from coral.sandbox.channel import Stream, start_thread
from coral.text import one_line

ACTOR = "approval/runtime"
DEFAULT_SECONDS = 300
MAX_CALL = 256 * 1024
MAX_REASON = 2000
_MAX_WAITING = 16


class _Call(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    id: str = Field(pattern="^[A-Za-z0-9_-]{1,80}$")
    tool: str
    arguments: dict[str, Any]


class Approver:
    """Answers one agent's requests."""

    def __init__(self, context: RunContext, agent_id: str, harness: Harness, caller: Caller) -> None:
        options, self._callback = harness.setup.options, context.ties.approval
        self._mode = options.get("approval_mode") or ("interactive" if _had_callback(context) else "none")
        self.is_needed = isinstance(harness, Builtin) and bool(self._callback or self._mode != "none")
        self._seconds = options.get("approval_timeout") or DEFAULT_SECONDS
        self._context = context
        self._agent_id = agent_id
        self._caller = caller
        self._room = threading.Semaphore(_MAX_WAITING)

    def __call__(self, stream: Stream, _request: object) -> None:
        call = _Call.model_validate(stream.receive(MAX_CALL))
        json_text.check(call.arguments, "The call")
        if call.tool not in CATALOGUE:
            raise Refused("There is no such tool.")
        # A helper's own calls are asked for one by one.
        if not self._callback and (CATALOGUE[call.tool].only_reads or call.tool == "subagents"):
            return stream.send(allowed=True)
        if not self._room.acquire(blocking=False):
            raise Refused(f"More than {_MAX_WAITING} calls are waiting for approval.")
        try:
            decision = self._await_decision(call, stream)
        finally:
            self._room.release()
        return stream.send(allowed=decision.allowed, reason=decision.reason)

    def _await_decision(self, call: _Call, stream: Stream) -> ToolDecided:
        context, over = self._context, threading.Event()
        decisions: list[ToolDecided] = []

        def hear(event: events.Event, _envelope: Envelope) -> None:
            if isinstance(event, ToolDecided) and event.call_id == call_id:
                decisions.append(event)
                over.set()

        with context.ledger.transaction():
            call_id = self._record(call)
            stop_listening = context.ledger.listen(hear, everywhere=True)
            if not self._callback and self._mode == "deny_risky":
                _settle(context, call_id, False, "mode", "only tools that read are allowed (deny_risky).")
        try:
            stream.on_close(over.set)
            if self._callback:
                start_thread(self._consult, self._callback, call_id, call)
            deadline = time.monotonic() + self._seconds
            while not over.is_set() and (left := deadline - time.monotonic()) > 0:
                self._caller.note_wait("awaiting approval", 1)
                over.wait(min(left, 1))
            self._caller.note_wait("", 0)
            if over.is_set():
                _settle(context, call_id, False, "withdrawn", "its turn ended first.")
            else:
                _settle(context, call_id, False, "timeout", f"nobody answered in {self._seconds:g} s.")
        finally:
            stop_listening()
        return decisions[0]

    def _record(self, call: _Call) -> str:
        """An id is never used twice, so that a late answer cannot allow another call."""
        state, call_id = self._context.state, call.id
        if state.rows("SELECT 1 FROM tool_calls WHERE id = ?", call_id):
            call_id += f".{state.last_seq() + 1}"
        event = ToolRequested(
            call_id=call_id,
            agent_id=self._agent_id,
            fork_id=state.scope or None,
            tool=call.tool,
            arguments=call.arguments,
        )
        self._context.ledger.within("").append(event, f"agent/{self._agent_id}")
        return call_id

    def _consult(self, callback: Approval, call_id: str, call: _Call) -> None:
        try:
            answer = callback(call.tool, copy.deepcopy(call.arguments))
        except Exception as error:
            self._context.log.error("the approval callback failed", exc_info=error)
            answer = "its approval failed."
        if not self._context.ending.haste:  # Else the ledger may be closed.
            _settle(
                self._context, call_id, answer is True, "callback", answer if isinstance(answer, str) else ""
            )


def decide(context: RunContext, call_id: str, allowed: bool, reason: str, operator: str) -> None:
    if not _settle(context, call_id, allowed, "operator", reason, operator):
        raise NotFound(f"No tool call {one_line(call_id)} is waiting for a decision.")


def note_callback(context: RunContext) -> None:
    if context.ties.approval and not _had_callback(context):
        context.ledger.append(ApprovalRequired(), ACTOR)


def withdraw_all(context: RunContext) -> None:
    for call in context.state.waiting_calls():
        _settle(context, call["id"], False, "withdrawn", "its host stopped.")


def _had_callback(context: RunContext) -> bool:
    return any(context.state.event_lines(event_type=ApprovalRequired.TYPE))


def _settle(
    context: RunContext, call_id: str, allowed: bool, by: DecidedBy, reason: str, actor: str = ACTOR
) -> bool:
    """The first decision stands. Returns whether this was it."""
    reason = reason[:MAX_REASON].encode(errors="replace").decode() or "no reason was given." * (not allowed)
    with context.ledger.transaction():
        for (seq,) in context.state.rows(
            "SELECT seq FROM tool_calls WHERE id = ? AND decided IS NULL", call_id
        ):
            request = context.state.event(seq)
            assert request
            event = ToolDecided(call_id=call_id, allowed=allowed, by=by, reason=reason)
            context.ledger.within("").append(event, actor, [request["id"]])
            return True
    return False
