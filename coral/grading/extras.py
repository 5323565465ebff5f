"""Further sandboxes for a grader, from images that its task declared. Each lives as long as a stream."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from coral.context import RunContext
from coral.engine.sandbox import Sandbox, Stop
from coral.engine.spec import Spec
from coral.errors import Refused
from coral.sandbox.channel import Stream
from coral.text import one_line

MAX_AT_ONCE = 8


class ExtraSandboxes:
    def __init__(
        self, context: RunContext, specs: Mapping[str, Spec], cpuset: str, on_stop: Callable[[Stop], object]
    ) -> None:
        self._on_stop = on_stop
        self._context = context
        self._specs = {name: replace(s, limits=replace(s.limits, cpuset=cpuset)) for name, s in specs.items()}
        self._open: dict[int, Sandbox] = {}
        self._numbers = itertools.count(1)
        self._room = threading.Semaphore(MAX_AT_ONCE)

    def handle(self, stream: Stream, request: dict[str, Any]) -> None:
        """Replies with its number, and later with why it stopped."""
        name = str(request.get("name"))
        if name not in self._specs:
            raise Refused(f"grader.sandboxes declares no sandbox named {one_line(name)}.")
        if not self._room.acquire(timeout=10):  # One that was just closed may still be going.
            raise Refused(f"A grading can have {MAX_AT_ONCE} sandboxes at once. Close one first.")
        number, over = next(self._numbers), threading.Event()
        try:
            with contextlib.closing(Sandbox(self._context.engine, self._specs[name])) as sandbox:
                self._open[number] = sandbox
                stream.on_close(over.set)
                sandbox.on_stop(self._on_stop)
                sandbox.on_stop(lambda _: over.set())
                stream.send(number=number)
                over.wait()
                stream.send(stopped=sandbox.stopped.detail if sandbox.stopped else "")
        finally:
            self._open.pop(number, None)
            self._room.release()

    def get(self, number: object) -> Sandbox:
        if not isinstance(number, int) or not (sandbox := self._open.get(number)):
            raise Refused("That sandbox has stopped.")
        return sandbox
