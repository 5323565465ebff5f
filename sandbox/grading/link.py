"""The grader's link to the commit and to the submission's container. The host relays all of it."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable

from coral.errors import Refused
from coral.sandbox import files, paths
from coral.sandbox.channel import Channel
from coral.sandbox.grading import guard, verdicts
from coral.sandbox.grading.mirror import Mirror
from coral.sandbox.grading.witness import Witness

MAX_RETURNED_BYTES = 256 * 1024 * 1024
MAX_RETURNED_FILES = 100_000
_MAX_SCANNED_FILE = 1024 * 1024
_TEMPORARY_PATHS = (
    re.compile(r"^(?:[^\s=]*=)?(/tmp/[^\n]+)\Z"),
    re.compile(r"'(/tmp/[^\n']+)'"),
    re.compile(r'"(/tmp/[^\n"]+)"'),
    re.compile(r"(?<![\w./'\"])(/tmp/[^\s'\"`,;:<>|&()\[\]\\]+)"),
)
_PRIVATE_PATHS = re.compile(rf"(?:{paths.PRIVATE}|{paths.GRADER_SOURCE})(?![\w.-])[^\s'\"`,;:<>|&()\[\]\\]*")


class Link:
    def __init__(self, channel: Channel, protected: list[str], sealed: bool) -> None:
        self.channel = channel
        self.sealed = sealed
        self.guard = guard.Guard([f"{paths.WORKSPACE}/{path}" for path in protected])
        self.mirror = Mirror()
        self.witness: Witness | None = None
        self.models: dict[str, tuple[str, str]] = {}
        """By declared name, each one's provider and its name there."""
        self.has_checkout = False
        self._has_run = False
        self._shared: set[str] = set()
        self._lock = threading.Lock()
        # Held from before a copy is asked for: two at once would each hold one side and wait for the other.
        self._crossing = threading.Lock()

    def checkout(self) -> str:
        """The commit's files, fetched on first use: many graders never look at them."""
        with self._lock:
            if not self.has_checkout:
                self.channel.ask("checkout")
                self.has_checkout = True
                self.fetch_changes([paths.WORKSPACE] * self._has_run)
        return paths.WORKSPACE

    def shared_paths(self, texts: Iterable[str]) -> list[str]:
        """What must exist on both sides for a command with these words. Refuses private paths."""
        texts = list(texts)
        named = self._own_paths(texts)
        texts += [_script_text(path) for path in named if path.endswith((".py", ".sh"))]
        for text in texts:
            refuse_if_private(text)
            with guard.suspended():
                self.guard.handouts.note_text(text)
        self._has_run = True
        return [*([paths.WORKSPACE] if self.has_checkout else []), *self._own_paths(texts)]

    def _own_paths(self, texts: list[str]) -> list[str]:
        """A command can quote the submission, which must not choose among the grader's files that way."""
        named = [
            path
            for path in _temporary_paths(texts)
            if any(paths.is_within(path, shared) for shared in self._shared)
            or not (os.path.lexists(path) or paths.is_within(path, paths.EVAL_LOGS))
            or not self.guard.is_named_by_submission(path)
        ]
        self._shared.update(path for path in named if os.path.lexists(path))
        return named

    def send_changes(self, roots: list[str]) -> None:
        if roots:
            with guard.suspended(), self._crossing, self.channel.open("put") as stream:
                for root in roots:
                    self.guard.handouts.note_files(root)
                self.mirror.send(stream, roots, removals=True)
                stream.receive()

    def fetch_changes(self, roots: list[str]) -> None:
        """Copies back folders and regular files under `roots`. The submission chose all that arrives."""
        arrived = []

        def accept(kind: int, name: str) -> bool:
            path = "/" + name
            wanted = kind in (files.FILE, files.EXECUTABLE, files.FOLDER)
            if not wanted or not any(paths.is_within(path, root) for root in roots):
                return False
            arrived.append(path)
            return not self.guard.touches_protected(path)

        if not roots:
            return
        try:
            with guard.suspended(), self._crossing, self.channel.open("get", roots=roots) as stream:
                limits = {"max_bytes": MAX_RETURNED_BYTES, "max_files": MAX_RETURNED_FILES}
                self.mirror.receive(stream, "/", accept=accept, **limits)
                self.guard.returned.update(arrived)
                for path in arrived:
                    self.show_to_witness(path)
        except (Refused, OSError) as error:
            raise verdicts.record("output_limit", f"The submission's files were refused: {error}") from error

    def show_to_witness(self, path: str) -> None:
        if self.witness and os.path.isfile(path) and os.path.getsize(path) <= _MAX_SCANNED_FILE:
            with open(path, "r+b") as file:
                data = file.read()
                if b"\0" not in data and (shown := self.witness.text(data)) != data:
                    file.seek(0)
                    file.write(shown)
                    file.truncate()


def private_path_in(texts: Iterable[str]) -> str | None:
    return next((match[0] for match in map(_PRIVATE_PATHS.search, texts) if match), None)


def refuse_if_private(text: str) -> None:
    if private := private_path_in([text]):
        verdicts.refuse_unsealed(f"sends the submission's process to read {private}")


def _temporary_paths(texts: list[str]) -> list[str]:
    found = {
        os.path.normpath(path)
        for text in texts
        for pattern in _TEMPORARY_PATHS
        for path in pattern.findall(text)
        if "/../" not in path
    }
    # Neither the whole of /tmp, nor a path that leads through a link to somewhere else.
    return sorted(path for path in found if path.startswith("/tmp/") and os.path.realpath(path) == path)


def _script_text(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with guard.suspended(), open(path, errors="replace") as file:
        return file.read(_MAX_SCANNED_FILE)


_current: Link | None = None


def connect(link: Link) -> None:
    global _current
    _current = link


def current() -> Link:
    if _current is None:
        raise RuntimeError("A grader runs only in its sandbox. Try it with `coral validate`.")
    return _current
