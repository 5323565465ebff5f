"""Keeps chosen paths alike in the grader's and the submission's containers, by sending what changed."""

from __future__ import annotations

import os
import stat
import threading

from coral.sandbox import files, paths
from coral.sandbox.setup_output import copy_setup_output

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from coral.sandbox.channel import Handlers, Stream
    from coral.sandbox.limits import LimitWatch
    from coral.sandbox.wire import Message, Wire


def _signature(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_ctime_ns


class Mirror:
    """Remembers each file as it was when it last crossed, in either direction."""

    def __init__(self) -> None:
        self._crossed: dict[str, tuple[int, int, int]] = {}
        self._lock = threading.Lock()

    def receive(self, wire: Wire, root: str, **rules: Any) -> None:
        def remember(path: str, status: os.stat_result) -> None:
            self._crossed[os.path.join(root, path)] = _signature(status)

        with self._lock:
            files.receive_files(wire, root, written=remember, **rules)

    def send(self, wire: Wire, roots: list[str], *, removals: bool) -> None:
        """Sends the folders and the changed regular files under `roots`, by their paths from `/`."""
        with self._lock:
            sender = files.FileSender(wire.write)
            present = {path: status for root in roots for path, status in files.walk(root)}
            for path in sorted(self._crossed.keys() - present.keys()) if removals else ():
                if any(paths.is_within(path, root) for root in roots):
                    del self._crossed[path]
                    sender.add(files.REMOVE, path[1:])
            for root in roots:
                if os.path.isdir(os.path.dirname(root)) and root != paths.WORKSPACE:
                    sender.add(files.FOLDER, os.path.dirname(root)[1:])
            for path, status in present.items():
                if stat.S_ISDIR(status.st_mode):
                    sender.add(files.FOLDER, path[1:])
                elif stat.S_ISREG(status.st_mode) and self._crossed.get(path) != _signature(status):
                    self._crossed[path] = _signature(status)
                    sender.add_file(path[1:], path)
            sender.finish()

    def checkout_handler(
        self, limits: LimitWatch, keep_link: Callable[[str, str], bool]
    ) -> Callable[[Stream, Message], None]:
        """Takes the seed, or a commit's changes to it, from the host."""

        def handle(stream: Stream, request: Message) -> None:
            with limits:
                self.receive(stream, paths.WORKSPACE, keep_link=keep_link)
                for path in copy_setup_output() if request["seed"] else ():
                    self._crossed[path] = _signature(os.lstat(path))
            stream.send()

        return handle


def submission_handlers(limits: LimitWatch) -> Handlers:
    mirror = Mirror()

    def put(stream: Stream, request: Message) -> None:
        with limits:
            mirror.receive(stream, "/")
        stream.send()

    def get(stream: Stream, request: Message) -> None:
        (Mirror() if request.get("everything") else mirror).send(stream, request["roots"], removals=False)

    return {"checkout": mirror.checkout_handler(limits, files.any_link), "put": put, "get": get}
