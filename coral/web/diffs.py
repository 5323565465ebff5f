"""A patch as files of numbered lines. A page shows only so many, and marks or names the rest."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

from coral.store.patches import CUT

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,\d+)? \+(\d{1,9})")
_KINDS = {"+": "add", "-": "del", " ": "same"}
_PAGE_BYTES = 150_000
_FILE_BYTES = 60_000
_ROW_BYTES = 50
_MAX_FILES = 80
_MAX_NAMES = 300
_LEAST_NAMES = 5
_MAX_NAME = 300
_MAX_LINE = 2000
_ESCAPE = re.compile(rb'\\([0-3][0-7]{2}|x[0-9a-f]{2}|[abfnrtv"\\])')


@dataclass
class File:
    name: str
    added: int = 0
    removed: int = 0
    rows: list[tuple[str, int | None, int | None, str]] = field(default_factory=list)
    is_cut: bool = False

    @property
    def path(self) -> str | None:
        """For `unquoted`. None if the name is not whole."""
        if len(self.name) >= _MAX_NAME:
            return None
        return f'"{self.name}"' if "\\" in self.name else self.name


def unquoted(path: str) -> str:
    """A path in double quotes has escapes, as in a patch."""
    if not path.startswith('"') or not path.endswith('"'):
        return path
    return os.fsdecode(
        _ESCAPE.sub(lambda match: match[0].decode("unicode_escape").encode("latin-1"), path[1:-1].encode())
    )


class Budget:
    """Shared by the diffs of one page."""

    def __init__(self) -> None:
        self._room, self._names = _PAGE_BYTES, _MAX_NAMES
        self._files = {"changed": _MAX_FILES, "new": _MAX_FILES}

    def files(self, patch: str, name: str = "") -> tuple[list[File], list[File], int]:
        """Those shown, those named, and how many more. A patch with no `diff --git` line takes `name`."""
        parts = [f"{name}\n{patch}"] if name else f"\n{patch}".split("\ndiff --git ")[1:]
        shown: list[str] = []
        omitted: list[str] = []
        # New files come last and are counted apart, so that filler cannot push a change off the page.
        for part in sorted(parts, key=_group):
            self._files[_group(part)] -= 1
            (shown if self._files[_group(part)] >= 0 else omitted).append(part)
        made = {part: self._file(part) for part in sorted(shown, key=lambda part: (_group(part), len(part)))}
        named = [File(_name(part)) for part in omitted[: max(self._names, _LEAST_NAMES)]]
        self._names -= len(named)
        return [made[part] for part in shown], named, len(omitted) - len(named)

    def _file(self, part: str) -> File:
        rest = part.partition("\n")[2]
        header, marker, body = f"\n{rest}".partition("\n@@ ")
        file = File(_name(part), body.count("\n+"), body.count("\n-"), is_cut=CUT in part[-200:])
        facts = (
            line for line in header.split("\n") if line and not line.startswith(("index ", "--- ", "+++ "))
        )
        file.rows += [("note", None, None, line[:200]) for line in facts]
        floor, old, new = max(self._room - _FILE_BYTES, 0), 0, 0
        for line in (marker + body).strip("\n").split("\n", _FILE_BYTES // _ROW_BYTES) if body else ():
            shown = line[:_MAX_LINE]
            size = _ROW_BYTES + len(ascii(shown)) + 4 * sum(map(shown.count, "<>&\"'"))
            file.is_cut |= self._room - size < floor or len(line) > _MAX_LINE
            if self._room - size < floor:
                break
            self._room -= size
            if hunk := _HUNK.match(line):
                old, new = int(hunk[1]) - 1, int(hunk[2]) - 1
            kind = _KINDS.get(line[:1], "note")
            has_old, has_new = kind in ("del", "same"), kind in ("add", "same")
            old, new = old + has_old, new + has_new
            file.rows.append((kind, old if has_old else None, new if has_new else None, shown))
        return file


def _group(part: str) -> str:
    return "new" if part.startswith("\nnew file mode ", part.find("\n")) else "changed"


def _name(part: str) -> str:
    """With Git's escapes, but not its quotes."""
    header = part.partition("\n@@ ")[0]
    title = header.partition("\n")[0][:1000]
    same = re.fullmatch(r'("?)a/(?P<name>.*)\1 \1b/(?P=name)\1', title)
    found = same or re.search(r'\nrename to ("?)(?P<name>.*)\1', header)
    return (found["name"] if found else title)[:_MAX_NAME]
