"""The ledger's SQLite file. `events` is the record; the reducer derives every other table from it."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from coral.errors import CoralError

FORMAT_VERSION = 1

DERIVED_TABLES = (
    "run",
    "agents",
    "attempts",
    "mailbox",
    "grants",
    "refusals",
    "spending",
    "heartbeats",
    "package_sets",
)

SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};

CREATE TABLE events (seq INTEGER PRIMARY KEY, type TEXT NOT NULL, envelope TEXT NOT NULL);
CREATE TRIGGER events_stay BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;
CREATE TRIGGER events_hold BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;

CREATE TABLE run (
    id TEXT PRIMARY KEY,
    created_at TEXT NOT NULL,
    definition TEXT NOT NULL,
    seed TEXT NOT NULL,
    sign INTEGER NOT NULL,
    stamp TEXT NOT NULL,
    images TEXT NOT NULL DEFAULT '{{}}',
    started_at TEXT,
    seconds REAL NOT NULL DEFAULT 0,
    caps TEXT,
    warmed INTEGER NOT NULL DEFAULT 0,
    stop_reason TEXT,
    stop_detail TEXT,
    self_reported INTEGER
);

CREATE TABLE agents (
    id TEXT PRIMARY KEY,
    seq INTEGER NOT NULL,
    head TEXT NOT NULL,
    turns INTEGER NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0,
    real_attempts INTEGER NOT NULL DEFAULT 0,
    tune_attempts INTEGER NOT NULL DEFAULT 0,
    faulted_attempts INTEGER NOT NULL DEFAULT 0,
    best_score REAL,
    last_problem TEXT,
    held INTEGER NOT NULL DEFAULT 0,
    session_harness TEXT,
    session TEXT,
    next_session TEXT,
    told INTEGER NOT NULL DEFAULT 0,
    island TEXT NOT NULL,
    destination TEXT,
    migrated_at INTEGER,
    restored_by TEXT,
    packages TEXT
);

-- `merit` is the score with the sign that makes larger better. `shown` is what agents may read.
CREATE TABLE attempts (
    seq INTEGER PRIMARY KEY,
    commit_hash TEXT NOT NULL UNIQUE,
    event_id TEXT NOT NULL,
    agent_id TEXT NOT NULL,
    budget_class TEXT NOT NULL,
    pending INTEGER NOT NULL,
    merit REAL,
    words TEXT NOT NULL,
    shown TEXT NOT NULL,
    withheld TEXT NOT NULL DEFAULT '{{}}'
);
CREATE INDEX attempts_by_merit ON attempts (merit DESC, seq, budget_class, agent_id);
CREATE INDEX attempts_by_class ON attempts (budget_class, merit DESC, seq, agent_id);
CREATE INDEX attempts_by_agent ON attempts (agent_id, seq);
CREATE INDEX attempts_pending ON attempts (seq) WHERE pending;

-- Subjects: `run`, `grader`, `agent/ID`, `turn/ID`, `attempt/HASH`, or `since/agent/ID`: its next attempt.
CREATE TABLE spending (
    subject TEXT PRIMARY KEY,
    calls INTEGER, estimated_calls INTEGER,
    input_tokens INTEGER, cache_read_tokens INTEGER, cache_write_tokens INTEGER, output_tokens INTEGER,
    unpriced_tokens INTEGER, cost_usd REAL
);
CREATE TABLE heartbeats (owner TEXT, name TEXT, action TEXT, PRIMARY KEY (owner, name));
CREATE TABLE package_sets (key TEXT PRIMARY KEY, requirements TEXT NOT NULL, installed TEXT NOT NULL);
CREATE TABLE mailbox (agent_id TEXT, seq INTEGER, PRIMARY KEY (agent_id, seq));
CREATE TABLE grants (request TEXT PRIMARY KEY, how TEXT NOT NULL);
CREATE TABLE refusals (agent_id TEXT, target TEXT, reason TEXT NOT NULL, PRIMARY KEY (agent_id, target));
"""


def connect(path: Path, mode: str) -> sqlite3.Connection:
    """Opens an existing ledger, `ro` or `rw`."""
    database = sqlite3.connect(
        f"{path.absolute().as_uri()}?mode={mode}", uri=True, isolation_level=None, check_same_thread=False
    )
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version != FORMAT_VERSION:
        database.close()
        raise CoralError(
            f"{path} has format version {version}, and this coral reads version {FORMAT_VERSION}. "
            "Upgrade coral to open it."
        )
    return database
