"""The built-in harness's events, with their rules: approvals of tool calls, and a served harness's life."""

from __future__ import annotations

from sqlite3 import Connection
from typing import Any, Literal

from coral.ledger.chain import Envelope, canonical
from coral.ledger.events import Commit, Event
from coral.ledger.reducer import Inconsistent, reduce

DecidedBy = Literal["operator", "callback", "mode", "timeout", "withdrawn"]


class ApprovalRequired(Event):
    """A callback decides on tool calls. A later host that has none must not let them all pass."""

    TYPE = "tool.approval.required"


class ToolRequested(Event):
    TYPE = "tool.requested"
    call_id: str
    """The model's id for it, with a suffix if the run has had that one."""
    agent_id: str
    fork_id: str | None
    tool: str
    arguments: dict[str, Any]


class ToolDecided(Event):
    TYPE = "tool.decided"
    call_id: str
    allowed: bool
    by: DecidedBy
    reason: str


class HarnessOpened(Event):
    TYPE = "harness.opened"
    root: str | None
    options: dict[str, Any]
    """As they were asked for. The operator's are put over them at each start."""


class HarnessAnswered(Event):
    """To a task, or to a call of one tool. It follows the turn, in the same transaction."""

    TYPE = "harness.answered"
    is_task: bool
    answer: str | None
    error: str | None
    cancelled: bool
    tool_calls: int
    commit: Commit


class HarnessReset(Event):
    TYPE = "harness.reset"


class HarnessClosed(Event):
    TYPE = "harness.closed"


@reduce.register
def _(event: ApprovalRequired, envelope: Envelope, db: Connection) -> None:
    """It is looked up by its type."""


@reduce.register
def _(event: ToolRequested, envelope: Envelope, db: Connection) -> None:
    db.execute("INSERT INTO tool_calls VALUES (?, ?, NULL)", (event.call_id, envelope["seq"]))


@reduce.register
def _(event: ToolDecided, envelope: Envelope, db: Connection) -> None:
    query = "UPDATE tool_calls SET decided = ? WHERE id = ? AND decided IS NULL"
    if not db.execute(query, (envelope["seq"], event.call_id)).rowcount:
        raise Inconsistent(f"{event.call_id} is not waiting for a decision")


@reduce.register
def _(event: HarnessOpened, envelope: Envelope, db: Connection) -> None:
    db.execute("INSERT INTO harness (root, options) VALUES (?, ?)", (event.root, canonical(event.options)))


@reduce.register
def _(event: HarnessAnswered, envelope: Envelope, db: Connection) -> None:
    db.execute("UPDATE agents SET head = ?", (event.commit,))
    db.execute(
        "UPDATE harness SET tool_calls = tool_calls + ?, answered = coalesce(?, answered)",
        (event.tool_calls, envelope["seq"] if event.is_task else None),
    )


@reduce.register
def _(event: HarnessReset, envelope: Envelope, db: Connection) -> None:
    db.execute("UPDATE agents SET session = NULL, told = 0")
    db.execute("UPDATE harness SET tool_calls = 0, answered = NULL, reset_at = ?", (envelope["recordedAt"],))


@reduce.register
def _(event: HarnessClosed, envelope: Envelope, db: Connection) -> None:
    db.execute("UPDATE harness SET closed = 1")
