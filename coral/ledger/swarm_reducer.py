"""The reducer's rules for the events that only a swarm has."""

from __future__ import annotations

import json
from collections.abc import Iterable
from sqlite3 import Connection
from typing import Any

from coral.ledger import swarm_events as events
from coral.ledger.chain import Envelope, canonical, scope_of
from coral.ledger.reducer import Inconsistent, note_head, reduce, update_agent
from coral.ledger.schema import DEPLOYED_PLUGINS

_INHERITED = ("head", "root", "composer", "session_harness", "session", "session_scope")
_Agents = dict[str, dict[str, Any]]


@reduce.register
def _(event: events.WorkspaceCommitted, envelope: Envelope, db: Connection) -> None:
    if _agents(db, scope_of(envelope))[event.agent_id]["head"] != event.parent_commit:
        raise Inconsistent(f"{event.commit} is not on the head of {event.agent_id}")
    update_agent(db, envelope, event.agent_id, head=event.commit)
    note_head(db, envelope, event.agent_id, event.commit, event.parent_commit, event.message)
    _fork_sessions(db, envelope, [event.agent_id])


@reduce.register
def _(event: events.WorkspaceReapplied, envelope: Envelope, db: Connection) -> None:
    note_head(db, envelope, event.agent_id, event.commit, event.parent_commit, event.message)


@reduce.register
def _(event: events.PluginInitialized, envelope: Envelope, db: Connection) -> None:
    note_head(db, envelope, f"plugin/{event.plugin_id}", event.imported_head or event.commit, "", "Imported")


@reduce.register
def _(event: events.PluginCommitted, envelope: Envelope, db: Connection) -> None:
    name = f"plugin/{event.plugin_id}"
    query = "SELECT commit_hash FROM heads WHERE scope = ? AND agent_id = ? ORDER BY seq DESC LIMIT 1"
    if db.execute(query, (scope_of(envelope), name)).fetchone() != (event.parent_commit,):
        raise Inconsistent(f"{event.commit} is not on the draft of {name}")
    note_head(db, envelope, name, event.commit, event.parent_commit, event.message)


@reduce.register
def _(event: events.PluginRestored, envelope: Envelope, db: Connection) -> None:
    """The draft stays where it was."""


@reduce.register
def _(event: events.RevisionProposed, envelope: Envelope, db: Connection) -> None:
    main = _agents(db, "")
    agents = {
        agent_id: _newcomer(head) if agent_id in event.added_agents else main[agent_id]
        for agent_id, head in event.agent_heads.items()
    }
    facts = (event.proposal_id, "proposal", event.base_revision, envelope["actor"], event.reason, None)
    _add_source(db, envelope, facts, event, agents)
    _fork_sessions(db, envelope, main)


@reduce.register
def _(event: events.ForkCreated, envelope: Envelope, db: Connection) -> None:
    if event.source_kind == "main":
        agents = _agents(db, "")
    else:
        agents = json.loads(
            db.execute("SELECT agents FROM sources WHERE id = ?", (event.source_id,)).fetchone()[0]
        )
    db.execute(
        "INSERT INTO forks (id, seq, source_id, base, baseline_of, runs_tests, frontier) "
        "VALUES (?, ?, ?, ?, ?, ?, 0)",
        (
            event.fork_id,
            envelope["seq"],
            event.source_id,
            event.base_revision,
            event.baseline_of,
            event.runs_tests,
        ),
    )
    for agent_id in _ids(event.definition):
        _place(db, envelope, agent_id, agents[agent_id])


@reduce.register
def _(event: events.ForkGraded, envelope: Envelope, db: Connection) -> None:
    db.execute("UPDATE forks SET graded = ? WHERE id = ?", (envelope["seq"], scope_of(envelope)))


@reduce.register
def _(event: events.ForkTested, envelope: Envelope, db: Connection) -> None:
    db.execute("UPDATE forks SET tested = ? WHERE id = ?", (envelope["seq"], event.fork_id))


@reduce.register
def _(event: events.DecisionRecorded, envelope: Envelope, db: Connection) -> None:
    if not envelope["actor"].startswith("human/"):
        raise Inconsistent("only a human can decide")
    decided = db.execute(
        "UPDATE forks SET decided = ?, verdict = ? WHERE id = ? AND frontier = ? AND decided IS NULL",
        (envelope["seq"], event.verdict, event.fork_id, event.fork_frontier),
    )
    if not (event.bootstrap or decided.rowcount):
        raise Inconsistent(f"{event.fork_id} is not open at the frontier {event.fork_frontier}")


