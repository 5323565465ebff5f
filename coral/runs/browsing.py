"""Pages of a run's events and threads, newest first. Each costs the same in a run of any length."""

from __future__ import annotations

import json
from typing import Any

from coral.ledger.state import State


def event_page(
    state: State, before: int, count: int, event_type: str | None, agent: str | None, fork: str | None
) -> list[Any]:
    if agent or fork:
        typed = "EXISTS (SELECT 1 FROM events e INDEXED BY events_by_type WHERE type = ? AND e.seq = s.seq)"
        source, tests = (
            "subjects s",
            {"subject = ?": f"agent/{agent}" if agent else "*", "scope = ?": fork, typed: event_type},
        )
    else:
        source, tests = "events s", {"type = ?": event_type}
    used = {test: value for test, value in tests.items() if value}
    chosen = (
        f"SELECT s.seq FROM {source} WHERE {' AND '.join([*used, 's.seq < ?'])} ORDER BY s.seq DESC LIMIT ?"
    )
    query = f"SELECT envelope FROM events WHERE seq IN ({chosen}) ORDER BY seq DESC"
    return [json.loads(line) for (line,) in state.rows(query, *used.values(), before, count)]


def threads(state: State, before: int, count: int) -> list[dict[str, Any]]:
    """Without those of throwaway Forks."""
    lasting = "NOT EXISTS (SELECT 1 FROM forks WHERE forks.id = scope AND baseline_of IS NOT NULL)"
    query = (
        f"SELECT id, scope, seq, messages FROM threads WHERE seq < ? AND {lasting} ORDER BY seq DESC LIMIT ?"
    )
    return [
        {"id": thread, "forkId": scope or None, "seq": seq, "messages": messages, "first": state.event(seq)}
        for thread, scope, seq, messages in state.rows(query, before, count)
    ]
