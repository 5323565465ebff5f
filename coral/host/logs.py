"""The host's own log: one JSON object a line, in the run's folder."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import structlog


class _Lines:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def write(self, line: str) -> None:
        # The log must not fail the code that reports a full disk, or a thread that outlives the run.
        with contextlib.suppress(OSError):
            os.write(self.descriptor, line.encode() + b"\n")

    info = warning = error = write


@contextlib.contextmanager
def run_log(path: Path) -> Iterator[Any]:
    processors: list[Any] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        structlog.processors.JSONRenderer(),
    ]
    with path.open("ab") as file:
        lines = _Lines(file.fileno())
        try:
            yield structlog.wrap_logger(lines, processors, cache_logger_on_first_use=True)
        finally:
            lines.descriptor = -1
