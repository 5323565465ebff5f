"""Copies a run, live or not, so that the copy can be resumed."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from coral.errors import CoralError
from coral.faults import is_disk_full
from coral.ledger import schema
from coral.ledger.state import State
from coral.runs.folder import RunFolder
from coral.sandbox.files import MAX_DEPTH

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def back_up(folder: RunFolder, target: Path) -> list[str]:
    """Returns the paths that could not be read.

    Each thing is copied before what it names: the signed head, the ledger, the files, and Git's objects last.
    """
    target = target.resolve()
    if target.is_relative_to(folder.path) or (
        target.exists() and (not target.is_dir() or any(target.iterdir()))
    ):
        raise CoralError(f"{target} is not empty, or lies in the run. Name a new folder.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        (copy := RunFolder(Path(scratch, "run"))).path.mkdir(0o700)
        shutil.copyfile(folder.signed_head, copy.signed_head, follow_symlinks=False)
        with (
            contextlib.closing(schema.connect(folder.ledger, "ro")) as ledger,
            contextlib.closing(sqlite3.connect(copy.ledger)) as fresh,
        ):
            ledger.backup(fresh)
            state = State(fresh)
            own = {path.name for path in (folder.signed_head, folder.seal, folder.scratch, folder.origin)}

            def skip(path: Path) -> bool:
                if len(path.parts) == 1:
                    return path.name in own or path.name.startswith(folder.ledger.name)
                is_public = path.parent.parent.name == "public" or path.parts[::3] == ("scopes", path.name)
                if "agents" in path.parts[:3] or not is_public:
                    return False
                # With no marker, a head's folder is written afresh. A later attempt must not be shown.
                is_later = path.parent.name == "attempts" and not state.attempt(path.stem)
                return is_later or (path.parent.name in ("heads", "plugins") and path.suffix == ".commit")

            unread = _copy_folder(None, str(folder.path), copy.path, Path(), skip)
        os.sync()
        copy.path.replace(target)
    return unread


def _copy_folder(
    parent: int | None, name: str, target: Path, at: Path, skip: Callable[[Path], bool]
) -> list[str]:
    """By descriptors, since a sandbox may be swapping folders for links meanwhile."""
    unread, folder = [], os.open(name, _FOLDER, dir_fd=parent)
    try:
        for inner in sorted(os.listdir(folder), key=lambda each: each == "objects"):
            try:
                if not skip(at / inner):
                    unread += _copy_entry(folder, inner, target / inner, at / inner, skip)
            except FileNotFoundError:
                pass
            except OSError as error:
                if is_disk_full(error):
                    raise
                unread.append(str(at / inner))
    finally:
        os.close(folder)
    return unread


def _copy_entry(folder: int, name: str, target: Path, at: Path, skip: Callable[[Path], bool]) -> list[str]:
    unread, pinned = [], os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        status = os.fstat(pinned)
        if stat.S_ISDIR(status.st_mode):
            target.mkdir()
            unread = _copy_folder(folder, name, target, at, skip) if len(at.parts) < MAX_DEPTH else [str(at)]
        elif stat.S_ISLNK(status.st_mode):
            target.symlink_to(os.readlink("", dir_fd=pinned))
        elif stat.S_ISREG(status.st_mode):
            _copy_file(f"/proc/self/fd/{pinned}", target)
        else:
            return []
    finally:
        os.close(pinned)
    if os.getuid() == 0:
        os.lchown(target, status.st_uid, status.st_gid)
    if not stat.S_ISLNK(status.st_mode):
        target.chmod(status.st_mode & 0o777)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    return unread


def _copy_file(source: str, target: Path) -> None:
    """Holes stay holes. They cost a sandbox none of its disk, and written out they could fill this one."""
    with open(source, "rb", 0) as old, target.open("wb", 0) as new:
        size, start = os.fstat(old.fileno()).st_size, 0
        try:
            while (start := old.seek(start, os.SEEK_DATA)) < size:
                length = min(old.seek(new.seek(start), os.SEEK_HOLE), size) - start
                start += os.sendfile(new.fileno(), old.fileno(), start, length)
        except OSError as error:
            if error.errno != errno.ENXIO:  # There is no more data.
                raise
        new.truncate(size)
