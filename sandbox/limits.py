"""A container's limits: what it has used, and which one the kernel enforced, so that the host can say."""

from __future__ import annotations

import errno
import os
import resource
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral.sandbox.channel import Channel

POLL_SECONDS = 0.25
OPEN_FILES = 65_536

# Under cgroup v2, then v1.
_COUNTERS = (
    ("memory", "memory.events", b"oom_kill"),
    ("memory", "memory/memory.oom_control", b"oom_kill"),
    ("pids", "pids.events", b"max"),
    ("pids", "pids/pids.events", b"max"),
)
_USAGE = (
    ("cpu_seconds", "cpu.stat", 1, 1e-6),
    ("cpu_seconds", "cpuacct/cpuacct.usage", 0, 1e-9),
    ("peak_memory", "memory.peak", 0, 1),
    ("peak_memory", "memory/memory.max_usage_in_bytes", 0, 1),
)


def allow_open_files() -> None:
    """Shells, systemd and Docker 29 allow 1,024 at first."""
    now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, min(OPEN_FILES, most)), most))


def usage() -> dict[str, float]:
    """This container's, since it started."""
    found = {}
    for name, path, word, unit in _USAGE:
        try:
            with open(f"/sys/fs/cgroup/{path}", "rb") as file:
                found[name] = float(file.read().split()[word]) * unit
        except OSError:
            pass
    return found


class LimitWatch:
    def __init__(self, channel: Channel, scratch: list[str]) -> None:
        self._channel = channel
        self._scratch = scratch
        self._counters = [
            (limit, os.open(f"/sys/fs/cgroup/{name}", os.O_RDONLY), key)
            for limit, name, key in _COUNTERS
            if os.path.exists(f"/sys/fs/cgroup/{name}")
        ]

    def check(self) -> None:
        """Returns only if no limit was reached. Otherwise the host ends this container."""
        if limit := self._reached():
            self._report(limit)

    def watch(self, busy: threading.Event) -> None:
        while busy.wait():
            time.sleep(POLL_SECONDS)
            self.check()

    def __enter__(self) -> None:
        """Within the block, a write that finds no room is reported as the disk limit."""

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG):
            self._report("disk")

    def _report(self, limit: str) -> None:
        self._channel.open("limit", limit=limit)
        threading.Event().wait()

    def _reached(self) -> str | None:
        for limit, descriptor, key in self._counters:
            words = os.pread(descriptor, 1024, 0).split()
            if key in words and words[words.index(key) + 1] != b"0":
                return limit
        if any(os.statvfs(folder).f_bavail == 0 for folder in self._scratch):
            return "disk"
        return None
