"""The ways into a run: start a blueprint, resume a folder, or only grade a seed."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from coral.blueprint.definition import Definition
from coral.blueprint.grants import Consent, How, requests_of
from coral.blueprint.loader import Blueprint, load_blueprint, override_definition
from coral.blueprint.places import Places
from coral.blueprint.team import check_team, extras_of
from coral.context import RunContext
from coral.engine import disk
from coral.engine.client import Engine
from coral.engine.janitor import janitor
from coral.engine.spec import RUN_LABEL
from coral.errors import CoralError
from coral.faults import is_disk_full
from coral.gateway.budget import settle_after_kill
from coral.gateway.server import Gateway
from coral.grading.grader import Grader
from coral.host import creation
from coral.host.adoption import adopt_if_copied
from coral.host.audit import audit
from coral.host.host import Host, grade_seed
from coral.host.images import Images
from coral.host.logs import run_log
from coral.host.readiness import check_environment, check_grader_models
from coral.ledger import events
from coral.ledger.writer import Ledger
from coral.progress import Progress
from coral.runs.folder import RunFolder
from coral.runs.run import unrecorded_seconds
from coral.settings import Settings, load_settings
from coral.store.repository import GitStore
from coral.text import format_size

# The run's folder, its ranking or the meaning of its results was made from these.
_FIXED_KEYS = (
    *("task.name", "grader.entrypoint", "grader.setup", "grader.private", "grader.protected"),
    *("grader.direction", "grader.trust_submission"),
    *("workspace.repo_path", "workspace.data", "workspace.results_dir", "workspace.run_dir"),
    *("preset", "agents.binding", "agents.skills", "agents.warmstart", "islands.count", "sharing.attempts"),
)


@contextlib.contextmanager
def start(path: Path, overrides: Sequence[str], consent: Consent, progress: Progress) -> Iterator[Host]:
    """A new run, with its seed graded and its agents ready. If it cannot get that far, it is removed."""
    settings, blueprint = load_settings(), load_blueprint(path, overrides)
    places = Places.of(blueprint)
    check_team(blueprint.definition, blueprint.origins)
    grants = _ask(blueprint, places, settings, consent, progress)
    check_environment(blueprint.definition)
    engine = Engine(settings.runtime)
    folder = creation.reserve_folder(blueprint, places)
    with folder.locked(), contextlib.ExitStack() as unfinished, contextlib.ExitStack() as stack:
        unfinished.callback(shutil.rmtree, folder.path, ignore_errors=True)
        _prepare_disk(folder, settings)
        creation.fill_folder(folder, blueprint, places, grants)
        host = stack.enter_context(Host(stack.enter_context(_context(folder, engine, settings)), progress))
        host.prepare(consent)
        unfinished.pop_all()
        if not places.run_dir:
            creation.mark_latest(folder)
        yield host


@contextlib.contextmanager
def resume(
    path: Path, overrides: Sequence[str], consent: Consent, progress: Progress, restore_to: str | None = None
) -> Iterator[Host]:
    settings, folder = load_settings(), RunFolder(path)
    with folder.locked():
        adopt_if_copied(folder)
        _prepare_disk(folder, settings)
        with _context(folder, Engine(settings.runtime), settings) as context:
            _recover(context)
            _reconfigure(context, overrides, consent)
            with Host(context, progress) as host:
                if restore_to is not None:
                    host.restore(restore_to)
                host.prepare(consent)
                yield host


def validate(
    path: Path, overrides: Sequence[str], consent: Consent, progress: Progress, *, quick: bool = False
) -> dict[str, Any]:
    """Grades the seed exactly as `start` would, in a folder that is thrown away."""
    settings, blueprint = load_settings(), load_blueprint(path, overrides)
    places = Places.of(blueprint)
    grants = _ask(blueprint, places, settings, consent, progress, keeps_results=False)
    check_grader_models(blueprint.definition)
    engine = Engine(settings.runtime)
    with tempfile.TemporaryDirectory(prefix="coral-") as scratch:
        folder = RunFolder(Path(scratch).resolve())
        folder.lock_file.touch()
        _prepare_disk(folder, settings)
        creation.fill_folder(folder, blueprint, places, grants)
        with _context(folder, engine, settings) as context:
            images = Images(context, progress)
            with (
                contextlib.closing(Gateway(context)) as gateway,
                contextlib.closing(
                    Grader(context, gateway, images.submission, images.grader, images.for_extra_sandboxes())
                ) as grader,
            ):
                seed = grade_seed(context, grader, progress)
                checks = audit(context, places, grader, seed, progress, quick=quick)
            return {**vars(seed), **context.state.withheld(context.seed), "checks": checks}


def _ask(
    blueprint: Blueprint,
    places: Places,
    settings: Settings,
    consent: Consent,
    progress: Progress,
    keeps_results: bool = True,
) -> dict[str, How]:
    if blueprint.definition.workspace.repo_path and not places.repo:
        progress.note("workspace.repo_path is not a folder, so the seed is seed/ alone.")
    for remark in _remarks(blueprint.definition):
        progress.note(remark)
    used = places if keeps_results else replace(places, run_dir=None, results=places.folder)
    return consent.decide(requests_of(blueprint.definition, blueprint.origins, settings, used), {})


def _remarks(definition: Definition) -> Iterator[str]:
    if definition.grader.loaded != definition.grader.entrypoint:
        yield f"{definition.grader.loaded} grades in place of {definition.grader.entrypoint}, with its args."
    if definition.workspace.base_dir:
        yield "workspace.base_dir has no meaning, here or in CORAL."
    islands, rules = definition.islands.count, definition.islands.migration
    if islands > 1 and rules.enabled and rules.max_per_cycle < 2 and not definition.agents.total % islands:
        yield "Nobody will migrate: even islands swap, which takes an islands.migration.max_per_cycle of 2."
    if definition.run.ui:
        yield "run.ui is set, but this version has no dashboard. Watch with `coral status` and `coral logs`."


def _prepare_disk(folder: RunFolder, settings: Settings) -> None:
    if (free := disk.free_space(folder.path)) < settings.min_free_disk:
        raise CoralError(
            f"The disk that holds {folder.path} has {format_size(free)} free, and a run needs "
            f"{format_size(settings.min_free_disk)} (the setting min_free_disk). Free some space."
        )
    # Sandboxes may run as another user, and must read what they are given. The run's own folder is 0700.
    os.umask(0o022)
    shutil.rmtree(folder.scratch, ignore_errors=True)
    folder.scratch.mkdir()


@contextlib.contextmanager
def _context(folder: RunFolder, engine: Engine, settings: Settings) -> Iterator[RunContext]:
    with contextlib.closing(Ledger(folder.ledger)) as ledger, run_log(folder.log) as log, janitor(engine):
        run = ledger.state.run()
        definition = Definition.model_validate(run.definition)
        context = RunContext(
            folder, ledger, GitStore(folder.public.store), engine, definition, settings, run.id, run.seed, log
        )
        ledger.listen(
            lambda _, envelope: log.info(envelope["type"], seq=envelope["seq"], actor=envelope["actor"])
        )
        try:
            yield context
        except Exception as error:
            if is_disk_full(error):
                raise context.disk_full() from error
            raise


def _recover(context: RunContext) -> None:
    """Clears up after a host that was killed."""
    for container in context.engine.abandoned_containers(f"{RUN_LABEL}={context.run_id}"):
        context.engine.remove_container(container["Id"])
    settle_after_kill(context, until=context.folder.lock_file.stat().st_mtime + 1)
    if started_at := context.state.run().started_at:
        seconds = round(unrecorded_seconds(context.folder, started_at, live=False), 3)
        context.ledger.append(
            events.RunStopped(reason="killed", detail="its host was killed", seconds=seconds), "host"
        )


def _reconfigure(context: RunContext, overrides: Sequence[str], consent: Consent) -> None:
    before = context.definition.model_dump()
    definition, origins = override_definition(before, overrides)
    after = definition.model_dump()
    for key in _FIXED_KEYS:
        old, new = (functools.reduce(dict.__getitem__, key.split("."), each) for each in (before, after))
        if old != new:
            raise CoralError(f"{key} cannot change once a run has begun. Start a new run with it.")
    for _, source in extras_of(definition.agents):
        if not context.folder.extra(source).exists():
            raise CoralError(f"A run reads no host file once it has begun. Start a new run with {source}.")
    check_team(definition, origins)
    grants = consent.decide(requests_of(definition, origins, context.settings, None), context.state.grants())
    check_environment(definition)
    with context.ledger.transaction():
        for request, how in grants.items():
            context.ledger.append(events.Granted(request=request, how=how), creation.operator())
        if after != before:
            context.ledger.append(events.RunConfigured(definition=after), creation.operator())
    context.definition = definition
