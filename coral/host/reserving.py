"""Finds a new run a folder of its own."""

from __future__ import annotations

import contextlib
import shutil
import time
from pathlib import Path

from coral.blueprint.loader import Blueprint
from coral.errors import CoralError
from coral.runs.finding import NAME_FORMAT, slug
from coral.runs.folder import RunFolder, is_run_folder


def reserve_folder(blueprint: Blueprint, path: Path | None, results: Path) -> RunFolder:
    if path:
        _clear_if_half_made(RunFolder(path))
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            fix = "Use `coral resume`, or name" if RunFolder(path).ledger.exists() else "Name"
            raise blueprint.fault(("workspace", "run_dir"), f"{path} is not empty. {fix} a new folder.")
        path.mkdir(parents=True, exist_ok=True)
        return RunFolder(path)
    return reserve_in(results / slug(blueprint.definition.task.name))


def _clear_if_half_made(folder: RunFolder) -> None:
    """A host was killed while it filled this folder, which so holds only copies of a blueprint's files."""
    made = {*folder.of_grader, folder.agent_logs, folder.open_calls, folder.extras, folder.public.path}
    made |= {folder.lock_file, folder.scratch, folder.seed_packs, folder.origin, folder.path / "scopes"}
    drafts = ("ledger.draft", "head.")

    def is_half_made() -> bool:
        return all(entry in made or entry.name.startswith(drafts) for entry in folder.path.iterdir())

    if is_run_folder(folder.path) and is_half_made():
        with folder.locked():
            # The lock's file goes last, so that a kill just now leaves it half made still.
            entries = sorted(folder.path.iterdir(), key=lambda entry: entry == folder.lock_file)
            for entry in entries if is_half_made() else ():
                shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()


def reserve_in(parent: Path) -> RunFolder:
    if parent.is_symlink():
        raise CoralError(
            f"{parent} is a link, which could lead anywhere. Name its target in workspace.results_dir."
        )
    parent.mkdir(parents=True, exist_ok=True)
    stamp = time.strftime(NAME_FORMAT)
    folder, number = parent / stamp, 1
    while True:
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return RunFolder(folder)
        number += 1
        folder = parent / f"{stamp}-{number}"


def mark_latest(folder: RunFolder) -> None:
    draft = folder.path / "latest"
    draft.symlink_to(folder.path.name)
    draft.replace(folder.path.parent / "latest")
