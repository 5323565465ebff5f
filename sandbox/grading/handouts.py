"""The private files whose content a grader hands to the submission's process."""

from __future__ import annotations

import contextlib
import filecmp
import functools
import re
import stat

from coral.sandbox import files, paths

_MAX_COMPARED = 1024 * 1024
_MIN_WORDS, _MIN_CHARACTERS = 4, 12
_CODE = (".py", ".sh", ".c", ".cc", ".cpp", ".h", ".js", ".rs", ".go")


class Handouts:
    """Its methods open private files, so call them with the guard suspended."""

    def __init__(self) -> None:
        self.given: set[str] = set()
        self.read: set[str] = set()
        """Those that the grader has opened, and so could write out in another form."""

    @property
    def data(self) -> list[str]:
        return sorted(path for path in self.given if not path.endswith(_CODE))

    def note_read(self, path: str) -> None:
        if not path.endswith(_CODE) and "/__pycache__/" not in path:
            self.read.add(path)

    def note_files(self, root: str) -> None:
        for path, status in files.walk(root) if root != paths.WORKSPACE else ():
            if stat.S_ISREG(status.st_mode):
                twins = self._by_size.get(status.st_size, ())
                self.given.update(twin for twin in twins if filecmp.cmp(twin, path, shallow=False))
                if self.read - self.given:
                    self.note_text(_start_of(path))

    def note_text(self, text: str) -> None:
        """Quotes, brackets and spacing differ between a file and its parsed value; the words do not."""
        if unseen := self.read - self.given:
            words = _words(text)
            for path in unseen:
                own = _words(_start_of(path))
                if (own.count(" ") > _MIN_WORDS or len(own) > _MIN_CHARACTERS) and own in words:
                    self.given.add(path)

    @functools.cached_property
    def _by_size(self) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for root in (paths.PRIVATE, paths.GRADER_SOURCE):
            for path, status in files.walk(root):
                if stat.S_ISREG(status.st_mode) and status.st_size:
                    found.setdefault(status.st_size, []).append(path)
        return found


def _start_of(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read(_MAX_COMPARED)
    return ""


def _words(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+", text.replace("\\n", " ")), ""])
