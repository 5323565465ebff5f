"""Checkpoints of an island's notes and skills, in a Git repository that no agent can reach."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from coral.errors import Refused
from coral.sandbox import files
from coral.sharing.reading import MAX_ENTRIES, MAX_TOTAL, shared_files
from coral.store.git import CONTENT, Git, GitError, make_bare_repository, require_untouched
from coral.store.repository import EMPTY_TREE, GitStore, c_quote, is_storable

_LISTED = 50
_SHELVES = ("notes", "skills")
_Listing = dict[str, tuple[int, int]]


class History:
    def __init__(self, repository: Path, public: Path) -> None:
        self.repository = repository
        self._public = public
        self._last = repository / "last"
        self._known: _Listing = {}
        self._lock = threading.Lock()

    def checkpoint(self, agent_id: str, title: str) -> str | None:
        """Returns the commit that holds them as they are now, which is a new one only if they changed."""
        with self._lock, tempfile.TemporaryFile() as changes:
            saved, parent = self._last.read_text().split() if self._last.exists() else (None, None)
            listing = self._write_changes(changes)
            digest = hashlib.sha256(ascii(listing).encode()).hexdigest()
            if digest != saved and (listing or parent):
                gone = "".join(f"D {c_quote(path)}\n" for path in self._known.keys() - listing.keys())
                removals = gone if self._known else "deleteall\n"
                parent = self._commit(parent, agent_id, title.encode(errors="replace"), removals, changes)
                draft = self._last.with_suffix(".new")
                draft.write_text(f"{digest} {parent}")
                draft.replace(self._last)
            self._known = listing
            return parent

    def restore(self, source: GitStore, checkpoints: Sequence[str]) -> None:
        """Makes the repository, and the folders as of the latest checkpoint, from someone else's store."""
        listed = "\n".join(checkpoints).encode()
        commit = source.git.run("rev-list", "-1", "--topo-order", "--stdin", feed=listed).decode().strip()
        source.check_size(EMPTY_TREE, commit, len(_SHELVES) * MAX_TOTAL)
        paths = [change.path for change in source.changes(EMPTY_TREE, commit)]
        for name in _SHELVES:
            if any(path.startswith(f"{name}/") for path in paths):
                (folder := self._public / name).mkdir(parents=True, exist_ok=True)
                source.write_files(EMPTY_TREE, f"{commit}:{name}", folder, files.no_link)
        changed = _times_of_change(source, commit)
        for path in filter(changed.__contains__, paths):
            with contextlib.suppress(FileNotFoundError):  # A link is left out.
                os.utime(self._public / path, (changed[path],) * 2)
        make_bare_repository(self.repository)
        (own := GitStore(self.repository)).link_objects(source.path / "objects")
        own.set_ref("heads/seed", commit)
        self._last.write_text(f"unknown {commit}")

    def log(self) -> list[dict[str, str]]:
        if not self._last.exists():
            return []
        lines = self._git().run("log", f"-{_LISTED}", "-z", "--format=%H %ct %cn %s").decode(errors="replace")
        entries = (line.split(" ", 3) for line in lines.split("\0") if line)
        return [dict(zip(("hash", "time", "agent_id", "title"), entry, strict=True)) for entry in entries]

    def diff(self, prefix: str) -> str | None:
        if not re.fullmatch("[0-9a-f]{4,40}", prefix):
            raise Refused("Give a checkpoint's hash. `coral notes --history` lists them.")
        if not self._last.exists():
            return None
        try:
            commit, *parent = self._git().run("rev-list", "-2", f"{prefix}^{{commit}}", "--").decode().split()
        except GitError:
            return None
        return GitStore(self.repository).diff(parent[0] if parent else None, commit)

    def _git(self) -> Git:
        require_untouched(self.repository)
        return Git(self.repository)

    def _write_changes(self, script: IO[bytes]) -> _Listing:
        """As commands of `git fast-import`. Only the first checkpoint of a host reads every file."""
        listing: _Listing = {}
        for name in _SHELVES:
            for file in shared_files(self._public / name):
                path, signature = f"{name}/{file.path}", (file.status.st_size, file.status.st_ctime_ns)
                if self._known.get(path) == signature:
                    listing[path] = signature
                elif is_storable(path):
                    listing[path], content = signature, file.read()
                    mode = 100755 if file.status.st_mode & 0o100 else 100644
                    script.write(os.fsencode(f"M {mode} inline {c_quote(path)}\ndata {len(content)}\n"))
                    script.write(content + b"\n")
        return listing

    def _commit(
        self, parent: str | None, agent_id: str, message: bytes, removals: str, changes: IO[bytes]
    ) -> str:
        if not parent:
            make_bare_repository(self.repository)
        with tempfile.TemporaryFile(dir=self.repository) as script:
            author = f"{agent_id} <{agent_id}@coral.invalid> {int(time.time())} +0000"
            script.write(f"commit refs/heads/seed\nmark :1\ncommitter {author}\n".encode())
            script.write(b"data %d\n%s\n" % (len(message), message))
            script.write(f"from {parent}\n".encode() if parent else b"")
            script.write(os.fsencode(removals))
            changes.seek(0)
            shutil.copyfileobj(changes, script)
            script.write(b"\nget-mark :1\n")
            return self._git().run("fast-import", "--quiet", "--force", feed=script).decode().strip()


def _times_of_change(source: GitStore, commit: str) -> dict[str, float]:
    """Of the files that the latest checkpoints changed."""
    options = (f"-{MAX_ENTRIES}", "-z", "--format=%ct", "--name-only", "--no-renames")
    shelves = (f"{name}/" for name in _SHELVES)
    with source.git.stream("log", *options, commit, "--", *shelves, bound=CONTENT) as output:
        fields = os.fsdecode(output.read(MAX_TOTAL)).split("\0")
    found: dict[str, float] = {}
    moment = now = time.time()
    for field in fields:
        if field.isdecimal():
            moment = min(int(field), now)
        else:
            found.setdefault(field.removeprefix("\n"), moment)
    return found
