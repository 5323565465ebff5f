"""Copies a run, live or not, so that the copy can be resumed."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from coral.errors import CoralError
from coral.faults import is_disk_full
from coral.ledger import schema
from coral.ledger.state import State
from coral.runs.folder import RunFolder
from coral.sandbox.files import MAX_DEPTH

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_Parts = tuple[str, ...]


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

            def skip(parts: _Parts) -> bool:
                if len(parts) == 1:
                    return parts[0] in own or parts[0].startswith(folder.ledger.name)
                is_public = parts[-3:-2] == ("public",) or parts[::3] == ("scopes", parts[-1])
                if "agents" in parts[:3] or not is_public:
                    return False
                # With no marker, a head's folder is written afresh. A later attempt must not be shown.
                stem, suffix = os.path.splitext(parts[-1])
                is_later = parts[-2] == "attempts" and not state.seq_of(stem, "seq")
                return is_later or (parts[-2] in ("heads", "plugins") and suffix == ".commit")

            with _opened(copy.path, _FOLDER) as new, _opened(folder.path, _FOLDER) as old:
                unread = _copy_folder(old, new, (), skip)
        os.sync()
        copy.path.replace(target)
    return unread


@contextlib.contextmanager
def _opened(name: Path | str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(name, flags, 0o600, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _copy_folder(source: int, target: int, at: _Parts, skip: Callable[[_Parts], bool]) -> list[str]:
    """By descriptors, since a sandbox may be swapping folders for links meanwhile."""
    unread = []
    for name in sorted(os.listdir(source), key=lambda each: each == "objects"):
        try:
            if not skip(inner := (*at, name)):
                unread += _copy_entry(source, target, inner, skip)
        except FileNotFoundError:
            pass
        except OSError as error:
            if is_disk_full(error):
                raise
            unread.append("/".join(inner))
    return unread


def _copy_entry(source: int, target: int, at: _Parts, skip: Callable[[_Parts], bool]) -> list[str]:
    unread, name = [], at[-1]
    with _opened(name, os.O_PATH | os.O_NOFOLLOW, source) as pinned:
        status, itself = os.fstat(pinned), f"/proc/self/fd/{pinned}"
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(name, dir_fd=target)
            with _opened(name, _FOLDER, target) as new, _opened(itself, os.O_RDONLY) as old:
                unread = _copy_folder(old, new, at, skip) if len(at) < MAX_DEPTH else ["/".join(at)]
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink("", dir_fd=pinned), name, dir_fd=target)
        elif stat.S_ISREG(status.st_mode):
            with _opened(itself, os.O_RDONLY) as old, _opened(name, _NEW, target) as new:
                _copy_file(old, new, status.st_size)
        else:
            return []
    if os.getuid() == 0:
        os.chown(name, status.st_uid, status.st_gid, dir_fd=target, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(name, status.st_mode & 0o777, dir_fd=target)
        os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=target)
    return unread


def _copy_file(old: int, new: int, size: int) -> None:
    """Holes stay holes. They cost a sandbox none of its disk, and written out they could fill this one."""
    written = 0
    try:
        while written < size and (start := os.lseek(old, written, os.SEEK_DATA)) < size:
            length = min(os.lseek(old, start, os.SEEK_HOLE), size) - start
            written = os.lseek(new, start, os.SEEK_SET) + os.sendfile(new, old, start, length)
    except OSError as error:
        if error.errno != errno.ENXIO:  # There is no more data.
            raise
    if written < size:
        os.ftruncate(new, size)
