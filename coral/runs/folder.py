"""The layout of a run's folder, and the lock that gives it one host at a time."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from coral.errors import CoralError

LEDGER = "ledger.sqlite3"
SHARED_FOLDERS = ("notes", "skills")

_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


def is_run_folder(path: Path) -> bool:
    """True also of a run that was killed while being made, which may hold private files already."""
    return os.path.isfile(path / "coral.lock")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ledger = path / LEDGER
        self.lock_file = path / "coral.lock"
        self.origin = path / "origin"
        self.socket = path / "control.sock"
        self.log = path / "coral.log"
        self.console = path / "console.log"
        self.agent_logs = path / "logs"
        self.agents = path / "agents"
        self.private = path / "private"
        self.grader_source = path / "grader"
        self.scratch = path / "tmp"
        self.open_calls = path / "calls"
        self.public = path / "public"
        self.store = self.public / "repo.git"
        self.data = self.public / "data"
        self.attempts = self.public / "attempts"
        self.heads = self.public / "heads"
        self.eval_logs = self.public / "eval_logs"
        self.shared = [self.public / name for name in SHARED_FOLDERS]

    def trajectory(self, agent_id: str) -> Path:
        return self.agent_logs / f"{agent_id}.jsonl"

    def stamp(self) -> str | None:
        """Tells this folder from a copy of it. No archive can choose an inode or a change time."""
        with contextlib.suppress(FileNotFoundError):
            status = self.origin.lstat()
            return f"{status.st_ino}:{status.st_ctime_ns}"
        return None

    def restamp(self) -> str:
        self.origin.unlink(missing_ok=True)
        self.origin.touch()
        return str(self.stamp())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel drops the lock when its holder dies, so there is never a stale one."""
        with open(os.open(self.lock_file, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644), "a") as file:
            try:
                fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WHOLE_FILE)
            except BlockingIOError:
                raise CoralError(
                    f"Another coral is already running {self.path}. Watch it with `coral status`, or end it "
                    "with `coral stop`."
                ) from None
            yield

    def is_live(self) -> bool:
        """Asks without taking the lock, which could turn a starting host away."""
        with contextlib.suppress(FileNotFoundError), self.lock_file.open() as file:
            return bool(
                struct.unpack_from("h", fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE))[0] != fcntl.F_UNLCK
            )
        return False

    @contextlib.contextmanager
    def socket_address(self) -> Iterator[str]:
        """A short name for the control socket, since an address holds at most 108 bytes."""
        descriptor = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{descriptor}/{self.socket.name}"
        finally:
            os.close(descriptor)
