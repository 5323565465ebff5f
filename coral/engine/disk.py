"""Disk limits for bind mounts, which have no quota: measure the folders, and watch the free space."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

_BLOCK = 4096
_MAX_DEPTH = 256
_UNMEASURABLE = 2**62
_MIN_REST_SECONDS = 30
_ROOM_TO_CLEAN_UP = 16 * 1024**2


def usage(folders: Sequence[Path], *, unlock: int = stat.S_IRUSR | stat.S_IXUSR) -> int:
    """Bytes used, with a block for every entry. Safe while a sandbox changes the folders.

    The owner is given the rights in `unlock` on each folder, so that nothing is hidden behind a mode.
    """
    return sum(_measure(None, str(folder), unlock, 0) for folder in folders)


def make_removable(folders: Sequence[Path]) -> None:
    usage(folders, unlock=stat.S_IRWXU)


def _measure(parent: int | None, name: str, unlock: int, depth: int) -> int:
    if depth > _MAX_DEPTH:
        return _UNMEASURABLE
    total = 0
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        # O_PATH pins the folder itself, so that it cannot be swapped for a link before the chmod.
        pinned = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        stack.callback(os.close, pinned)
        if (mode := stat.S_IMODE(os.fstat(pinned).st_mode)) & unlock != unlock:
            os.chmod(f"/proc/self/fd/{pinned}", mode | unlock)
        inner = []
        with os.scandir(f"/proc/self/fd/{pinned}") as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    status = os.stat(entry.name, dir_fd=pinned, follow_symlinks=False)
                    total += max(status.st_blocks * 512 // max(status.st_nlink, 1), _BLOCK)
                    if stat.S_ISDIR(status.st_mode):
                        inner.append(entry.name)
        total += sum(_measure(pinned, child, unlock, depth + 1) for child in inner)
    return total


def free_space(folder: Path) -> int:
    status = os.statvfs(folder)
    return status.f_bavail * status.f_frsize


@dataclass(eq=False)
class _Quota:
    folders: Sequence[Path]
    allowance: int
    on_exceeded: Callable[[], object]
    headroom: int
    due: float


class DiskWatch:
    """Measures a folder only when the disk has lost enough space for it to be over, or now and then."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._quotas: set[_Quota] = set()
        self._lock = threading.Lock()
        self._room = self._measure_room()

    @contextlib.contextmanager
    def quota(
        self, folders: Sequence[Path], used: int, limit: int, on_exceeded: Callable[[], object]
    ) -> Iterator[None]:
        allowance = used + _ROOM_TO_CLEAN_UP if used > limit else limit
        quota = _Quota(
            folders, allowance, on_exceeded, allowance - used, time.monotonic() + _MIN_REST_SECONDS
        )
        with self._lock:
            self._quotas.add(quota)
        try:
            yield
        finally:
            with self._lock:
                self._quotas.discard(quota)

    def check(self) -> None:
        room = self._measure_room()
        lost, self._room = max(self._room - room, 0), room
        with self._lock:
            quotas = list(self._quotas)
        for quota in quotas:
            quota.headroom -= lost
            started = time.monotonic()
            # Half the allowance to spare, since space that others free hides some of the loss.
            if (lost and quota.headroom < quota.allowance / 2) or started > quota.due:
                quota.headroom = quota.allowance - usage(quota.folders)
                quota.due = started + max(_MIN_REST_SECONDS, 1000 * (time.monotonic() - started))
                if quota.headroom < 0:
                    quota.on_exceeded()

    def _measure_room(self) -> int:
        status = os.statvfs(self._folder)
        return status.f_bavail * status.f_frsize + status.f_favail * _BLOCK
