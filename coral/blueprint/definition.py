"""The typed definition of a run. docs/tasks.md describes each key."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    JsonValue,
    model_validator,
)

from coral.blueprint.agents import AgentsSection, Model
from coral.blueprint.sandbox import Image, Packages, SandboxSection
from coral.blueprint.section import (
    Count,
    Number,
    Seconds,
    Section,
    Text,
    Whole,
    inner_path,
    lower,
    matching,
)
from coral.blueprint.swarm import Swarm
from coral.harnesses import canonical_name


class TaskSection(Section):
    name: Text
    description: Text
    tips: str = ""


_ISLANDS = ("atlantis", "avalon", "lemuria", "thule", "hy-brasil", "ogygia", "laputa", "utopia")
_JUDGES = {
    "race_japan_grader.grader:Grader": "coral.graders.rubric:FixedRubric",
    "apex_judge.grader:Grader": "coral.graders.rubric:EvolvingRubric",
}


class ExtraSandbox(Section):
    """One that the grader can ask for."""

    image: Image = ""
    packages: Packages = Field(default_factory=Packages)
    setup: list[Text] = []


class Parallel(Section):
    max_workers: Count = 1


class Holdout(Section):
    """What a final grading has on top of the usual. Agents never see it, or its result."""

    args: dict[str, JsonValue] = {}
    private: list[Text] = []

    def __bool__(self) -> bool:
        return bool(self.args or self.private)


class GraderSection(Section):
    entrypoint: Annotated[str, matching(r"([\w.]+:\w+)?", "module:Class")] = ""
    setup: list[Text] = []
    timeout: Whole = 300
    args: dict[str, JsonValue] = {}
    private: list[Text] = []
    protected: list[Annotated[str, AfterValidator(inner_path)]] = []
    direction: Annotated[Literal["maximize", "minimize"], BeforeValidator(lower)] = "maximize"
    trust_submission: bool = False
    max_pending_per_agent: Whole = 1
    max_tune_attempts: Whole | None = None
    models: list[Model] = []
    sandboxes: Annotated[dict[Text, ExtraSandbox], Field(max_length=100)] = {}
    parallel: Parallel = Field(default_factory=Parallel)
    holdout: Holdout = Field(default_factory=Holdout)
    repeats: Annotated[Count, Field(le=100)] = 1
    exclusive_cpus: Whole = 0

    @property
    def sign(self) -> int:
        """Times a score, it gives a number for which larger is better."""
        return -1 if self.direction == "minimize" else 1

    @property
    def loaded(self) -> str:
        """CORAL's two example judges start an agent on the host, so coral's own judges take their place."""
        return _JUDGES.get(self.entrypoint, self.entrypoint)

    @property
    def all_models(self) -> list[str]:
        if not self.loaded.startswith("coral.graders.rubric:"):
            return self.models
        default = "gpt-5.4" if canonical_name(str(self.args.get("runtime"))) == "codex" else "opus"
        named = self.args.get("judge_model") or self.args.get("model")
        return [str(named)] if named else self.models or [default]

    @property
    def wait_seconds(self) -> int:
        """How long `coral eval` waits for a result."""
        gradings = 2 * self.repeats if self.repeats > 1 else 1
        return max((gradings + 1) * self.timeout + 60, 300) if self.timeout else 3600


class WorkspaceSection(Section):
    repo_path: str = ""
    data: list[Text] = []
    setup: list[Text] = []
    results_dir: Text = "./results"
    run_dir: str = ""
    base_dir: str = ""


class Budget(Section):
    max_cost_usd: Annotated[FiniteFloat, Field(gt=0), Number] | None = None
    max_tokens: Annotated[int, Field(ge=1, le=10**15), Number] | None = None


class StopSection(Budget):
    score_threshold: Annotated[FiniteFloat, Number] | None = None
    max_real_attempts: Count | None = None
    max_seconds: Annotated[Seconds, Field(gt=0)] | None = None


class Migration(Section):
    enabled: bool = True
    every: Count = 50
    rank_window: Count | None = None
    min_evals: Count = 3
    dest_weighting: Annotated[
        Literal["weakest", "score", "uniform", "round_robin"], BeforeValidator(lower)
    ] = "weakest"
    max_per_cycle: Count = 2
    remigration_cooldown: Whole = 100
    notify_island: bool = True
    resync_bystanders: bool = True

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        if (self.rank_window or 0) > self.every:
            raise ValueError("should have a rank_window of at most `every`")
        return self


class IslandsSection(Section):
    count: Annotated[Count, Field(le=1000)] = 1
    migration: Migration = Field(default_factory=Migration)

    @property
    def names(self) -> list[str]:
        """A single island has no name."""
        names = [*_ISLANDS, *(f"island-{number + 1}" for number in range(len(_ISLANDS), self.count))]
        return names[: self.count] if self.count > 1 else [""]


class SharingSection(Section):
    attempts: bool = True
    notes: bool = True
    skills: bool = True


class RunSection(Section):
    session: Annotated[Literal["local", "tmux", "docker"], BeforeValidator(lower)] = "tmux"
    verbose: bool = False
    ui: bool = False
    docker_image: Image = ""
    stop: StopSection = Field(default_factory=StopSection)


class Definition(Section):
    preset: str = ""
    task: TaskSection
    grader: GraderSection = Field(default_factory=GraderSection)
    agents: AgentsSection = Field(default_factory=AgentsSection)
    workspace: WorkspaceSection = Field(default_factory=WorkspaceSection)
    sandbox: SandboxSection = Field(default_factory=SandboxSection)
    islands: IslandsSection = Field(default_factory=IslandsSection)
    sharing: SharingSection = Field(default_factory=SharingSection)
    run: RunSection = Field(default_factory=RunSection)
    swarm: Swarm | None = None
    """Set if the blueprint is a snapshot."""

    def with_swarm(self, swarm: Swarm) -> Definition:
        """The run's definition, as it is in a scope that has this one."""
        return self.model_copy(
            update={
                "swarm": swarm,
                "sandbox": swarm.sandbox,
                "grader": GraderSection.model_validate(swarm.grader.model_dump() if swarm.grader else {}),
                "agents": self.agents.model_copy(update={"research": swarm.research}),
            }
        )

    @property
    def size(self) -> int:
        return len(self.swarm.agents) if self.swarm else self.agents.total

    @property
    def agents_add_packages(self) -> bool:
        """Never when submitted code runs in the grader's own sandbox, which they must not enter."""
        return self.sandbox.agents_add_packages and not self.grader.trust_submission

    @property
    def base_image(self) -> str:
        return self.sandbox.image or (self.run.docker_image if self.run.session == "docker" else "")


def all_keys(section: type[Section] = Definition, prefix: str = "") -> list[str]:
    """The dotted name of every key that holds a value."""
    keys = []
    for name, field in section.model_fields.items():
        inner: Any = field.annotation
        is_section = Section in getattr(inner, "__mro__", ())
        keys += all_keys(inner, f"{prefix}{name}.") if is_section else [prefix + name]
    return [key for key in keys if key != "swarm"]
