"""The one place where events become state, for a live run and for `coral verify` alike."""

from __future__ import annotations

from functools import singledispatch
from sqlite3 import Connection
from typing import Any

from coral.ledger import events
from coral.ledger.chain import Envelope, canonical, scope_of, seq_of, thread_of
from coral.ledger.schema import NEVER

SEED = "seed"


class Inconsistent(Exception):
    """An event that cannot follow the ones before it."""


@singledispatch
def reduce(event: events.Event, envelope: Envelope, db: Connection) -> None:
    raise Inconsistent(f"{envelope['type']} has no reducer")


@reduce.register
def _(event: events.RunCreated, envelope: Envelope, db: Connection) -> None:
    sign = _sign(event.definition)
    db.execute(
        "INSERT INTO run (id, created_at, definition, seed, sign, stamp) VALUES (?, ?, ?, ?, ?, ?)",
        (event.run_id, envelope["recordedAt"], canonical(event.definition), event.seed, sign, event.stamp),
    )


@reduce.register
def _(event: events.RunAdopted, envelope: Envelope, db: Connection) -> None:
    db.execute("UPDATE run SET stamp = ?", (event.stamp,))
    db.execute("DELETE FROM grants")


@reduce.register
def _(event: events.RunConfigured, envelope: Envelope, db: Connection) -> None:
    db.execute(
        "UPDATE run SET definition = ?, sign = ?", (canonical(event.definition), _sign(event.definition))
    )


@reduce.register
def _(event: events.Granted, envelope: Envelope, db: Connection) -> None:
    name = f"{event.source} {event.request}" if event.source else event.request
    db.execute("INSERT OR REPLACE INTO grants VALUES (?, ?)", (name, event.how))


@reduce.register
def _(event: events.GrantEnded, envelope: Envelope, db: Connection) -> None:
    db.execute("DELETE FROM grants WHERE request = ?", (event.request,))


@reduce.register
def _(event: events.RunStarted, envelope: Envelope, db: Connection) -> None:
    db.execute(
        "UPDATE run SET started_at = ?, images = ?, caps = ?, stop_reason = NULL, stop_detail = NULL",
        (envelope["recordedAt"], canonical(event.images), event.caps and canonical(event.caps)),
    )


@reduce.register
def _(event: events.RunStopped, envelope: Envelope, db: Connection) -> None:
    db.execute(
        "UPDATE run SET started_at = NULL, seconds = seconds + ?, stop_reason = ?, stop_detail = ?",
        (event.seconds, event.reason, event.detail),
    )


@reduce.register
def _(event: events.GraderChecked, envelope: Envelope, db: Connection) -> None:
    db.execute("UPDATE run SET self_reported = ?", (event.self_reported,))


@reduce.register
def _(event: events.WorkspaceInitialized, envelope: Envelope, db: Connection) -> None:
    if event.tree:
        return note_head(db, envelope, event.agent_id, event.commit, "", "Seed")
    db.execute(
        "INSERT INTO agents (id, seq, head, island) VALUES (?, ?, ?, ?)",
        (event.agent_id, envelope["seq"], event.commit, event.island),
    )
    return None


@reduce.register
def _(event: events.WorkspaceRestored, envelope: Envelope, db: Connection) -> None:
    if not event.turn_id:
        update_agent(db, envelope, event.agent_id, head=event.commit, restored_by=envelope["id"])


@reduce.register
def _(event: events.MigrationPlanned, envelope: Envelope, db: Connection) -> None:
    update_agent(db, envelope, event.agent_id, destination=event.island)


@reduce.register
def _(event: events.Migrated, envelope: Envelope, db: Connection) -> None:
    (graded,) = db.execute("SELECT sum(real_attempts) FROM agents").fetchone()
    update_agent(db, envelope, event.agent_id, island=event.island, destination=None, migrated_at=graded)


@reduce.register
def _(event: events.WarmStartEnded, envelope: Envelope, db: Connection) -> None:
    db.execute("UPDATE run SET warmed = 1")


@reduce.register
def _(event: events.HeartbeatSet, envelope: Envelope, db: Connection) -> None:
    # What the operator sets for all replaces what agents had set.
    db.execute(
        "DELETE FROM heartbeats WHERE ? IN (owner, '*') AND name = coalesce(?, name)",
        (event.owner, event.name),
    )
    if event.name and not event.withdrawn:
        action = event.action and canonical(event.action)
        db.execute("INSERT INTO heartbeats VALUES (?, ?, ?)", (event.owner, event.name, action))


@reduce.register
def _(event: events.PackagesChosen, envelope: Envelope, db: Connection) -> None:
    update_agent(db, envelope, event.agent_id, packages=event.key)
    if event.key:
        lists = map(canonical, (event.requirements, event.installed))
        db.execute("INSERT OR IGNORE INTO package_sets VALUES (?, ?, ?)", (event.key, *lists))


