"""The tables that follow from attempts' scores: each agent's counts and best, and the run's progress."""

from __future__ import annotations

import math
from dataclasses import replace
from sqlite3 import Connection

from coral.ledger.chain import canonical
from coral.ledger.state import State
from coral.types import Attempt

_BEST = "max(CASE budget_class WHEN 'real' THEN merit END)"


def save(attempt: Attempt, db: Connection) -> None:
    words = f"{attempt.title}\n{attempt.feedback}".casefold()
    db.execute(
        "UPDATE attempts SET budget_class = ?, merit = ? * (SELECT sign FROM run), words = ?, shown = ?, "
        "changed = (SELECT max(seq) FROM events) WHERE commit_hash = ?",
        (attempt.budget_class, attempt.score, words, canonical(vars(attempt)), attempt.commit_hash),
    )


def status_of(attempt: Attempt, db: Connection) -> str:
    """Of one that has a score, against its agent's best so far."""
    best, sign = db.execute(
        "SELECT best_score, sign FROM agents, run WHERE agents.id = ?", (attempt.agent_id,)
    ).fetchone()
    return _status(sign * attempt.score, best and sign * best)


def count(attempt: Attempt, db: Connection) -> None:
    """Call it once for each graded attempt, in the order of their first results."""
    if attempt.budget_class == "grader_error":
        db.execute(
            "UPDATE agents SET faulted_attempts = faulted_attempts + 1 WHERE id = ?", (attempt.agent_id,)
        )
    if attempt.budget_class != "real":
        return
    db.execute(
        "UPDATE agents SET real_attempts = real_attempts + 1, best_score = coalesce(?, best_score) "
        "WHERE id = ?",
        (attempt.score if attempt.status == "improved" else None, attempt.agent_id),
    )
    number = db.execute(
        "INSERT INTO progress SELECT NULL, commit_hash, agent_id, ?, seconds, cost_usd, island FROM attempts "
        "WHERE commit_hash = ?",
        (attempt.score, attempt.commit_hash),
    ).lastrowid
    _note_bests(db, number or 0)


def recount(db: Connection) -> None:
    """After a correction. It gives what `status_of` and `count` would, for every attempt in turn."""
    db.execute("DELETE FROM progress")
    db.execute(
        "INSERT INTO progress SELECT NULL, commit_hash, agent_id, merit * sign, a.seconds, cost_usd, island "
        "FROM attempts a NOT INDEXED, run WHERE graded AND budget_class = 'real' ORDER BY graded"
    )
    db.execute("DELETE FROM bests")
    _note_bests(db, 0)
    db.execute("UPDATE agents SET real_attempts = 0, faulted_attempts = 0, best_score = NULL")
    db.executemany(
        "UPDATE agents SET real_attempts = ?, faulted_attempts = ?, best_score = ? * (SELECT sign FROM run) "
        "WHERE id = ?",
        db.execute(
            "SELECT sum(budget_class = 'real'), sum(budget_class = 'grader_error'), "
            f"{_BEST}, agent_id FROM attempts NOT INDEXED WHERE graded GROUP BY agent_id"
        ).fetchall(),
    )
    scored = (
        f"SELECT commit_hash, json_extract(shown, '$.status'), merit, {_BEST} OVER (PARTITION BY agent_id "
        "ORDER BY graded ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) "
        "FROM attempts NOT INDEXED WHERE graded AND merit IS NOT NULL"
    )
    for commit, was, merit, best in db.execute(scored).fetchall():
        if (status := _status(merit, best)) != was:
            save(replace(State(db).find_attempt(commit), status=status), db)


def _status(merit: float, best: float | None) -> str:
    return "improved" if best is None or merit > best else "baseline" if merit == best else "regressed"


def _note_bests(db: Connection, first: int) -> None:
    """Among the results from that number on."""
    latest = "SELECT rank, merit FROM bests WHERE subject = ? ORDER BY rank DESC LIMIT 1"
    bests: dict[str, tuple[int, float]] = {}
    for number, agent_id, island, merit in db.execute(
        "SELECT number, agent_id, island, sign * score FROM progress, run "
        "WHERE number >= ? AND score IS NOT NULL ORDER BY number",
        (first,),
    ):
        for subject in ("run", f"agent/{agent_id}", *([f"island/{island}"] if island else [])):
            if subject not in bests:
                bests[subject] = db.execute(latest, (subject,)).fetchone() or (0, -math.inf)
            if merit > bests[subject][1]:
                bests[subject] = (rank := bests[subject][0] + 1), merit
                db.execute("INSERT INTO bests VALUES (?, ?, ?, ?)", (subject, rank, number, merit))
