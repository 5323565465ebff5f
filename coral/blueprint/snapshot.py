"""A snapshot's folder to a definition, or to a message that says what to fix."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, JsonValue, ValidationError

from coral import json_text
from coral.blueprint import loader
from coral.blueprint.definition import Definition
from coral.blueprint.explaining import explain
from coral.blueprint.origins import Origins
from coral.blueprint.section import matching
from coral.blueprint.swarm import Entry, Swarm
from coral.blueprint.team import check_members
from coral.errors import CoralError, Refused
from coral.harnesses import HARNESSES, canonical_name
from coral.runs.pins import read_pin
from coral.store.bundles import opened_bundle
from coral.store.seeds import workspace_files
from coral.text import key_name, one_line

FILE = "snapshot.json"
FORMAT_VERSION = 1
GRADER_FOLDER = "eval"

RUN_KEYS = (
    *("run.stop.max_seconds", "run.stop.max_cost_usd", "run.stop.max_tokens", "run.verbose", "run.ui"),
    *("agents.timeout", "agents.max_turns", "agents.stagger_seconds", "agents.min_clean_runtime_seconds"),
    *("agents.restart_burst_threshold", "agents.restart_burst_window", "agents.restart_pause_seconds"),
)
"""What an override can set in a swarm at any start. The rest is its Revision's."""
_FIRST_KEYS = ("sandbox.", "agents.runtime", "agents.model", "workspace.run_dir", "workspace.results_dir")
_T = TypeVar("_T", bound=Entry)


class Manifest(Entry):
    format_version: Literal[1]
    name: Annotated[str, matching(r"[a-z0-9][a-z0-9-]*", "lowercase letters, digits and hyphens")]
    description: JsonValue = ""
    source: JsonValue = None
    workspaces: dict[str, str]
    plugin_bundles: dict[str, str] = Field(default_factory=dict)
    definition: Swarm


@dataclass(frozen=True)
class Snapshot:
    blueprint: loader.Blueprint
    manifest: Manifest
    seeds: dict[str, Path]
    bundles: dict[str, Path]
    eval: Path | None
    dropped: list[str]
    """Keys that mean nothing here."""

    @property
    def swarm(self) -> Swarm:
        assert self.blueprint.definition.swarm
        return self.blueprint.definition.swarm


def is_snapshot(path: Path) -> bool:
    return path.name == FILE or (os.path.lexists(path / FILE) and not (path / "task.yaml").exists())


def load_snapshot(path: Path, overrides: Sequence[str] = ()) -> Snapshot:
    folder = (path.parent if path.name == FILE else path).resolve()
    if not os.path.lexists(file := folder / FILE):
        raise CoralError(
            f"There is no {FILE} in {folder}. Name a snapshot's folder; `coral start` runs a task."
        )
    with _inside(folder, FILE, "file").open("rb") as opened:
        data = json_text.parse(opened.read(json_text.MAX_BYTES + 1), str(file))
    dropped: list[str] = []
    manifest = validate(Manifest, data, str(file), dropped)
    swarm = manifest.definition
    for problem in (*swarm.problems(), *_mismatches(manifest, folder)):
        raise CoralError(f"{file}: {problem}")
    private = (
        _inside(folder, GRADER_FOLDER, "folder")
        if swarm.grader or (folder / GRADER_FOLDER).exists()
        else None
    )
    if missing := missing_grader(swarm, folder):
        raise CoralError(f"{file}: it names a grader, but there is no {missing}.")
    seeds = {agent.id: _inside(folder, manifest.workspaces[agent.id], "folder") for agent in swarm.agents}
    if private and not swarm.grader and any(seed.is_relative_to(private) for seed in seeds.values()):
        private = None
    for agent_id, seed in seeds.items():
        if seed == folder or (private and (seed.is_relative_to(private) or private.is_relative_to(seed))):
            raise CoralError(
                f"{file}: the seed of {agent_id} would show it the tests or the grader. Move it."
            )
        list(workspace_files(seed))
    bundles = {
        plugin.id: _inside(folder, manifest.plugin_bundles[plugin.id], "file") for plugin in swarm.plugins
    }
    for plugin in swarm.plugins:
        with opened_bundle(bundles[plugin.id], plugin.commit) as store:
            read_pin(store, plugin.id, plugin.command, plugin.commit)
    return Snapshot(_blueprint(manifest, file, overrides), manifest, seeds, bundles, private, dropped)


