"""What a blueprint holds and asks for. None of it is run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coral.blueprint import snapshot
from coral.blueprint.grants import requests_of
from coral.blueprint.loader import Blueprint, load_blueprint
from coral.blueprint.places import Places
from coral.blueprint.team import check_team, harnesses_of
from coral.sandbox import paths
from coral.settings import load_settings
from coral.store.seeds import workspace_files


def inspect(path: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    return (_inspect_snapshot if snapshot.is_snapshot(path) else _inspect_task)(path, overrides)


def _inspect_task(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    blueprint = load_blueprint(path, overrides)
    places, definition = Places.of(blueprint), blueprint.definition
    check_team(definition, blueprint.origins)
    return {
        "kind": "task",
        **_common(blueprint, places),
        "grader": definition.grader.loaded or "eval/grader.py",
        "seed": [str(folder) for folder in (places.repo, places.seed) if folder],
        "private": [
            *["eval"] * bool(places.eval),
            *places.private,
            *(f"{name} (held out)" for name in places.holdout),
        ],
        "data": list(places.data),
        "setup": [*definition.workspace.setup, *definition.grader.setup],
    }


def _inspect_snapshot(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    loaded = snapshot.load_snapshot(path, overrides)
    facts, swarm = _common(loaded.blueprint, None), loaded.swarm
    for agent in facts["agents"]:
        files = list(workspace_files(loaded.seeds[agent["id"]]))
        composer = next((name for name in paths.COMPOSERS if name in files), None)
        agent |= {"turnPolicy": swarm.member(agent["id"]).turn_policy, "composer": composer, "files": files}
    return {
        "kind": "snapshot",
        **facts,
        **{name: swarm.stored()[name] for name in ("routes", "plugins", "pluginIngress", "tests")},
        "packages": [
            *facts["packages"],
            *(f"{name}, for {p.id}" for p in swarm.plugins for name in (*p.packages.apt, *p.packages.pip)),
        ],
        "grader": swarm.grader and (swarm.grader.entrypoint or "eval/grader.py"),
        "dropped": loaded.dropped,
    }


def _common(blueprint: Blueprint, places: Places | None) -> dict[str, Any]:
    definition = blueprint.definition
    requests = requests_of(definition, blueprint.origins, load_settings(), places)
    return {
        "name": definition.task.name,
        "description": definition.task.description,
        "agents": [
            {
                "id": agent_id,
                "harness": harness.name,
                "model": harness.setup.model,
                "command": harness.setup.options.get("command"),
            }
            for agent_id, harness in harnesses_of(definition).items()
        ],
        "packages": [*definition.sandbox.packages.apt, *definition.sandbox.packages.pip],
        "requests": {each.name: each.purpose + "; optional" * each.is_optional for each in requests},
    }
