"""Questions about a swarm's Revisions, Proposals, Forks and commits, now or at a past event."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from coral.errors import Refused
from coral.ledger.schema import DEPLOYED_PLUGINS, NEVER
from coral.ledger.state import State
from coral.text import one_line

MAX_LISTED_COMMITS = 1000


@dataclass(frozen=True)
class Source:
    """A Revision or a Proposal."""

    id: str
    seq: int
    kind: str
    base: str | None
    author: str
    reason: str
    fork_id: str | None
    """The Fork that a Revision came from."""
    frontier: int
    recorded_at: str
    definition: dict[str, Any]
    agents: dict[str, dict[str, Any]]

    @property
    def pins(self) -> dict[str, str]:
        return {plugin["id"]: plugin["commit"] for plugin in self.definition["plugins"]}

    @property
    def heads(self) -> dict[str, str]:
        return {agent_id: agent["head"] for agent_id, agent in self.agents.items()}


@dataclass(frozen=True)
class Fork:
    id: str
    seq: int
    source_id: str
    base: str
    baseline_of: str | None
    runs_tests: int
    frontier: int
    graded: int | None
    tested: int | None
    decided: int | None
    """These three are the sequence numbers of those events."""
    verdict: str | None


@dataclass(frozen=True)
class WorkspaceCommit:
    scope: str
    agent_id: str
    seq: int
    commit_hash: str
    parent: str
    event_id: str
    message: str


class Lineage:
    def __init__(self, state: State, at: int = NEVER - 1) -> None:
        self.state = state
        self.at = at

    def find(self, text: str, *kinds: str) -> str:
        """The whole id of one of these kinds, from its start, with or without the kind."""
        start = text.strip().lower()
        starts = {start if "_" in start else f"{kind}_{start}" for kind in kinds}
        query = "SELECT id FROM {} WHERE id >= ?1 AND id < ?1 || 'g' LIMIT 2"
        found = [
            found_id
            for each in starts
            if start and each.partition("_")[0] in kinds
            for (found_id,) in self.state.rows(
                query.format("forks" if each.startswith("fork_") else "sources"), each
            )
        ]
        if len(found) != 1:
            what = " or ".join(kind.title() for kind in kinds)
            problem = f"More than one {what} has" if found else f"No {what} has"
            raise Refused(
                f"{problem} an id that starts with '{one_line(text)}'. `coral proposals` lists them."
            )
        return str(found[0])

    def active(self) -> Source:
        for revision in self.sources("revision", 1):
            return revision
        raise Refused("There is no Revision here: that takes a swarm, from `coral create`.")

    def source(self, source_id: str) -> Source:
        return self._sources("id = ?", source_id)[0]

    def sources(self, kind: str, count: int = -1) -> list[Source]:
        """Newest first."""
        return self._sources("kind = ? AND seq <= ? ORDER BY seq DESC LIMIT ?", kind, self.at, count)

    def fork(self, fork_id: str) -> Fork:
        return self._forks("id = ?", fork_id)[0]

    def forks(self, source_id: str | None = None, count: int = -1) -> list[Fork]:
        """Newest first, without the throwaway ones."""
        whose = "source_id = ?" if source_id else "? IS NULL"
        rest = f"{whose} AND +baseline_of IS NULL AND seq <= ? ORDER BY seq DESC LIMIT ?"
        return self._forks(rest, source_id, self.at, count)

    def open_proposals(self, base: Source) -> list[str]:
        """The ids of those on this Revision that have no Fork, or an undecided one. Newest first."""
        query = f"""
            SELECT id FROM sources WHERE kind = 'proposal' AND seq BETWEEN ?1 AND ?2 AND base = ?3 AND (
                SELECT coalesce(max(coalesce(decided, {NEVER})), {NEVER}) FROM forks
                WHERE source_id = sources.id AND +baseline_of IS NULL AND forks.seq <= ?2
            ) > ?2 ORDER BY seq DESC"""
        return [id for (id,) in self.state.rows(query, base.seq, self.at, base.id)]

    def open_forks(self) -> list[str]:
        """The ids of the undecided ones, newest first."""
        query = f"""
            SELECT id FROM forks WHERE +baseline_of IS NULL AND seq <= ?1 AND coalesce(decided, {NEVER}) > ?1
            ORDER BY seq DESC"""
        return [id for (id,) in self.state.rows(query, self.at)]

    def baseline(self, fork_id: str) -> Fork | None:
        return next(iter(self._forks("baseline_of = ? AND seq <= ?", fork_id, self.at)), None)

    def data(self, seq: int) -> dict[str, Any]:
        envelope = self.state.event(seq)
        assert envelope
        return dict(envelope["data"])

    def head(self, agent_id: str, scope: str = "") -> str:
        return str(self._latest("commit_hash FROM heads", scope, agent_id))

    def deployed_plugins(self) -> set[str]:
        """By any Revision."""
        return {plugin_id for (plugin_id,) in self.state.rows(DEPLOYED_PLUGINS, NEVER)}

    def draft(self, plugin_id: str) -> str:
        return self.head(f"plugin/{plugin_id}")

    def turns(self, agent_id: str, scope: str = "") -> int:
        return int(self._latest("number FROM turns", scope, agent_id) or 0)

    def commit(self, commit: str, agent_id: str | None = None) -> WorkspaceCommit | None:
        query = (
            "commit_hash >= ? AND commit_hash < ? AND agent_id = coalesce(?, agent_id) AND parent IS NOT NULL"
        )
        rows = self.state.rows(
            f"SELECT * FROM heads INDEXED BY heads_by_commit WHERE {query} LIMIT 1",
            commit,
            commit + "g",
            agent_id,
        )
        return WorkspaceCommit(*rows[0]) if rows else None

    def commits(
        self, agent_id: str, head: str, since: str | None = None, count: int = MAX_LISTED_COMMITS
    ) -> list[WorkspaceCommit]:
        """The last of those that led from `since` to `head`, oldest first."""
        found: list[WorkspaceCommit] = []
        while head and head != since and len(found) < count and (commit := self.commit(head, agent_id)):
            found.append(commit)
            head = commit.parent
        return found[::-1]

    def deliveries(self, thread: str) -> int:
        return sum(
            count for (count,) in self.state.rows("SELECT deliveries FROM threads WHERE id = ?", thread)
        )

    def thread_start(self, thread: str) -> int:
        """The sequence number of its first message, or 0 if it has none."""
        return sum(seq for (seq,) in self.state.rows("SELECT seq FROM threads WHERE id = ?", thread))

    def _latest(self, column: str, scope: str, agent_id: str) -> Any:
        query = f"SELECT {column} WHERE scope = ? AND agent_id = ? AND seq <= ? ORDER BY seq DESC LIMIT 1"
        return next((value for (value,) in self.state.rows(query, scope, agent_id, self.at)), None)

    def _sources(self, rest: str, *values: object) -> list[Source]:
        rows = self.state.rows(f"SELECT * FROM sources WHERE {rest}", *values)
        return [Source(*row[:-2], *map(json.loads, row[-2:])) for row in rows]

    def _forks(self, rest: str, *values: object) -> list[Fork]:
        return [
            self._as_it_was(Fork(*row))
            for row in self.state.rows(f"SELECT * FROM forks WHERE {rest}", *values)
        ]

    def _as_it_was(self, fork: Fork) -> Fork:
        later: dict[str, Any] = {
            name: None for name in ("graded", "tested", "decided") if (getattr(fork, name) or 0) > self.at
        }
        if "decided" in later:
            later["verdict"] = None
        if fork.frontier > self.at:
            seen = [
                event["seq"]
                for event in self.state.events_about("*", fork.id, last=self.at, count=1, newest=True)
            ]
            later["frontier"] = max([*seen, later.get("graded", fork.graded) or 0])
        return replace(fork, **later)
