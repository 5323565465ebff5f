"""A swarm agent's worktree around a turn: it begins at its head, and ends with nothing uncommitted."""

from __future__ import annotations

import os

from coral.sandbox import paths
from coral.sandbox.wire import BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral.sandbox.agent.worktree import Worktree
    from coral.sandbox.channel import Handlers, Stream
    from coral.sandbox.processes import Processes
    from coral.sandbox.wire import Message

_RECALLED = paths.TEMP + "/coral-last-composer"


def turn_handlers(worktree: Worktree, processes: Processes) -> Handlers:
    clean_at: str | None = None

    def begin(stream: Stream, request: Message) -> None:
        """Names the last commit of any work that a broken turn left behind."""
        nonlocal clean_at
        head, left = request["head"], None
        if clean_at != head:
            processes.end_all()
            at, uncommitted = worktree.set_aside(request["turn"])
            left = uncommitted or (at if at != head else None)
            worktree.return_to(head, left, request["turn"])
        clean_at = None
        worktree.mark_shared(head)
        stream.send(composer=_composer_in(paths.WORKSPACE), left=left)

    def end(stream: Stream, request: Message) -> None:
        nonlocal clean_at
        processes.end_all()
        with worktree.lock:
            clean_at, uncommitted = worktree.set_aside(request["turn"])
        processes.any_working.clear()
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


def _composer_in(folder: str) -> str | None:
    return next((name for name in paths.COMPOSERS if os.path.isfile(f"{folder}/{name}")), None)
