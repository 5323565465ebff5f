"""A run's Git stores: its own, and each Fork's."""

from __future__ import annotations

from pathlib import Path

from coral.errors import Refused
from coral.runs.folder import RunFolder
from coral.store.git import repositories_in
from coral.store.repository import GitStore
from coral.text import one_line

# Where Git writes without a quarantine: a pack that is copied to a Fork or an island, and a checkpoint.
_GITS_DRAFTS = (
    "forks/*/public/repo.git/objects/pack/tmp_*",
    "scopes/*/repo.git/objects/pack/tmp_*",
    "history/*.git/objects/*/tmp_*",
    "history/*.git/refs/heads/*.lock",
    "history/*.git/fast_import_crash_*",
)


def store_of(folder: RunFolder, scope: str = "") -> GitStore:
    return GitStore(RunFolder(folder.path, scope).public.store)


def damage_in(folder: RunFolder) -> list[str]:
    paths = (folder.public.store, *_of_forks(folder))
    return [f"the Git store: {found}" for path in paths if (found := GitStore(path).damage())]


def all_stores(folder: RunFolder) -> GitStore:
    """For reading: the run's own, with the objects of its Forks and of its notes' history."""
    others = [*_of_forks(folder), *repositories_in(folder.path, "history/*.git")]
    return GitStore(folder.public.store, lenders=[GitStore(path) for path in others])


def locate(folder: RunFolder, prefix: str) -> tuple[GitStore, str]:
    forks = sorted(_of_forks(folder), key=lambda path: -path.stat().st_mtime)
    for store in map(GitStore, (folder.public.store, *forks)):
        if commit := store.find_commit(prefix.strip().lower()):
            return store, commit
    raise Refused(f"No one commit's hash starts with '{one_line(prefix)}'. Give 4 or more of its digits.")


def sweep_stores(folder: RunFolder) -> None:
    """Removes what Git was writing when the disk filled or the machine went down."""
    for pattern in _GITS_DRAFTS:
        for draft in folder.path.glob(pattern):
            draft.unlink(missing_ok=True)


def _of_forks(folder: RunFolder) -> list[Path]:
    return repositories_in(folder.path, "forks/*/public/repo.git")
