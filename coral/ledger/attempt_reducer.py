"""The reducer's rules for attempts and their results."""

from __future__ import annotations

import json
from dataclasses import replace
from datetime import datetime
from sqlite3 import Connection
from typing import Any

from coral.ledger import events, ranking
from coral.ledger.chain import Envelope, canonical
from coral.ledger.reducer import SEED, Inconsistent, reduce
from coral.types import Attempt

INVALIDATED = "invalidated"
# These say nothing about the submission's worth, so they use none of the attempt budget.
GRADER_FAULTS = ("grader_error", "invalid_result", "seal_broken", "timeout")


@reduce.register
def _(event: events.AttemptSubmitted, envelope: Envelope, db: Connection) -> None:
    attempt = Attempt.from_dict({**event.split()[0], "timestamp": envelope["recordedAt"]})
    (attempt.packages,) = db.execute("SELECT packages FROM agents WHERE id = ?", (event.agent_id,)).fetchone()
    _insert_pending(attempt, "tune" if event.tune else "real", envelope, db)
    db.execute(
        "INSERT INTO builds SELECT ?, agent_id, 1 FROM attempts WHERE commit_hash = ? "
        "ON CONFLICT (agent_id, on_agent_id) DO UPDATE SET times = times + 1",
        (event.agent_id, event.parent_hash),
    )
    db.execute(
        "UPDATE spending SET subject = ? WHERE subject = ?",
        (f"attempt/{event.commit_hash}", f"since/agent/{event.agent_id}"),
    )
    db.execute(
        "UPDATE agents SET head = ?, restored_by = NULL, attempts = attempts + 1, tune_attempts = "
        "tune_attempts + ? WHERE id = ?",
        (event.commit_hash, event.tune, event.agent_id),
    )


@reduce.register
def _(event: events.SeedGraded, envelope: Envelope, db: Connection) -> None:
    _insert_pending(
        Attempt(event.commit_hash, SEED, "The seed", timestamp=envelope["recordedAt"]), SEED, envelope, db
    )
    _store_result(event, envelope, "pending", db)


@reduce.register
def _(event: events.AttemptGraded, envelope: Envelope, db: Connection) -> None:
    attempt = _store_result(event, envelope, "pending", db)
    seconds, started_at, island, cost = db.execute(
        "SELECT seconds, started_at, island, (SELECT total(cost_usd) FROM spending WHERE subject = 'run') "
        "FROM run, agents WHERE agents.id = ?",
        (attempt.agent_id,),
    ).fetchone()
    now, began = (datetime.fromisoformat(text or envelope["recordedAt"]) for text in (None, started_at))
    db.execute(
        "UPDATE attempts SET graded = ?, seconds = ?, cost_usd = ?, island = ? WHERE commit_hash = ?",
        (envelope["seq"], seconds + (now - began).total_seconds(), cost, island, event.commit_hash),
    )
    ranking.count(attempt, db)


@reduce.register
def _(event: events.EnvironmentLocked, envelope: Envelope, db: Connection) -> None:
    db.execute("INSERT INTO environments VALUES (?, ?)", (event.digest, envelope["seq"]))


@reduce.register
def _(event: events.HoldoutGraded, envelope: Envelope, db: Connection) -> None:
    query = "UPDATE attempts SET holdout = ? WHERE commit_hash = ?"
    if not db.execute(query, (envelope["seq"], event.result.commit_hash)).rowcount:
        raise Inconsistent(f"{event.result.commit_hash} is not an attempt")


@reduce.register
def _(event: events.HoldoutFinished, envelope: Envelope, db: Connection) -> None:
    """It changes no table."""


@reduce.register
def _(event: events.AttemptInvalidated, envelope: Envelope, db: Connection) -> None:
    attempt = _find(event.commit_hash, "graded", db)
    ranking.save(_without_score(attempt, INVALIDATED, f"The operator invalidated this: {event.reason}"), db)
    db.execute("UPDATE attempts SET stale = 0, holdout = NULL WHERE commit_hash = ?", (event.commit_hash,))
    ranking.recount(db)


