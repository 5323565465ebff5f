"""Ends a run early, wherever it is waiting."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class Halted(Exception):
    pass


class Halt:
    def __init__(self) -> None:
        self._reason = ""
        self._event = threading.Event()
        self._ways: list[Callable[[], object]] = []

    def set(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._event.set()
        for end in list(self._ways):
            with contextlib.suppress(OSError):
                end()

    def check(self, wait: float = 0) -> None:
        if self._event.wait(wait):
            raise Halted(self._reason)

    @contextlib.contextmanager
    def by(self, end: Callable[[], object]) -> Iterator[None]:
        """`end` is what makes the block return."""
        self._ways.append(end)
        try:
            if self._event.is_set():
                end()
            yield
        finally:
            self._ways.remove(end)
            self.check()
