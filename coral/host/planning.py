"""Reads a blueprint and asks for its grants, before anything is made."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from coral.blueprint import snapshot
from coral.blueprint.grants import Consent, How, requests_of
from coral.blueprint.legacy import WITHOUT_EFFECT
from coral.blueprint.loader import Blueprint, load_blueprint
from coral.blueprint.places import Places
from coral.blueprint.team import check_team
from coral.errors import CoralError
from coral.host import creation
from coral.progress import Progress
from coral.runs.folder import RunFolder
from coral.settings import Settings
from coral.text import key_name, one_line


@dataclass(frozen=True)
class Plan:
    blueprint: Blueprint
    run_dir: Path | None
    results: Path
    fill: Callable[[RunFolder], None]


def plan_task(
    path: Path, overrides: Sequence[str], settings: Settings, consent: Consent, progress: Progress
) -> Plan:
    blueprint = load_blueprint(path, overrides)
    places = Places.of(blueprint)
    check_team(blueprint.definition, blueprint.origins)
    grants = ask(blueprint, places, settings, consent, progress)
    return Plan(
        blueprint,
        places.run_dir,
        places.results,
        lambda folder: creation.fill_folder(folder, blueprint, places, grants),
    )


def plan_swarm(
    path: Path, overrides: Sequence[str], settings: Settings, consent: Consent, progress: Progress
) -> Plan:
    loaded = snapshot.load_snapshot(path, overrides)
    blueprint, workspace = loaded.blueprint, loaded.blueprint.definition.workspace
    if loaded.dropped:
        progress.note(
            f"These keys mean nothing, and are dropped: {one_line(', '.join(loaded.dropped), 300)}."
        )
    run_dir = Path(os.path.expanduser(workspace.run_dir)).resolve() if workspace.run_dir else None
    results = Path(os.path.expanduser(workspace.results_dir))
    # The default may lie in the snapshot's own folder, where a link could lead anywhere.
    if (
        not run_dir
        and results.is_symlink()
        and results.absolute().parent.resolve().is_relative_to(blueprint.folder)
    ):
        raise CoralError(
            f"{results} is a link of the snapshot's. Name the run's folder: coral create SNAPSHOT RUN"
        )
    if any(
        (run_dir or results.resolve()).is_relative_to(seed)
        for seed in (*loaded.seeds.values(), *filter(None, [loaded.eval]))
    ):
        raise CoralError("The run's folder would lie among the snapshot's own files. Name another.")
    grants = consent.decide(
        requests_of(blueprint.definition, blueprint.origins, settings, None), {}, "snapshot"
    )
    return Plan(blueprint, run_dir, results.resolve(), lambda folder: creation.deploy(folder, loaded, grants))


def ask(
    blueprint: Blueprint,
    places: Places,
    settings: Settings,
    consent: Consent,
    progress: Progress,
    keeps_results: bool = True,
) -> dict[str, How]:
    if blueprint.definition.workspace.repo_path and not places.repo:
        progress.note("workspace.repo_path is not a folder, so the seed is seed/ alone.")
    for remark in _remarks(blueprint):
        progress.note(remark)
    used = places if keeps_results else places.without_results()
    return consent.decide(requests_of(blueprint.definition, blueprint.origins, settings, used), {})


def _remarks(blueprint: Blueprint) -> Iterator[str]:
    definition, origins = blueprint.definition, blueprint.origins
    if definition.grader.loaded != definition.grader.entrypoint:
        yield f"{definition.grader.loaded} grades in place of {definition.grader.entrypoint}, with its args."
    given = set(map(key_name, (*origins.lines, *origins.overrides)))
    if definition.run.docker_image and definition.run.session == "docker":
        given.discard("run.session")
    if idle := [key for key in WITHOUT_EFFECT if key in given]:
        yield f"These keys have no effect here: {', '.join(idle)}. docs/from-coral.md says why."
    islands, rules = definition.islands.count, definition.islands.migration
    if islands > 1 and rules.enabled and rules.max_per_cycle < 2 and not definition.agents.total % islands:
        yield "Nobody will migrate: even islands swap, which takes an islands.migration.max_per_cycle of 2."
