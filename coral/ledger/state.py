"""Questions about a run, answered from the ledger's indexed tables and never by replay."""

from __future__ import annotations

import copy
import json
import re
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from coral.errors import Refused
from coral.ledger.schema import NEVER
from coral.spending import Spending
from coral.text import one_line
from coral.types import Attempt

MAX_MAIL_A_TURN = 200
BUDGET_CLASSES = ("real", "tune", "grader_error")
_AMONG = "+agent_id IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True)
class RunRow:
    id: str
    created_at: str
    definition: dict[str, Any]
    seed: str
    sign: int
    images: dict[str, str]
    caps: dict[str, Any] | None
    stamp: str
    warmed: int
    started_at: str | None
    """Set while a host runs it, and after one was killed."""
    seconds: float
    """Time spent running, up to the last stop."""
    stop_reason: str | None
    stop_detail: str | None
    revision: str | None
    """A swarm's active one."""
    regrade: int | None
    """The event that ordered one, until it has finished."""
    self_reported: bool | None
    """None until some grading has shown whether the grader can be fooled."""


@dataclass(frozen=True)
class AgentRow:
    id: str
    head: str
    turns: int
    attempts: int
    real_attempts: int
    tune_attempts: int
    faulted_attempts: int
    best_score: float | None
    last_problem: str | None
    held: int
    session_harness: str | None
    session: str | None
    next_session: str | None
    told: int
    island: str
    destination: str | None
    """The island that it moves to when its turn ends."""
    migrated_at: int | None
    """How many real attempts the run had when it last moved."""
    restored_by: str | None
    """The event that set its head back, until its next attempt."""
    packages: str | None
    removed: int
    root: str | None
    composer: str | None
    """The last commit whose composer worked."""
    notice: str | None
    session_scope: str
    """The scope in whose home its session lies."""


@dataclass(frozen=True)
class HarnessRow:
    root: str | None
    options: dict[str, Any]
    closed: int
    tool_calls: int
    answered: int | None
    reset_at: str | None


