"""The ways into a run: start a blueprint, resume a folder, or only grade a seed."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from coral.agents import approvals
from coral.blueprint import snapshot
from coral.blueprint.definition import Definition
from coral.blueprint.grants import Consent, How, requests_of
from coral.blueprint.loader import load_blueprint, override_definition, stored_definition
from coral.blueprint.places import Places
from coral.blueprint.swarm import Swarm
from coral.blueprint.team import check_members, check_team, extras_of, harnesses_of
from coral.context import RunContext, Ties
from coral.engine import disk
from coral.engine.client import Engine
from coral.engine.janitor import janitor
from coral.engine.spec import RUN_LABEL
from coral.errors import CoralError
from coral.faults import is_disk_full
from coral.gateway.budget import settle_after_kill
from coral.gateway.server import Gateway
from coral.host import creation
from coral.host.adoption import adopt_if_copied, check_if_touched, sealing
from coral.host.audit import audit
from coral.host.harness_host import HarnessHost
from coral.host.host import Host
from coral.host.images import Images
from coral.host.logs import run_log
from coral.host.planning import ask, plan_swarm, plan_task
from coral.host.readiness import check_environment, check_grader_models
from coral.host.swarm_host import SwarmHost
from coral.host.task_host import TaskHost, grade_seed
from coral.ledger import events
from coral.ledger.lineage import Lineage
from coral.ledger.writer import Ledger
from coral.progress import Progress
from coral.runs.folder import RunFolder
from coral.runs.status import unrecorded_seconds
from coral.settings import Settings, load_settings
from coral.store.repository import GitStore
from coral.text import format_size

_UNTIED = Ties()
# The run's folder, its ranking or the meaning of its results was made from these.
_FIXED_KEYS = (
    *("task.name", "grader.entrypoint", "grader.setup", "grader.private", "grader.protected"),
    *("grader.direction", "grader.trust_submission"),
    *("workspace.repo_path", "workspace.data", "workspace.results_dir", "workspace.run_dir"),
    *("preset", "agents.binding", "agents.skills", "agents.warmstart", "islands.count", "sharing.attempts"),
)


@contextlib.contextmanager
def start(
    path: Path, overrides: Sequence[str], consent: Consent, progress: Progress, ties: Ties = _UNTIED
) -> Iterator[Host]:
    """A new run of a task or a snapshot, with its agents ready. If it cannot get that far, it is removed."""
    settings = load_settings()
    plan = (plan_swarm if snapshot.is_snapshot(path) else plan_task)(
        path, overrides, settings, consent, progress
    )
    check_environment(plan.blueprint.definition)
    engine = Engine(settings.runtime)
    folder = creation.reserve_folder(plan.blueprint, plan.run_dir, plan.results)
    with folder.locked(), contextlib.ExitStack() as unfinished, contextlib.ExitStack() as stack:
        unfinished.callback(shutil.rmtree, folder.path, ignore_errors=True)
        _prepare_disk(folder, settings)
        plan.fill(folder)
        context = stack.enter_context(_context(folder, engine, settings, ties))
        host = stack.enter_context(_host_of(context, progress))
        host.prepare(consent)
        unfinished.pop_all()
        if not plan.run_dir:
            creation.mark_latest(folder)
        yield host


@contextlib.contextmanager
def resume(
    path: Path,
    overrides: Sequence[str],
    consent: Consent,
    progress: Progress,
    restore_to: str | None = None,
    ties: Ties = _UNTIED,
) -> Iterator[Host]:
    with _reopened(path, ties) as context:
        if context.state.harness():
            raise CoralError(f"{path} is a served harness. `coral serve` carries on with it.")
        if restore_to is not None and context.definition.swarm:
            raise CoralError("A swarm goes back by a Fork of an old Revision: see `coral approve --help`.")
        _reconfigure(context, overrides, consent)
        with _host_of(context, progress) as host:
            if restore_to is not None and isinstance(host, TaskHost):
                host.restore(restore_to)
            host.prepare(consent)
            yield host


@contextlib.contextmanager
def stand_by(path: Path, progress: Progress) -> Iterator[SwarmHost]:
    """A stopped swarm, opened for a Fork or a decision."""
    with _reopened(path) as context, SwarmHost(context, progress, standby=True) as host:
        yield host


@contextlib.contextmanager
def harness(
    path: Path, definition: Definition, grants: Mapping[str, How], progress: Progress, ties: Ties
) -> Iterator[HarnessHost]:
    """A served harness, on the operator's terms of today."""
    check_environment(definition)
    with _reopened(path, ties) as context:
        before = context.state.grants()
        with context.ledger.transaction():
            for request in before.keys() - grants.keys():
                context.ledger.append(events.GrantEnded(request=request), creation.operator())
            new = {request: how for request, how in grants.items() if before.get(request) != how}
            _record_terms(context, new, definition.model_dump())
        context.definition = definition
        with HarnessHost(context, progress) as host:
            host.prepare(Consent())
            yield host


def append_to(path: Path, event: events.Event, actor: str) -> None:
    """To the ledger of a run that no host has open."""
    with _reopened(path) as context:
        context.ledger.append(event, actor)


