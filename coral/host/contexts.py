"""Opens a run's folder for its one writer, and clears up after a host that was killed."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from coral.agents import approvals
from coral.blueprint import snapshot
from coral.blueprint.definition import Definition
from coral.blueprint.grants import How
from coral.blueprint.loader import stored_definition
from coral.blueprint.swarm import Swarm
from coral.context import RunContext, Ties
from coral.engine import disk
from coral.engine.client import Engine
from coral.engine.janitor import janitor
from coral.engine.spec import RUN_LABEL
from coral.errors import CoralError
from coral.faults import is_disk_full
from coral.gateway.budget import settle_after_kill
from coral.host import corrections
from coral.host.adoption import adopt_if_copied, check_if_touched, sealed_ledger
from coral.host.logs import run_log
from coral.host.operator import operator
from coral.ledger import events
from coral.ledger.lineage import Lineage
from coral.ledger.writer import Ledger
from coral.runs.folder import RunFolder
from coral.runs.status import unrecorded_seconds
from coral.runs.stores import sweep_stores
from coral.sandbox.limits import allow_open_files
from coral.settings import Settings, load_settings
from coral.store.repository import GitStore
from coral.text import format_size

UNTIED = Ties()


@contextlib.contextmanager
def reopened(path: Path, ties: Ties = UNTIED) -> Iterator[RunContext]:
    settings, folder = load_settings(), RunFolder(path)
    with folder.locked():
        adopt_if_copied(folder)
        check_if_touched(folder)
        sweep_stores(folder)
        prepare_host(folder, settings)
        with run_context(folder, Engine(settings.runtime), settings, ties) as context:
            _recover(context)
            yield context


def prepare_host(folder: RunFolder, settings: Settings) -> None:
    if (free := disk.free_space(folder.path)) < settings.min_free_disk:
        raise CoralError(
            f"The disk that holds {folder.path} has {format_size(free)} free, and a run needs "
            f"{format_size(settings.min_free_disk)} (the setting min_free_disk). Free some space."
        )
    # Sandboxes may run as another user, and must read what they are given. The run's own folder is 0700.
    os.umask(0o022)
    allow_open_files()
    shutil.rmtree(folder.scratch, ignore_errors=True)
    folder.scratch.mkdir()


@contextlib.contextmanager
def run_context(
    folder: RunFolder, engine: Engine, settings: Settings, ties: Ties = UNTIED
) -> Iterator[RunContext]:
    with (
        sealed_ledger(folder) as ledger,
        run_log(folder.log) as log,
        contextlib.closing(engine),
        janitor(engine),
    ):
        run = ledger.state.run()
        definition = with_active_swarm(stored_definition(run.definition), ledger)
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


def with_active_swarm(definition: Definition, ledger: Ledger) -> Definition:
    """The run's stored definition keeps the swarm as it was deployed."""
    if not definition.swarm:
        return definition
    return definition.with_swarm(
        snapshot.validate(Swarm, Lineage(ledger.state).active().definition, "The active Revision")
    )


def _recover(context: RunContext) -> None:
    corrections.settle_grader(context)
    for container in context.engine.abandoned_containers(f"{RUN_LABEL}={context.run_id}"):
        context.engine.remove_container(container["Id"])
    settle_after_kill(context, until=context.folder.lock_file.stat().st_mtime + 1)
    approvals.withdraw_all(context)
    if started_at := context.state.run().started_at:
        seconds = round(unrecorded_seconds(context.folder, started_at, live=False), 3)
        context.ledger.append(
            events.RunStopped(reason="killed", detail="its host was killed", seconds=seconds), "host"
        )


def record_terms(
    context: RunContext,
    grants: Mapping[str, How],
    definition: dict[str, Any] | None,
    overrides: Sequence[str] = (),
) -> None:
    with context.ledger.transaction():
        for request, how in grants.items():
            context.ledger.append(events.Granted(request=request, how=how), operator())
        if definition and definition != context.state.run().definition:
            context.ledger.append(
                events.RunConfigured(definition=definition, overrides=list(overrides)), operator()
            )
