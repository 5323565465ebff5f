"""A run, with the steps of a swarm's evolution. Those work on a stopped run too."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from coral.api.plugins import PluginAccess
from coral.errors import CoralError
from coral.progress import Progress
from coral.runs.run import recipients

if TYPE_CHECKING:
    from coral.host.host import Host
    from coral.runs.shapes import ForkFacts

_QUIET = Progress()
_HOST_SECONDS = 5
_standing_by: set[Host] = set()


class Run(PluginAccess):
    def propose(self, file: Path | str, reason: str | None = None) -> str:
        """Makes a Proposal of the operator's own, and returns its id."""
        self.lineage()
        with self._hosted(_QUIET):
            return str(
                self._ask("propose", progress=_QUIET, file=str(Path(file).absolute()), reason=reason)["id"]
            )

    def requests(self, id: str) -> dict[str, str]:
        """What a Fork of a Proposal or a Revision must first be granted, with the purpose of each."""
        lineage = self.lineage()
        source = lineage.source(lineage.find(id, "proposal", "revision"))
        with contextlib.suppress(CoralError):  # Some depend on the settings of the host that will run it.
            return dict(self._ask("requests", patience=_HOST_SECONDS, source=source.id)["requests"])
        from coral.settings import load_settings
        from coral.swarm.asking import still_to_grant

        return still_to_grant(lineage, source, load_settings())

    def fork(
        self,
        id: str,
        *,
        tests: bool = True,
        yes: bool = False,
        grants: Sequence[str] = (),
        ask: Callable[[str], bool] | None = None,
        progress: Progress = _QUIET,
        on_created: Callable[[str], object] = str,
    ) -> ForkFacts:
        """Forks a Proposal or a Revision, and returns after its tests. Given a Fork, it only tests that."""
        from coral.blueprint.grants import Consent, Request
        from coral.runs.evolution import fork_facts

        lineage = self.lineage()
        source = lineage.find(id, "proposal", "revision", "fork")
        if source.startswith("proposal") and lineage.source(source).base != lineage.active().id:
            progress.note("Another Revision has become active since, so this can be tried but not approved.")
        with self._hosted(progress):
            asked = {} if source.startswith("fork_") else self.requests(source)
            requests = [Request.named(name, purpose) for name, purpose in asked.items()]
            granted = Consent(yes, grants, ask).decide(requests, {}, source.partition("_")[0].title())
            made = self._ask("fork", progress=progress, source=source, tests=tests, grants=granted)["id"]
            on_created(made)
            if tests:
                progress.step(f"Running the tests of {made}")
                self._ask("test", progress=progress, fork=made)
        return cast("ForkFacts", fork_facts(lineage, lineage.fork(made)))

    def send_to_fork(
        self, fork: str, agent_ids: str | Sequence[str], text: str, progress: Progress = _QUIET
    ) -> str:
        """Returns the message's event, once the Fork's mailboxes are empty again."""
        found = self.lineage().find(fork, "fork")
        with self._hosted(progress):
            return str(
                self._ask("deliver", progress=progress, fork=found, to=recipients(agent_ids), text=text)[
                    "event"
                ]
            )

    def check_approval(
        self, fork: str, frontier: int, *, override: bool = False, restore_workspaces: bool = False
    ) -> None:
        """Raises what `approve` would as things stand, short of a conflict between commits."""
        from coral.runs.decisions import Decision, check_approval

        lineage = self.lineage()
        running = {agent["id"]: agent["running"] for agent in self.status()["agents"]}
        check_approval(
            lineage,
            Decision(
                lineage.find(fork, "fork"), frontier, "human/operator", "", override, restore_workspaces
            ),
            running,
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

        with (
            contextlib.ExitStack() as closed,
            opening.stand_by(self.folder.path, progress) as host,
            ThreadPoolExecutor(1) as background,
        ):
            _standing_by.add(host)
            closed.callback(_standing_by.remove, host)
            running = background.submit(host.run)
            try:
                try:
                    yield
                except Exception:
                    host.release()
                    raise
                host.release()
                running.result()
            except KeyboardInterrupt:
                host.stop(now=True)
                raise


def stop_standby_hosts() -> None:
    """For those of other threads, which Ctrl-C does not reach. Returns once they have closed."""
    while hosts := list(_standing_by):
        for host in hosts:
            host.stop(now=True)
        time.sleep(0.05)
