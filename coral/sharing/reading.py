"""Reads a shared folder's regular files. No link is followed, and no special file is opened."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

MAX_ENTRIES = 5000
MAX_FILE = 1024**2
MAX_TOTAL = 32 * 1024**2
_MAX_DEPTH = 20


@dataclass(frozen=True)
class SharedFile:
    path: str
    status: os.stat_result
    read: Callable[[], bytes]
    """Valid only until the next file is asked for."""


def shared_files(folder: Path) -> Iterator[SharedFile]:
    """In path order. What is past a limit is left out."""
    total = 0
    for found in itertools.islice(_walk(None, str(folder), ""), MAX_ENTRIES):
        if found and found.status.st_size <= min(MAX_FILE, MAX_TOTAL - total):
            total += found.status.st_size
            yield found


def _walk(parent: int | None, name: str, prefix: str) -> Iterator[SharedFile | None]:
    """Yields something for every entry, so that the caller's limit bounds the work."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        stack.callback(os.close, folder)
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in itertools.islice(entries, MAX_ENTRIES))
        for inner in names:
            with contextlib.suppress(OSError):
                yield from _entry(folder, inner, prefix)


def _entry(folder: int, name: str, prefix: str) -> Iterator[SharedFile | None]:
    # O_PATH pins the entry without opening it, so it cannot be swapped between the look and the read.
    pinned = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        status = os.fstat(pinned)

        def read() -> bytes:
            with contextlib.suppress(PermissionError), open(f"/proc/self/fd/{pinned}", "rb") as file:
                return file.read(status.st_size)
            return b""

        yield SharedFile(prefix + name, status, read) if stat.S_ISREG(status.st_mode) else None
    finally:
        os.close(pinned)
    if stat.S_ISDIR(status.st_mode) and prefix.count("/") < _MAX_DEPTH and name != ".git":
        yield from _walk(folder, name, f"{prefix}{name}/")


def opened_within(root: Path, path: str) -> Iterator[IO[bytes]]:
    """The file, if no link leads to it. The folder's sandbox may be swapping folders for links meanwhile."""
    with contextlib.ExitStack() as stack:
        descriptor = None
        try:
            for name in (str(root), *path.split("/")):
                if name == "..":
                    return
                descriptor = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
                stack.callback(os.close, descriptor)
            assert descriptor is not None
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                return
            file = stack.enter_context(open(f"/proc/self/fd/{descriptor}", "rb"))
        except OSError:
            return
        yield file
