"""Moves an agent to its new island, and back to an earlier attempt. Its sandbox is closed meanwhile."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence

from coral.context import RunContext
from coral.errors import CoralError
from coral.ledger import events
from coral.research import prompts
from coral.research.agenda import ACTOR, Agenda
from coral.sandbox import files


def migrate(context: RunContext, agenda: Agenda, agent_id: str) -> None:
    agent, scopes = context.state.agent(agent_id), context.scopes
    assert agent.destination
    # Git objects are durable before the event that relies on them.
    commits = [*context.state.commits_of(agent_id), agent.head]
    target = scopes.store(scopes.name(agent_id, agent.destination))
    context.store.copy_to(target, commits, known=[context.seed], scratch=context.folder.scratch)
    with context.ledger.transaction():
        moved = events.Migrated(agent_id=agent_id, origin=agent.island, island=agent.destination)
        cause = context.ledger.append(moved, ACTOR)["id"]
        agenda.tell([agent_id], prompts.migrated(agent.island, agent.destination), cause)
    if context.definition.islands.migration.notify_island and context.definition.sharing.notes:
        best = context.state.attempts(count=1, agent=agent_id) if context.definition.sharing.attempts else []
        note = prompts.arrival(agent_id, agent.island, best[0] if best else None)
        _post(context, agent.destination, f"arrival-{agent_id}.md", note.encode())


def _post(context: RunContext, island: str, name: str, text: bytes) -> None:
    """By way of the one writer that follows no link, since agents own the folder."""
    spool = io.BytesIO()
    sender = files.FileSender(spool.write)
    sender.add_bytes(name, text)
    sender.finish()
    with contextlib.suppress(OSError, RecursionError):  # Agents can make that impossible.
        files.unspool(spool, str(context.folder.scope(island).notes))


def restore(
    context: RunContext, agenda: Agenda, agent_ids: Sequence[str], prefix: str, actor: str
) -> list[str]:
    """Sets back each of these agents whose work descends from the attempt, and returns them."""
    attempt = context.state.find_attempt(prefix)
    commit = attempt.commit_hash
    chosen = [
        a.id for a in context.state.agents() if a.id in agent_ids and context.store.descends(a.head, commit)
    ]
    if not chosen:
        raise CoralError(
            f"No agent's work descends from {commit[:12]}. Tell one to take it: "
            f"coral resume -i 'Run coral checkout {commit[:12]}'"
        )
    with context.ledger.transaction():
        restored = [events.WorkspaceRestored(agent_id=agent_id, commit=commit) for agent_id in chosen]
        agenda.tell(
            chosen, prompts.restored(attempt), *(context.ledger.append(e, actor)["id"] for e in restored)
        )
    return chosen