@reduce.register
def _(event: events.MessageSent, envelope: Envelope, db: Connection) -> None:
    scope, seq = scope_of(envelope), envelope["seq"]
    db.executemany(
        "INSERT INTO mailbox (scope, agent_id, seq) VALUES (?, ?, ?)",
        [(scope, agent_id, seq) for agent_id in event.recipients],
    )
    source = envelope["data"].get("source")
    if envelope["actor"].startswith(("plugin/", "external/")) and source and "externalRef" in source:
        db.execute(
            "INSERT INTO external_refs VALUES (?, ?, ?)", (source["plugin"], source["externalRef"], seq)
        )
    if "swarmRevision" in envelope:
        db.execute(
            "INSERT INTO threads VALUES (?, ?, ?, 1, ?) ON CONFLICT (id) DO UPDATE SET "
            "messages = messages + 1, deliveries = deliveries + excluded.deliveries",
            (thread_of(envelope), scope, seq, len(event.recipients)),
        )


@reduce.register
def _(event: events.TurnRecorded, envelope: Envelope, db: Connection) -> None:
    agent = (scope_of(envelope), event.agent_id)
    if event.consumed:
        db.executemany(
            f"UPDATE mailbox SET consumed = ? WHERE scope = ? AND agent_id = ? AND consumed = {NEVER} "
            "AND seq = ?",
            [(envelope["seq"], *agent, seq_of(event_id)) for event_id in event.input_event_ids],
        )
    if event.outcome != "cancelled":
        db.execute(
            "UPDATE agents SET turns = turns + 1, last_problem = ? WHERE scope = ? AND id = ?",
            (event.failure or event.composer_fault, *agent),
        )
    if event.workspace_commit:
        _end_swarm_turn(event, envelope, db)


@reduce.register
def _(event: events.SessionStarted, envelope: Envelope, db: Connection) -> None:
    update_agent(
        db,
        envelope,
        event.agent_id,
        session_harness=event.harness,
        session=event.session_id,
        next_session=None,
    )
    if not event.forked_from:
        update_agent(db, envelope, event.agent_id, told=0)


@reduce.register
def _(event: events.SessionTold, envelope: Envelope, db: Connection) -> None:
    update_agent(db, envelope, event.agent_id, told=event.seq)


@reduce.register
def _(event: events.AgentSteered, envelope: Envelope, db: Connection) -> None:
    update_agent(db, envelope, event.agent_id, held=event.held)
    if event.next_session or "swarmRevision" not in envelope:
        update_agent(
            db, envelope, event.agent_id, next_session=event.next_session, next_session_seq=envelope["seq"]
        )


@reduce.register
def _(event: events.AgentPaused, envelope: Envelope, db: Connection) -> None:
    """A pause lasts no longer than its host, so it changes no table."""


@reduce.register
def _(event: events.ModelCalled, envelope: Envelope, db: Connection) -> None:
    amounts = vars(event.spending())
    subjects = [
        "run",
        event.caller,
        f"since/{event.caller}",
        *([f"turn/{event.turn_id}"] if event.turn_id else ()),
        *([event.caller.partition("/")[0]] if event.caller.startswith("fork_") else ()),
    ]
    db.executemany(
        f"INSERT INTO spending VALUES (?{', ?' * len(amounts)}) ON CONFLICT (subject) DO UPDATE SET "
        + ", ".join(f"{name} = {name} + excluded.{name}" for name in amounts),
        [(subject, *amounts.values()) for subject in subjects],
    )


@reduce.register
def _(event: events.SandboxStopped, envelope: Envelope, db: Connection) -> None:
    update_agent(db, envelope, event.agent_id, last_problem=event.detail)


@reduce.register
def _(event: events.ConnectionRefused, envelope: Envelope, db: Connection) -> None:
    db.execute(
        "INSERT OR REPLACE INTO refusals VALUES (?, ?, ?)", (event.agent_id, event.target, event.reason)
    )


def _sign(definition: dict[str, Any]) -> int:
    return -1 if definition["grader"]["direction"] == "minimize" else 1


def update_agent(db: Connection, envelope: Envelope, agent_id: str, **values: object) -> None:
    columns = ", ".join(f"{name} = ?" for name in values)
    db.execute(
        f"UPDATE agents SET {columns} WHERE scope = ? AND id = ?",
        (*values.values(), scope_of(envelope), agent_id),
    )


def note_head(
    db: Connection,
    envelope: Envelope,
    agent_id: str,
    commit: str,
    parent: str | None = None,
    message: str = "",
) -> None:
    db.execute(
        "INSERT INTO heads VALUES (?, ?, ?, ?, ?, ?, ?)",
        (scope_of(envelope), agent_id, envelope["seq"], commit, parent, envelope["id"], message),
    )


def _end_swarm_turn(event: events.TurnRecorded, envelope: Envelope, db: Connection) -> None:
    """Its checkpoint stands, but a fork of it that fell due meanwhile is still to come."""
    scope, agent_id = scope_of(envelope), event.agent_id
    db.execute(
        "INSERT INTO turns SELECT scope, id, ?, turns FROM agents WHERE scope = ? AND id = ?",
        (envelope["seq"], scope, agent_id),
    )
    update_agent(db, envelope, agent_id, notice=event.notice)
    if event.composer_commit:
        update_agent(db, envelope, agent_id, composer=event.composer_commit)
    if event.trajectory and not event.discarded:
        db.execute(
            "UPDATE agents SET session_harness = ?, session = ?, session_scope = scope, "
            "next_session = CASE WHEN next_session_seq > ? THEN next_session END WHERE scope = ? AND id = ?",
            (event.trajectory["harness"], event.trajectory["sessionId"], event.began_after, scope, agent_id),
        )
