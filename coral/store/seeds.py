"""Turns a blueprint's files into one commit with no history. Git never reads the blueprint's own config."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from coral.durable import sync
from coral.errors import CoralError
from coral.janitor import temporary_folder
from coral.store.foreign import Repository
from coral.store.git import LISTING, Git, GitError, make_bare_repository
from coral.store.repository import GitStore, c_quote, is_storable
from coral.text import format_size

MAX_SEED_BYTES = 1024**3
MAX_SEED_FILES = 150_000

# Left out of plain folders, beside what their .gitignore files name. A .env usually holds keys.
_IGNORED = ("__pycache__", ".venv", ".env", ".DS_Store")
_LINK = "120000"
_CHUNK = 1024**2


def import_seed(
    store: GitStore,
    repo: Path | None,
    overlay: Path | None,
    withheld: Callable[[Path], Callable[[Path], bool]],
) -> str:
    """Commits `repo` (its HEAD, if it is a repository) with `overlay` on top. Equal files give equal hashes.

    `withheld(folder)` tells which paths under either folder to leave out.
    """

    def fill(git: Git, writer: _ImportScript, scratch: Path) -> None:
        source, loose = Repository.at(repo) if repo else None, [repo, overlay]
        if repo and source and (head := source.commit()):
            (scratch / "objects/info/alternates").write_bytes(
                os.fsencode(c_quote(str(source.common / "objects")))
            )
            excluded, loose = withheld(repo), [overlay]
            for mode, blob, size, path in _committed_files(git, head, repo):
                if not excluded(repo / path):
                    writer.add_blob(path, mode, blob, size)
        for folder in filter(None, loose):
            for path in _loose_files(git, folder, withheld(folder)):
                writer.add_file(path, folder / path)

    commit = _import(store, fill)
    store.set_ref("heads/seed", commit)
    return commit


def import_checkout(store: GitStore, folder: Path | None, excluded: Callable[[Path], bool]) -> str:
    """Commits a folder's files as they are now. If it is part of a repository, those that Git would add."""

    def fill(git: Git, writer: _ImportScript, scratch: Path) -> None:
        if not folder:
            return
        tracked, options = [], []
        top = next((each for each in (folder, *folder.parents) if Repository.at(each)), None)
        if top and (repository := Repository.at(top)):
            tracked = _tracked_files(scratch, repository, top, folder)
            # A repository that tracks nothing here, such as one of dotfiles, has no say.
            if tracked or top == folder:
                rules = repository.common / "info/exclude"
                options = [f"--work-tree={top}", *[f"--exclude-from={rules}"] * rules.is_file()]
        for path in dict.fromkeys((*_loose_files(git, folder, excluded, *options), *tracked)):
            if not excluded(folder / path):
                writer.add_file(path, folder / path)

    store.set_ref("heads/seed", commit := _import(store, fill))
    return commit


def _tracked_files(scratch: Path, repository: Repository, top: Path, folder: Path) -> list[str]:
    """An index can name any path, so none is taken that leads through a link."""
    git, names = Git(scratch, GIT_INDEX_FILE=str(repository.head.with_name("index"))), []
    with contextlib.suppress(GitError):
        listing = git.run(f"--work-tree={top}", "ls-files", "-z", cwd=folder, bound=LISTING)
        names = os.fsdecode(listing).split("\0")[:-1]
    is_plain = functools.cache(lambda inner: inner.resolve() == inner)
    return [
        name
        for name in names
        if is_storable(name)
        and is_plain((path := folder / name).parent)
        and os.path.lexists(path)
        and path.name != ".env"
    ]


def workspace_files(folder: Path, within: str = "") -> Iterator[str]:
    """Those of an agent's seed, which may hold nothing but files and folders."""
    for entry in sorted(os.scandir(folder / within), key=lambda entry: entry.name):
        path = within + entry.name
        if entry.name in (".git", *_IGNORED):
            continue
        if entry.is_dir(follow_symlinks=False) and is_storable(path):
            yield from workspace_files(folder, path + "/")
        elif entry.is_file(follow_symlinks=False) or not is_storable(path):
            yield path
        else:
            raise CoralError(
                f"{entry.path} is a link or a special file. A seed holds only files and folders."
            )


