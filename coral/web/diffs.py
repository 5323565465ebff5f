"""A patch as files of numbered lines. A page shows only so many, small files first, and marks the rest."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from coral.store.patches import CUT

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,\d+)? \+(\d{1,9})")
_KINDS = {"+": "add", "-": "del", " ": "same"}
_PAGE_BYTES = 150_000
_FILE_BYTES = 60_000
_ROW_BYTES = 50
_MAX_FILES = 80
_MAX_LINE = 2000


@dataclass
class File:
    name: str
    added: int = 0
    removed: int = 0
    rows: list[tuple[str, int | None, int | None, str]] = field(default_factory=list)
    is_cut: bool = False


class Budget:
    """Shared by the diffs of one page."""

    def __init__(self) -> None:
        self._room, self._files = _PAGE_BYTES, _MAX_FILES

    def files(self, patch: str, name: str = "") -> tuple[list[File], int]:
        """Its first files, and how many more it has. A patch with no `diff --git` line takes `name`."""
        parts = [f"{name}\n{patch}"] if name else f"\n{patch}".split("\ndiff --git ")[1:]
        shown, self._files = parts[: self._files], max(self._files - len(parts), 0)
        made = {part: self._file(part) for part in sorted(shown, key=len)}
        return [made[part] for part in shown], len(parts) - len(shown)

    def _file(self, part: str) -> File:
        title, _, rest = part.partition("\n")
        header, marker, body = f"\n{rest}".partition("\n@@ ")
        same = re.fullmatch(r"a/(.*) b/\1", title[:1000])
        renamed = re.search(r"\nrename to (.*)", header)
        name = same[1] if same else renamed[1] if renamed else title
        file = File(name[:300], body.count("\n+"), body.count("\n-"), is_cut=CUT in part[-200:])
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
