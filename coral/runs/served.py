"""Reads a served harness, which is a run with one agent. It need not be live."""

from __future__ import annotations

import contextlib
from datetime import datetime
from typing import Any

from coral import json_text
from coral.errors import Refused
from coral.ledger.state import State
from coral.runs.folder import RunFolder
from coral.runs.shapes import HarnessSummary, ToolActivity
from coral.runs.trajectory import last_entries
from coral.sandbox import paths
from coral.sandbox.wire import parse_message
from coral.sharing.reading import opened_within

AGENT = "agent-1"
MAX_CONVERSATION = 16 * 1024**2
_ACTIVITY_BYTES = 512 * 1024


def summary(folder: RunFolder, state: State) -> HarnessSummary:
    with state.lock:
        row, mail = state.harness(), state.mailbox(AGENT)
        assert row
        answered = state.event(row.answered) if row.answered else None
    task = mail[0]["data"]["content"][0].get("text") if mail else None
    last = answered["data"] if answered and not task else {}
    lines = _lines(folder, state)
    roles = [line[10:11] for line in lines]  # Each starts with {"role": ", and parsing them all is slow.
    return {
        "id": folder.path.name,
        "root": row.root,
        "current_task": task,
        "iteration": b"".join(roles).rpartition(b"u")[2].count(b"a"),
        "running": bool(mail),
        "cancelled": last.get("cancelled", False),
        "closed": bool(row.closed),
        "last_answer": last.get("answer"),
        "last_error": last.get("error"),
        "message_count": len(lines),
        "tool_call_count": row.tool_calls
        + (len(tool_activity(folder, mail[0]["recordedAt"])) if mail else 0),
        "created_at": state.run().created_at,
    }


def messages(folder: RunFolder, state: State) -> list[dict[str, Any]]:
    """The conversation as the model has it now. It is kept in the sandbox, so is hostile data."""
    found = []
    for line in _lines(folder, state):
        with contextlib.suppress(ConnectionError, Refused):
            json_text.check(message := parse_message(line), "A message")
            found.append(message)
    return found


def tool_activity(folder: RunFolder, since: str | None) -> list[ToolActivity]:
    """The latest calls, as the host saw them."""
    calls: list[ToolActivity] = []
    began = datetime.fromisoformat(since).timestamp() if since else 0
    for step in last_entries(folder.trajectory(AGENT), None, _ACTIVITY_BYTES)[0]:
        if step["kind"] == "tool" and step["time"] >= began:
            call = {"id": step.get("id", ""), "tool": step.get("tool", ""), "call": step["text"]}
            calls.append(ToolActivity(**call, ok=None, result=None))  # type: ignore[typeddict-item]
        elif step["kind"] == "result":
            for each in [each for each in calls[-200:] if each["id"] == step.get("id", "")][-1:]:
                each["ok"], each["result"] = not step.get("failed"), step["text"]
    return calls


def _lines(folder: RunFolder, state: State) -> list[bytes]:
    row = state.agent(AGENT)
    if row.session and row.next_session != "new":
        for file in opened_within(
            folder.agents / AGENT, f"home/{paths.BUILTIN_SESSIONS}/{row.session}.jsonl"
        ):
            return file.read(MAX_CONVERSATION).split(b"\n")[:-1]
    return []
