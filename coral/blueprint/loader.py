"""task.yaml and command-line overrides to a definition, or to a message that says what to fix."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from coral import yaml_text
from coral.blueprint import bindings, presets
from coral.blueprint.definition import Definition
from coral.blueprint.explaining import explain
from coral.blueprint.origins import Origins
from coral.blueprint.overrides import apply_overrides
from coral.blueprint.references import References
from coral.errors import CoralError
from coral.yaml_text import Key


@dataclass(frozen=True)
class Blueprint:
    definition: Definition
    file: Path
    origins: Origins

    @property
    def folder(self) -> Path:
        return self.file.parent

    def fault(self, key: Key, problem: str) -> CoralError:
        return CoralError(f"{self.origins.place(key)}: {problem}")


def load_blueprint(path: Path, overrides: Sequence[str] = ()) -> Blueprint:
    file = path / "task.yaml" if path.is_dir() else path
    if not file.is_file() and (path / "snapshot.json").exists():
        raise CoralError(f"{path} is a snapshot, which has no seed to grade. Check it with `coral inspect`.")
    if not file.is_file():
        raise CoralError(
            f"There is no task at {file}. Name a task.yaml or its folder, or make one with `coral init`."
        )
    if zipfile.is_zipfile(file):
        raise CoralError(
            f"{file} is an archive, and no task. Read it with `coral status --run` or `coral ui`."
        )
    located = file.absolute().parent.resolve() / file.name
    if not located.resolve().is_relative_to(located.parent):
        raise CoralError(
            f"{file} is a link that leaves its folder. Name the file itself: {located.resolve()}"
        )
    data, lines = yaml_text.parse_file(file)
    if not isinstance(data, dict):
        raise CoralError(
            f"{file} should hold keys such as `task:` and `grader:`. `coral init` makes an example."
        )
    origins = Origins(str(file), lines)
    apply_overrides(data, overrides, origins)
    if preset := data.get("preset"):
        defaults, origins.preset_lines = presets.load(str(preset), located.parent, origins.place(("preset",)))
        origins.preset, data = str(preset), presets.merge(defaults, data)
    if "swarm" in data:
        raise CoralError(
            f"{origins.place(('swarm',))}: a task has no key swarm. A swarm starts from a snapshot."
        )
    for key in bindings.apply(data, origins.place):
        origins.overrides.setdefault(key, "from your binding")
    return Blueprint(_validate(References(data, origins).expand(data, ()), origins), located, origins)


def stored_definition(stored: dict[str, Any], source: str = "The run's definition") -> Definition:
    """It can name a harness that only the program which started the run knows."""
    return _validate(stored, Origins(source))


def override_definition(stored: dict[str, Any], overrides: Sequence[str]) -> tuple[Definition, Origins]:
    origins = Origins("The run's definition")
    data = json.loads(json.dumps(stored))
    apply_overrides(data, overrides, origins)
    if ("swarm",) in (key[:1] for key in origins.overrides):
        raise CoralError("An override cannot set a swarm's definition. That changes by `coral propose`.")
    return _validate(data, origins), origins


def _validate(data: object, origins: Origins) -> Definition:
    try:
        return Definition.model_validate(data)
    except ValidationError as error:
        # A mistyped key also shows up as a missing one; the typo is the cause.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise CoralError(f"{origins.place(problem['loc'])}: {explain(problem)}") from error
