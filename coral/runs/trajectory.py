"""What an agent did, step by step: one JSON object a line, the same for every harness."""

from __future__ import annotations

import contextlib
import io
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from coral.sandbox.wire import shorten
from coral.text import inert

MAX_BYTES = 32 * 1024**2
MAX_TEXT = 64 * 1024
_SHOWN_LINES = 12
_SHOWN_CHARACTERS = 1200
_INDENT = "\n" + " " * 18
_LABELS = {"text": "agent", "notice": "note"}
Entry = dict[str, Any]


class TrajectoryWriter:
    """A full file becomes `NAME.1`, and replaces the one before it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("ab", buffering=0)

    def write(self, turn: str, kind: str, text: str, **more: object) -> Entry:
        text = shorten(text, MAX_TEXT)
        line = json.dumps(
            entry := {"time": round(time.time(), 3), "turn": turn, "kind": kind, "text": text, **more}
        )
        if self._file.tell() + len(line) >= MAX_BYTES:
            self._file.close()
            self._path.replace(f"{self._path}.1")
            self._file = self._path.open("ab", buffering=0)
        self._file.write(line.encode() + b"\n")
        return entry

    def close(self) -> None:
        self._file.close()


def read_entries(path: Path, is_live: Callable[[], bool] = bool) -> Iterator[Entry]:
    """Oldest first. It waits for more as long as `is_live` says that there may be."""
    with contextlib.suppress(FileNotFoundError), open(f"{path}.1", "rb") as older:
        yield from _whole_lines(older)
    while path.exists():
        with path.open("rb") as file:
            replaced = False
            while not replaced:
                live = is_live()
                with contextlib.suppress(FileNotFoundError):
                    replaced = not os.path.samestat(path.stat(), os.fstat(file.fileno()))
                yield from _whole_lines(file)
                if not live:
                    return
                time.sleep(0.1)


def last_entries(path: Path, before: int | None, size: int) -> tuple[list[Entry], int | None]:
    """Those in about `size` bytes up to an offset, and the offset of earlier ones, if any are kept."""
    with contextlib.ExitStack() as stack:
        names = [name for name in (Path(f"{path}.1"), path) if name.is_file() and not name.is_symlink()]
        parts = [stack.enter_context(name.open("rb")) for name in names]
        lengths = [os.fstat(part.fileno()).st_size for part in parts]
        end = min(sum(lengths), before or sum(lengths))
        # An escaped character takes up to twelve bytes, and one whole step is always shown.
        start, data = max(end - size - 12 * MAX_TEXT, 0), b""
        for part, offset in zip(parts, (0, *lengths), strict=False):
            data += os.pread(part.fileno(), max(end - max(start, offset), 0), max(start - offset, 0))
    first = data.rfind(b"\n", 0, max(len(data) - size, 0)) + 1
    return list(_whole_lines(io.BytesIO(data[first:]))), start + first or None


def entries_of_turn(path: Path, turn: str) -> Iterator[Entry]:
    """Of the turn whose id starts so. No other line is parsed."""
    mark = b'"turn": ' + json.dumps(turn).encode()[:-1]
    for name in (f"{path}.1", path):
        with contextlib.suppress(FileNotFoundError), open(name, "rb") as file:
            for line in file:
                if line.find(mark, 0, 100) >= 0:
                    with contextlib.suppress(ValueError):
                        yield json.loads(line)


def _whole_lines(file: IO[bytes]) -> Iterator[Entry]:
    while (line := file.readline()).endswith(b"\n"):
        with contextlib.suppress(ValueError):  # A full disk can leave half a line.
            yield json.loads(line)
    file.seek(-len(line), os.SEEK_CUR)


def joined(entries: Iterable[Entry]) -> list[Entry]:
    """With the pieces of each partial step put together."""
    steps: list[Entry] = []
    for entry in entries:
        if (
            steps
            and steps[-1].get("partial")
            and all(steps[-1][key] == entry[key] for key in ("kind", "turn"))
        ):
            steps[-1] |= {"text": steps[-1]["text"] + entry["text"], "partial": entry.get("partial")}
        else:
            steps.append(dict(entry))
    return [step for step in steps if step["text"].strip() or step.get("failed")]


def render(entries: Iterable[Entry], *, full: bool) -> Iterator[str]:
    """Text to print as it comes. An agent's lines are indented, so they cannot pass for a step."""
    flowing, held = None, ""
    for entry in entries:
        kind, text = entry["kind"], inert(entry["text"])
        if kind != flowing:
            yield "\n" * bool(flowing)
            held = ""
        clock = time.strftime("%H:%M:%S", time.gmtime(entry["time"]))
        label = f"{clock}  {'error' if entry.get('failed') else _LABELS.get(kind, kind):<8}"
        if entry.get("partial"):
            body = text.rstrip("\n")
            yield ("" if kind == flowing else label) + (held + body).replace("\n", _INDENT)
            flowing, held = kind, text[len(body) :]
            continue
        if kind == flowing:
            yield "\n"
        flowing = None
        if kind == "prompt":
            yield f"\nTurn {entry['turn']}, {time.strftime('%Y-%m-%d', time.gmtime(entry['time']))} UTC\n"
        if text.strip() or entry.get("failed"):
            shown = text.strip() if full or kind in ("text", "end") else _abridged(text.strip())
            yield label + shown.replace("\n", _INDENT) + "\n"
    yield "\n" * bool(flowing)


def _abridged(text: str) -> str:
    start = "\n".join(text[:_SHOWN_CHARACTERS].split("\n")[:_SHOWN_LINES])
    return start if start == text else f"{start}\n[{len(text) - len(start):,} more characters: --full]"