class State:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.lock = threading.RLock()
        self.scope = ""
        self._database = database

    def within(self, scope: str) -> State:
        """The same state, with a Fork's agents and mailboxes."""
        view = copy.copy(self)
        view.scope = scope
        return view

    def revision_id(self) -> str | None:
        return next((revision for (revision,) in self.rows("SELECT revision FROM run")), None)

    def rows(self, query: str, *values: object) -> list[Any]:
        with self.lock:
            return self._database.execute(query, values).fetchall()

    def _attempts(self, rest: str, *values: object) -> list[Attempt]:
        rows = self.rows(f"SELECT shown FROM attempts {rest}", *values)
        return [Attempt(**json.loads(shown)) for (shown,) in rows]

    def run(self) -> RunRow:
        row = list(self.rows(f"SELECT {', '.join(RunRow.__annotations__)} FROM run")[0])
        row[2], row[5], row[6] = (text and json.loads(text) for text in (row[2], row[5], row[6]))
        row[-1] = None if row[-1] is None else bool(row[-1])
        return RunRow(*row)

    def agents(self) -> list[AgentRow]:
        columns = ", ".join(AgentRow.__annotations__)
        query = f"SELECT {columns} FROM agents WHERE scope = ? AND NOT removed ORDER BY rowid"
        return [AgentRow(*row) for row in self.rows(query, self.scope)]

    def agent(self, agent_id: str) -> AgentRow:
        for row in self.rows(
            f"SELECT {', '.join(AgentRow.__annotations__)} FROM agents WHERE scope = ? AND id = ?",
            self.scope,
            agent_id,
        ):
            return AgentRow(*row)
        known = ", ".join(agent.id for agent in self.agents())
        raise Refused(f"This run has no agent '{one_line(agent_id)}'. Its agents: {known}.")

    def heads(self) -> dict[str, str]:
        return dict(
            self.rows(
                "SELECT id, head FROM agents WHERE scope = ? AND NOT removed ORDER BY rowid", self.scope
            )
        )

    def spending(self, subject: str) -> Spending:
        rows = self.rows("SELECT * FROM spending WHERE subject = ?", subject)
        return Spending(*rows[0][1:]) if rows else Spending()

    def total(self, kind: Literal["real", "tune", "faulted"]) -> int:
        """How many attempts of a kind the run has had."""
        return int(self.rows(f"SELECT total({kind}_attempts) FROM agents")[0][0])

    def grants(self) -> dict[str, str]:
        return dict(self.rows("SELECT request, how FROM grants ORDER BY request"))

    def refusals(self) -> list[tuple[str, str, str]]:
        return self.rows("SELECT agent_id, target, reason FROM refusals")

    def harness(self) -> HarnessRow | None:
        """None unless the run is a served harness."""
        rows = self.rows("SELECT * FROM harness")
        return next((HarnessRow(root, json.loads(options), *rest) for root, options, *rest in rows), None)

    def waiting_calls(self) -> list[dict[str, Any]]:
        """The tool calls that await a decision, oldest first."""
        query = "SELECT envelope FROM tool_calls JOIN events USING (seq) WHERE decided IS NULL ORDER BY seq"
        names = {
            "id": "callId",
            "agent_id": "agentId",
            "fork_id": "forkId",
            "tool": "tool",
            "arguments": "arguments",
        }
        return [
            {**{name: event["data"][key] for name, key in names.items()}, "asked_at": event["recordedAt"]}
            for event in (json.loads(line) for (line,) in self.rows(query))
        ]

    def attempt(self, commit: str) -> Attempt | None:
        return next(iter(self._attempts("WHERE commit_hash = ?", commit)), None)

    def find_attempt(self, prefix: str, among: Sequence[str] | None = None) -> Attempt:
        """`among` limits it to the seed and those agents' attempts."""
        start = prefix.strip().lower()
        if not re.fullmatch("[0-9a-f]{1,40}", start):
            raise Refused(f"'{one_line(prefix)}' is not a commit hash. `coral log` lists the attempts.")
        found = self._attempts(
            f"WHERE commit_hash >= ? AND commit_hash < ? AND (? IS NULL OR {_AMONG}) LIMIT 2",
            *(start, start + "g", *[among and json.dumps([*among, "seed"])] * 2),
        )
        if not found:
            raise Refused(f"No attempt's hash starts with {start}. `coral log --all` lists them.")
        if len(found) > 1:
            raise Refused(f"More than one attempt's hash starts with {start}. Give more of it.")
        return found[0]

    def withheld(self, commit: str) -> dict[str, Any]:
        """The part of a result that is the operator's alone."""
        return dict(
            json.loads(self.rows("SELECT withheld FROM attempts WHERE commit_hash = ?", commit)[0][0])
        )

    def as_submitted(self, commit: str) -> Attempt:
        """With the class that it was submitted in."""
        ((shown, asked),) = self.rows("SELECT shown, asked_class FROM attempts WHERE commit_hash = ?", commit)
        return Attempt(**{**json.loads(shown), "metadata": {"budget_class": asked}})

    def seq_of(self, commit: str, column: Literal["seq", "result", "holdout"]) -> int:
        """The event of an attempt's submission, its latest result or its held-out result. 0 for none."""
        return sum(
            seq or 0 for (seq,) in self.rows(f"SELECT {column} FROM attempts WHERE commit_hash = ?", commit)
        )

    def data_of(self, commit: str, column: Literal["seq", "result", "holdout"]) -> dict[str, Any] | None:
        event = self.event(self.seq_of(commit, column))
        return event and event["data"].get("result", event["data"])

    def environment(self, digest: str) -> dict[str, Any] | None:
        rows = self.rows("SELECT envelope FROM environments JOIN events USING (seq) WHERE digest = ?", digest)
        return next((json.loads(line)["data"] for (line,) in rows), None)

    def commits_where(self, column: Literal["stale", "result"]) -> list[str]:
        return [
            commit for (commit,) in self.rows(f"SELECT commit_hash FROM attempts WHERE {column} ORDER BY seq")
        ]

    def changed_by(self, seq: int) -> list[str]:
        """The attempts that this event was the last to alter."""
        return [commit for (commit,) in self.rows("SELECT commit_hash FROM attempts WHERE changed = ?", seq)]

    def submission_event(self, commit: str) -> str:
        return str(self.rows("SELECT event_id FROM attempts WHERE commit_hash = ?", commit)[0][0])

    def pending(self) -> list[Attempt]:
        return self._attempts("WHERE pending ORDER BY seq")

    def best(self) -> Attempt | None:
        return next((attempt for attempt in self.attempts(count=1) if attempt.score is not None), None)

    def attempts(
        self,
        *,
        count: int = 20,
        recent: bool = False,
        agent: str | None = None,
        search: str | None = None,
        budget_class: str | None = "real",
        among: Sequence[str] | None = None,
        skip: int = 0,
    ) -> list[Attempt]:
        """The best first, or the newest. With no `budget_class`, those of every class."""
        if count < 1:
            raise Refused("The count must be at least 1.")
        if budget_class not in (None, *BUDGET_CLASSES):
            raise Refused(f"The class must be one of {', '.join(BUDGET_CLASSES)}.")
        if agent is not None:
            self.agent(agent)
        tests = {
            "budget_class = ?" if budget_class else "budget_class != ?": budget_class or "seed",
            "agent_id = ?": agent,
            _AMONG: among and json.dumps(among),
            "instr(words, ?)": search and search.casefold(),
        }
        used = {test: value for test, value in tests.items() if value}
        # A search must read every attempt's words, and this index holds them without the rest.
        hint = "INDEXED BY attempts_by_words" if search else "NOT INDEXED" if recent else ""
        order = "seq DESC" if recent else "merit DESC, seq"
        chosen = (
            f"SELECT seq FROM attempts {hint} WHERE {' AND '.join(used)} ORDER BY {order} LIMIT ? OFFSET ?"
        )
        rest = f"WHERE seq IN ({chosen}) ORDER BY {order}"
        return self._attempts(rest, *used.values(), min(count, NEVER), min(skip, NEVER))

    def commits_of(self, agent_id: str) -> list[str]:
        return [
            commit for (commit,) in self.rows("SELECT commit_hash FROM attempts WHERE agent_id = ?", agent_id)
        ]

    def merits(self, agent_id: str | None, last: int = -1) -> list[float | None]:
        """Of an agent's graded real attempts, or of everyone's, oldest first. Larger is better."""
        whose = "agent_id = ?" if agent_id else "? IS NULL"
        query = f"SELECT merit FROM attempts WHERE {whose} AND +budget_class = 'real' AND NOT pending"
        return [merit for (merit,) in self.rows(f"{query} ORDER BY seq DESC LIMIT ?", agent_id, last)][::-1]

    def heartbeats(self, owner: str) -> dict[str, dict[str, Any] | None]:
        rows = self.rows("SELECT name, action FROM heartbeats WHERE owner = ?", owner)
        return {name: action and json.loads(action) for name, action in rows}

    def package_sets(self) -> dict[str, tuple[list[str], list[str]]]:
        """By key, what was asked for and what was installed."""
        rows = self.rows("SELECT key, requirements, installed FROM package_sets")
        return {key: (json.loads(asked), json.loads(installed)) for key, asked, installed in rows}

    def checkpoints(self) -> dict[str, list[str]]:
        """Of notes and skills, by the island that each one's agent was on when it submitted."""
        fields = (
            f"json_extract(envelope, '$.data.{key}')" for key in ("agentId", "island", "sharedStateHash")
        )
        types = "'agent.workspace.initialized', 'agent.migrated', 'attempt.submitted'"
        islands: dict[str, str] = {}
        found: dict[str, list[str]] = {}
        for agent_id, island, checkpoint in self.rows(
            f"SELECT {', '.join(fields)} FROM events WHERE type IN ({types}) ORDER BY seq"
        ):
            if checkpoint:
                found.setdefault(islands.get(agent_id, ""), []).append(checkpoint)
            elif island is not None:
                islands[agent_id] = island
        return found

    def mailbox(self, agent_id: str, limit: int = MAX_MAIL_A_TURN) -> list[dict[str, Any]]:
        query = (
            "SELECT envelope FROM mailbox JOIN events USING (seq) "
            "WHERE scope = ? AND agent_id = ? AND consumed = ? ORDER BY mailbox.seq LIMIT ?"
        )
        return [json.loads(line) for (line,) in self.rows(query, self.scope, agent_id, NEVER, limit)]

    def mailbox_sizes(self, at: int = NEVER - 1) -> dict[str, int]:
        """Of those that hold anything, now or just after that event."""
        waiting = "FROM mailbox m WHERE m.scope = a.scope AND agent_id = id AND consumed > ?2 AND m.seq <= ?2"
        rows = self.rows(
            f"SELECT id, (SELECT count(*) {waiting}) FROM agents a WHERE scope = ?1", self.scope, at
        )
        return {agent_id: size for agent_id, size in rows if size}

    def event(self, seq: int) -> dict[str, Any] | None:
        return next((json.loads(line) for line in self.event_lines(seq - 1, last=seq)), None)

    def events_about(
        self,
        subject: str,
        scope: str | None = None,
        *,
        after: int = 0,
        last: int = NEVER,
        count: int = -1,
        newest: bool = False,
    ) -> list[dict[str, Any]]:
        """Oldest first, though `newest` counts from the end. With no scope, those of all."""
        query = (
            f"SELECT envelope FROM subjects s JOIN events USING (seq) WHERE subject = ? AND "
            f"{'? IS NULL' if scope is None else 'scope = ?'} AND s.seq > ? AND s.seq <= ? "
            f"ORDER BY s.seq {'DESC' * newest} LIMIT ?"
        )
        found = [json.loads(line) for (line,) in self.rows(query, subject, scope, after, last, count)]
        return found[::-1] if newest else found

    def last_seq(self) -> int:
        return int(self.rows("SELECT coalesce(max(seq), 0) FROM events")[0][0])

    def event_lines(self, after: int = 0, event_type: str | None = None, last: int = NEVER) -> Iterator[str]:
        """Envelopes as stored, a page at a time, so that a slow reader holds no lock."""
        of_type = "type = ?" if event_type else "? IS NULL"
        query = f"SELECT seq, envelope FROM events WHERE seq > ? AND seq <= ? AND {of_type} ORDER BY seq"
        while page := self.rows(query + " LIMIT 1000", after, last, event_type):
            yield from (envelope for _, envelope in page)
            after = page[-1][0]

    def close(self) -> None:
        with self.lock:
            self._database.close()
