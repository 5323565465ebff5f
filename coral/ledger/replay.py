"""Checks a ledger: the chain, and that replaying it gives the stored tables."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from coral.ledger import schema
from coral.ledger.chain import canonical, with_identity
from coral.ledger.events import EVENT_TYPES
from coral.ledger.reducer import Inconsistent, reduce


@dataclass
class Replay:
    events: int = 0
    head: str | None = None
    commits: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)


def replay(path: Path) -> Replay:
    result = Replay()
    # An empty name gives a temporary database, which spills to disk only when it is large.
    with (
        contextlib.closing(schema.connect(path, "ro")) as stored,
        contextlib.closing(sqlite3.connect("")) as fresh,
    ):
        fresh.executescript(schema.SCHEMA)
        stored.execute("BEGIN")  # One snapshot, even of a live run.
        for seq, event_type, line in stored.execute("SELECT seq, type, envelope FROM events ORDER BY seq"):
            try:
                _apply(result, seq, event_type, line, fresh)
            except (Inconsistent, ValueError, LookupError, TypeError, AttributeError, sqlite3.Error) as error:
                problem = error if isinstance(error, Inconsistent) else f"it cannot be replayed ({error})"
                result.faults.append(f"event {result.events + 1}: {problem}")
                return result
        for table in schema.DERIVED_TABLES:
            query = f"SELECT * FROM {table} ORDER BY 1, 2"
            for kept, replayed in zip_longest(stored.execute(query), fresh.execute(query)):
                if kept != replayed:
                    key = ", ".join(map(str, (kept or replayed)[:2]))
                    result.faults.append(f"table {table}: the row ({key}) is not what the events give")
                    break
    return result


def _apply(result: Replay, seq: int, event_type: str, line: str, database: sqlite3.Connection) -> None:
    envelope = json.loads(line)
    if seq != result.events + 1 or envelope["seq"] != seq:
        raise Inconsistent("it is missing or out of place")
    if canonical(with_identity(envelope)) != line or envelope["type"] != event_type:
        raise Inconsistent("its content does not match its hash")
    if envelope["previousHash"] != result.head:
        raise Inconsistent("it does not follow the event before it")
    reduce(EVENT_TYPES[event_type].model_validate(envelope["data"]), envelope, database)
    result.events, result.head = seq, envelope["hash"]
    result.commits.update(
        envelope["data"][key] for key in envelope["data"].keys() & {"seed", "commit", "commitHash"}
    )