def validate(model: type[_T], data: Any, source: str, dropped: list[str] | None = None) -> _T:
    """With a list for their names, unknown keys are dropped. Without one, they are refused."""
    if not isinstance(data, dict):
        raise Refused(f"{source} should hold a JSON object.")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = error.errors()
    unknown = [problem["loc"] for problem in problems if problem["type"] == "extra_forbidden"]
    if unknown and dropped is None:
        raise Refused(f"{source}: there is no key {one_line(key_name(unknown[0]))}. Remove it.")
    if other := [problem for problem in problems if problem["type"] != "extra_forbidden"]:
        raise Refused(f"{source}: {explain(other[0]).replace(', indented below it', '')}")
    assert dropped is not None
    for key in unknown:
        del functools.reduce(operator.getitem, key[:-1], data)[key[-1]]
        dropped.append(key_name(key))
    return model.model_validate(data)


def missing_grader(swarm: Swarm, folder: Path) -> str | None:
    """The file that its grader should be in, if that is not there."""
    module = swarm.grader and (swarm.grader.entrypoint.partition(":")[0] or "grader")
    if not module or module.startswith("coral.graders."):
        return None
    path = f"{GRADER_FOLDER}/{module.replace('.', '/')}"
    return (
        None
        if any(os.path.isfile(f"{folder}/{path}{end}") for end in (".py", "/__init__.py"))
        else f"{path}.py"
    )


def check_overrides(origins: Origins, *, first: bool) -> None:
    for key, word in origins.overrides.items():
        name = ".".join(map(str, key))
        if name not in RUN_KEYS and not (first and name.startswith(_FIRST_KEYS) and "_options" not in name):
            raise CoralError(
                f"The override {one_line(word)} does not apply to a "
                f"swarm{'' if first else ' that has begun'}. "
                f"Its definition changes by `coral propose`; overrides can set {', '.join(RUN_KEYS)}."
            )


def _blueprint(manifest: Manifest, file: Path, overrides: Sequence[str]) -> loader.Blueprint:
    swarm = manifest.definition
    start = {
        "task": {
            "name": manifest.name,
            "description": str(manifest.description or "").strip() or manifest.name,
        },
        "sharing": {"notes": False, "skills": False},
        "sandbox": swarm.sandbox.model_dump(),
    }
    definition, origins = loader.override_definition(start, overrides)
    origins.file = str(file)
    check_overrides(origins, first=True)
    agents = [_reassigned(agent, definition) for agent in swarm.stored()["agents"]]
    changed = {**swarm.stored(), "agents": agents, "sandbox": definition.sandbox.model_dump()}
    definition = definition.with_swarm(validate(Swarm, changed, str(file)))
    check_members(definition, str(file))
    return loader.Blueprint(definition, file, origins)


def _reassigned(agent: dict[str, Any], definition: Definition) -> dict[str, Any]:
    """With the runtime and the model that the operator chose for all."""
    runtime, model = definition.agents.runtime, definition.agents.model
    if runtime in HARNESSES and runtime != canonical_name(agent["harness"]):
        kind = HARNESSES[runtime]
        effort = agent.get("effort", "") * kind.has_effort
        agent = {**agent, "harness": runtime, "model": kind.default_model, "effort": effort, "options": {}}
    return {**agent, "model": model} if model else agent


def _mismatches(manifest: Manifest, folder: Path) -> list[str]:
    swarm = manifest.definition
    found = [f"its name is {manifest.name}, but its folder's is {folder.name}. Make them the same."]
    return found * (manifest.name != folder.name) + [
        f"{name} should have exactly these keys: {', '.join(ids) or 'none'}."
        for name, given, ids in (
            ("workspaces", manifest.workspaces, [agent.id for agent in swarm.agents]),
            ("pluginBundles", manifest.plugin_bundles, [plugin.id for plugin in swarm.plugins]),
        )
        if given.keys() != set(ids)
    ]


def _inside(folder: Path, written: str, kind: Literal["file", "folder"]) -> Path:
    path = Path(os.path.realpath(folder / written.replace("\\", "/").replace("\0", "?")))
    if not path.is_relative_to(folder) or os.path.isabs(written):
        raise CoralError(f"{folder / FILE}: the path {one_line(written)} leaves the snapshot's folder.")
    if not (os.path.isfile(path) if kind == "file" else os.path.isdir(path)):
        raise CoralError(f"{folder / FILE}: there is no {kind} {one_line(written)}.")
    return path