@reduce.register
def _(event: events.RegradeOrdered, envelope: Envelope, db: Connection) -> None:
    if event.commits is None:
        graded = (
            Attempt(**json.loads(shown)) for (shown,) in db.execute("SELECT shown FROM attempts WHERE result")
        )
        chosen = [attempt for attempt in graded if attempt.status != INVALIDATED]
        db.execute("UPDATE run SET self_reported = NULL")
    else:
        chosen = [_find(commit, "result", db) for commit in event.commits]
    for attempt in chosen:
        ranking.save(_without_score(attempt, "regrading", ""), db)
        db.execute(
            "UPDATE attempts SET stale = 1, holdout = NULL WHERE commit_hash = ?", (attempt.commit_hash,)
        )
    db.execute("UPDATE run SET regrade = ?", (envelope["seq"],))
    ranking.recount(db)


@reduce.register
def _(event: events.AttemptRegraded, envelope: Envelope, db: Connection) -> None:
    _store_result(event, envelope, "stale", db)


@reduce.register
def _(event: events.RegradeFinished, envelope: Envelope, db: Connection) -> None:
    if db.execute("SELECT 1 FROM attempts WHERE stale").fetchone():
        raise Inconsistent("an attempt has not been regraded")
    db.execute("UPDATE run SET regrade = NULL")
    ranking.recount(db)


def _find(commit: str, column: str, db: Connection) -> Attempt:
    for (shown,) in db.execute(f"SELECT shown FROM attempts WHERE commit_hash = ? AND {column}", (commit,)):
        return Attempt(**json.loads(shown))
    raise Inconsistent(f"{commit} is not an attempt that this can happen to")


def _without_score(attempt: Attempt, status: str, feedback: str) -> Attempt:
    metadata = {"budget_class": attempt.budget_class}
    blank: dict[str, Any] = {"score": None, "failure": None, "interval": None, "scores": {}, "samples": []}
    return replace(attempt, status=status, feedback=feedback, metadata=metadata, **blank)


def _insert_pending(attempt: Attempt, budget_class: str, envelope: Envelope, db: Connection) -> None:
    attempt.metadata["budget_class"] = budget_class
    db.execute(
        "INSERT INTO attempts (seq, commit_hash, event_id, agent_id, budget_class, asked_class, "
        "pending, words, shown, parent_hash) VALUES (?, ?, ?, ?, ?, ?, 1, ?, ?, ?)",
        (
            envelope["seq"],
            attempt.commit_hash,
            envelope["id"],
            attempt.agent_id,
            *[budget_class] * 2,
            attempt.title.casefold(),
            canonical(vars(attempt)),
            attempt.parent_hash,
        ),
    )


def _store_result(event: events.Result, envelope: Envelope, waiting: str, db: Connection) -> Attempt:
    """`waiting` is the column that says that it awaits one."""
    (shown, withheld), attempt = event.split(), _find(event.commit_hash, waiting, db)
    db.execute(
        "UPDATE attempts SET pending = 0, stale = 0, result = ?, withheld = ? WHERE commit_hash = ?",
        (envelope["seq"], canonical(withheld), event.commit_hash),
    )
    (asked,) = db.execute(
        "SELECT asked_class FROM attempts WHERE commit_hash = ?", (event.commit_hash,)
    ).fetchone()
    is_faulted = event.failure in GRADER_FAULTS and asked != SEED
    shown["metadata"]["budget_class"] = "grader_error" if is_faulted else asked
    failed = "timeout" if event.failure == "timeout" else "crashed"
    attempt = replace(attempt, **shown, status=failed if event.score is None else "baseline")
    if attempt.score is not None and asked != SEED:
        attempt.status = ranking.status_of(attempt, db)
    ranking.save(attempt, db)
    return attempt