def _host_of(context: RunContext, progress: Progress) -> Host:
    others = {each.name for each in harnesses_of(context.definition).values()} - {"builtin"}
    if context.ties.approval and others:
        raise CoralError(
            f"Only the built-in harness asks for approval, and agents run {', '.join(sorted(others))}."
        )
    return (SwarmHost if context.definition.swarm else TaskHost)(context, progress)


@contextlib.contextmanager
def _reopened(path: Path, ties: Ties = _UNTIED) -> Iterator[RunContext]:
    settings, folder = load_settings(), RunFolder(path)
    with folder.locked():
        adopt_if_copied(folder)
        check_if_touched(folder)
        _prepare_disk(folder, settings)
        with _context(folder, Engine(settings.runtime), settings, ties) as context:
            _recover(context)
            yield context


def validate(
    path: Path, overrides: Sequence[str], consent: Consent, progress: Progress, *, quick: bool = False
) -> dict[str, Any]:
    """Grades the seed exactly as `start` would, in a folder that is thrown away."""
    settings, blueprint = load_settings(), load_blueprint(path, overrides)
    places = Places.of(blueprint)
    grants = ask(blueprint, places, settings, consent, progress, keeps_results=False)
    check_grader_models(blueprint.definition)
    engine = Engine(settings.runtime)
    with tempfile.TemporaryDirectory(prefix="coral-") as scratch:
        folder = RunFolder(Path(scratch).resolve())
        folder.lock_file.touch()
        _prepare_disk(folder, settings)
        creation.fill_folder(folder, blueprint, places, grants)
        with _context(folder, engine, settings) as context:
            with (
                contextlib.closing(Gateway(context)) as gateway,
                contextlib.closing(Images(context, progress).make_grader(gateway)) as grader,
            ):
                seed = grade_seed(context, grader, progress)
                checks = audit(context, places, grader, seed, progress, quick=quick)
            return {**vars(seed), **context.state.withheld(context.seed), "checks": checks}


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
def _context(
    folder: RunFolder, engine: Engine, settings: Settings, ties: Ties = _UNTIED
) -> Iterator[RunContext]:
    with (
        sealing(folder),
        contextlib.closing(Ledger(folder.ledger)) as ledger,
        run_log(folder.log) as log,
        janitor(engine),
    ):
        run = ledger.state.run()
        definition = _with_active_swarm(stored_definition(run.definition), ledger)
        context = RunContext(
            folder,
            ledger,
            GitStore(folder.public.store),
            engine,
            definition,
            settings,
            run.id,
            run.seed,
            log,
            ties,
        )
        ledger.listen(
            lambda _, envelope: log.info(envelope["type"], seq=envelope["seq"], actor=envelope["actor"]),
            everywhere=True,
        )
        try:
            yield context
        except Exception as error:
            if is_disk_full(error):
                raise context.disk_full() from error
            raise


def _with_active_swarm(definition: Definition, ledger: Ledger) -> Definition:
    """The run's stored definition keeps the swarm as it was deployed."""
    if not definition.swarm:
        return definition
    return definition.with_swarm(
        snapshot.validate(Swarm, Lineage(ledger.state).active().definition, "The active Revision")
    )


def _recover(context: RunContext) -> None:
    """Clears up after a host that was killed."""
    for container in context.engine.abandoned_containers(f"{RUN_LABEL}={context.run_id}"):
        context.engine.remove_container(container["Id"])
    settle_after_kill(context, until=context.folder.lock_file.stat().st_mtime + 1)
    approvals.withdraw_all(context)
    if started_at := context.state.run().started_at:
        seconds = round(unrecorded_seconds(context.folder, started_at, live=False), 3)
        context.ledger.append(
            events.RunStopped(reason="killed", detail="its host was killed", seconds=seconds), "host"
        )


def _reconfigure(context: RunContext, overrides: Sequence[str], consent: Consent) -> None:
    before = Definition.model_validate(context.state.run().definition).model_dump()
    definition, origins = override_definition(before, overrides)
    after, definition = definition.model_dump(), _with_active_swarm(definition, context.ledger)
    for key in _FIXED_KEYS:
        old, new = (functools.reduce(dict.__getitem__, key.split("."), each) for each in (before, after))
        if old != new:
            raise CoralError(f"{key} cannot change once a run has begun. Start a new run with it.")
    for _, source in extras_of(definition.agents):
        if not context.folder.extra(source).exists():
            raise CoralError(f"A run reads no host file once it has begun. Start a new run with {source}.")
    if definition.swarm:
        snapshot.check_overrides(origins, first=False)
        check_members(definition, origins.file)
    else:
        check_team(definition, origins)
    requests = requests_of(definition, origins, context.settings, None)
    grants = consent.decide(requests, context.state.grants(), "swarm" if definition.swarm else "task")
    check_environment(definition)
    _record_terms(context, grants, after if after != before else None)
    context.definition = definition


def _record_terms(context: RunContext, grants: Mapping[str, How], definition: dict[str, Any] | None) -> None:
    with context.ledger.transaction():
        for request, how in grants.items():
            context.ledger.append(events.Granted(request=request, how=how), creation.operator())
        if definition and definition != context.state.run().definition:
            context.ledger.append(events.RunConfigured(definition=definition), creation.operator())
