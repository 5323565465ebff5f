"""The ledger's SQLite file. `events` is the record; the reducer derives every other table from it."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from coral.errors import CoralError

FORMAT_VERSION = 1
NEVER = 2**62
"""A sequence number that no event reaches."""
DEPLOYED_PLUGINS = """SELECT json_extract(value, '$.id') FROM sources, json_each(definition, '$.plugins')
WHERE kind = 'revision' AND seq < ?"""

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
    "tool_calls",
    "environments",
    "harness",
    *(
        "subjects",
        "heads",
        "turns",
        "threads",
        "sources",
        "forks",
        "progress",
        "bests",
        "builds",
        "external_refs",
    ),
)

SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};

CREATE TABLE events (seq INTEGER PRIMARY KEY, type TEXT NOT NULL, envelope TEXT NOT NULL);
CREATE INDEX events_by_type ON events (type, seq);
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
    revision TEXT,
    regrade INTEGER,
    self_reported INTEGER
);

-- A `scope` is a Fork's id, or empty for everything else.
CREATE TABLE agents (
    scope TEXT NOT NULL DEFAULT '',
    id TEXT NOT NULL,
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
    island TEXT NOT NULL DEFAULT '',
    destination TEXT,
    migrated_at INTEGER,
    restored_by TEXT,
    packages TEXT,
    removed INTEGER NOT NULL DEFAULT 0,
    root TEXT,
    composer TEXT,
    notice TEXT,
    session_scope TEXT NOT NULL DEFAULT '',
    next_session_seq INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (scope, id)
);

-- `merit` is the score with the sign that makes larger better. `shown` is what agents may read,
-- and `changed` the last event to alter that.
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
    withheld TEXT NOT NULL DEFAULT '{{}}',
    parent_hash TEXT,
    -- `asked_class` is as submitted. `result` is the event of its latest result, and `graded` of its first,
    -- when the run had come as far as the last three say.
    asked_class TEXT NOT NULL,
    result INTEGER,
    stale INTEGER NOT NULL DEFAULT 0,
    holdout INTEGER,
    changed INTEGER,
    graded INTEGER, seconds REAL, cost_usd REAL, island TEXT
);
CREATE INDEX attempts_stale ON attempts (seq) WHERE stale;
CREATE TABLE environments (digest TEXT PRIMARY KEY, seq INTEGER NOT NULL);
CREATE INDEX attempts_by_parent ON attempts (parent_hash, merit DESC);
CREATE INDEX attempts_by_merit ON attempts (merit DESC, seq, budget_class, agent_id);
CREATE INDEX attempts_by_class ON attempts (budget_class, merit DESC, seq, agent_id);
CREATE INDEX attempts_by_words ON attempts (seq, budget_class, agent_id, merit, words);
CREATE INDEX attempts_by_agent ON attempts (agent_id, seq);
CREATE INDEX attempts_pending ON attempts (seq) WHERE pending;

-- Each real attempt with a result, and how far the run had come by then.
CREATE TABLE progress (
    number INTEGER PRIMARY KEY, commit_hash TEXT NOT NULL, agent_id TEXT NOT NULL, score REAL,
    seconds REAL NOT NULL, cost_usd REAL NOT NULL, island TEXT NOT NULL
);
-- Each new best of `run`, `agent/ID` or `island/NAME`. Ranks count from 1, so a long series can be sampled.
CREATE TABLE bests (
    subject TEXT, rank INTEGER, number INTEGER NOT NULL, merit REAL NOT NULL, PRIMARY KEY (subject, rank)
) WITHOUT ROWID;
CREATE TABLE builds (agent_id TEXT, on_agent_id TEXT, times INTEGER, PRIMARY KEY (agent_id, on_agent_id));

-- Subjects: `run`, `grader`, `agent/ID`, `turn/ID`, `attempt/HASH`, `since/agent/ID` (its next attempt),
-- a Fork's id, or `FORK/agent/ID`.
CREATE TABLE spending (
    subject TEXT PRIMARY KEY,
    calls INTEGER, estimated_calls INTEGER,
    input_tokens INTEGER, cache_read_tokens INTEGER, cache_write_tokens INTEGER, output_tokens INTEGER,
    unpriced_tokens INTEGER, cost_usd REAL
);
CREATE TABLE heartbeats (owner TEXT, name TEXT, action TEXT, PRIMARY KEY (owner, name));
CREATE TABLE package_sets (key TEXT PRIMARY KEY, requirements TEXT NOT NULL, installed TEXT NOT NULL);
CREATE TABLE mailbox (
    scope TEXT, agent_id TEXT, seq INTEGER, consumed INTEGER NOT NULL DEFAULT {NEVER},
    PRIMARY KEY (scope, agent_id, consumed, seq)
) WITHOUT ROWID;
CREATE TABLE grants (request TEXT PRIMARY KEY, how TEXT NOT NULL);
CREATE TABLE refusals (agent_id TEXT, target TEXT, reason TEXT NOT NULL, PRIMARY KEY (agent_id, target));

CREATE TABLE tool_calls (id TEXT PRIMARY KEY, seq INTEGER NOT NULL, decided INTEGER);
CREATE INDEX tool_calls_waiting ON tool_calls (seq) WHERE decided IS NULL;
-- It has a row if the run is a served harness. `answered` is the answer to its latest task.
CREATE TABLE harness (
    root TEXT, options TEXT NOT NULL, closed INTEGER NOT NULL DEFAULT 0,
    tool_calls INTEGER NOT NULL DEFAULT 0, answered INTEGER, reset_at TEXT
);

-- What each event is about: `agent/ID`, `plugin/ID`, `thread/ID`, or `*` if agents may read some of it.
CREATE TABLE subjects (
    subject TEXT, scope TEXT, seq INTEGER, PRIMARY KEY (subject, scope, seq)
) WITHOUT ROWID;
CREATE INDEX subjects_in_order ON subjects (subject, seq);

-- Every move of a swarm agent's head, or of the draft of `plugin/ID`.
-- One that made the commit has a `parent`, which is empty for a root.
CREATE TABLE heads (
    scope TEXT, agent_id TEXT, seq INTEGER, commit_hash TEXT NOT NULL, parent TEXT, event_id TEXT,
    message TEXT, PRIMARY KEY (scope, agent_id, seq)
);
CREATE INDEX heads_by_commit ON heads (commit_hash, agent_id);
CREATE TABLE turns (
    scope TEXT, agent_id TEXT, seq INTEGER, number INTEGER NOT NULL, PRIMARY KEY (scope, agent_id, seq)
) WITHOUT ROWID;

-- A message from outside, or a test's inputs, and all that followed.
CREATE TABLE threads (
    id TEXT PRIMARY KEY, scope TEXT NOT NULL, seq INTEGER NOT NULL UNIQUE,
    messages INTEGER, deliveries INTEGER
);

CREATE TABLE external_refs (plugin TEXT, ref TEXT, seq INTEGER, PRIMARY KEY (plugin, ref)) WITHOUT ROWID;

-- Proposals and Revisions. `agents` holds what a Fork of one starts each agent with.
CREATE TABLE sources (
    id TEXT PRIMARY KEY, seq INTEGER NOT NULL UNIQUE, kind TEXT NOT NULL, base TEXT, author TEXT NOT NULL,
    reason TEXT NOT NULL, fork_id TEXT, frontier INTEGER NOT NULL, recorded_at TEXT NOT NULL,
    definition TEXT NOT NULL, agents TEXT NOT NULL
);
CREATE INDEX sources_by_kind ON sources (kind, seq);
CREATE TABLE forks (
    id TEXT PRIMARY KEY, seq INTEGER NOT NULL UNIQUE, source_id TEXT NOT NULL, base TEXT NOT NULL,
    baseline_of TEXT, runs_tests INTEGER NOT NULL, frontier INTEGER NOT NULL,
    graded INTEGER, tested INTEGER, decided INTEGER, verdict TEXT
);
CREATE INDEX forks_by_source ON forks (source_id);
CREATE INDEX forks_by_baseline ON forks (baseline_of);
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