@reduce.register
def _(event: events.RevisionActivated, envelope: Envelope, db: Connection) -> None:
    revision, fork_id = event.revision, event.revision.source_fork_id
    moved = db.execute(
        "UPDATE run SET revision = ? WHERE revision IS ?", (revision.id, event.previous_revision_id)
    )
    approved = db.execute("SELECT 1 FROM forks WHERE id = ? AND verdict = 'approved'", (fork_id,)).fetchone()
    if not moved.rowcount or (event.previous_revision_id and not approved):
        raise Inconsistent(f"{revision.id} is not an approved successor of the active Revision")
    main, tried, agents = _agents(db, ""), _agents(db, fork_id) if fork_id else {}, {}
    db.execute("UPDATE agents SET removed = 1 WHERE scope = ''")
    _begin_drafts(event, envelope, db)
    for agent_id in _ids(revision.definition):
        agent = tried.get(agent_id) or _newcomer(revision.agent_heads[agent_id])
        if agent["session_scope"] != fork_id and agent_id in main:  # It had no session of its own there.
            agent |= {name: main[agent_id][name] for name in _INHERITED if name.startswith("session")}
        agents[agent_id] = agent
        _place(db, envelope, agent_id, {**agent, "head": event.workspace_heads[agent_id]})
    (decision,) = db.execute(
        "SELECT envelope FROM events WHERE type = ? ORDER BY seq DESC LIMIT 1",
        (events.DecisionRecorded.TYPE,),
    ).fetchone()
    decision = json.loads(decision)
    facts = (
        revision.id,
        "revision",
        revision.parent_revision,
        decision["actor"],
        decision["data"].get("reason", ""),
        fork_id,
    )
    _add_source(db, envelope, facts, revision, agents)


def _begin_drafts(event: events.RevisionActivated, envelope: Envelope, db: Connection) -> None:
    """That of a plugin which joins for the first time is its pin. Any other draft survives."""
    known = {plugin_id for (plugin_id,) in db.execute(DEPLOYED_PLUGINS, (envelope["seq"],))}
    for plugin in event.revision.definition["plugins"]:
        if plugin["id"] not in known:
            note_head(db, envelope, f"plugin/{plugin['id']}", plugin["commit"])


def _ids(definition: dict[str, Any]) -> list[str]:
    return [agent["id"] for agent in definition["agents"]]


def _newcomer(root: str) -> dict[str, Any]:
    return {**dict.fromkeys(_INHERITED), "head": root, "root": root, "session_scope": ""}


def _agents(db: Connection, scope: str) -> _Agents:
    rows = db.execute(
        f"SELECT id, {', '.join(_INHERITED)} FROM agents WHERE scope = ? AND NOT removed", (scope,)
    )
    return {agent_id: dict(zip(_INHERITED, rest, strict=True)) for agent_id, *rest in rows}


def _place(db: Connection, envelope: Envelope, agent_id: str, inherited: dict[str, Any]) -> None:
    db.execute(
        "INSERT OR IGNORE INTO agents (scope, id, seq, head) VALUES (?, ?, ?, '')",
        (scope_of(envelope), agent_id, envelope["seq"]),
    )
    update_agent(db, envelope, agent_id, removed=0, **inherited)
    note_head(db, envelope, agent_id, inherited["head"])
    _fork_sessions(db, envelope, [agent_id])


def _fork_sessions(db: Connection, envelope: Envelope, agent_ids: Iterable[str]) -> None:
    db.executemany(
        "UPDATE agents SET next_session = coalesce(next_session, 'fork'), next_session_seq = ? "
        "WHERE scope = ? AND id = ?",
        [(envelope["seq"], scope_of(envelope), agent_id) for agent_id in agent_ids],
    )


def _add_source(
    db: Connection,
    envelope: Envelope,
    facts: tuple[object, ...],
    source: events.RevisionProposed | events.Revision,
    agents: _Agents,
) -> None:
    db.execute(
        "INSERT INTO sources (id, kind, base, author, reason, fork_id, seq, recorded_at, frontier, "
        f"definition, agents) VALUES (?{', ?' * 10})",
        (
            *facts,
            envelope["seq"],
            envelope["recordedAt"],
            source.ledger_frontier,
            canonical(source.definition),
            canonical(agents),
        ),
    )
