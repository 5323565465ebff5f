"""Reading a run, live or stopped.

Most calls take no longer in a long run. A search does, and so does a task's past status, which is replayed.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from coral.errors import CoralError, Refused
from coral.ledger.schema import NEVER
from coral.runs import run
from coral.runs.folder import RunFolder
from coral.runs.trajectory import Entry, last_entries
from coral.text import one_line
from coral.types import Attempt

if TYPE_CHECKING:
    from coral.ledger.lineage import Lineage, WorkspaceCommit
    from coral.runs.scores import Grouping
    from coral.runs.shapes import Event, Review, ScoreHistory


class Reader(run.Run):
    @property
    def is_swarm(self) -> bool:
        return self.state.revision_id() is not None

    def events(self, after: int = 0, type: str | None = None, *, follow: bool = False) -> Iterator[Event]:
        """Oldest first. With `follow`, it goes on until the run stops."""
        return map(json.loads, self.event_lines(after, type, follow=follow))

    def event(self, seq: int) -> Event:
        if not (found := self.state.event(min(seq, NEVER))):
            raise Refused(f"There is no event {seq}.")
        return cast("Event", found)

    def latest_events(
        self,
        count: int = 50,
        before: int = NEVER,
        *,
        type: str | None = None,
        agent: str | None = None,
        fork: str | None = None,
    ) -> list[Event]:
        from coral.runs.browsing import event_page

        return event_page(self.state, before, count, type, agent, fork)

    def steps(
        self, agent_id: str, before: int | None = None, *, fork: str = "", size: int = 60_000
    ) -> tuple[list[Entry], int | None]:
        """The end of an agent's trajectory, and the `before` that gives the part ahead of it."""
        path = RunFolder(self.folder.path, fork).trajectory(self.state.within(fork).agent(agent_id).id)
        return last_entries(path, before, size)

    def resources(self, agent_id: str) -> dict[str, float]:
        """Its sandbox's limits, and from a second after the first call its use. Empty if it has none."""
        try:
            return self._ask("resources", patience=0, agent=agent_id)
        except CoralError:
            return {}

    def attempts(
        self,
        count: int = 20,
        *,
        skip: int = 0,
        recent: bool = False,
        agent: str | None = None,
        search: str | None = None,
        budget_class: str | None = "real",
    ) -> list[Attempt]:
        """The best first, or the newest. With no `budget_class`, tune attempts and grader errors too."""
        return self.state.attempts(
            count=count, skip=skip, recent=recent, agent=agent, search=search, budget_class=budget_class
        )

    def attempt(self, prefix: str) -> Attempt:
        return self.state.find_attempt(prefix)

    def eval_logs(self, attempt: Attempt) -> dict[str, Path]:
        """The files that its grading kept, by name."""
        root = self.folder.public.eval_logs / attempt.commit_hash
        found = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
        # A folder that was copied here may hold links.
        return {
            str(path.relative_to(root)): path
            for path in sorted(found)
            if path.resolve() == path and path.is_file()
        }

    def diff(self, base: str | None, head: str, path: str | None = None) -> str:
        """Between two of the run's commits. Large files are cut, at 2 MiB if `path` names one."""
        from coral.runs.stores import locate

        store, head = locate(self.folder, head)
        return store.diff(base and locate(self.folder, base)[1], head, path)

    def score_history(self, by: Grouping = "run") -> ScoreHistory:
        from coral.runs.scores import score_history

        return score_history(self.state, by)

    def lineage(self, at: int | None = None) -> Lineage:
        from coral.ledger.lineage import Lineage

        if not self.is_swarm:
            raise Refused(
                f"{self.folder.path} is a task's run. Only a swarm has Revisions, Proposals and Forks."
            )
        return Lineage(self.state) if at is None else Lineage(self.state, at)

    def evolution(self, count: int = -1, at: int | None = None) -> dict[str, Any]:
        """Its Revisions, Proposals and Forks, the newest `count` of each."""
        from coral.runs.evolution import overview

        return overview(self.lineage(at), count)

    def review(self, id: str, *, diffs: bool = True, path: str | None = None) -> Review:
        """Of a Proposal, a Fork or a Revision: new grants, the definition's change, commits and results."""
        from coral.runs.evolution import review

        return cast("Review", review(self.folder, self.lineage(), id, diffs=diffs, path=path))

    def commit(self, prefix: str, *, diff: bool = False, path: str | None = None) -> dict[str, Any]:
        """One that a swarm's agent made, or that holds work which a turn's end dropped."""
        from coral.runs.evolution import commit_facts

        return commit_facts(self.folder, self.lineage(), prefix, diff=diff, path=path)

    def commits(self, agent_id: str, count: int = 50, head: str | None = None) -> list[WorkspaceCommit]:
        """Those that led to a swarm agent's head on Main, or to that commit. Newest first."""
        return self.lineage().commits(agent_id, head or self.state.agent(agent_id).head, count=count)[::-1]

    def threads(self, count: int = 50, before: int = NEVER) -> list[dict[str, Any]]:
        from coral.runs.browsing import threads

        return threads(self.state, before, count)

    def thread(self, id: str, count: int = -1, after: int = 0) -> list[Event]:
        """A message from outside, or a test's inputs, and all that followed."""
        if not self.lineage().thread_start(id):
            raise Refused(f"There is no thread {one_line(id)}.")
        return cast("list[Event]", self.state.events_about(f"thread/{id}", after=after, count=count))
