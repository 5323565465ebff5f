"""Result types, shared by the host and by graders."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

_R = TypeVar("_R", bound="_Record")


@dataclass
class _Record:
    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls: type[_R], data: dict[str, Any]) -> _R:
        return cls(**{item.name: data[item.name] for item in fields(cls) if item.name in data})


@dataclass
class Task(_Record):
    """What is being graded. `metadata` holds `agent_id`, `commit_hash`, `budget_class` and `random_seed`."""

    id: str
    name: str
    description: str
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class Score(_Record):
    """One metric."""

    value: float | None
    name: str
    explanation: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class ScoreBundle(_Record):
    """A grader's result. Only `aggregated` ranks; with `is_public=False` it is all that agents see."""

    scores: dict[str, Score]
    aggregated: float | None = None
    is_public: bool = True
    feedback: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    public_feedback: str | None = None
    """Shown to agents when the rest is not public."""

    def get(self, name: str) -> Score | None:
        return self.scores.get(name)

    def get_score_value(self, name: str, default: float = 0.0) -> float:
        score = self.get(name)
        return default if score is None or score.value is None else score.value

    def compute_aggregated(self, weights: dict[str, float] | None = None) -> float | None:
        """The weighted mean of the metrics that have a value, or None if there is none."""
        weighted = [
            (score.value, (weights or {}).get(name, 1.0))
            for name, score in self.scores.items()
            if score.value is not None
        ]
        total = sum(weight for _, weight in weighted)
        return sum(value * weight for value, weight in weighted) / total if total else None

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ScoreBundle:
        scores = {name: Score.from_dict(score) for name, score in data["scores"].items()}
        return super().from_dict({**data, "scores": scores})


@dataclass
class Attempt(_Record):
    """A commit submitted for grading, and its result."""

    commit_hash: str
    agent_id: str
    title: str
    score: float | None = None
    status: str = "pending"
    """pending, improved, baseline (a tie), regressed, crashed, timeout, invalidated or regrading."""
    parent_hash: str | None = None
    """The attempt, or the seed, that this one was built on."""
    timestamp: str = ""
    feedback: str = ""
    scores: dict[str, float | None] = field(default_factory=dict)
    samples: list[float] = field(default_factory=list)
    interval: list[float] | None = None
    """With grader.repeats, the score is the mean of the samples, and this is its 95% interval."""
    failure: str | None = None
    """Why there is no score."""
    sealed: bool = True
    self_reported: bool = False
    shared_state_hash: str | None = None
    parent_shared_state_hash: str | None = None
    """Checkpoints of notes and skills: when this attempt was submitted, and when its parent was."""
    packages: str | None = None
    """Names the set of Python packages that its agent had added."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """The grader's, plus `budget_class`."""

    @property
    def budget_class(self) -> str:
        return str(self.metadata.get("budget_class", "real"))
