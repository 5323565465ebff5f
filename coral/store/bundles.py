"""Git bundles from a blueprint. One is unpacked only in a scratch repository, under bounds."""

from __future__ import annotations

import re
import shutil
import tempfile
from pathlib import Path

from coral.errors import CoralError
from coral.store.git import CONTENT, LISTING, Git, GitError, make_bare_repository
from coral.text import format_size, one_line

MAX_BYTES = 64 * 1024**2
_MAX_UNPACKED = 4 * MAX_BYTES
_MAX_REFS = 1000


def check_bundle(path: Path, commit: str) -> None:
    """Refuses one that is too large, is damaged, or lacks the commit or any of its history."""
    if path.stat().st_size > MAX_BYTES:
        raise CoralError(f"{path} is over the limit of {format_size(MAX_BYTES)} for a bundle.")
    with (
        path.open("rb") as bundle,
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile() as pack,
    ):
        if not re.fullmatch(rb"# v[23] git bundle\n", bundle.readline(100)):
            raise CoralError(f"{path} is not a Git bundle. Make it with `git bundle create`.")
        next((None for _ in range(_MAX_REFS) if not bundle.readline(4096).strip()), None)
        shutil.copyfileobj(bundle, pack)
        make_bare_repository(Path(scratch))
        git = Git(Path(scratch))
        try:
            git.run("index-pack", "--stdin", "--strict", feed=pack, bound=CONTENT)
            sizes = git.run("cat-file", "--batch-all-objects", "--batch-check=%(objectsize)", bound=LISTING)
            found = git.run("cat-file", "--batch-check=%(objecttype)", feed=f"{commit}\n".encode())
        except GitError as error:
            raise CoralError(f"{path} is damaged or incomplete: {one_line(str(error), 200)}") from error
    if sum(map(int, sizes.split())) > _MAX_UNPACKED:
        raise CoralError(f"{path} expands to more than {format_size(_MAX_UNPACKED)}.")
    if found != b"commit\n":
        raise CoralError(f"{path} does not hold the pinned commit {commit}.")
