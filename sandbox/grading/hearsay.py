"""Remembers what the submission said, so that its words are not later taken for the grader's own."""

from __future__ import annotations

import re

_MAX_BYTES = 64 * 1024 * 1024
_LONG = 24


class Hearsay:
    def __init__(self) -> None:
        self._said = bytearray(b"\n")

    def note(self, data: bytes) -> None:
        """Takes a piece of a stream, which the next piece continues."""
        if len(self._said) < _MAX_BYTES:
            self._said += data.replace(b"\r", b"")

    def note_value(self, value: object) -> None:
        if isinstance(value, (str, bytes)):
            self.note(b"\n" + (value.encode(errors="replace") if isinstance(value, str) else value) + b"\n")
        elif isinstance(value, (list, tuple, dict)):
            for item in value.items() if isinstance(value, dict) else value:
                if not isinstance(item, (int, float)):
                    self.note_value(item)

    def is_quoted_by(self, code: bytes) -> bool:
        """A short text must have been a whole line, since `x` or `1` is a part of almost anything."""
        code = code.replace(b"\r", b"").strip()
        if len(code) >= _LONG:
            return self._is_full() or code in self._said
        return bool(code) and bool(re.search(rb"(?m)^[ \t]*" + re.escape(code) + rb"[ \t]*$", self._said))

    def names(self, temporary_path: str) -> bool:
        first = temporary_path.split("/")[2].encode(errors="replace")
        return self._is_full() or bool(re.search(rb"tmp[\\/.]+" + re.escape(first) + rb"(?!\w)", self._said))

    def _is_full(self) -> bool:
        """It may then have said anything."""
        return len(self._said) >= _MAX_BYTES
