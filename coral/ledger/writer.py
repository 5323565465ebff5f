"""Appends events. The caller holds the run's lock, so there is one writer."""

from __future__ import annotations

import contextlib
import copy
import json
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from coral.errors import CoralError
from coral.ledger import outlines, schema
from coral.ledger.chain import Envelope, canonical, scope_of, with_identity
from coral.ledger.events import Event
from coral.ledger.state import State
from coral.ledger.storing import store

Listener = Callable[[Event, Envelope], None]


@dataclass
class _Tip:
    """What a ledger's views share."""

    last: Envelope
    uncommitted: list[tuple[Event, Envelope]] = field(default_factory=list)
    listeners: list[tuple[str | None, Listener]] = field(default_factory=list)


class Ledger:
    def __init__(self, path: Path) -> None:
        self._database = schema.connect(path, "rw")
        self._database.execute("PRAGMA journal_mode = WAL")
        self._database.execute("PRAGMA synchronous = FULL")
        self.state = State(self._database)
        last = next(self.state.event_lines(after=self.state.last_seq() - 1), None)
        self._tip = tip = _Tip(json.loads(last) if last else {"seq": 0, "hash": None})
        if last and with_identity(tip.last) != tip.last:
            raise CoralError(f"The last event of {path} was altered. `coral verify` checks all of them.")

    @classmethod
    @contextlib.contextmanager
    def create(cls, path: Path) -> Iterator[Ledger]:
        """Makes a ledger that appears whole, with the events appended inside, or not at all."""
        draft = path.with_suffix(".draft")
        with contextlib.closing(sqlite3.connect(draft)) as database:
            database.executescript(f"BEGIN; {schema.SCHEMA} COMMIT;")
        with contextlib.closing(cls(draft)) as ledger, ledger.transaction():
            yield ledger
        draft.rename(path)

    @property
    def head(self) -> tuple[int, str]:
        """The last event's number and hash."""
        with self.state.lock:
            return self._tip.last["seq"], self._tip.last["hash"]

    def within(self, scope: str) -> Ledger:
        """The same ledger, for reading, appending and listening in a Fork."""
        view = copy.copy(self)
        view.state = self.state.within(scope)
        return view

    def listen(self, listener: Listener, *, everywhere: bool = False) -> Callable[[], None]:
        """Listeners hear each event once it is durable, in order and under the lock, so must be quick.

        Returns a function that ends the listening.
        """
        tip, entry = self._tip, (None if everywhere else self.state.scope, listener)

        def stop() -> None:
            with self.state.lock:
                tip.listeners = [each for each in tip.listeners if each is not entry]

        with self.state.lock:
            tip.listeners = [*tip.listeners, entry]
        return stop

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """What is read and appended inside is one atomic step."""
        tip = self._tip
        with self.state.lock:
            if self._database.in_transaction:
                yield
                return
            last = tip.last
            self._database.execute("BEGIN IMMEDIATE")
            try:
                yield
                self._database.commit()
            except BaseException:
                tip.last, tip.uncommitted = last, []
                self._database.rollback()
                raise
            committed, tip.uncommitted = tip.uncommitted, []
            for event, envelope in committed:
                for scope, listener in tip.listeners:
                    if scope in (None, scope_of(envelope)):
                        listener(event, envelope)

    def append(
        self,
        event: Event,
        actor: str,
        causation: Sequence[str] = (),
        *,
        correlation: str | None = None,
        schema: str | None = None,
        evidence: object = None,
    ) -> Envelope:
        tip, scope, data = self._tip, self.state.scope, event.model_dump(by_alias=True)
        with self.transaction():
            optional = {
                "correlation": correlation,
                "evidence": evidence,
                "swarmRevision": self.state.revision_id(),
                "salt": outlines.has_words(event.TYPE, data) and secrets.token_hex(12),
                "previousOutline": outlines.link_to(tip.last),
            }
            envelope = with_identity(
                {
                    "seq": tip.last["seq"] + 1,
                    "type": event.TYPE,
                    "schema": schema or f"{event.TYPE}@1",
                    "actor": actor,
                    "scope": {"kind": "fork", "forkId": scope} if scope else {"kind": "active"},
                    "causation": list(causation),
                    **{name: value for name, value in optional.items() if value},
                    "data": data,
                    "recordedAt": datetime.now(UTC).isoformat(timespec="milliseconds"),
                    "previousHash": tip.last["hash"],
                }
            )
            store(event, envelope, canonical(envelope), self._database)
            tip.last = envelope
            tip.uncommitted.append((event, envelope))
        return envelope

    def close(self) -> None:
        self.state.close()
