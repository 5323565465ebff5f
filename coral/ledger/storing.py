"""Puts an event in a ledger's tables, for a live run and for a replay alike."""

from __future__ import annotations

from sqlite3 import Connection

from coral.ledger import attempt_reducer, harness_events, swarm_reducer  # noqa: F401  They add to `reduce`.
from coral.ledger.chain import Envelope, scope_of, thread_of
from coral.ledger.events import EVENT_TYPES, Event, MessageSent
from coral.ledger.reducer import Inconsistent, reduce

__all__ = ["EVENT_TYPES", "event_of", "store"]


def event_of(envelope: Envelope) -> Event:
    return EVENT_TYPES[envelope["type"]].model_validate(envelope["data"])


def store(event: Event, envelope: Envelope, line: str, db: Connection) -> None:
    seq, scope = envelope["seq"], scope_of(envelope)
    db.execute("INSERT INTO events VALUES (?, ?, ?)", (seq, event.TYPE, line))
    reduce(event, envelope, db)
    db.executemany(
        "INSERT INTO subjects VALUES (?, ?, ?)", [(s, scope, seq) for s in _subjects(event, envelope)]
    )
    if (
        scope
        and not db.execute(
            "UPDATE forks SET frontier = ? WHERE id = ? AND decided IS NULL", (seq, scope)
        ).rowcount
    ):
        raise Inconsistent(f"{scope} is not an open Fork")


def _subjects(event: Event, envelope: Envelope) -> set[str]:
    data, is_message = envelope["data"], isinstance(event, MessageSent)
    names = (
        [data["from"], *data["to"]]
        if is_message
        else [data.get("authoredBy", ""), f"agent/{data.get('agentId', '')}"]
    )
    subjects = {name for name in (envelope["actor"], *names) if name.startswith(("agent/", "plugin/"))}
    if "pluginId" in data and not is_message:
        subjects.add(f"plugin/{data['pluginId']}")
    if "swarmRevision" in envelope and (is_message or "correlation" in envelope):
        subjects.add(f"thread/{thread_of(envelope)}")
    return (subjects - {"agent/", "agent/runtime"}) | ({"*"} if event.shown_fields() else set())
