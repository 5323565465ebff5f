"""The tables that follow from attempts' scores: each agent's counts and best, and the run's progress."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from sqlite3 import Connection

from coral.ledger.chain import canonical
from coral.ledger.state import State
from coral.types import Attempt


def save(attempt: Attempt, db: Connection) -> None:
    words = f"{attempt.title}\n{attempt.feedback}".casefold()
    db.execute(
        "UPDATE attempts SET budget_class = ?, merit = ? * (SELECT sign FROM run), words = ?, shown = ? "
        "WHERE commit_hash = ?",
        (attempt.budget_class, attempt.score, words, canonical(vars(attempt)), attempt.commit_hash),
    )


def status_of(attempt: Attempt, db: Connection) -> str:
    """Of one that has a score, against its agent's best so far."""
    best, sign = db.execute(
        "SELECT best_score, sign FROM agents, run WHERE agents.id = ?", (attempt.agent_id,)
    ).fetchone()
    if best is None or sign * attempt.score > sign * best:
        return "improved"
    return "baseline" if attempt.score == best else "regressed"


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
    db.execute("UPDATE agents SET real_attempts = 0, faulted_attempts = 0, best_score = NULL")
    db.execute("DELETE FROM progress")
    db.execute("DELETE FROM bests")
    for (seq,) in db.execute("SELECT seq FROM attempts WHERE graded ORDER BY graded").fetchall():
        attempt = Attempt(
            **json.loads(db.execute("SELECT shown FROM attempts WHERE seq = ?", (seq,)).fetchone()[0])
        )
        if attempt.score is not None:
            attempt.status = status_of(attempt, db)
            save(attempt, db)
        count(attempt, db)


def drop(attempt: Attempt, db: Connection) -> None:
    """For one that has lost its score. It has still used its part of the budget."""
    db.execute("UPDATE progress SET score = NULL WHERE commit_hash = ?", (attempt.commit_hash,))
    db.execute(
        "UPDATE agents SET best_score = (SELECT sign * max(sign * score) FROM progress, run WHERE "
        "agent_id = ?) WHERE id = ?",
        (attempt.agent_id,) * 2,
    )
    db.execute("DELETE FROM bests")
    _note_bests(db, 0)
    state = State(db)
    for commit, is_tie in state.unbeaten(attempt.agent_id).items():
        save(replace(state.find_attempt(commit), status="baseline" if is_tie else "improved"), db)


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
