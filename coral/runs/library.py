"""Answers `coral notes` and `coral skills`, for the operator and for agents alike."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from coral.errors import Refused
from coral.runs.folder import RunFolder
from coral.runs.report import SHORT, as_json, score_text, status_text
from coral.sharing.documents import Document, Finder, documents
from coral.sharing.history import History
from coral.sharing.reading import shared_files
from coral.text import inert, one_line, table
from coral.types import Attempt

Shelf = Literal["notes", "skills"]
_NAMES = {"notes": re.compile(r"(?is).*\.(md|txt)"), "skills": re.compile(r"[^/]+/SKILL\.md")}


@dataclass(frozen=True)
class NoteQuery:
    search: str | None = None
    recent: int | None = None
    read: str | None = None
    history: bool = False
    diff: str | None = None
    status: str | None = None
    audit: bool = False


class Library:
    """The notes and skills of some islands. With more than one, each name starts with its island's."""

    def __init__(self, folder: RunFolder, islands: Sequence[str], find: Finder) -> None:
        self._find = find
        self._publics = {f"{name}/" * (len(islands) > 1): folder.scope(name) for name in islands}
        self._histories = [History(folder.history(name), folder.scope(name).path) for name in islands]

    def documents(self, shelf: Shelf, names: Container[str] | None = None) -> list[Document]:
        return [
            document
            for label, public in self._publics.items()
            for document in documents(
                getattr(public, shelf), functools.partial(_is_wanted, shelf, label, names), label
            )
        ]

    def newest(self, shelf: Shelf, count: int, skip: int = 0, search: str = "") -> list[Document]:
        """Unless there is a search, only those that are returned are read."""
        if search:
            found = [
                d for d in self.documents(shelf) if search.casefold() in f"{d.name}\n{d.text}".casefold()
            ]
        else:
            listed = sorted(
                (-min(file.status.st_mtime, file.status.st_ctime), label + file.path)
                for label, public in self._publics.items()
                for file in shared_files(getattr(public, shelf))
                if _is_wanted(shelf, label, None, file.path)
            )
            found, skip = self.documents(shelf, {name for _, name in listed[skip : skip + count]}), 0
        return sorted(found, key=lambda each: (-each.modified, each.name))[skip : skip + count]

    def notes(self, query: NoteQuery, json: bool) -> str:
        if query.history or query.diff is not None:
            return self._history(query.diff, json)
        notes = self.documents("notes")
        numbered = list(enumerate(sorted(notes, key=lambda note: note.modified), 1))
        if query.read is not None:
            return self._read(_named(numbered, query.read), json)
        if query.recent is not None and query.recent < 1:
            raise Refused("The count must be at least 1.")
        chosen = [
            (number, note)
            for number, note in numbered
            if (not query.search or query.search.casefold() in f"{note.name}\n{note.text}".casefold())
            and (not query.status or note.field("status").lower() == query.status.lower())
        ][-(query.recent or 0) :]
        if query.audit and chosen:
            doubts = [{"name": n.name, "problem": doubt} for _, n in chosen for doubt in n.doubts(self._find)]
            lines = "\n".join(one_line(f"{each['name']}: {each['problem']}", 300) for each in doubts)
            return as_json(doubts) if json else lines or "No note makes a claim that the results contradict."
        if json:
            return as_json([{"number": number, **self._facts(note)} for number, note in chosen])
        rows = (
            (
                str(number),
                one_line(note.name, 48),
                one_line(note.field("creator"), 16),
                one_line(note.title, 60),
                ", ".join(f"{a.commit_hash[:7]} = {score_text(a)}" for a in note.cited(self._find)[:3]),
            )
            for number, note in chosen
        )
        return table(("#", "NOTE", "CREATOR", "TITLE", "TRUE SCORES"), rows) if chosen else "No notes match."

    def skills(self, read: str | None, json: bool) -> str:
        found = {skill.name.removesuffix("/SKILL.md"): skill for skill in self.documents("skills")}
        if read is not None:
            alike = {
                name: s for name, s in found.items() if read in (name.rpartition("/")[2], s.field("name"))
            }
            skill = found.get(read) or _only(alike, "skill", read)
            return as_json({"name": read, "text": skill.text}) if json else inert(skill.text).rstrip()
        listed = {name: skill.field("description") or skill.title for name, skill in found.items()}
        if json:
            return as_json([{"name": name, "description": text} for name, text in listed.items()])
        rows = ((one_line(name, 48), one_line(text, 120)) for name, text in listed.items())
        return table(("SKILL", "DESCRIPTION"), rows) if listed else "There are no skills yet."

    def _facts(self, note: Document) -> dict[str, Any]:
        facts = {
            "name": note.name,
            "title": note.title,
            "modified": note.modified,
            "front_matter": note.front,
        }
        return {**facts, "attempts": note.cited(self._find)}

    def _read(self, note: Document, json: bool) -> str:
        if json:
            return as_json({**self._facts(note), "text": note.text})
        # Above the text, where the note cannot put words of its own.
        facts = [f"Note {one_line(note.name, 200)}", *map(_citation, note.cited(self._find))]
        facts += [f"  Doubtful: {one_line(doubt, 200)}" for doubt in note.doubts(self._find)]
        return "\n".join([*facts, "", inert(note.text).rstrip()])

    def _history(self, prefix: str | None, json: bool) -> str:
        if prefix is not None:
            for history in self._histories:
                if (diff := history.diff(prefix.lower())) is not None:
                    return as_json({"diff": diff}) if json else inert(diff).rstrip()
            raise Refused(f"No checkpoint's hash starts with {prefix}. `coral notes --history` lists them.")
        entries = sorted((e for h in self._histories for e in h.log()), key=lambda entry: -int(entry["time"]))
        if json:
            return as_json(entries)
        rows = (
            (
                e["hash"][:SHORT],
                time.strftime("%F %T", time.gmtime(int(e["time"]))),
                one_line(e["agent_id"]),
                one_line(e["title"]),
            )
            for e in entries
        )
        return (
            table(("CHECKPOINT", "TIME (UTC)", "AT AN EVAL BY", "TITLE"), rows)
            if entries
            else "No checkpoint yet."
        )


def _is_wanted(shelf: Shelf, label: str, names: Container[str] | None, path: str) -> bool:
    return bool(_NAMES[shelf].fullmatch(path)) and (names is None or label + path in names)


def _named(numbered: list[tuple[int, Document]], wanted: str) -> Document:
    by_name = (note for _, note in numbered if wanted in (note.name, note.name.rpartition(".")[0]))
    by_number = (note for number, note in numbered if wanted == str(number))
    if found := next(by_name, None) or next(by_number, None):
        return found
    ends = (f"/{wanted}", f"/{wanted}.md", f"/{wanted}.txt")
    return _only({note.name: note for _, note in numbered if note.name.endswith(ends)}, "note", wanted)


def _only(alike: dict[str, Document], kind: str, wanted: str) -> Document:
    if len(alike) > 1:
        raise Refused(f"Several {kind}s have that name: {one_line(', '.join(sorted(alike)), 300)}.")
    if not alike:
        raise Refused(f"There is no {kind} {one_line(wanted)}. `coral {kind}s` lists them.")
    return next(iter(alike.values()))


def _citation(attempt: Attempt) -> str:
    result = f"{score_text(attempt)}, {status_text(attempt)}"
    return f"  Cites {attempt.commit_hash[:SHORT]} by {attempt.agent_id}, whose true score is {result}"
