"""Files that other processes see whole or not at all, and locks that end with their holder."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from coral.errors import CoralError

_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, data: bytes) -> None:
    """For a file that has one writer at a time."""
    (draft := path.with_name(f"{path.name}.new")).unlink(missing_ok=True)  # It may be a link.
    draft.write_bytes(data)
    sync(draft)
    draft.replace(path)


def write_once(path: Path, data: bytes) -> None:
    """Of several who write it at once, the first one's stands. Only its owner can read it."""
    import tempfile

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        os.link(draft.name, path)


@contextlib.contextmanager
def locked(path: Path, if_taken: str) -> Iterator[None]:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644), "a") as file:
        try:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        except BlockingIOError:
            raise CoralError(if_taken) from None
        yield


def is_locked(path: Path) -> bool:
    """Asks without taking the lock, which could turn its next holder away."""
    with contextlib.suppress(FileNotFoundError), path.open() as file:
        kind: int = struct.unpack_from("h", fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))[0]
        return kind != fcntl.F_UNLCK
    return False
