"""A run, with the steps of a swarm's evolution. Those work on a stopped run too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coral.errors import Refused
from coral.progress import Progress
from coral.runs import run

if TYPE_CHECKING:
    from coral.ledger.lineage import Lineage

_QUIET = Progress()


class Run(run.Run):
    @property
    def is_swarm(self) -> bool:
        return self.state.revision_id() is not None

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

    def review(self, id: str, *, diffs: bool = True) -> dict[str, Any]:
        """Of a Proposal, a Fork or a Revision: new grants, the definition's change, commits and results."""
        from coral.runs.evolution import review

        return review(self.folder, self.lineage(), id, diffs=diffs)

    def commit(self, prefix: str, *, diff: bool = False) -> dict[str, Any]:
        """One that a swarm's agent made, or that holds work which a turn's end dropped."""
        from coral.runs.evolution import commit_facts

        return commit_facts(self.folder, self.lineage(), prefix, diff=diff)

    def propose(self, file: Path | str, reason: str | None = None) -> str:
        """Makes a Proposal of the operator's own, and returns its id."""
        self.lineage()
        with self._hosted(_QUIET):
            return str(
                self._ask("propose", progress=_QUIET, file=str(Path(file).absolute()), reason=reason)["id"]
            )

    def fork(
        self,
        id: str,
        *,
        tests: bool = True,
        yes: bool = False,
        grants: Sequence[str] = (),
        ask: Callable[[str], bool] | None = None,
        progress: Progress = _QUIET,
    ) -> dict[str, Any]:
        """Forks a Proposal or a Revision, and returns after its tests. Given a Fork, it only tests that."""
        from coral.blueprint.grants import Consent, Request
        from coral.runs.evolution import fork_facts

        lineage = self.lineage()
        source = lineage.find(id, "proposal", "revision", "fork")
        with self._hosted(progress):
            asked = {} if source.startswith("fork_") else self._ask("requests", source=source)["requests"]
            requests = [Request.named(name, purpose) for name, purpose in asked.items()]
            granted = Consent(yes, grants, ask).decide(requests, {}, source.partition("_")[0].title())
            made = self._ask("fork", progress=progress, source=source, tests=tests, grants=granted)["id"]
        return fork_facts(lineage, lineage.fork(made))

    def send_to_fork(
        self, fork: str, agent_ids: Sequence[str], text: str, progress: Progress = _QUIET
    ) -> str:
        """Returns the message's event, once the Fork's mailboxes are empty again."""
        found = self.lineage().find(fork, "fork")
        with self._hosted(progress):
            return str(
                self._ask("deliver", progress=progress, fork=found, to=list(agent_ids), text=text)["event"]
            )

    def approve(
        self,
        fork: str,
        frontier: int,
        *,
        override: bool = False,
        restore_workspaces: bool = False,
        reason: str = "",
        by: str | None = None,
        progress: Progress = _QUIET,
    ) -> str:
        """Makes the Fork, exactly as at its frontier, the active Revision. Returns that one's id."""
        options = {"override": override, "restore_workspaces": restore_workspaces}
        return str(self._decide("approve", fork, frontier, reason, by, progress, options)["revisionId"])

    def deny(self, fork: str, frontier: int, *, reason: str = "", by: str | None = None) -> None:
        self._decide("deny", fork, frontier, reason, by, _QUIET, {})

    def export_snapshot(self, target: Path | str, revision: str | None = None) -> list[str]:
        """Returns the paths of the links that were left out, since a seed can hold none."""
        from coral.runs.exporting import export_snapshot

        return export_snapshot(self.folder, self.lineage(), Path(target), revision)

    def _decide(
        self,
        op: str,
        fork: str,
        frontier: int,
        reason: str,
        by: str | None,
        progress: Progress,
        options: dict[str, Any],
    ) -> dict[str, Any]:
        found, reason = self.lineage().find(fork, "fork"), reason.encode(errors="replace").decode()
        with self._hosted(progress):
            return self._ask(
                op, progress=progress, fork_id=found, frontier=frontier, reason=reason, by=by, **options
            )

    @contextlib.contextmanager
    def _hosted(self, progress: Progress) -> Iterator[None]:
        """If no host runs it, this process does meanwhile, with Main standing still."""
        if self.folder.is_live():
            yield
            return
        from concurrent.futures import ThreadPoolExecutor

        from coral.host import opening

        with opening.stand_by(self.folder.path, progress) as host, ThreadPoolExecutor(1) as background:
            running = background.submit(host.run)
            try:
                yield
            except KeyboardInterrupt:
                host.stop(now=True)
                raise
            finally:
                host.stop()
                running.result()
