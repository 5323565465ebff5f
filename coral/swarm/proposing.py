"""A Proposal: checked when it is made, and recorded with every agent's head when its turn ends."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from coral import json_text
from coral.blueprint import snapshot
from coral.blueprint.swarm import Entry, Swarm
from coral.blueprint.team import check_members
from coral.context import RunContext
from coral.errors import CoralError, Refused
from coral.ledger import events, swarm_events
from coral.ledger.chain import Envelope, digest_of
from coral.ledger.lineage import Lineage
from coral.ledger.writer import Ledger
from coral.runs.decisions import MAX_REASON
from coral.store import chains
from coral.store.repository import GitStore
from coral.store.seeds import import_workspace
from coral.swarm.asking import new_requests

# An agent cannot read the first two, and has no cause to restate the rest.
_INHERITED = (*swarm_events.HIDDEN_KEYS, "sandbox", "research")


class _Proposal(Entry):
    definition: Swarm
    added_agents: dict[str, str] = Field(default_factory=dict)
    added_agent_heads: dict[str, events.Commit] = Field(default_factory=dict)
    reason: Annotated[str, Field(max_length=MAX_REASON)] = ""


@dataclass(frozen=True)
class Draft:
    swarm: Swarm
    seeds: dict[str, events.WorkspaceInitialized]
    reason: str


def record_id(kind: str, content: object) -> str:
    return f"{kind}_{digest_of(content)[:24]}"


def initialization(store: GitStore, agent_id: str, root: str) -> events.WorkspaceInitialized:
    return events.WorkspaceInitialized(
        agent_id=agent_id, commit=root, tree=chains.between(store, None, root)[0].tree
    )


def commits_since(
    lineage: Lineage, heads: Mapping[str, str], base: Mapping[str, str]
) -> swarm_events.Commits:
    return {
        agent_id: [
            {"commit": commit.commit_hash, "eventId": commit.event_id}
            for commit in lineage.commits(agent_id, head, base.get(agent_id))
            if commit.parent
        ]
        for agent_id, head in heads.items()
    }


def draft(
    context: RunContext, text: bytes, name: str, reason: str | None, fetch: Callable[[str, Path], Path]
) -> Draft:
    """`fetch` takes a seed's path as written and an empty folder, and returns the folder with its files."""
    lineage = Lineage(context.state)
    active, data = lineage.active(), json_text.parse(text, name)
    if isinstance(data, dict):
        data = data if "definition" in data else {"definition": data}
        if isinstance(data["definition"], dict):
            data["definition"] = {
                key: active.definition[key] for key in _INHERITED if key in active.definition
            } | data["definition"]
        data |= {"reason": reason} if reason else {}
    proposal = snapshot.validate(_Proposal, data, name)
    swarm, added = proposal.definition, {**proposal.added_agents, **proposal.added_agent_heads}
    new = [agent.id for agent in swarm.agents if agent.id not in active.agents]
    for problem in swarm.problems():
        hint = " Give `tests` anew, since the present ones need that agent." * problem.startswith("tests[")
        raise Refused(f"{name}: {problem}{hint * (swarm.stored()['tests'] == active.definition['tests'])}")
    if not swarm.tests:
        raise Refused(f"{name}: a Proposal needs at least one entry in `tests`.")
    if swarm.plugins:
        raise Refused(f"{name}: {snapshot.NO_PLUGINS}")
    if missing := snapshot.missing_grader(swarm, context.folder.private):
        raise Refused(f"{name}: the snapshot brought no {missing}, and a Proposal cannot bring one.")
    if sorted(new) != sorted([*proposal.added_agents, *proposal.added_agent_heads]):
        raise Refused(
            f"{name}: addedAgents should give a seed's folder for exactly the new agents: "
            f"{', '.join(new) or 'none'}. It has {', '.join(added) or 'none'}."
        )
    check_members(context.definition.with_swarm(swarm), name)
    for root in proposal.added_agent_heads.values():
        if not (known := lineage.commit(root)) or known.parent:
            raise Refused(
                f"{name}: {root} is not the root of a workspace. Give the seed's folder in addedAgents."
            )
    for agent_id, written in proposal.added_agents.items():
        with tempfile.TemporaryDirectory(dir=context.folder.scratch) as scratch:
            try:
                added[agent_id] = import_workspace(context.store, fetch(written, Path(scratch)))
            except Refused:
                raise
            except CoralError as error:
                raise Refused(f"The seed of {agent_id}: {error}") from error
    seeds = {agent_id: initialization(context.store, agent_id, root) for agent_id, root in added.items()}
    return Draft(swarm, seeds, proposal.reason)


def record(context: RunContext, proposal: Draft, author: str, turn: Envelope | None = None) -> Envelope:
    ledger, lineage = context.ledger, Lineage(context.state)
    causes: Sequence[str] = [turn["id"]] if turn else []
    with ledger.transaction():
        active = lineage.active()
        for seed in proposal.seeds.values():
            ledger.append(seed, "workspace/runtime", causes)
        heads = {
            agent.id: proposal.seeds[agent.id].commit
            if agent.id in proposal.seeds
            else lineage.head(agent.id)
            for agent in proposal.swarm.agents
        }
        frontier, definition = context.state.last_seq(), proposal.swarm.stored()
        event = swarm_events.RevisionProposed(
            proposal_id=record_id("proposal", [active.id, author, definition, heads, frontier]),
            base_revision=active.id,
            authored_by=author.removeprefix("agent/"),
            reason=proposal.reason,
            reason_event_ids=list(causes),
            definition=definition,
            agent_heads=heads,
            added_agents=list(proposal.seeds),
            workspace_commits=commits_since(lineage, heads, active.heads),
            ledger_frontier=frontier,
            requests=new_requests(lineage, definition, context.settings),
        )
        return ledger.append(event, author, causes, correlation=turn["correlation"] if turn else None)


def bootstrap(ledger: Ledger, store: GitStore, swarm: Swarm, roots: Mapping[str, str], human: str) -> None:
    """Deploying a snapshot is the approval of its first Revision."""
    causes = [
        ledger.append(initialization(store, *each), "workspace/runtime")["id"] for each in roots.items()
    ]
    revision_id = record_id("revision", [swarm.stored(), roots])
    decision = ledger.append(
        swarm_events.DecisionRecorded(verdict="approved", revision_id=revision_id, bootstrap=True),
        human,
        causes,
    )
    revision = swarm_events.Revision(
        id=revision_id, definition=swarm.stored(), agent_heads=dict(roots), ledger_frontier=decision["seq"]
    )
    activated = swarm_events.RevisionActivated(
        previous_revision_id=None, revision=revision, workspace_heads=dict(roots)
    )
    ledger.append(activated, "swarm/runtime", [decision["id"]])
