"""Appends events. The caller holds the run's lock, so there is one writer."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from coral.errors import CoralError
from coral.ledger import schema
from coral.ledger.chain import Envelope, canonical, with_identity
from coral.ledger.events import Event
from coral.ledger.reducer import reduce
from coral.ledger.state import State

Listener = Callable[[Event, Envelope], None]


class Ledger:
    def __init__(self, path: Path) -> None:
        self._database = schema.connect(path, "rw")
        self._database.execute("PRAGMA journal_mode = WAL")
        self._database.execute("PRAGMA synchronous = FULL")
        self.state = State(self._database)
        self._listeners: list[Listener] = []
        self._uncommitted: list[tuple[Event, Envelope]] = []
        last = next(self.state.event_lines(after=self.state.last_seq() - 1), None)
        self._last: Envelope = json.loads(last) if last else {"seq": 0, "hash": None}
        if last and with_identity(self._last) != self._last:
            raise CoralError(f"The last event of {path} was altered. `coral verify` checks all of them.")

    @classmethod
    def create(cls, path: Path, actor: str, first: Sequence[Event]) -> None:
        """Makes a ledger that appears whole, with its first events, or not at all."""
        draft = path.with_suffix(".draft")
        with contextlib.closing(sqlite3.connect(draft)) as database:
            database.executescript(f"BEGIN; {schema.SCHEMA} COMMIT;")
        with contextlib.closing(cls(draft)) as ledger, ledger.transaction():
            for event in first:
                ledger.append(event, actor)
        draft.rename(path)

    def listen(self, listener: Listener) -> None:
        """Listeners hear each event once it is durable, in order and under the lock, so must be quick."""
        self._listeners.append(listener)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """What is read and appended inside is one atomic step."""
        with self.state.lock:
            if self._database.in_transaction:
                yield
                return
            last = self._last
            self._database.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._database.commit()
            except BaseException:
                self._last, self._uncommitted = last, []
                self._database.rollback()
                raise
            committed, self._uncommitted = self._uncommitted, []
            for event, envelope in committed:
                for listener in self._listeners:
                    listener(event, envelope)

    def append(self, event: Event, actor: str, causation: Sequence[str] = ()) -> Envelope:
        with self.transaction():
            envelope = with_identity(
                {
                    "seq": self._last["seq"] + 1,
                    "type": event.TYPE,
                    "schema": f"{event.TYPE}@1",
                    "actor": actor,
                    "scope": {"kind": "active"},
                    "causation": list(causation),
                    "data": event.model_dump(by_alias=True),
                    "recordedAt": datetime.now(UTC).isoformat(timespec="milliseconds"),
                    "previousHash": self._last["hash"],
                }
            )
            self._database.execute(
                "INSERT INTO events VALUES (?, ?, ?)", (envelope["seq"], event.TYPE, canonical(envelope))
            )
            reduce(event, envelope, self._database)
            self._last = envelope
            self._uncommitted.append((event, envelope))
        return envelope

    def close(self) -> None:
        self.state.close()
