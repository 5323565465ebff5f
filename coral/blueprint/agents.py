"""The `agents:` section."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    model_validator,
)

from coral.blueprint.builtin import BuiltinOptions
from coral.blueprint.legacy import GatewaySection, SrtSection
from coral.blueprint.section import (
    Count,
    Number,
    Seconds,
    Section,
    Text,
    Whole,
    Word,
    as_words,
    inner_path,
    lower,
    matching,
)
from coral.harnesses import HARNESSES, canonical_name

MAX_AGENTS = 1000
Model = Annotated[str, matching(r"(\w[\w.:/@+\[\]-]{0,199})?", "a model's name, such as sonnet")]


def _search_mode(value: object) -> object:
    return ("live" if value else "disabled") if isinstance(value, bool) else lower(value)


def _runtime(value: str) -> str:
    """The last two kinds load, so that `start` can say what replaces them."""
    name = "dsh" if value.lower() in ("dsh", "deepseek", "deepseek-harness") else canonical_name(value)
    if name not in ("", *HARNESSES, "dsh") and not re.fullmatch(r"[\w.]+:\w+", name):
        raise ValueError(f"should be one of {', '.join(HARNESSES)}")
    return name


class RuntimeOptions(BuiltinOptions):
    command: Annotated[list[str], BeforeValidator(as_words)] = []
    mounts: dict[Text, Annotated[str, AfterValidator(inner_path)]] = {}
    role_file: str = ""
    add_dirs: list[Text] = []
    model_reasoning_effort: Word = ""
    fast_mode: bool = False
    personality: Word = ""
    web_search: Annotated[Literal["", "disabled", "cached", "live"], BeforeValidator(_search_mode)] = ""
    mode: Word = ""
    stream_partial_output: bool = False

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value != type(self).model_fields[name].default}


class HeartbeatOptions(Section):
    epsilon: Annotated[FiniteFloat, Field(ge=0), Number] | None = None


class Heartbeat(Section):
    """What is not given is that of the default action with this name."""

    name: Annotated[str, matching(r"\w[\w-]{0,39}", "one word, such as review")]
    every: Count | None = None
    is_global: bool | None = Field(None, alias="global")
    trigger: Annotated[Literal["interval", "plateau"], BeforeValidator(lower)] | None = None
    prompt: Annotated[str, Field(max_length=20_000)] = ""
    options: HeartbeatOptions = Field(default_factory=HeartbeatOptions)


class WarmStart(Section):
    enabled: bool = False


class Assignment(Section):
    binding: str = ""
    count: Annotated[Count, Field(le=MAX_AGENTS)] = 1
    runtime: Annotated[str, AfterValidator(_runtime)] = ""
    model: Model = ""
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
    heartbeat: Annotated[list[Heartbeat], Field(max_length=20)] = []
    reflect_every: Count | None = None
    heartbeat_every: Count | None = None
    skills: list[Text] = []
    warmstart: WarmStart = Field(default_factory=WarmStart)
    gateway: GatewaySection = Field(default_factory=GatewaySection)
    isolate_user: str = ""
    sandbox: SrtSection = Field(default_factory=SrtSection)

    @property
    def total(self) -> int:
        return sum(group.count for group in self.assignments) or self.count

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if self.total > MAX_AGENTS:
            raise ValueError(f"should have at most {MAX_AGENTS} agents")
        return self
