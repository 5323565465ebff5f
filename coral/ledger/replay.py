"""Checks a ledger: the chain, and that replaying it gives the stored tables."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from coral.errors import CoralError
from coral.ledger import schema
from coral.ledger.chain import canonical, scope_of, with_identity
from coral.ledger.reducer import Inconsistent
from coral.ledger.state import State
from coral.ledger.storing import event_of, store

_COMMIT_KEYS = {"seed", "commit", "commitHash", "discardedCommit", "importedHead"}


@dataclass
class Replay:
    events: int = 0
    head: str | None = None
    commits: dict[str, set[str]] = field(default_factory=dict)
    """By scope."""
    faults: list[str] = field(default_factory=list)


def replay(path: Path) -> Replay:
    with contextlib.closing(schema.connect(path, "ro")) as stored, contextlib.closing(_empty()) as fresh:
        stored.execute("BEGIN")  # One snapshot, even of a live run.
        result = _follow(stored, fresh)
        for table in () if result.faults else schema.DERIVED_TABLES:
            width = len(fresh.execute(f"SELECT * FROM {table}").description)
            query = f"SELECT * FROM {table} ORDER BY {'1, 2, 3' if width > 2 else '1, 2'}"
            for kept, replayed in zip_longest(stored.execute(query), fresh.execute(query)):
                if kept != replayed:
                    key = ", ".join(map(str, filter(None, (kept or replayed)[:2])))
                    result.faults.append(f"table {table}: the row ({key}) is not what the events give")
                    break
    return result


def chain_faults(path: Path) -> list[str]:
    with contextlib.closing(schema.connect(path, "ro")) as stored:
        return _follow(stored, None).faults


def state_at(path: Path, seq: int) -> State:
    with contextlib.closing(schema.connect(path, "ro")) as stored:
        if faults := _follow(stored, fresh := _empty(), seq).faults:
            raise CoralError(f"The run does not verify: {faults[0]}.")
    return State(fresh)


def _empty() -> sqlite3.Connection:
    # An empty name gives a temporary database, which spills to disk only when it is large.
    database = sqlite3.connect("")
    database.executescript(schema.SCHEMA)
    return database


def _follow(stored: sqlite3.Connection, fresh: sqlite3.Connection | None, last: int = schema.NEVER) -> Replay:
    result = Replay()
    for row in stored.execute("SELECT seq, type, envelope FROM events WHERE seq <= ? ORDER BY seq", (last,)):
        try:
            _apply(result, fresh, *row)
        except (Inconsistent, ValueError, LookupError, TypeError, AttributeError, sqlite3.Error) as error:
            problem = error if isinstance(error, Inconsistent) else f"it cannot be replayed ({error})"
            result.faults.append(f"event {result.events + 1}: {problem}")
            break
    return result


def _apply(result: Replay, database: sqlite3.Connection | None, seq: int, event_type: str, line: str) -> None:
    envelope = json.loads(line)
    if seq != result.events + 1 or envelope["seq"] != seq:
        raise Inconsistent("it is missing or out of place")
    if canonical(with_identity(envelope)) != line or envelope["type"] != event_type:
        raise Inconsistent("its content does not match its hash")
    if envelope["previousHash"] != result.head:
        raise Inconsistent("it does not follow the event before it")
    if database:
        store(event_of(envelope), envelope, line, database)
    result.events, result.head = seq, envelope["hash"]
    if event_type != "communication.sent":  # Whose sender chose its keys.
        data = envelope["data"]
        named = [*(data[key] for key in data.keys() & _COMMIT_KEYS), *data.get("workspaceHeads", {}).values()]
        if named:
            result.commits.setdefault(scope_of(envelope), set()).update(named)
