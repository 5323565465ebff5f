"""What an agent's harness prints, kept within a bound."""

from __future__ import annotations

from pathlib import Path

MAX_BYTES = 32 * 1024**2


class OutputLog:
    """A full log becomes `NAME.1`, and replaces the one before it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("ab", buffering=0)

    def write(self, data: bytes) -> None:
        if self._file.tell() + len(data) > MAX_BYTES:
            self._file.close()
            self._path.replace(f"{self._path}.1")
            self._file = self._path.open("ab", buffering=0)
        self._file.write(data)

    def close(self) -> None:
        self._file.close()
