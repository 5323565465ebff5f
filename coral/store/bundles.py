"""Git bundles. One from a blueprint is unpacked only in a scratch repository, under bounds."""

from __future__ import annotations

import contextlib
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from coral.errors import CoralError, Refused
from coral.janitor import temporary_folder
from coral.store import packs
from coral.store.git import CONTENT, Git, GitError, make_bare_repository
from coral.store.repository import EMPTY_TREE, GitStore
from coral.text import format_size, one_line

MAX_BYTES = 64 * 1024**2
_MAX_UNPACKED = 4 * MAX_BYTES
_MAX_REFS = 1000


@contextlib.contextmanager
def opened_bundle(path: Path, commit: str) -> Iterator[GitStore]:
    """Refuses one that is too large, is damaged, or lacks the commit or any of its history."""
    if path.stat().st_size > MAX_BYTES:
        raise CoralError(f"{path} is over the limit of {format_size(MAX_BYTES)} for a bundle.")
    with (
        path.open("rb") as bundle,
        temporary_folder() as scratch,
        tempfile.TemporaryFile() as pack,
    ):
        if not re.fullmatch(rb"# v[23] git bundle\n", bundle.readline(100)):
            raise CoralError(f"{path} is not a Git bundle. Make it with `git bundle create`.")
        next((None for _ in range(_MAX_REFS) if not bundle.readline(4096).strip()), None)
        shutil.copyfileobj(bundle, pack)
        make_bare_repository(scratch)
        store = GitStore(scratch)
        try:
            for count, total in enumerate(itertools.accumulate(size for _, size in packs.objects(pack)), 1):
                if total > _MAX_UNPACKED or count > packs.MAX_OBJECTS:
                    limits = f"{format_size(_MAX_UNPACKED)} or {packs.MAX_OBJECTS:,} objects"
                    raise CoralError(f"{path} expands to more than {limits}.")
            store.git.run("index-pack", "--stdin", "--strict", feed=pack, bound=CONTENT)
        except (GitError, Refused) as error:
            raise CoralError(f"{path} is damaged or incomplete: {one_line(str(error), 200)}") from error
        if store.find_commit(commit) != commit:
            raise CoralError(f"{path} does not hold the pinned commit {commit}.")
        yield store


def import_bundle(store: GitStore, path: Path, commit: str, scratch: Path) -> None:
    """Takes in the commit and its history, under the checks that an agent's commits get."""
    with opened_bundle(path, commit) as source, tempfile.TemporaryFile(dir=scratch) as pack:
        with _packed(source.git, commit) as output:
            shutil.copyfileobj(output, pack)
        store.admit(pack, commit, base=EMPTY_TREE, limit=_MAX_UNPACKED, quarantine=scratch)


def write_bundle(store: GitStore, commit: str, path: Path) -> None:
    with path.open("wb") as bundle, _packed(store.git, commit) as output:
        bundle.write(f"# v2 git bundle\n{commit} HEAD\n{commit} refs/heads/main\n\n".encode())
        shutil.copyfileobj(output, bundle)


def _packed(git: Git, commit: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    options = ("--revs", "--window=0", "--no-reuse-delta", "-q", "--stdout")
    return git.stream("pack-objects", *options, feed=f"{commit}\n".encode(), bound=CONTENT)
