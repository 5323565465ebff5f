"""A benchmark's suite file: tasks, configurations and repeats. Like a task, it may be anyone's."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, FiniteFloat, JsonValue, ValidationError

from coral import yaml_text
from coral.blueprint.definition import Budget
from coral.blueprint.explaining import explain
from coral.blueprint.origins import Origins
from coral.blueprint.section import Count, Number, Section, Text, matching
from coral.bundled import GRADERS
from coral.errors import CoralError
from coral.json_text import words_of
from coral.runs.finding import slug
from coral.text import key_name, one_line

MAX_RUNS = 10_000
_Name = Annotated[str, Field(max_length=60), matching(r"(?s).*[^\W_].*", "a name with a letter or a digit")]
_Overrides = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: {} if value is None else value)]


class SuiteTask(Section):
    path: Text
    name: _Name | None = None
    threshold: Annotated[FiniteFloat, Number] | None = None
    overrides: _Overrides = {}


def _as_task(value: object) -> object:
    return {"path": value} if isinstance(value, str) else value


class Suite(Section):
    name: _Name | None = None
    tasks: Annotated[list[Annotated[SuiteTask, BeforeValidator(_as_task)]], Field(min_length=1)]
    configurations: Annotated[dict[_Name, _Overrides], Field(min_length=1)] = {"default": {}}
    overrides: _Overrides = {}
    repeats: Count = 1
    concurrency: Count = 1
    budget: Budget = Field(default_factory=Budget)


@dataclass(frozen=True)
class Cell:
    """One task in one configuration."""

    task: str
    configuration: str
    path: Path
    overrides: list[str]
    threshold: float | None

    @property
    def key(self) -> str:
        return f"{slug(self.task)}--{slug(self.configuration)}"


def load_suite(file: Path) -> tuple[Suite, list[Cell]]:
    if not file.is_file():
        raise CoralError(f"There is no suite at {file}. Name a YAML file; docs/benchmarks.md has an example.")
    data, lines = yaml_text.parse_file(file)
    if not isinstance(data, dict):
        raise CoralError(f"{file} should hold keys such as `tasks:` and `configurations:`.")
    try:
        suite = Suite.model_validate(data)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        where = tuple(part for part in problem["loc"] if part != "[key]")
        unknown = f"there is no key {one_line(key_name(where))}. docs/benchmarks.md lists the keys."
        why = unknown if problem["type"] == "extra_forbidden" else explain({**problem, "loc": where})
        raise CoralError(f"{Origins(str(file), lines).place(where)}: {why}") from error
    if len(suite.tasks) * len(suite.configurations) * suite.repeats > MAX_RUNS:
        raise CoralError(f"{file} has more than {MAX_RUNS:,} runs, which is the limit.")
    cells = [
        Cell(
            task.name or _name_of(path),
            name,
            path,
            [word for layer in (suite.overrides, task.overrides, own) for word in words_of(layer)],
            task.threshold,
        )
        for task in suite.tasks
        for path in [_find_task(file.parent, task.path)]
        for name, own in suite.configurations.items()
    ]
    keys = [cell.key for cell in cells]
    if len(set(keys)) < len(keys):
        clash = next(key for key in keys if keys.count(key) > 1)
        raise CoralError(
            f"{file}: two tasks or configurations would share the folder {clash}. Give one another name."
        )
    return suite, cells


def _find_task(folder: Path, written: str) -> Path:
    """A bare name that is nothing beside the suite may be that of a task which comes with coral."""
    path = Path(os.path.realpath(folder / os.path.expanduser(written)))
    return (
        (GRADERS / written).resolve()
        if "/" not in written and not path.exists() and (GRADERS / written).is_dir()
        else path
    )


def _name_of(path: Path) -> str:
    return path.parent.name if path.name == "task.yaml" else path.name
