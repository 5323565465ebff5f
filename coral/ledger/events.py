"""Every kind of event. A field is the operator's alone unless it is marked `Shown`."""

from __future__ import annotations

import functools
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat
from pydantic.alias_generators import to_camel

from coral.ledger.chain import digest_of
from coral.spending import Spending

_T = TypeVar("_T")
_FOR_AGENTS = "for agents"
Shown = Annotated[_T, _FOR_AGENTS]

Maybe = Annotated[_T | None, Field(exclude_if=lambda value: value is None)]
"""Left out of an event that has no use for it."""

Commit = Annotated[str, Field(pattern="^[0-9a-f]{40}$")]
AgentId = Annotated[str, Field(pattern=r"^[\w-][\w.-]*$")]
Island = Annotated[str, Field(pattern=r"^[\w-]*$")]
EVENT_TYPES: dict[str, type[Event]] = {}

Failure = Literal[
    "no_score",
    "submission_error",
    "output_limit",
    "out_of_memory",
    "process_limit",
    "disk_limit",
    "timeout",
    "invalid_result",
    "grader_error",
    "seal_broken",
]


class Event(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        extra="forbid",
        frozen=True,
        validate_default=True,
        defer_build=True,
    )
    TYPE: ClassVar[str]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if "TYPE" in vars(cls):
            EVENT_TYPES[cls.TYPE] = cls

    def split(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The fields that agents may read, and the rest."""
        shown = self.shown_fields()
        return self.model_dump(include=shown), self.model_dump(exclude=shown)

    @classmethod
    @functools.cache
    def shown_fields(cls) -> set[str]:
        return {name for name, field in cls.model_fields.items() if _FOR_AGENTS in field.metadata}

    def for_agents(self) -> dict[str, Any]:
        """Its data as an envelope has it, less what is the operator's alone."""
        return self.model_dump(exclude=type(self).model_fields.keys() - self.shown_fields(), by_alias=True)


class RunCreated(Event):
    TYPE = "run.created"
    run_id: str
    coral_version: str
    blueprint: str
    definition: dict[str, Any]
    overrides: list[str] = []
    seed: Commit
    stamp: str


class RunAdopted(Event):
    """The folder was copied, so its earlier grants are void."""

    TYPE = "run.adopted"
    stamp: str


class RunConfigured(Event):
    TYPE = "run.configured"
    definition: dict[str, Any]
    overrides: list[str] = []


class Granted(Event):
    TYPE = "grant.recorded"
    request: str
    how: Literal["named", "override", "prompt", "yes"]
    source: Maybe[str] = None
    """A Proposal or Revision. The grant does nothing until a Fork of that is approved."""


class GrantEnded(Event):
    TYPE = "grant.ended"
    request: str


class RunStarted(Event):
    TYPE = "run.started"
    coral_version: str
    images: dict[str, str]
    caps: dict[str, Any] | None = None
    """Set if any agent has a model behind the gateway."""


class RunStopped(Event):
    TYPE = "run.stopped"
    reason: str
    detail: str
    seconds: float


class WorkspaceInitialized(Event):
    TYPE = "agent.workspace.initialized"
    agent_id: Shown[AgentId]
    commit: Shown[Commit]
    island: Shown[Island] = ""
    tree: Shown[Maybe[Commit]] = None
    """Set in a swarm, where an agent has a workspace before it joins any scope."""


class WorkspaceRestored(Event):
    TYPE = "agent.workspace.restored"
    agent_id: Shown[str]
    commit: Shown[Commit]
    tree: Shown[Maybe[Commit]] = None
    turn_id: Shown[Maybe[str]] = None
    """Set if it was a turn's end that did it, and not the operator."""
    discarded_commit: Shown[Maybe[Commit]] = None


class MigrationPlanned(Event):
    TYPE = "agent.migration.planned"
    agent_id: Shown[str]
    island: Shown[Island]


class Migrated(Event):
    TYPE = "agent.migrated"
    agent_id: Shown[str]
    origin: Shown[Island]
    island: Shown[Island]


class WarmStartEnded(Event):
    TYPE = "run.warmed"


class HeartbeatSet(Event):
    """With no name it resets all of the owner's; with no action it removes the named one."""

    TYPE = "heartbeat.set"
    owner: Shown[str]
    """`*` for every agent, `island/NAME` or `agent/ID`."""
    name: Shown[str | None] = None
    action: Shown[dict[str, Any] | None] = None
    withdrawn: Shown[bool] = False
    """The owner's change to the named one is undone."""


class PackagesChosen(Event):
    TYPE = "agent.packages.chosen"
    agent_id: Shown[str]
    key: Shown[Annotated[str, Field(pattern="^[0-9a-f]+$")] | None]
    requirements: Shown[list[str]]
    installed: Shown[list[str]]


class MessageSent(Event):
    TYPE = "communication.sent"
    model_config = ConfigDict(extra="allow")
    sender: Shown[str] = Field(alias="from")
    to: Shown[list[str]]
    content: Shown[list[dict[str, Any]]]

    @property
    def recipients(self) -> list[str]:
        return list(dict.fromkeys(name[6:] for name in self.to if name.startswith("agent/")))

    @classmethod
    def of_text(cls, sender: str, agent_ids: list[str], text: str) -> MessageSent:
        recipients = [f"agent/{agent_id}" for agent_id in agent_ids]
        return cls.model_validate(
            {"from": sender, "to": recipients, "content": [{"type": "text", "text": text}]}
        )


class TurnRecorded(Event):
    TYPE = "agent.turn.recorded"
    turn_id: Shown[str]
    agent_id: Shown[str]
    input_event_ids: Shown[list[str]]
    outcome: Shown[Literal["completed", "failed", "cancelled"]]
    failure: Shown[str | None] = None
    consumed: Shown[bool] = True
    """If not, its inputs may never have been read, and are delivered again."""
    seconds: Shown[float]
    upstream_status: Maybe[int] = None
    """Set if it failed because the model's server was down or busy, or denied the model."""

    # The rest are a swarm's.
    began_after: Maybe[int] = None
    input_workspace_commit: Shown[Maybe[Commit]] = None
    workspace_commit: Shown[Maybe[Commit]] = None
    trajectory: Shown[Maybe[dict[str, str]]] = None
    discarded: Shown[Maybe[bool]] = None
    """Its commits, its actions and its checkpoint do not count."""
    composer_commit: Shown[Maybe[Commit]] = None
    composer_fault: Shown[Maybe[str]] = None
    reached_limit: Shown[Maybe[bool]] = None
    """A send was refused, since its thread had used up its deliveries."""
    notice: Shown[Maybe[str]] = None
    """What the agent is told of it in its next turn."""


class SessionStarted(Event):
    TYPE = "agent.session.started"
    agent_id: Shown[str]
    harness: Shown[str]
    session_id: str
    forked_from: str | None = None


class SessionTold(Event):
    """Its session holds its mail up to this event, so a turn that is taken again need not repeat that."""

    TYPE = "agent.session.told"
    agent_id: Shown[str]
    seq: Shown[int]


class AgentSteered(Event):
    TYPE = "agent.steered"
    agent_id: Shown[str]
    held: Shown[bool]
    """Whether it is to stay stopped."""
    next_session: Literal["fork", "new"] | None = None


class AgentPaused(Event):
    TYPE = "agent.paused"
    agent_id: Shown[str]
    seconds: Shown[float]


class ModelCalled(Event):
    TYPE = "model.called"
    call_id: str
    caller: str
    turn_id: str | None
    model: str
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    cost_usd: FiniteFloat | None
    estimated: bool
    """The upstream gave no final count, as when a call is cut off."""
    seconds: float

    def spending(self) -> Spending:
        tokens = (self.input_tokens, self.cache_read_tokens, self.cache_write_tokens, self.output_tokens)
        unpriced = self.input_tokens + self.output_tokens if self.cost_usd is None else 0
        return Spending(1, int(self.estimated), *tokens, unpriced, self.cost_usd or 0)


class SandboxStopped(Event):
    TYPE = "agent.sandbox.stopped"
    agent_id: Shown[str]
    reason: Shown[str]
    detail: Shown[str]


class ConnectionRefused(Event):
    TYPE = "network.refused"
    agent_id: str
    target: str
    reason: str


class AttemptSubmitted(Event):
    TYPE = "attempt.submitted"
    commit_hash: Shown[Commit]
    agent_id: Shown[str]
    title: Shown[str]
    parent_hash: Shown[Commit]
    tune: Shown[bool] = False
    shared_state_hash: Shown[Commit | None] = None
    parent_shared_state_hash: Shown[Commit | None] = None
    harness: dict[str, str] = {}
    """Its name, version, model and effort."""


class EnvironmentLocked(Event):
    """All that a grading depends on, but the commit and its random seed. Results name it by its digest."""

    TYPE = "environment.locked"
    coral_version: str
    library: str
    """A hash of the part of coral that runs in containers."""
    machine: str
    definition: dict[str, Any]
    files: dict[str, str]
    images: dict[str, str]
    packages: dict[str, dict[str, str]]
    """By image, and then by `pip:NAME`, `apt:NAME` or `python`."""
    limits: dict[str, FiniteFloat]

    @property
    def digest(self) -> str:
        return digest_of(self.model_dump())[:24]


class Result(Event):
    commit_hash: Shown[Commit]
    score: Shown[FiniteFloat | None] = None
    failure: Shown[Failure | None] = None
    feedback: Shown[str] = ""
    scores: Shown[dict[str, FiniteFloat | None]] = {}
    metadata: Shown[dict[str, Any]] = {}
    sealed: Shown[bool] = True
    self_reported: Shown[bool] = False
    hidden: dict[str, Any] | None = None
    """The feedback, metrics and metadata of a bundle that is not public."""
    diagnostics: str = ""
    """Tracebacks, and the end of what the grader printed."""
    seconds: FiniteFloat = 0
    samples: Shown[list[FiniteFloat]] = []
    interval: Shown[list[FiniteFloat] | None] = None
    """With grader.repeats: each grading's score, and the 95% interval of their mean."""
    unconfirmed_score: FiniteFloat | None = None
    """The mean that would have made it the best, and so led to the gradings that count."""
    random_seeds: list[int] = []
    environment: str = ""
    used: dict[str, FiniteFloat] = {}
    """By its sandboxes, from their start: `cpu_seconds` and `peak_memory`."""


class AttemptGraded(Result):
    TYPE = "attempt.graded"


class SeedGraded(Result):
    TYPE = "seed.graded"


class RegradeOrdered(Event):
    """The attempts leave the ranking, until each has been regraded. With no commits, all that are valid."""

    TYPE = "regrade.ordered"
    reason: Shown[str]
    commits: list[Commit] | None = None


class AttemptRegraded(Result):
    TYPE = "attempt.regraded"


class RegradeFinished(Event):
    TYPE = "regrade.finished"


class AttemptInvalidated(Event):
    TYPE = "attempt.invalidated"
    commit_hash: Shown[Commit]
    reason: Shown[str]


class HoldoutGraded(Event):
    TYPE = "holdout.graded"
    result: Result


class HoldoutFinished(Event):
    """An archive cannot end with an outline, so without this it would leave out a last held-out result."""

    TYPE = "holdout.finished"


class GraderChecked(Event):
    TYPE = "grader.checked"
    self_reported: Shown[bool]
