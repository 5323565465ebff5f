"""The ways into a run: start a blueprint, or resume a folder."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from coral.blueprint import snapshot
from coral.blueprint.definition import Definition
from coral.blueprint.grants import Consent, How, requests_of
from coral.blueprint.loader import override_definition
from coral.blueprint.team import check_members, check_team, extras_of, harnesses_of
from coral.context import RunContext, Ties
from coral.engine.client import Engine
from coral.errors import CoralError
from coral.host.contexts import UNTIED, prepare_host, record_terms, reopened, run_context, with_active_swarm
from coral.host.host import Host
from coral.host.operator import operator
from coral.host.planning import plan_swarm, plan_task
from coral.host.readiness import check_environment
from coral.host.reserving import mark_latest, reserve_folder
from coral.host.task_host import TaskHost
from coral.ledger import events
from coral.progress import Progress
from coral.settings import load_settings

if TYPE_CHECKING:
    from coral.host.harness_host import HarnessHost
    from coral.host.swarm_host import SwarmHost

# The run's folder, its ranking or the meaning of its results was made from these.
_FIXED_KEYS = (
    *("task.name", "grader.entrypoint", "grader.setup", "grader.private", "grader.protected"),
    *("grader.holdout.private", "grader.repeats"),
    *("grader.direction", "grader.trust_submission"),
    *("workspace.repo_path", "workspace.data", "workspace.results_dir", "workspace.run_dir"),
    *("preset", "agents.binding", "agents.skills", "agents.warmstart", "islands.count", "sharing.attempts"),
)


@contextlib.contextmanager
def start(
    path: Path, overrides: Sequence[str], consent: Consent, progress: Progress, ties: Ties = UNTIED
) -> Iterator[Host]:
    """A new run of a task or a snapshot, with its agents ready. If it cannot get that far, it is removed."""
    settings = load_settings()
    plan = (plan_swarm if snapshot.is_snapshot(path) else plan_task)(
        path, overrides, settings, consent, progress
    )
    check_environment(plan.blueprint.definition)
    engine = Engine(settings.runtime)
    folder = reserve_folder(plan.blueprint, plan.run_dir, plan.results)
    with folder.locked(), contextlib.ExitStack() as unfinished, contextlib.ExitStack() as stack:
        unfinished.callback(shutil.rmtree, folder.path, ignore_errors=True)
        prepare_host(folder, settings)
        plan.fill(folder)
        context = stack.enter_context(run_context(folder, engine, settings, ties))
        host = stack.enter_context(_host_of(context, progress))
        host.prepare(consent)
        unfinished.pop_all()
        if not plan.run_dir:
            mark_latest(folder)
        yield host


@contextlib.contextmanager
def resume(
    path: Path,
    overrides: Sequence[str],
    consent: Consent,
    progress: Progress,
    restore_to: str | None = None,
    ties: Ties = UNTIED,
) -> Iterator[Host]:
    with reopened(path, ties) as context:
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
    from coral.host.swarm_host import SwarmHost

    with reopened(path) as context, SwarmHost(context, progress, standby=True) as host:
        yield host


@contextlib.contextmanager
def harness(
    path: Path, definition: Definition, grants: Mapping[str, How], progress: Progress, ties: Ties
) -> Iterator[HarnessHost]:
    """A served harness, on the operator's terms of today."""
    from coral.host.harness_host import HarnessHost

    check_environment(definition)
    with reopened(path, ties) as context:
        before = context.state.grants()
        with context.ledger.transaction():
            for request in before.keys() - grants.keys():
                context.ledger.append(events.GrantEnded(request=request), operator())
            new = {request: how for request, how in grants.items() if before.get(request) != how}
            record_terms(context, new, definition.model_dump())
        context.definition = definition
        with HarnessHost(context, progress) as host:
            host.prepare(Consent())
            yield host


def append_to(path: Path, event: events.Event, actor: str) -> None:
    """To the ledger of a run that no host has open."""
    with reopened(path) as context:
        context.ledger.append(event, actor)


def _host_of(context: RunContext, progress: Progress) -> Host:
    others = {each.name for each in harnesses_of(context.definition).values()} - {"builtin"}
    if context.ties.approval and others:
        raise CoralError(
            f"Only the built-in harness asks for approval, and agents run {', '.join(sorted(others))}."
        )
    if not context.definition.swarm:
        return TaskHost(context, progress)
    from coral.host.swarm_host import SwarmHost

    return SwarmHost(context, progress)


def _reconfigure(context: RunContext, overrides: Sequence[str], consent: Consent) -> None:
    before = Definition.model_validate(context.state.run().definition).model_dump()
    definition, origins = override_definition(before, overrides)
    after, definition = definition.model_dump(), with_active_swarm(definition, context.ledger)
    for key in _FIXED_KEYS:
        old, new = (functools.reduce(dict.__getitem__, key.split("."), each) for each in (before, after))
        if old != new:
            fix = "Use `coral regrade`" if key.startswith("grader.") else "Start a new run"
            raise CoralError(f"{key} cannot change once a run has begun. {fix} with it.")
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
    record_terms(context, grants, after if after != before else None, overrides)
    context.definition = definition
