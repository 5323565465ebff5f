"""Checks a run: its chain, its state, its commits, its signature, and what the reader knows of it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from coral import signing
from coral.errors import CoralError
from coral.ledger.replay import Replay, replay
from coral.ledger.state import State
from coral.runs.folder import RunFolder
from coral.runs.heads import head_fault, signed_head
from coral.runs.shapes import Verdict
from coral.runs.stores import all_stores, damage_in, store_of
from coral.store.git import GitError
from coral.text import count, one_line


@dataclass(frozen=True)
class Known:
    """What the reader has from elsewhere."""

    key: str | None = None
    head: str | None = None
    extends: str | None = None

    @classmethod
    def of(cls, key: str | None, head: str | None, extends: str | None) -> Known:
        return cls(None if key is None else signing.parse_key(key), _hash(head), _hash(extends))


def verify_run(folder: RunFolder, state: State, known: Known) -> Verdict:
    signed = signed_head(folder)
    with ThreadPoolExecutor(1) as beside:  # Git takes about as long over its objects as the replay does.
        damage, replayed = beside.submit(damage_in, folder), replay(folder.ledger)
    return verdict(folder, state, signed, replayed, known, [] if replayed.faults else damage.result())


def verdict(
    folder: RunFolder,
    state: State,
    signed: dict[str, Any] | None,
    replayed: Replay,
    known: Known,
    damage: Sequence[str],
) -> Verdict:
    faults = replayed.faults or [
        *filter(None, [head_fault(signed, state)]),
        *_against_known(state, signed, replayed, known),
        *_commit_faults(folder, replayed),
        *damage,
    ]
    if replayed.withheld and not folder.manifest.exists():
        faults.append("the ledger: the words of some events were taken out")
    key = signed and signed["key"]
    return {
        "ok": not faults,
        "events": replayed.events,
        "commits": len(set().union(*replayed.commits.values())),
        "head": replayed.head,
        "key": key or None,
        "is_own_key": bool(key) and key == signing.own_key(make=False),
        "signed_events": signed["events"] if signed and not faults else 0,
        "withheld_events": replayed.withheld,
        "faults": faults,
    }


def failed(fault: str) -> Verdict:
    return Verdict(
        ok=False,
        events=0,
        commits=0,
        head=None,
        key=None,
        is_own_key=False,
        signed_events=0,
        withheld_events=0,
        faults=[fault],
    )


def _against_known(
    state: State, signed: dict[str, Any] | None, replayed: Replay, known: Known
) -> Iterator[str]:
    if known.key and signed and signed["key"] != known.key:
        yield f"the signed head: it is by {signed['key']}, and not by the key that you gave"
    elif known.key and signed and isinstance(seq := signed.get("events"), int) and seq < replayed.events:
        yield f"event {seq + 1}: nobody has signed it. If the run is live, check an archive of it"
    for head in filter(None, (known.head, known.extends)):
        found = state.rows(
            "SELECT seq FROM events WHERE instr(envelope, ?) ORDER BY seq LIMIT 1", f'"hash":"{head}"'
        )
        event = state.event(found[0][0]) if found else None
        if not event or event["hash"] != head:
            yield (
                f"the known head: no event has the hash {head}, so this was cut short, rewritten or is "
                "another run"
            )
        elif "withheld" in event:
            yield (
                f"event {event['seq']}: its words are withheld, so its hash cannot be checked. Name a "
                "later one"
            )
        elif head == known.head and event["seq"] < replayed.events:
            more = count(replayed.events - event["seq"], "event")
            yield f"event {event['seq']}: it is the known head, but {more} follow. --extends allows that"


def _commit_faults(folder: RunFolder, replayed: Replay) -> Iterator[str]:
    owned = {commit for scope, commits in replayed.commits.items() if scope is not None for commit in commits}
    for scope, named in replayed.commits.items():
        commits = {commit: seq for commit, seq in named.items() if scope is not None or commit not in owned}
        store = all_stores(folder) if scope is None else store_of(folder, scope)
        try:
            yield from (
                f"event {commits[c]}: its commit {c} is not in the store" for c in store.missing(commits)
            )
        except GitError as error:
            yield f"the Git store: {error}"


def _hash(given: str | None) -> str | None:
    if given is not None and not re.fullmatch("[0-9a-f]{64}", given.strip().lower()):
        raise CoralError(f"{one_line(given)} is not a head. Give all 64 digits that `coral verify` printed.")
    return given and given.strip().lower()
