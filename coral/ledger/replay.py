"""Checks a ledger: the chain, and that replaying it gives the stored tables."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

from coral.errors import CoralError
from coral.ledger import events, outlines, schema
from coral.ledger.chain import Envelope, canonical, scope_of, with_identity
from coral.ledger.reducer import Inconsistent
from coral.ledger.state import State
from coral.ledger.storing import event_of, store

_OWN_COMMITS = {"seed", "commit", "commitHash", "discardedCommit", "importedHead"}
_OTHER_COMMITS = {
    *("parentHash", "parentCommit", "sourceCommit", "workspaceCommit", "inputWorkspaceCommit"),
    *("composerCommit", "sharedStateHash", "parentSharedStateHash"),
}
_OF_EVERY_RESULT = {"commit_hash", "score", "failure", "feedback", "self_reported", "hidden", "diagnostics"}
_UNREADABLE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    sqlite3.Error,
)


@dataclass
class Replay:
    events: int = 0
    head: str | None = None
    withheld: int = 0
    commits: dict[str | None, dict[str, int]] = field(default_factory=dict)
    """The first event to name each, by the scope whose store must hold it. Under None, any store may."""
    faults: list[str] = field(default_factory=list)
    link: str | None = None


def replay(path: Path) -> Replay:
    with contextlib.closing(schema.connect(path, "ro")) as stored, contextlib.closing(_empty()) as fresh:
        stored.execute("BEGIN")  # One snapshot, even of a live run.
        faults = _database_faults(stored, fresh)
        result = Replay(faults=faults) if faults else _follow(_rows(stored), fresh)
        for table in () if result.faults else schema.DERIVED_TABLES:
            width = len(fresh.execute(f"SELECT * FROM {table}").description)
            query = f"SELECT * FROM {table} ORDER BY {'1, 2, 3' if width > 2 else '1, 2'}"
            for kept, replayed in zip_longest(stored.execute(query), fresh.execute(query)):
                if kept != replayed:
                    key = ", ".join(map(str, filter(None, (kept or replayed)[:2])))
                    result.faults.append(f"table {table}: the row ({key}) is not what the events give")
                    break
    return result


def rebuild(lines: Iterable[str], path: Path) -> Replay:
    """Makes a ledger from an archive's events, which may be outlines."""
    with contextlib.closing(_empty(path)) as fresh:
        result = _follow(((seq, None, line) for seq, line in enumerate(lines, 1)), fresh, is_foreign=True)
        fresh.commit()
    return result


def chain_faults(path: Path) -> list[str]:
    with contextlib.closing(schema.connect(path, "ro")) as stored:
        result = _follow(_rows(stored), None)
    return result.faults or ["the words of some events were taken out"] * bool(result.withheld)


def state_at(path: Path, seq: int) -> State:
    with contextlib.closing(schema.connect(path, "ro")) as stored:
        if faults := _follow(_rows(stored, seq), fresh := _empty()).faults:
            raise CoralError(f"The run does not verify: {faults[0]}.")
    return State(fresh)


def named_commits(envelope: Envelope) -> Iterator[tuple[str | None, str]]:
    """Each with the scope whose store must hold it, or None if any may."""
    if envelope["type"] == "communication.sent":  # Its sender chose its keys.
        return
    data = envelope["data"]
    for commit in (
        *(data[key] for key in data.keys() & _OWN_COMMITS),
        *data.get("workspaceHeads", {}).values(),
    ):
        yield scope_of(envelope), commit
    record: dict[str, Any] = data.get("revision", data)
    pins = (plugin["commit"] for plugin in record.get("definition", {}).get("plugins", ()))
    others = (
        *(data[key] for key in data.keys() & _OTHER_COMMITS),
        *record.get("agentHeads", {}).values(),
        *pins,
    )
    yield from ((None, commit) for commit in others if commit)


def _empty(path: Path | str = "") -> sqlite3.Connection:
    # An empty name gives a temporary database, which spills to disk only when it is large.
    database = sqlite3.connect(path)
    database.executescript(f"PRAGMA synchronous = OFF; PRAGMA cache_size = -128000; {schema.SCHEMA}")
    return database


