"""The typed definition of a run. docs/tasks.md describes each key."""

from __future__ import annotations

import posixpath
import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    model_validator,
)

from coral.fields import Size
from coral.harnesses import HARNESSES, canonical_name

MAX_AGENTS = 1000


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _matching(pattern: str, example: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {example}")
        return value

    return AfterValidator(check)


def _inside_seed(path: str) -> str:
    normal = posixpath.normpath(path)
    if normal.split("/")[0] in ("", ".", ".."):
        raise ValueError("should be a path inside the seed, such as evaluate.py")
    return normal


def _as_words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _search_mode(value: object) -> object:
    return ("live" if value else "disabled") if isinstance(value, bool) else _lower(value)


def _runtime(value: str) -> str:
    """The last two kinds load, so that `start` can say what replaces them."""
    name = "dsh" if value.lower() in ("dsh", "deepseek", "deepseek-harness") else canonical_name(value)
    if name not in ("", *HARNESSES, "dsh") and not re.fullmatch(r"[\w.]+:\w+", name):
        raise ValueError(f"should be one of {', '.join(HARNESSES)}")
    return name


_Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(ge=1, le=10**9), _Number]
Whole = Annotated[int, Field(ge=0, le=10**9), _Number]
Word = Annotated[str, BeforeValidator(_lower), _matching(r"(\w[\w-]{0,39})?", "one word, such as high")]
Seconds = Annotated[FiniteFloat, Field(ge=0, le=10**9), _Number]
Text = Annotated[str, _matching(r"(?s).*\S.*", "some text")]
Host = Annotated[
    str,
    BeforeValidator(_lower),
    _matching(
        r"(\*\.(?=.+\.))?[a-z0-9_-]+(\.[a-z0-9_-]+)*(:\d{1,5})?",
        "a host such as example.com, *.example.com or example.com:8443, with no scheme or path",
    ),
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # A blank direction is not guessed: the wrong one would turn the ranking upside down.
        optional = cls.model_fields.keys() - {"direction"}
        return {key: value for key, value in data.items() if value is not None or key not in optional}


class TaskSection(Section):
    name: Text
    description: Text
    tips: str = ""


class Parallel(Section):
    max_workers: Count = 1


class GraderSection(Section):
    entrypoint: Annotated[str, _matching(r"([\w.]+:\w+)?", "module:Class")] = ""
    setup: list[Text] = []
    timeout: Whole = 300
    args: dict[str, JsonValue] = {}
    private: list[Text] = []
    protected: list[Annotated[str, AfterValidator(_inside_seed)]] = []
    direction: Annotated[Literal["maximize", "minimize"], BeforeValidator(_lower)] = "maximize"
    trust_submission: bool = False
    max_pending_per_agent: Whole = 1
    max_tune_attempts: Whole | None = None
    parallel: Parallel = Field(default_factory=Parallel)

    @property
    def wait_seconds(self) -> int:
        """How long `coral eval` waits for a result."""
        return max(2 * self.timeout + 60, 300) if self.timeout else 3600


class RuntimeOptions(Section):
    command: Annotated[list[str], BeforeValidator(_as_words)] = []
    add_dirs: list[Text] = []
    model_reasoning_effort: Word = ""
    fast_mode: bool = False
    personality: Word = ""
    web_search: Annotated[Literal["", "disabled", "cached", "live"], BeforeValidator(_search_mode)] = ""
    mode: Word = ""
    stream_partial_output: bool = False

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value}


class Assignment(Section):
    count: Annotated[Count, Field(le=MAX_AGENTS)] = 1
    runtime: Annotated[str, AfterValidator(_runtime)] = ""
    model: Annotated[str, _matching(r"(\w[\w.:/@+\[\]-]{0,199})?", "a model's name, such as sonnet")] = ""
    effort: Word = ""
    runtime_options: RuntimeOptions = Field(default_factory=RuntimeOptions)


class AgentsSection(Assignment):
    assignments: list[Assignment] = []
    research: bool = False
    max_turns: Whole = 0
    timeout: Whole = 1200
    stagger_seconds: Seconds = 0
    restart_burst_threshold: Whole = 3
    restart_burst_window: Seconds = 30
    restart_pause_seconds: Seconds = 300
    grader_pending_max_age: Seconds | None = None
    min_clean_runtime_seconds: Seconds = 60

    @property
    def total(self) -> int:
        return sum(group.count for group in self.assignments) or self.count

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if self.total > MAX_AGENTS:
            raise ValueError(f"should have at most {MAX_AGENTS} agents")
        return self


class WorkspaceSection(Section):
    repo_path: str = ""
    data: list[Text] = []
    setup: list[Text] = []
    results_dir: Text = "./results"
    run_dir: str = ""


class Packages(Section):
    apt: list[
        Annotated[str, _matching(r"[a-z0-9][a-z0-9+.-]+(=[\w.+:~-]+)?", "a Debian package's name")]
    ] = []
    pip: list[Annotated[str, _matching(r"[A-Za-z0-9][^\n]*", "a requirement such as numpy>=2")]] = []


class SandboxSection(Section):
    """A limit that is not given is the operator's."""

    image: Annotated[str, _matching(r"([a-z0-9][\w.:/@-]*)?", "an image's name, such as debian:13")] = ""
    packages: Packages = Field(default_factory=Packages)
    cpus: Annotated[FiniteFloat, Field(ge=0.01), _Number] | None = None
    memory: Annotated[Size, Field(ge=32 * 1024**2)] | None = None
    pids: Annotated[Count, Field(ge=32, le=4_000_000)] | None = None
    disk: Size | None = None
    gpus: Annotated[
        int, Field(ge=-1), BeforeValidator(lambda value: -1 if _lower(value) == "all" else value)
    ] = 0
    allow_hosts: list[Host] = []
    secrets: list[Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "an environment variable's name")]] = []


class StopSection(Section):
    score_threshold: Annotated[FiniteFloat, _Number] | None = None
    max_real_attempts: Count | None = None
    max_seconds: Annotated[Seconds, Field(gt=0)] | None = None
    max_cost_usd: Annotated[FiniteFloat, Field(gt=0), _Number] | None = None
    max_tokens: Annotated[int, Field(ge=1, le=10**15), _Number] | None = None


class RunSection(Section):
    stop: StopSection = Field(default_factory=StopSection)


class Definition(Section):
    task: TaskSection
    grader: GraderSection = Field(default_factory=GraderSection)
    agents: AgentsSection = Field(default_factory=AgentsSection)
    workspace: WorkspaceSection = Field(default_factory=WorkspaceSection)
    sandbox: SandboxSection = Field(default_factory=SandboxSection)
    run: RunSection = Field(default_factory=RunSection)


def all_keys(section: type[Section] = Definition, prefix: str = "") -> list[str]:
    """The dotted name of every key that holds a value."""
    keys = []
    for name, field in section.model_fields.items():
        inner: Any = field.annotation
        is_section = Section in getattr(inner, "__mro__", ())
        keys += all_keys(inner, f"{prefix}{name}.") if is_section else [prefix + name]
    return keys
