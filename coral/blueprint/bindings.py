"""The operator's named agent settings, in agents.yaml. A task picks one with `agents.binding`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, ValidationError

from coral import yaml_text
from coral.blueprint.agents import Assignment, RuntimeOptions
from coral.blueprint.section import Section
from coral.durable import write_whole
from coral.errors import CoralError
from coral.harnesses import canonical_name
from coral.settings import settings_file
from coral.text import first_problem, key_name
from coral.yaml_text import Key


class Binding(Section):
    runtime: str
    model: str = ""
    command: str = ""
    role_file: str = ""
    runtime_options: dict[str, Any] = Field(default_factory=dict)

    def assignment(self) -> Assignment:
        role = self.role_file and str(Path(os.path.expanduser(self.role_file)).absolute())
        options = {**self.runtime_options, "command": self.command or None, "role_file": role}
        return Assignment(runtime=self.runtime, model=self.model, runtime_options=RuntimeOptions(**options))


class Bindings(Section):
    default: str = ""
    agents: dict[str, Binding] = Field(default_factory=dict)

    def get(self, name: str) -> Binding:
        if name not in self.agents:
            known = (
                f"Yours are {', '.join(self.agents)}."
                if self.agents
                else "Make one with `coral setup agent`."
            )
            raise CoralError(f"You have no binding named {name}. {known}")
        return self.agents[name]


def default_file() -> Path:
    return settings_file().with_name("agents.yaml")


def read(path: Path | None = None) -> Bindings:
    path = path or default_file()
    data, lines = yaml_text.parse_file(path) if path.exists() else (None, {})
    return checked(data or {}, lambda key: f"{path}:{lines.get(key, 1)}")


def checked(data: object, place: Callable[[Key], str]) -> Bindings:
    where: Key = ()
    try:
        found = Bindings.model_validate(data)
        for name, binding in found.agents.items():
            where = ("agents", name)
            binding.assignment()
    except ValidationError as error:
        inner, reason = first_problem(error)
        key = (*where, *inner)
        raise CoralError(f"{place(key)}: {key_name(key)} is not valid: {reason}.") from error
    return found


def write(bindings: Bindings, path: Path | None = None) -> None:
    path = (path or default_file()).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, yaml.safe_dump(bindings.model_dump(exclude_defaults=True), allow_unicode=True).encode())


def apply(data: dict[str, Any], place: Callable[[Key], str]) -> Iterator[Key]:
    """Fills a task's blanks from the bindings that it names, and yields the keys of the options filled."""
    agents = data["agents"] = data.get("agents") or {}
    if not isinstance(agents, dict):
        return
    if not any(
        agents.get(name) for name in ("binding", "runtime", "model", "assignments", "runtime_options")
    ):
        agents["binding"] = read().default
    listed = agents["assignments"] if isinstance(agents.get("assignments"), list) else []
    groups: list[tuple[Key, Any]] = [(("agents", "assignments", n), group) for n, group in enumerate(listed)]
    for key, group in [(("agents",), agents), *groups]:
        if isinstance(group, dict) and group.get("binding"):
            try:
                bound = read().get(str(group["binding"])).assignment()
            except CoralError as error:
                raise CoralError(f"{place((*key, 'binding'))}: {error}") from error
            yield from ((*key, "runtime_options", name) for name in _fill(group, bound))


def _fill(group: dict[str, Any], bound: Assignment) -> list[str]:
    group["runtime"] = group.get("runtime") or bound.runtime
    alike = canonical_name(str(group["runtime"])) == bound.runtime
    group["model"] = group.get("model") or (bound.model if alike else "")
    options = group["runtime_options"] = group.get("runtime_options") or {}
    if not isinstance(options, dict):
        return []
    given = bound.runtime_options.given()
    filled = {name: given[name] for name in given if name not in options and (alike or name == "role_file")}
    options.update(filled)
    return list(filled)
