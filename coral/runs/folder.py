"""The layout of a run's folder, and the lock that gives it one host at a time."""

from __future__ import annotations

import contextlib
import copy
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from coral import durable

LEDGER = "ledger.sqlite3"


def is_run_folder(path: Path) -> bool:
    """True also of a run that was killed while being made, which may hold private files already."""
    return os.path.isfile(path / "coral.lock")


class PublicFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = path / "repo.git"
        self.data = path / "data"
        self.packages = path / "packages"
        self.attempts = path / "attempts"
        self.heads = path / "heads"
        self.eval_logs = path / "eval_logs"
        self.roles = path / "roles"
        self.pins = path / "plugins"
        self.notes = path / "notes"
        self.skills = path / "skills"

    def make(self) -> None:
        for inner in vars(self).values():
            inner.mkdir(parents=True, exist_ok=True)


class RunFolder:
    def __init__(self, path: Path, fork: str = "") -> None:
        """With a Fork's id, the agents' folders, their logs and the public folder are that Fork's."""
        self.path = path
        self.scope_path = path / "forks" / fork if fork else path
        self.ledger = path / LEDGER
        self.lock_file = path / "coral.lock"
        self.origin = path / "origin"
        self.seal = path / "ledger.seal"
        self.socket = path / "control.sock"
        self.log = path / "coral.log"
        self.console = path / "console.log"
        self.agent_logs = self.scope_path / "logs"
        self.agents = self.scope_path / "agents"
        self.plugins = self.scope_path / "plugins"
        self.plugin_state = self.scope_path / "state"
        self.private = path / "private"
        self.holdout = path / "holdout"
        self.grader_source = path / "grader"
        self.signed_head = path / "head.json"
        self.hashes = path / "hashes.json"
        self.manifest = path / "manifest.json"
        """Only a folder that was unpacked from an archive has one."""
        self.scratch = path / "tmp"
        self.open_calls = path / "calls"
        self.extras = path / "extras"
        self.seed_packs = path / "seed"
        self.public = self.scope("")
        """Holds every attempt. If agents are kept apart, each group sees a scope of its own instead."""
        self.data = self.public.data
        self.packages = self.public.packages

    @property
    def of_grader(self) -> tuple[Path, Path, Path]:
        return self.private, self.holdout, self.grader_source

    def with_grader(self, other: RunFolder) -> RunFolder:
        """The same folder, but with the other's grader."""
        view = copy.copy(self)
        view.private, view.holdout, view.grader_source = other.of_grader
        return view

    def scope(self, name: str) -> PublicFolder:
        return PublicFolder(self.path / "scopes" / name if name else self.scope_path / "public")

    def history(self, island: str) -> Path:
        return self.path / "history" / f"{island or 'main'}.git"

    def extra(self, source: str) -> Path:
        """The copy of a role file or a source of `mounts`."""
        return self.extras / f"{zlib.crc32(source.encode()):08x}"

    def trajectory(self, agent_id: str) -> Path:
        return self.agent_logs / f"{agent_id}.jsonl"

    def stamp(self) -> str | None:
        """Tells this folder from a copy of it. No archive can choose an inode or a change time."""
        with contextlib.suppress(FileNotFoundError):
            status = self.origin.lstat()
            return f"{status.st_ino}:{status.st_ctime_ns}"
        return None

    def ledger_stamp(self) -> str:
        """Changes whenever anything writes to the ledger."""
        status, journal = self.ledger.stat(), Path(f"{self.ledger}-wal")
        return f"{status.st_ino}:{status.st_ctime_ns}:{journal.stat().st_size if journal.exists() else 0}"

    def restamp(self) -> str:
        self.origin.unlink(missing_ok=True)
        self.origin.touch()
        return str(self.stamp())

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return durable.locked(
            self.lock_file,
            f"Another coral is already running {self.path}. Watch it with `coral status`, or end it "
            "with `coral stop`.",
        )

    def is_live(self) -> bool:
        return durable.is_locked(self.lock_file)

    @contextlib.contextmanager
    def socket_address(self) -> Iterator[str]:
        """A short name for the control socket, since an address holds at most 108 bytes."""
        descriptor = os.open(self.path, os.O_PATH)
        try:
            yield f"/proc/self/fd/{descriptor}/{self.socket.name}"
        finally:
            os.close(descriptor)
