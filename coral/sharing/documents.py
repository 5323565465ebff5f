"""Notes and skills: Markdown, perhaps with front matter, and the attempts that a note cites."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from coral import yaml_text
from coral.errors import CoralError, Refused
from coral.sharing.reading import MAX_ENTRIES, shared_files
from coral.types import Attempt

Finder = Callable[[str], Attempt]
"""Looks up an attempt that the reader may see, or raises Refused."""
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.{0,4000}?\n)---[ \t]*(\n|\Z)", re.DOTALL)
_HASH = re.compile(r"(?<![\w.])[0-9a-f]{7,40}(?!\w|\.\d)")
_MAX_CITED = _MAX_ANCESTORS = 20
_NOT_TEXT = "it is not UTF-8 text; save it as that"


@dataclass(frozen=True)
class Document:
    name: str
    text: str
    modified: float

    @cached_property
    def front(self) -> dict[str, Any]:
        match = _FRONT_MATTER.match(self.text)
        return _parsed(match[1]) if match else {}

    @property
    def _is_garbled(self) -> bool:
        """As UTF-16 is, which PowerShell writes."""
        return "\0" in self.text[:8]

    @property
    def title(self) -> str:
        if self._is_garbled:
            return f"({_NOT_TEXT})"
        return self.field("claim") or self.body.lstrip()[:500].partition("\n")[0].lstrip("# ").removeprefix(
            "- "
        )

    @property
    def body(self) -> str:
        match = _FRONT_MATTER.match(self.text)
        return self.text[match.end() if match else 0 :]

    def field(self, name: str) -> str:
        return str(self.front.get(name) or "")

    def cited(self, find: Finder) -> list[Attempt]:
        hashes = dict.fromkeys(
            match[0] for match in itertools.islice(_HASH.finditer(self.text), 5 * _MAX_CITED)
        )
        found = filter(None, (_attempt(find, prefix) for prefix in hashes))
        return list({attempt.commit_hash: attempt for attempt in found}.values())[:_MAX_CITED]

    def doubts(self, find: Finder) -> Iterator[str]:
        """Where what it claims is not borne out by the ledger."""
        evidence = self.front["evidence"] if isinstance(self.front.get("evidence"), dict) else {}
        if self._is_garbled:
            yield _NOT_TEXT
        if _FRONT_MATTER.match(self.text) and not self.front:
            yield "its front matter is not valid YAML"
        # From the text, since YAML reads a hash such as 1234e56 as a number.
        named = dict(
            re.findall(r"""\b(commit|attempt):[ \t"']*(\w+)""", self.text[:4000] if self.front else "")
        )
        for prefix in named.values():
            if not _attempt(find, prefix):
                yield f"there is no attempt {prefix}"
        claims = self.field("status").lower() in ("confirmed", "refuted") or evidence.get("verified")
        if claims and not self.cited(find):
            yield "it claims a result, and cites no attempt"
        attempt, claimed = _attempt(find, named.get("attempt", "")), evidence.get("score_delta")
        parent = _scored_ancestor(find, attempt) if attempt else None
        if attempt and parent and isinstance(claimed, (int, float)) and abs(claimed) < 1e300:
            if attempt.score is None:
                yield f"it claims a change of {claimed:g}, and that attempt has no score"
            elif parent.score is not None and not math.isclose(
                claimed, true := attempt.score - parent.score, rel_tol=0.05, abs_tol=1e-12
            ):
                yield f"it claims a change of {claimed:g}, and the true one is {true:g}"


@lru_cache(MAX_ENTRIES)
def _parsed(front_matter: str) -> dict[str, Any]:
    """Parsing is most of the time that a listing takes, and agents list the same notes again and again."""
    with contextlib.suppress(CoralError):
        found, _ = yaml_text.parse(front_matter.encode(), "A note", max_values=300)
        return found if isinstance(found, dict) else {}
    return {}


def _attempt(find: Finder, prefix: str) -> Attempt | None:
    with contextlib.suppress(Refused):
        return find(prefix)
    return None


def _scored_ancestor(find: Finder, attempt: Attempt) -> Attempt | None:
    """The nearest, since a change is measured past attempts that crashed. Failing that, the furthest."""
    ancestor = None
    for _ in range(_MAX_ANCESTORS):
        if not (parent := _attempt(find, (ancestor or attempt).parent_hash or "")):
            break
        if (ancestor := parent).score is not None:
            break
    return ancestor


def documents(folder: Path, is_wanted: Callable[[str], object], label: str = "") -> Iterator[Document]:
    for file in shared_files(folder):
        if is_wanted(file.path):
            text = io.TextIOWrapper(io.BytesIO(file.read()), "utf-8-sig", "replace").read()
            yield Document(label + file.path, text, min(max(file.status.st_mtime, 0), file.status.st_ctime))
