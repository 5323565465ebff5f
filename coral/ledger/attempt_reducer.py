"""The reducer's rules for attempts and their results."""

from __future__ import annotations

import json
import math
from datetime import datetime
from sqlite3 import Connection

from coral.ledger import events
from coral.ledger.chain import Envelope, canonical
from coral.ledger.reducer import SEED, Inconsistent, reduce
from coral.types import Attempt

# These say nothing about the submission's worth, so they use none of the attempt budget.
_GRADER_FAULTS = ("grader_error", "invalid_result", "seal_broken", "timeout")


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
    attempt = Attempt(event.commit_hash, SEED, "The seed", timestamp=envelope["recordedAt"])
    _insert_pending(attempt, SEED, envelope, db)
    _store_result(event, attempt, "baseline", SEED, db)


@reduce.register
def _(event: events.AttemptGraded, envelope: Envelope, db: Connection) -> None:
    row = db.execute(
        "SELECT shown, best_score, sign FROM attempts JOIN agents ON agents.id = agent_id, run "
        "WHERE commit_hash = ? AND pending",
        (event.commit_hash,),
    ).fetchone()
    if row is None:
        raise Inconsistent(f"{event.commit_hash} is not waiting for a result")
    attempt, best, sign = Attempt.from_dict(json.loads(row[0])), row[1], row[2]
    improved = event.score is not None and (best is None or sign * event.score > sign * best)
    status = "improved" if improved else "baseline" if event.score == best else "regressed"
    budget_class = "grader_error" if event.failure in _GRADER_FAULTS else attempt.budget_class
    _store_result(event, attempt, status, budget_class, db)
    if budget_class == "grader_error":
        db.execute(
            "UPDATE agents SET faulted_attempts = faulted_attempts + 1 WHERE id = ?", (attempt.agent_id,)
        )
    if budget_class == "real":
        db.execute(
            "UPDATE agents SET real_attempts = real_attempts + 1, best_score = ? WHERE id = ?",
            (event.score if improved else best, attempt.agent_id),
        )
        _note_progress(event, attempt.agent_id, envelope, db)


def _note_progress(event: events.Result, agent_id: str, envelope: Envelope, db: Connection) -> None:
    seconds, started_at, sign, island, cost = db.execute(
        "SELECT seconds, started_at, sign, island, (SELECT total(cost_usd) FROM spending WHERE subject = "
        "'run') "
        "FROM run, agents WHERE agents.id = ?",
        (agent_id,),
    ).fetchone()
    now, began = (datetime.fromisoformat(text or envelope["recordedAt"]) for text in (None, started_at))
    facts = (event.commit_hash, agent_id, event.score, seconds + (now - began).total_seconds(), cost)
    number = db.execute("INSERT INTO progress VALUES (NULL, ?, ?, ?, ?, ?)", facts).lastrowid
    if event.score is None:
        return
    for subject in ("run", f"agent/{agent_id}", *([f"island/{island}"] if island else [])):
        last = db.execute(
            "SELECT rank, merit FROM bests WHERE subject = ? ORDER BY rank DESC LIMIT 1", (subject,)
        )
        rank, merit = last.fetchone() or (0, -math.inf)
        if sign * event.score > merit:
            db.execute(
                "INSERT INTO bests VALUES (?, ?, ?, ?)", (subject, rank + 1, number, sign * event.score)
            )


def _insert_pending(attempt: Attempt, budget_class: str, envelope: Envelope, db: Connection) -> None:
    attempt.metadata["budget_class"] = budget_class
    db.execute(
        "INSERT INTO attempts (seq, commit_hash, event_id, agent_id, budget_class, pending, words, shown, "
        "parent_hash) VALUES (?, ?, ?, ?, ?, 1, ?, ?, ?)",
        (
            envelope["seq"],
            attempt.commit_hash,
            envelope["id"],
            attempt.agent_id,
            budget_class,
            attempt.title.casefold(),
            canonical(vars(attempt)),
            attempt.parent_hash,
        ),
    )


def _store_result(
    event: events.Result, attempt: Attempt, status: str, budget_class: str, db: Connection
) -> None:
    if event.score is None:
        status = "timeout" if event.failure == "timeout" else "crashed"
    shown, withheld = event.split()
    shown["metadata"]["budget_class"] = budget_class
    db.execute(
        "UPDATE attempts SET pending = 0, budget_class = ?, merit = ? * (SELECT sign FROM run), words = ?, "
        "shown = ?, withheld = ? WHERE commit_hash = ?",
        (
            budget_class,
            event.score,
            f"{attempt.title}\n{event.feedback}".casefold(),
            canonical({**vars(attempt), **shown, "status": status}),
            canonical(withheld),
            event.commit_hash,
        ),
    )
