"""A human's decision on a Fork. An approval and its Revision are one transaction."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path

from coral.context import RunContext
from coral.errors import Refused
from coral.ledger import swarm_events
from coral.ledger.chain import digest_of
from coral.ledger.lineage import Fork, Lineage
from coral.runs import changes
from coral.runs.decisions import Decision, check_approval, open_fork
from coral.runs.stores import store_of
from coral.store import chains
from coral.swarm.asking import grant_changes
from coral.swarm.forking import ACTOR
from coral.swarm.proposing import commits_since, plugin_commits, record_id


def deny(context: RunContext, decision: Decision) -> None:
    lineage = Lineage(context.state)
    with context.ledger.transaction():
        fork = open_fork(lineage, decision)
        source = {"source_kind": fork.source_id.partition("_")[0], "source_id": fork.source_id}
        _record(context, decision, fork, verdict="denied", **source)


def approve(context: RunContext, decision: Decision) -> str:
    """Main must be standing still. Returns the new Revision's id."""
    lineage, ledger = Lineage(context.state), context.ledger
    check_approval(lineage, decision, {})
    fork = lineage.fork(decision.fork_id)
    source, tried = lineage.source(fork.source_id), context.state.within(fork.id).heads()
    heads, reapplied = _combine(context, fork, tried, decision.restore_workspaces)
    with ledger.transaction():
        objection, active = check_approval(lineage, decision, {}), lineage.active()
        revision_id = record_id("revision", [active.id, fork.id, source.definition, tried])
        removed = {id: head for id, head in context.state.heads().items() if id not in tried}
        restored = decision.restore_workspaces or None
        cause = _record(
            context,
            decision,
            fork,
            verdict="approved",
            revision_id=revision_id,
            override=objection,
            restored_workspaces=restored,
        )
        for event in reapplied:
            ledger.append(event, ACTOR, [cause])
        for change in grant_changes(lineage, source, context.settings):
            ledger.append(change, decision.human, [cause])
        since = active.heads if source.kind == "proposal" else source.heads
        revision = swarm_events.Revision(
            id=revision_id,
            parent_revision=active.id,
            source_proposal_id=source.id if source.kind == "proposal" else None,
            source_fork_id=fork.id,
            definition=source.definition,
            agent_heads=tried,
            workspace_commits=commits_since(lineage, tried, since),
            plugin_commits=plugin_commits(lineage, source.definition, active),
            ledger_frontier=context.state.last_seq(),
        )
        activated = swarm_events.RevisionActivated(
            previous_revision_id=active.id,
            revision=revision,
            workspace_heads=heads,
            removed_agent_heads=removed or None,
        )
        ledger.append(activated, ACTOR, [cause])
    return revision_id


def _record(context: RunContext, decision: Decision, fork: Fork, **facts: object) -> str:
    last = context.state.event(fork.frontier)
    assert last
    event = swarm_events.DecisionRecorded.model_validate(
        {
            "fork_id": fork.id,
            "fork_frontier": fork.frontier,
            "agent_heads": context.state.within(fork.id).heads(),
            "definition_digest": digest_of(Lineage(context.state).source(fork.source_id).definition),
            "reason": decision.reason or None,
            **facts,
        }
    )
    return str(context.ledger.append(event, decision.human, [last["id"]])["id"])


def _combine(
    context: RunContext, fork: Fork, tried: Mapping[str, str], restore: bool
) -> tuple[dict[str, str], list[swarm_events.WorkspaceReapplied]]:
    """Each agent's head, with what it has since committed on Main. Only success adds to Main's store."""
    lineage, heads, reapplied = Lineage(context.state), dict(tried), []
    source = lineage.source(fork.source_id)
    with tempfile.TemporaryDirectory(dir=context.folder.scratch) as quarantine:
        if moved := [head for agent_id, head in tried.items() if head != source.heads[agent_id]]:
            incoming = context.store.quarantined(Path(quarantine))
            store_of(context.folder, fork.id).copy_to(
                incoming, moved, known=source.heads.values(), scratch=Path(quarantine)
            )
        for agent_id, later in () if restore else changes.later_on_main(lineage, context.store, fork):
            if chains.is_chain(later, tried[agent_id]):
                heads[agent_id] = later[-1].commit
                continue
            try:
                made = chains.replay(context.store, later, tried[agent_id], Path(quarantine))
            except chains.Conflict as conflict:
                raise Refused(
                    f"What {agent_id} has since committed on Main cannot be replayed on the Fork: "
                    f"{conflict}. Nothing was changed, and the Fork is still open."
                ) from conflict
            for old, new in zip(later, made, strict=True):
                heads[agent_id] = new.commit
                reapplied.append(
                    swarm_events.WorkspaceReapplied(
                        agent_id=agent_id,
                        source_commit=old.commit,
                        parent_commit=new.parents[0],
                        commit=new.commit,
                        message=new.message,
                    )
                )
        context.store.link_objects(Path(quarantine))
    return heads, reapplied