def _database_faults(stored: sqlite3.Connection, fresh: sqlite3.Connection) -> list[str]:
    """With every row right, a trigger could still keep a grant, and an index could hide an attempt."""
    query = "SELECT type, name, sql FROM sqlite_master"
    own = set(fresh.execute(query))
    return [
        f"the database: its {kind} {name} is not as coral makes it"
        for kind, name, sql in stored.execute(query)
        if (kind, name, sql) not in own
    ] or [f"the database: {said}" for (said,) in stored.execute("PRAGMA integrity_check(1)") if said != "ok"]


def _rows(stored: sqlite3.Connection, last: int = schema.NEVER) -> sqlite3.Cursor:
    return stored.execute("SELECT seq, type, envelope FROM events WHERE seq <= ? ORDER BY seq", (last,))


def _follow(
    rows: Iterable[tuple[int, str | None, str]], fresh: sqlite3.Connection | None, *, is_foreign: bool = False
) -> Replay:
    result = Replay()
    for row in rows:
        try:
            _apply(result, fresh, is_foreign, *row)
        except (Inconsistent, *_UNREADABLE) as error:
            problem = (
                error if isinstance(error, Inconsistent) else f"it cannot be replayed ({str(error)[:300]})"
            )
            result.faults.append(f"event {result.events + 1}: {problem}")
            break
    return result


def _apply(
    result: Replay,
    database: sqlite3.Connection | None,
    is_foreign: bool,
    seq: int,
    event_type: str | None,
    line: str,
) -> None:
    envelope = json.loads(line)
    if seq != result.events + 1 or envelope["seq"] != seq:
        raise Inconsistent("it is missing or out of place")
    expected = outlines.outline(envelope) if "withheld" in envelope else with_identity(envelope)
    if canonical(expected) != line or event_type not in (None, envelope["type"]):
        raise Inconsistent("its content does not match its hash")
    if (envelope["previousHash"], envelope.get("previousOutline")) != (result.head, result.link):
        raise Inconsistent("it does not follow the event before it")
    if (seq == 1) != (envelope["type"] == "run.created"):
        raise Inconsistent("a run is created once, by its first event")
    if database:
        event = event_of(envelope)
        if is_foreign and not _is_as_written(event, envelope):
            raise Inconsistent("it is not in the form that coral writes")
        store(event, envelope, line, database)
    result.events, result.head, result.link = seq, envelope["hash"], outlines.link_to(envelope)
    result.withheld += "withheld" in envelope
    for scope, commit in named_commits(envelope):
        result.commits.setdefault(scope, {}).setdefault(commit, seq)


def _is_as_written(event: events.Event, envelope: Envelope) -> bool:
    """What readers take for granted, beyond its types. A missing key raises."""
    data, result = envelope["data"], getattr(event, "result", event)
    texts = [envelope["id"], envelope["schema"], *envelope["causation"], envelope.get("correlation", "")]
    checks = [
        datetime.fromisoformat(envelope["recordedAt"]).tzinfo,
        # A key in another spelling would hide a commit from the check.
        event.model_dump(by_alias=True, exclude_unset=True) == data,
        not isinstance(event, events.RunStopped) or abs(event.seconds) < 1e12,
    ]
    if isinstance(result, events.Result):
        checks += [result.model_fields_set >= _OF_EVERY_RESULT, len(result.interval or (0, 0)) == 2]
    if isinstance(event, (events.RunCreated, events.RunConfigured, events.EnvironmentLocked)):
        texts += [event.definition["task"][key] for key in ("name", "description")]
    if isinstance(event, (events.RunCreated, events.RunConfigured)):
        checks.append(isinstance(event.definition["run"]["stop"]["score_threshold"], float | int | None))
    if isinstance(event, events.EnvironmentLocked):
        checks += [event.limits.keys() >= {"cpus", "memory"}, event.definition["grader"].keys()]
    return all(checks) and all(isinstance(text, str) for text in texts)
