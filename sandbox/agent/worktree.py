"""An agent's own clone. It borrows objects from the scope's read-only store, so it starts at once."""

from __future__ import annotations

import os
import threading

from coral.errors import Refused
from coral.sandbox import paths
from coral.sandbox.wire import STDOUT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from coral.sandbox.processes import Processes

_GIT = paths.WORKSPACE + "/.git"
_LAST_SHARED = _GIT + "/coral-shared"
_CHECKED_OUT = paths.HOME + "/.coral-checked-out"
_CONFIG = f"""\
[core]
\trepositoryformatversion = 0
\tlogAllRefUpdates = true
[remote "origin"]
\turl = {paths.STORE}
\tfetch = +refs/heads/*:refs/remotes/origin/*
"""


class Worktree:
    def __init__(self, processes: Processes) -> None:
        self.lock = threading.Lock()
        self._processes = processes

    def git(
        self,
        *arguments: str,
        feed: bytes = b"",
        write: Callable[[bytes], object] | None = None,
        allow: int = 0,
        **variables: str,
    ) -> str:
        """Runs Git, and returns its output unless `write` takes it."""
        argv = ["git", "-c", "maintenance.auto=false", "-c", "core.hooksPath=/dev/null", *arguments]
        process = self._processes.start(argv, paths.WORKSPACE, {**os.environ, **variables})
        process.feed(iter([feed]))
        output, errors = bytearray(), bytearray()
        for tag, data in process.output():
            (write or output.extend)(data) if tag == STDOUT else errors.extend(data)
        if process.popen.returncode not in (0, allow):
            raise Refused(f"git {arguments[0]} failed: {errors.decode(errors='replace').strip()}")
        return output.decode(errors="replace").strip()

    def prepare(self, head: str, branch: str) -> None:
        """Makes the clone, or mends one that a kill or the agent damaged. Its files are kept."""
        fresh = not os.path.exists(_CHECKED_OUT) and not os.path.exists(_LAST_SHARED)
        for folder in (_GIT, _GIT + "/refs/heads/" + os.path.dirname(branch)):
            for name in os.listdir(folder) if os.path.isdir(folder) else ():
                if name.endswith(".lock"):
                    os.unlink(f"{folder}/{name}")
        if not os.path.exists(_LAST_SHARED):
            setup_output = _setup_output()
            for name, text in {
                "config": _CONFIG,
                "objects/info/alternates": f"{paths.STORE}/objects\n",
                "info/exclude": "".join(["__pycache__/\n", *(f"/{_literal(p)}\n" for p in setup_output)]),
                f"refs/heads/{branch}": f"{head}\n",
                "HEAD": f"ref: refs/heads/{branch}\n",
            }.items():
                _write(f"{_GIT}/{name}", text)
            self.git("read-tree", "--reset", *(["-u"] if fresh else []), "HEAD")
            if fresh and setup_output:
                import shutil

                shutil.copytree(paths.SETUP_OUTPUT, paths.WORKSPACE, symlinks=True, dirs_exist_ok=True)
            self.mark_shared(head)
        _write(_CHECKED_OUT, "")

    def commit(self, message: str) -> str:
        """Commits every change, if there is any, and returns the head."""
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message", message, allow=1)
        return self.git("rev-parse", "HEAD")

    def pack(self, commit: str, write: Callable[[bytes], object]) -> None:
        """Packs what the store lacks. The host takes no deltas, whose size it could not bound."""
        wanted = f"{commit}\n"
        if os.path.exists(_LAST_SHARED):
            with open(_LAST_SHARED) as file:
                wanted += f"^{file.read()}\n"
        options = ("--revs", "--local", "--window=0", "--no-reuse-delta", "--quiet", "--stdout")
        self.git("pack-objects", *options, feed=wanted.encode(), write=write)

    def mark_shared(self, commit: str) -> None:
        """Remembers a commit that the store has, so that the next pack need not walk its history."""
        _write(_LAST_SHARED, commit)

    def diff(self, write: Callable[[bytes], object]) -> None:
        """What `commit` would commit, new files included, with the agent's index left alone."""
        index = _GIT + "/coral-diff-index"
        self.git("read-tree", "--reset", f"--index-output={index}", "HEAD")
        self.git("add", "--all", GIT_INDEX_FILE=index)
        self.git("diff", "--cached", write=write, GIT_INDEX_FILE=index)

    def reset(self, commit: str) -> bool:
        """Moves to a commit. Returns whether uncommitted work was stashed first."""
        dirty = bool(self.git("status", "--porcelain"))
        if dirty:
            self.git("stash", "push", "--include-untracked", "--message", f"before moving to {commit[:12]}")
        self.git("reset", "--hard", "--quiet", commit)
        return dirty


def _setup_output() -> list[str]:
    """The files that `workspace.setup` made in the checkout; a wholly new folder is named once."""
    if not os.path.exists(paths.SETUP_OUTPUT + ".list"):
        return []
    with open(paths.SETUP_OUTPUT + ".list", "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]


def _literal(path: str) -> str:
    return "".join("\\" + character if character in "\\*?[ " else character for character in path)


def _write(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".new", "wb") as file:
        file.write(os.fsencode(text))
    os.replace(path + ".new", path)
