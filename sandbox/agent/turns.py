"""A swarm agent's checkouts around a turn: each begins at its head, and ends with nothing uncommitted."""

from __future__ import annotations

import os
import time

from coral.sandbox import paths
from coral.sandbox.agent.worktree import Worktree
from coral.sandbox.wire import BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral.sandbox.channel import Handlers, Stream
    from coral.sandbox.processes import Processes
    from coral.sandbox.wire import Message

_RECALLED = paths.TEMP + "/coral-last-composer"
_UNWATCHED = ("/.git/objects", "/.git/logs", "/.git/refs/discarded")
_MAX_FINGERPRINTED = 1000
_TICK_NS = 50 * 10**6


class _Checkout:
    """The workspace, or a plugin's draft."""

    def __init__(self, worktree: Worktree) -> None:
        self.worktree = worktree
        self._clean_at: str | None = None
        self._shared = ""
        self._known: tuple[set[tuple[str, int, int]], str] | None = None

    def begin(self, head: str, turn: str) -> str | None:
        """Names any work that a broken turn left behind."""
        left = None
        if self._clean_at != head:
            at, uncommitted = self.worktree.set_aside(turn)
            left = uncommitted or (at if at != head else None)
            if at != head:
                self.worktree.return_to(head, at, turn)
        if self._shared != head:
            self.worktree.mark_shared(head)
        self._clean_at, self._shared = None, head
        return left

    def end(self, turn: str) -> tuple[str, str | None]:
        uncommitted, root = None, self.worktree.root
        if self._known and self._known[0] == _fingerprint(root):
            head = self._known[1]
        else:
            head, uncommitted = self.worktree.set_aside(turn)
            self._known = (fingerprint, head) if (fingerprint := _fingerprint(root)) else None
        self._clean_at = head
        return head, uncommitted


def turn_handlers(worktree: Worktree, processes: Processes) -> Handlers:
    """Requests name each checkout by its plugin, and the workspace by nothing."""
    checkouts = {"": _Checkout(worktree)}

    def begin(stream: Stream, request: Message) -> None:
        processes.end_all()
        for name in os.listdir(paths.PLUGIN_STATE) if os.path.isdir(paths.PLUGIN_STATE) else ():
            import shutil

            shutil.rmtree(f"{paths.PLUGIN_STATE}/{name}", ignore_errors=True)
        found = {}
        for name, head in request["heads"].items():
            if name:
                draft = checkouts.setdefault(name, _Checkout(Worktree(processes, f"{paths.DRAFTS}/{name}")))
                draft.worktree.adopt(head)
            found[name] = {"left": checkouts[name].begin(head, request["turn"])}
        stream.send(composer=_composer_in(paths.WORKSPACE), checkouts=found)

    def end(stream: Stream, request: Message) -> None:
        processes.end_all()
        found = {}
        for name, head in request["heads"].items():
            if name:
                checkouts[name].worktree.adopt(head)
            found[name] = dict(zip(("head", "left"), checkouts[name].end(request["turn"]), strict=False))
        stream.send(checkouts=found)

    def pack(stream: Stream, request: Message) -> None:
        checkouts[request["name"]].worktree.pack(
            request["commit"], lambda data: stream.send_packet(BYTES, data)
        )
        stream.send_packet(BYTES, b"")

    def recall(stream: Stream, request: Message) -> None:
        """Checks out an earlier commit elsewhere, since its composer may import its other files."""
        import shutil

        shutil.rmtree(_RECALLED, ignore_errors=True)
        os.mkdir(_RECALLED)
        checkout = ("read-tree", "--reset", "-u", request["commit"])
        worktree.git(*checkout, GIT_WORK_TREE=_RECALLED, GIT_INDEX_FILE=f"{_RECALLED}/.git-index")
        stream.send(composer=_composer_in(_RECALLED), folder=_RECALLED)

    return {"begin": begin, "end": end, "pack": pack, "recall": recall}


def _fingerprint(root: str) -> set[tuple[str, int, int]] | None:
    """Tells that a small worktree is unchanged, far sooner than Git can start."""
    found: set[tuple[str, int, int]] = set()
    waiting, now = [root], time.time_ns()
    try:
        while waiting:
            with os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    if len(found) >= _MAX_FINGERPRINTED:
                        return None
                    if entry.is_dir(follow_symlinks=False):
                        # Not its time, which each of Git's locks changes. Its entries are listed anyway.
                        found.add((entry.path, status.st_ino, status.st_mode))
                        waiting += [] if entry.path.endswith(_UNWATCHED) else [entry.path]
                        continue
                    # A file that has just changed could change again within the same tick of its clock.
                    if status.st_ctime_ns + (_TICK_NS if status.st_ctime_ns % 10**9 else 2 * 10**9) > now:
                        return None
                    found.add((entry.path, status.st_ino, status.st_ctime_ns))
    except OSError:
        return None
    return found


def _composer_in(folder: str) -> str | None:
    return next((name for name in paths.COMPOSERS if os.path.isfile(f"{folder}/{name}")), None)
