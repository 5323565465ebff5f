"""Makes a run's folder from a blueprint. From then on the run needs nothing outside its folder."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import coral
from coral.blueprint.definition import Definition
from coral.blueprint.grants import How
from coral.blueprint.loader import Blueprint
from coral.blueprint.places import Places
from coral.blueprint.snapshot import GRADER_FOLDER, Snapshot
from coral.durable import sync
from coral.engine.spec import sandbox_user
from coral.errors import CoralError
from coral.host.operator import operator
from coral.ledger import events
from coral.ledger.harness_events import HarnessOpened
from coral.ledger.writer import Ledger
from coral.runs.folder import RunFolder, is_run_folder
from coral.runs.heads import sign_head
from coral.runs.served import AGENT
from coral.sandbox import files
from coral.settings import settings_file
from coral.store.bundles import import_bundle
from coral.store.git import make_bare_repository
from coral.store.repository import EMPTY_TREE, GitStore
from coral.store.seeds import import_checkout, import_seed, import_workspace

_NEVER_COPIED = {".git", ".venv", ".env", "__pycache__"}


def fill_folder(folder: RunFolder, blueprint: Blueprint, places: Places, grants: Mapping[str, How]) -> None:
    """The ledger comes last, so a folder that has one is complete."""
    definition = blueprint.definition
    store = _lay_out(folder)
    seed = import_seed(
        store, places.repo, places.seed, lambda root: places.withheld(root, places.data.values())
    )
    _check_protected(blueprint, store, seed)
    _keep_seed(folder)
    for written, source in places.extras.items():
        _copy(source, folder.extra(written), places.withheld(source))
    for island in definition.islands.names:
        (scope := folder.scope(island)).make()
        for name, source in places.skills.items():
            _copy(source, scope.skills / name, places.withheld(source))
        for path, _ in files.walk(str(scope.skills)) if os.getuid() == 0 else ():
            os.lchown(path, *sandbox_user())
    copy_grader(folder, definition, places)
    copy_data(folder, places)
    with _first_events(folder, blueprint.file, definition, seed, grants, blueprint.origins.words):
        pass


def copy_data(folder: RunFolder, places: Places) -> None:
    for name, source in places.data.items():
        _copy(source, folder.data / name, places.withheld(source))


def copy_grader(folder: RunFolder, definition: Definition, places: Places) -> None:
    held_out = set(places.holdout.values())
    for inner in folder.of_grader:
        inner.mkdir(parents=True, exist_ok=True)
    for name, source in {**places.private, **({"eval": places.eval} if places.eval else {})}.items():
        _copy(source, folder.private / name, lambda path: path in held_out or is_run_folder(path))
    for name, source in places.holdout.items():
        _copy(source, folder.holdout / name, is_run_folder)
    if definition.grader.setup or definition.grader.entrypoint.partition(".")[0] not in ("", "coral"):
        # The task's folder, for set-up commands to install from, less what a grader gets in other ways.
        elsewhere = {
            places.file,
            places.seed,
            places.repo,
            places.results,
            *places.data.values(),
            *places.private.values(),
        }
        commands = " ".join(definition.grader.setup)
        elsewhere = {
            path
            for path in elsewhere - {places.folder}
            if path and path.name not in commands and not any(map(path.is_relative_to, places.grader_source))
        }
        _copy(
            places.folder,
            folder.grader_source,
            lambda path: path in elsewhere or path in held_out or is_run_folder(path),
            strict=False,
        )


def make_blank(folder: RunFolder, definition: Definition, seed: str, grants: Mapping[str, How]) -> None:
    """For grading commits that another run's store holds."""
    _lay_out(folder)
    with _first_events(folder, folder.path, definition, seed, grants):
        pass


def deploy(folder: RunFolder, snapshot: Snapshot, grants: Mapping[str, How]) -> None:
    """Each agent has a seed of its own, so the run's is empty."""
    from coral.swarm.proposing import bootstrap

    store = _lay_out(folder)
    seed = import_seed(store, None, None, lambda _: bool)
    _keep_seed(folder)
    roots = {agent_id: import_workspace(store, path) for agent_id, path in snapshot.seeds.items()}
    for plugin in snapshot.swarm.plugins:
        import_bundle(store, snapshot.bundles[plugin.id], plugin.commit, folder.scratch)
    if snapshot.eval:
        _copy(snapshot.eval, folder.private / GRADER_FOLDER, is_run_folder)
    with _first_events(
        folder, snapshot.blueprint.file, snapshot.blueprint.definition, seed, grants
    ) as ledger:
        bootstrap(ledger, store, snapshot.swarm, roots, operator())


