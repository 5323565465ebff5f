"""The events that only a swarm has."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field

from coral.ledger.events import AgentId, Commit, Event, Maybe, Result, Shown

RecordId = Annotated[str, Field(pattern="^(revision|proposal|fork)_[0-9a-f]{24}$")]
Heads = dict[AgentId, Commit]
Commits = dict[str, list[dict[str, str]]]
HIDDEN_KEYS = ("tests", "grader")


def without_hidden(definition: dict[str, Any]) -> dict[str, Any]:
    """What agents may know of a swarm's definition."""
    return {key: value for key, value in definition.items() if key not in HIDDEN_KEYS}


class _WithDefinition(Event):
    definition: dict[str, Any]
    agent_heads: Shown[Heads]

    def for_agents(self) -> dict[str, Any]:
        return {**super().for_agents(), "definition": without_hidden(self.definition)}


class WorkspaceCommitted(Event):
    TYPE = "agent.workspace.committed"
    agent_id: Shown[AgentId]
    commit: Shown[Commit]
    tree: Shown[Commit]
    parent_commit: Shown[Commit]
    message: Shown[str]
    turn_id: Shown[str]


class WorkspaceReapplied(Event):
    TYPE = "agent.workspace.reapplied"
    agent_id: Shown[AgentId]
    source_commit: Shown[Commit]
    parent_commit: Shown[Commit]
    commit: Shown[Commit]
    message: Shown[str]


class PluginInitialized(Event):
    TYPE = "plugin.workspace.initialized"
    plugin_id: Shown[AgentId]
    commit: Shown[Commit]
    tree: Shown[Commit]
    imported_head: Shown[Maybe[Commit]] = None


class PluginCommitted(Event):
    TYPE = "plugin.workspace.committed"
    plugin_id: Shown[AgentId]
    commit: Shown[Commit]
    tree: Shown[Commit]
    parent_commit: Shown[Commit]
    message: Shown[str]
    turn_id: Shown[str]


class PluginRestored(Event):
    TYPE = "plugin.workspace.restored"
    plugin_id: Shown[AgentId]
    agent_id: Shown[AgentId]
    commit: Shown[Commit]
    tree: Shown[Commit]
    turn_id: Shown[str]
    discarded_commit: Shown[Maybe[Commit]] = None


class RevisionProposed(_WithDefinition):
    TYPE = "swarm.revision.proposed"
    proposal_id: Shown[RecordId]
    base_revision: Shown[RecordId]
    authored_by: Shown[str]
    reason: Shown[str]
    reason_event_ids: Shown[list[str]]
    workspace_commits: Shown[Commits]
    plugin_commits: Shown[Commits] = Field(default_factory=dict)
    ledger_frontier: Shown[int]
    added_agents: Shown[list[str]]
    requests: Shown[dict[str, str]]
    """The grants that it needs and its base does not, with the purpose of each."""


class ForkCreated(_WithDefinition):
    TYPE = "swarm.fork.created"
    fork_id: Shown[RecordId]
    source_kind: Shown[Literal["proposal", "revision", "main"]]
    source_id: Shown[RecordId]
    source_frontier: Shown[int]
    base_revision: Shown[RecordId]
    """It can be approved only while this one is active."""
    requests: Shown[dict[str, str]]
    runs_tests: bool
    baseline_of: Shown[Maybe[RecordId]] = None
    """Set on a throwaway Fork of Main: the Fork that it is compared with."""


class ForkGraded(Event):
    TYPE = "swarm.fork.graded"
    graded_by: RecordId
    result: Result
    spent: dict[str, Any]
    """What its agents had spent on the graded tests."""


class ForkTested(Event):
    TYPE = "swarm.fork.tested"
    fork_id: Shown[RecordId]


class DecisionRecorded(Event):
    TYPE = "swarm.decision.recorded"
    verdict: Shown[Literal["approved", "denied"]]
    bootstrap: Shown[Maybe[bool]] = None
    revision_id: Shown[Maybe[RecordId]] = None
    fork_id: Shown[Maybe[RecordId]] = None
    fork_frontier: Shown[Maybe[int]] = None
    agent_heads: Shown[Maybe[Heads]] = None
    definition_digest: Maybe[str] = None
    source_kind: Shown[Maybe[str]] = None
    source_id: Shown[Maybe[RecordId]] = None
    reason: Shown[Maybe[str]] = None
    override: Maybe[str] = None
    """What was wrong with the Fork's tests, if it was approved in spite of them."""
    restored_workspaces: Shown[Maybe[bool]] = None


class Revision(_WithDefinition):
    id: Shown[RecordId]
    parent_revision: Shown[RecordId | None] = None
    source_proposal_id: Shown[RecordId | None] = None
    source_fork_id: Shown[RecordId | None] = None
    workspace_commits: Shown[Commits] = Field(default_factory=dict)
    plugin_commits: Shown[Commits] = Field(default_factory=dict)
    ledger_frontier: Shown[int]


class RevisionActivated(Event):
    TYPE = "swarm.revision.activated"
    previous_revision_id: Shown[RecordId | None]
    revision: Revision
    workspace_heads: Shown[Heads]
    removed_agent_heads: Shown[Maybe[Heads]] = None

    def for_agents(self) -> dict[str, Any]:
        return {**super().for_agents(), "revision": self.revision.for_agents()}
