"""A swarm agent's worktree around a turn: it begins at its head, and ends with nothing uncommitted."""

from __future__ import annotations

import os
import time

from coral.sandbox import paths
from coral.sandbox.wire import BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral.sandbox.agent.worktree import Worktree
    from coral.sandbox.channel import Handlers, Stream
    from coral.sandbox.processes import Processes
    from coral.sandbox.wire import Message

_RECALLED = paths.TEMP + "/coral-last-composer"
_UNWATCHED = {f"{paths.WORKSPACE}/.git/{name}" for name in ("objects", "logs", "refs/discarded")}
_MAX_FINGERPRINTED = 1000
_TICK_NS = 50 * 10**6


def turn_handlers(worktree: Worktree, processes: Processes) -> Handlers:
    clean_at: str | None = None
    shared = ""
    known: tuple[set[tuple[str, int, int]], str] | None = None

    def begin(stream: Stream, request: Message) -> None:
        """Names the last commit of any work that a broken turn left behind."""
        nonlocal clean_at, shared
        head, left = request["head"], None
        if clean_at != head:
            processes.end_all()
            at, uncommitted = worktree.set_aside(request["turn"])
            left = uncommitted or (at if at != head else None)
            if at != head:
                worktree.return_to(head, at, request["turn"])
        if shared != head:
            worktree.mark_shared(shared := head)
        clean_at = None
        stream.send(composer=_composer_in(paths.WORKSPACE), left=left)

    def end(stream: Stream, request: Message) -> None:
        nonlocal clean_at, known
        processes.end_all()
        uncommitted = None
        if known and known[0] == _fingerprint():
            clean_at = known[1]
        else:
            with worktree.lock:
                clean_at, uncommitted = worktree.set_aside(request["turn"])
            known = (fingerprint, clean_at) if (fingerprint := _fingerprint()) else None
        stream.send(head=clean_at, left=uncommitted)

    def pack(stream: Stream, request: Message) -> None:
        worktree.pack(request["commit"], lambda data: stream.send_packet(BYTES, data))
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


def _fingerprint() -> set[tuple[str, int, int]] | None:
    """Tells that a small worktree is unchanged, far sooner than Git can start."""
    found: set[tuple[str, int, int]] = set()
    waiting, now = [paths.WORKSPACE], time.time_ns()
    try:
        while waiting:
            with os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    # A file that has just changed could change again within the same tick of its clock.
                    tick = _TICK_NS if status.st_ctime_ns % 10**9 else 2 * 10**9
                    if status.st_ctime_ns + tick > now or len(found) >= _MAX_FINGERPRINTED:
                        return None
                    found.add((entry.path, status.st_ino, status.st_ctime_ns))
                    if entry.is_dir(follow_symlinks=False) and entry.path not in _UNWATCHED:
                        waiting.append(entry.path)
    except OSError:
        return None
    return found


def _composer_in(folder: str) -> str | None:
    return next((name for name in paths.COMPOSERS if os.path.isfile(f"{folder}/{name}")), None)