def make_harness(
    folder: RunFolder, definition: Definition, root: Path | None, options: dict[str, Any]
) -> None:
    """Its seed is the root's files as they are now, less any run and the operator's settings."""
    secrets = {folder.path.parent, settings_file().parent.resolve()}

    def is_withheld(path: Path) -> bool:
        return not secrets.isdisjoint(path.parents) or any(map(is_run, path.parents))

    is_run = functools.cache(is_run_folder)
    seed = import_checkout(_lay_out(folder), root, is_withheld)
    _keep_seed(folder)
    with _first_events(folder, root or folder.path, definition, seed, {}) as ledger:
        ledger.append(HarnessOpened(root=root and _printable(root), options=options), operator())
        ledger.append(events.WorkspaceInitialized(agent_id=AGENT, commit=seed), operator())


def _printable(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def _lay_out(folder: RunFolder) -> GitStore:
    folder.path.chmod(0o700)
    for inner in (*folder.of_grader, folder.agent_logs, folder.open_calls, folder.extras):
        inner.mkdir()
    folder.public.make()
    make_bare_repository(folder.public.store)
    return GitStore(folder.public.store)


def _keep_seed(folder: RunFolder) -> None:
    shutil.copytree(folder.public.store / "objects/pack", folder.seed_packs / "pack", copy_function=os.link)


@contextlib.contextmanager
def _first_events(
    folder: RunFolder,
    source: Path,
    definition: Definition,
    seed: str,
    grants: Mapping[str, How],
    overrides: Sequence[str] = (),
) -> Iterator[Ledger]:
    created = events.RunCreated(
        run_id=uuid.uuid4().hex[:16],
        coral_version=coral.__version__,
        blueprint=_printable(source),
        definition=definition.model_dump(),
        overrides=list(overrides),
        seed=seed,
        stamp=folder.restamp(),
    )
    with Ledger.create(folder.ledger) as ledger:
        for event in (created, *(events.Granted(request=r, how=h) for r, h in grants.items())):
            ledger.append(event, operator())
        yield ledger
        sign_head(folder, created.run_id, *ledger.head)  # First, since a ledger with none is not opened.
    sync(folder.path)


def _check_protected(blueprint: Blueprint, store: GitStore, seed: str) -> None:
    """A mistyped path would leave the real evaluator open to change."""
    protected = blueprint.definition.grader.protected
    present = [change.path + "/" for change in store.changes(EMPTY_TREE, seed)] if protected else []
    for index, path in enumerate(protected):
        if not any(name.startswith(path + "/") for name in present):
            raise blueprint.fault(
                ("grader", "protected", index), f"the seed has no {path} to protect. Fix the path."
            )


def _copy(
    source: Path, target: Path, skip: Callable[[Path], bool], *, strict: bool = True, within: str = ""
) -> None:
    """Follows no link. One that leaves the folder is an error if `strict`, and else left out."""
    mode = source.lstat().st_mode
    if stat.S_ISDIR(mode):
        target.mkdir(exist_ok=not within)
        for child in source.iterdir():
            if child.name not in _NEVER_COPIED and not skip(child):
                _copy(child, target / child.name, skip, strict=strict, within=f"{within}/{child.name}")
    elif stat.S_ISREG(mode):
        shutil.copyfile(source, target)
        target.chmod(0o755 if mode & stat.S_IXUSR else 0o644)
    elif stat.S_ISLNK(mode) and files.inner_link(within[1:], os.readlink(source)):
        target.symlink_to(os.readlink(source))
    elif stat.S_ISLNK(mode) and strict:
        raise CoralError(
            f"{source} is a link that leaves its folder, and coral does not follow those. Put a copy there, "
            "or list its target in grader.private or workspace.data."
        )
