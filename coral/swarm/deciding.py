"""A human's decision on a Fork. An approval and its Revision are one transaction."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from coral.context import RunContext
from coral.errors import Refused
from coral.ledger import swarm_events
from coral.ledger.chain import digest_of
from coral.ledger.lineage import Fork, Lineage
from coral.runs import changes, trials
from coral.store import chains
from coral.swarm.forking import ACTOR
from coral.swarm.proposing import MAX_REASON, commits_since, record_id
from coral.text import count


@dataclass(frozen=True)
class Decision:
    fork_id: str
    frontier: int
    human: str
    reason: str = ""
    override: bool = False
    restore_workspaces: bool = False


def deny(context: RunContext, decision: Decision) -> None:
    lineage = Lineage(context.state)
    with context.ledger.transaction():
        fork = _open_fork(lineage, decision)
        source = {"source_kind": fork.source_id.partition("_")[0], "source_id": fork.source_id}
        _record(context, decision, fork, verdict="denied", **source)


def check_approval(context: RunContext, decision: Decision, running: Mapping[str, int]) -> str | None:
    """Refuses, or returns what the override is for. `running` counts the mail that turns have in hand."""
    lineage, state = Lineage(context.state), context.state
    with state.lock:
        fork, active = _open_fork(lineage, decision), lineage.active()
        source = lineage.source(fork.source_id)
        base = source.base if source.kind == "proposal" else fork.base
        if base != active.id:
            since = changes.summary(lineage.source(str(base)).definition, active.definition)
            fix = "It must be proposed anew." if source.kind == "proposal" else "Fork it anew."
            raise Refused(
                "\n  ".join(
                    [
                        f"{source.id} was tried against {base}, but {active.id} is active now. What changed "
                        f"since:",
                        *(since or ["only workspaces"]),
                    ]
                )
                + f"\n{fix}"
            )
        if decision.restore_workspaces and source.kind != "revision":
            raise Refused("Workspaces can be restored only with a Fork of a Revision.")
        for agent_id, size in state.mailbox_sizes().items():
            if agent_id not in source.agents and (queued := size - running.get(agent_id, 0)) > 0:
                raise Refused(
                    f"It removes {agent_id}, which has {count(queued, 'message')} queued. Approve it once "
                    f"they have run."
                )
        objection = trials.objection(lineage, fork)
    if objection and not decision.override:
        raise Refused(f"{objection} To approve it all the same, add --override, which is recorded.")
    return objection


def approve(context: RunContext, decision: Decision) -> str:
    """Main must be standing still. Returns the new Revision's id."""
    lineage, ledger = Lineage(context.state), context.ledger
    check_approval(context, decision, {})
    fork = lineage.fork(decision.fork_id)
    source, tried = lineage.source(fork.source_id), context.state.within(fork.id).heads()
    heads, reapplied = _combine(context, fork, tried, decision.restore_workspaces)
    with ledger.transaction():
        objection, active = check_approval(context, decision, {}), lineage.active()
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
        since = active.heads if source.kind == "proposal" else source.heads
        revision = swarm_events.Revision(
            id=revision_id,
            parent_revision=active.id,
            source_proposal_id=source.id if source.kind == "proposal" else None,
            source_fork_id=fork.id,
            definition=source.definition,
            agent_heads=tried,
            workspace_commits=commits_since(lineage, tried, since),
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


def _open_fork(lineage: Lineage, decision: Decision) -> Fork:
    fork, name = lineage.fork(decision.fork_id), decision.human.removeprefix("human/")
    if not name.strip() or name.strip().lower().startswith("agent/"):
        raise Refused("Only a human can decide, and must give a name.")
    if len(decision.reason) > MAX_REASON:
        raise Refused(f"A reason holds at most {MAX_REASON:,} characters.")
    if fork.baseline_of:
        raise Refused(f"{fork.id} is a throwaway Fork of Main, made for comparison with {fork.baseline_of}.")
    if fork.verdict:
        raise Refused(f"{fork.id} has been {fork.verdict} already.")
    if fork.frontier != decision.frontier:
        raise Refused(
            f"The frontier of {fork.id} is not {decision.frontier}. See what it is now, and what led there: "
            f"coral proposals {fork.id}"
        )
    return fork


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
    """Each agent's head, with what it has committed on Main since the Fork's source."""
    lineage, heads, reapplied = Lineage(context.state), dict(tried), []
    with tempfile.TemporaryDirectory(dir=context.folder.scratch) as quarantine:
        for agent_id, start, main in () if restore else changes.later_on_main(lineage, fork):
            if tried[agent_id] == start:
                heads[agent_id] = main
                continue
            later = chains.between(context.store, start, main)
            try:
                made = chains.replay(context.store, later, tried[agent_id], Path(quarantine))
            except chains.Conflict as conflict:
                raise Refused(
                    f"What {agent_id} has since committed on Main cannot be replayed on the Fork: "
                    f"{conflict}. "
                    "Nothing was changed, and the Fork is still open."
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