def import_workspace(store: GitStore, folder: Path) -> str:
    """Makes an agent's seed a root commit. What is under bin/ becomes executable."""

    def fill(_git: Git, writer: _ImportScript, _scratch: Path) -> None:
        for path in workspace_files(folder):
            writer.add_file(path, folder / path, executable=path.startswith("bin/"))

    return _import(store, fill)


def _import(store: GitStore, fill: Callable[[Git, _ImportScript, Path], None]) -> str:
    with temporary_folder() as scratch, tempfile.TemporaryFile() as script:
        make_bare_repository(scratch)
        git = Git(scratch)
        fill(git, _ImportScript(script), scratch)
        script.write(b"\nget-mark :1\n")
        commit = git.run("fast-import", "--quiet", "--depth=0", feed=script).decode().strip()
        with git.stream(
            "pack-objects", "--revs", "--window=0", "-q", "--stdout", feed=f"{commit}\n".encode()
        ) as out:
            script.seek(0)
            script.truncate()
            shutil.copyfileobj(out, script)
        store.git.run("index-pack", "--stdin", feed=script)
    sync(store.path / "objects/pack")
    return commit


def _committed_files(git: Git, commit: str, repo: Path) -> Iterator[tuple[str, str, int, str]]:
    try:
        with git.stream("ls-tree", "-r", "-l", "-z", commit, bound=LISTING) as output:
            entries = os.fsdecode(output.read(MAX_SEED_FILES * 300)).split("\0")[:-1]
            if output.read(1):
                raise _too_large()
        for entry in entries:
            summary, _, path = entry.partition("\t")
            mode, kind, blob, size = summary.split()
            if kind == "blob":
                yield mode, blob, int(size), path
    except (GitError, ValueError) as error:
        raise CoralError(
            f"The last commit of {repo} cannot be read; is it a partial clone? {error}"
        ) from error


def _loose_files(
    git: Git, folder: Path, excluded: Callable[[Path], bool], tree: str = "--work-tree=.", *rules: str
) -> Iterator[str]:
    ignored = [f"--exclude={name}" for name in _IGNORED]
    listing = git.run(tree, "ls-files", "-z", "--others", "--exclude-standard", *rules, *ignored, cwd=folder)
    for path in os.fsdecode(listing).split("\0")[:-1]:
        if excluded(folder / path):
            continue
        if path.endswith("/"):  # Git does not look inside another repository.
            yield from (path + inner for inner in _loose_files(git, folder / path, excluded))
        else:
            yield path


class _ImportScript:
    """Input for `git fast-import`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._files = self._bytes = 0
        file.write(
            b"commit refs/heads/seed\nmark :1\ncommitter coral <coral@localhost> 0 +0000\ndata 5\nSeed\n"
        )

    def add_blob(self, path: str, mode: str, blob: str, size: int) -> None:
        self._files, self._bytes = self._files + 1, self._bytes + size
        if self._files > MAX_SEED_FILES or self._bytes > MAX_SEED_BYTES:
            raise _too_large()
        if not is_storable(path):
            raise CoralError(f"The seed has a path that Git cannot hold: {path[:200]!r}. Rename it.")
        self._file.write(os.fsencode(f"M {mode} {blob} {c_quote(path)}\n"))

    def add_file(self, path: str, source: Path, executable: bool = False) -> None:
        status = source.lstat()
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(os.fsencode(source))
            self._add_content(path, _LINK, len(target), io.BytesIO(target))
        elif stat.S_ISREG(status.st_mode):
            mode = "100755" if executable or status.st_mode & stat.S_IXUSR else "100644"
            with source.open("rb") as content:
                self._add_content(path, mode, status.st_size, content)

    def _add_content(self, path: str, mode: str, size: int, content: IO[bytes]) -> None:
        self.add_blob(path, mode, "inline", size)
        self._file.write(b"data %d\n" % size)
        while size:
            if not (chunk := content.read(min(size, _CHUNK))):
                raise CoralError(f"The seed's {path[:200]!r} changed while it was being read. Try again.")
            size -= self._file.write(chunk)
        self._file.write(b"\n")


def _too_large() -> CoralError:
    return CoralError(
        f"The seed is over the limit of {format_size(MAX_SEED_BYTES)} or {MAX_SEED_FILES:,} files. "
        "List large inputs under workspace.data, which keeps them out of Git."
    )
