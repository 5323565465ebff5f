"""A Proposal: checked when it is made, and recorded with every agent's head when its turn ends."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from coral import json_text
from coral.blueprint import snapshot
from coral.blueprint.swarm import Entry, Plugin, Swarm
from coral.blueprint.team import check_members
from coral.context import RunContext
from coral.errors import CoralError, Refused
from coral.ledger import events, swarm_events
from coral.ledger.chain import Envelope, digest_of
from coral.ledger.lineage import Lineage, Source
from coral.ledger.writer import Ledger
from coral.runs.decisions import MAX_REASON
from coral.runs.pins import read_pin
from coral.store import chains
from coral.store.repository import GitStore
from coral.store.seeds import import_workspace
from coral.swarm.asking import new_requests

# An agent cannot read the first two, and has no cause to restate the rest.
_INHERITED = (*swarm_events.HIDDEN_KEYS, "sandbox", "research")


class _Proposal(Entry):
    definition: Swarm
    added_agents: dict[str, str] = Field(default_factory=dict)
    added_plugins: dict[str, str] = Field(default_factory=dict)
    added_agent_heads: dict[str, events.Commit] = Field(default_factory=dict)
    reason: Annotated[str, Field(max_length=MAX_REASON)] = ""


@dataclass(frozen=True)
class Draft:
    swarm: Swarm
    seeds: dict[str, events.WorkspaceInitialized]
    plugins: list[swarm_events.PluginInitialized]
    reason: str


def record_id(kind: str, content: object) -> str:
    return f"{kind}_{digest_of(content)[:24]}"


def initialization(store: GitStore, agent_id: str, root: str) -> events.WorkspaceInitialized:
    return events.WorkspaceInitialized(agent_id=agent_id, commit=root, tree=chains.tree_of(store, root))


def plugin_initialization(store: GitStore, plugin: Plugin) -> swarm_events.PluginInitialized:
    root = read_pin(store, plugin.id, plugin.command, plugin.commit).root
    return swarm_events.PluginInitialized(
        plugin_id=plugin.id,
        commit=root,
        tree=chains.tree_of(store, root),
        imported_head=plugin.commit if plugin.commit != root else None,
    )


def plugin_commits(lineage: Lineage, definition: Mapping[str, Any], base: Source) -> swarm_events.Commits:
    pins, before = (
        {f"plugin/{p['id']}": p["commit"] for p in each["plugins"]} for each in (definition, base.definition)
    )
    return {name.removeprefix("plugin/"): made for name, made in commits_since(lineage, pins, before).items()}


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
        _await_pins(data)
    proposal = snapshot.validate(_Proposal, data, name)
    swarm, added = proposal.definition, {**proposal.added_agents, **proposal.added_agent_heads}
    new = [agent.id for agent in swarm.agents if agent.id not in active.agents]
    for problem in swarm.problems():
        hint = " Give `tests` anew, since the present ones need that agent." * problem.startswith("tests[")
        raise Refused(f"{name}: {problem}{hint * (swarm.stored()['tests'] == active.definition['tests'])}")
    if not swarm.tests:
        raise Refused(f"{name}: a Proposal needs at least one entry in `tests`.")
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
    added |= {id: _import(context, id, written, fetch) for id, written in proposal.added_agents.items()}
    seeds = {agent_id: initialization(context.store, agent_id, root) for agent_id, root in added.items()}
    if wrong := proposal.added_plugins.keys() - (
        {plugin.id for plugin in swarm.plugins} - active.pins.keys()
    ):
        raise Refused(
            f"{name}: addedPlugins names {', '.join(sorted(wrong))}, which is no new plugin of the "
            f"definition."
        )
    if used := proposal.added_plugins.keys() & lineage.deployed_plugins():
        raise Refused(f"{name}: the state of an earlier plugin is kept under {min(used)}. Choose another id.")
    roots = {id: _import(context, id, written, fetch) for id, written in proposal.added_plugins.items()}
    plugins = [
        plugin.model_copy(update={"commit": roots.get(plugin.id, plugin.commit)}) for plugin in swarm.plugins
    ]
    for plugin in plugins:
        known = lineage.commit(plugin.commit, f"plugin/{plugin.id}")
        if plugin.id not in roots and not known:
            raise Refused(
                f"{name}: {plugin.commit[:12]} is no recorded commit of the plugin {plugin.id}. A commit is "
                "recorded when its turn ends, so pin it in a later turn. A new plugin goes in addedPlugins."
            )
        read_pin(context.store, plugin.id, plugin.command, plugin.commit)
    initialized = [plugin_initialization(context.store, plugin) for plugin in plugins if plugin.id in roots]
    return Draft(swarm.model_copy(update={"plugins": plugins}), seeds, initialized, proposal.reason)


def _await_pins(data: dict[str, Any]) -> None:
    """A new plugin has no commit until its folder is taken in."""
    with contextlib.suppress(TypeError, KeyError, AttributeError):  # Validation says what is wrong.
        for plugin in data["definition"]["plugins"]:
            if plugin["id"] in data["addedPlugins"]:
                plugin.setdefault("commit", "0" * 40)


def _import(context: RunContext, owner: str, written: str, fetch: Callable[[str, Path], Path]) -> str:
    with tempfile.TemporaryDirectory(dir=context.folder.scratch) as scratch:
        try:
            return import_workspace(context.store, fetch(written, Path(scratch)))
        except Refused:
            raise
        except CoralError as error:
            raise Refused(f"The seed of {owner}: {error}") from error


def record(context: RunContext, proposal: Draft, author: str, turn: Envelope | None = None) -> Envelope:
    ledger, lineage = context.ledger, Lineage(context.state)
    causes: Sequence[str] = [turn["id"]] if turn else []
    with ledger.transaction():
        active = lineage.active()
        for seed in (*proposal.seeds.values(), *proposal.plugins):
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
            plugin_commits=plugin_commits(lineage, definition, active),
            ledger_frontier=frontier,
            requests=new_requests(lineage, definition, context.settings),
        )
        return ledger.append(event, author, causes, correlation=turn["correlation"] if turn else None)


def bootstrap(ledger: Ledger, store: GitStore, swarm: Swarm, roots: Mapping[str, str], human: str) -> None:
    """Deploying a snapshot is the approval of its first Revision."""
    causes = [
        ledger.append(initialization(store, *each), "workspace/runtime")["id"] for each in roots.items()
    ]
    causes += [
        ledger.append(plugin_initialization(store, each), "snapshot/runtime")["id"] for each in swarm.plugins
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
