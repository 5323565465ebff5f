"""One run, live or stopped, as the operator sees it."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from coral.errors import CoralError, Refused
from coral.ledger import schema
from coral.ledger.state import State
from coral.runs.finding import all_runs, find_run
from coral.runs.folder import RunFolder
from coral.runs.status import status_at, status_of
from coral.runs.trajectory import Entry, entries_of_turn, read_entries
from coral.types import Attempt

if TYPE_CHECKING:
    from coral.progress import Progress
    from coral.runs.library import Library
    from coral.runs.shapes import Status, Verdict, WaitingCall

_STARTING_SECONDS = 30
_MAX_ANSWER = 64 * 1024**2


class Run:
    def __init__(self, path: Path | str) -> None:
        self.folder = RunFolder(Path(path).resolve())
        if not self.folder.ledger.is_file():
            raise CoralError(f"There is no run at {path}.")
        self._shown_path = self.folder.path
        self._state: State | None = State(schema.connect(self.folder.ledger, "ro"))

    @property
    def state(self) -> State:
        if not self._state:
            raise CoralError(f"The `with` block of {self.folder.path} has ended. `open_run` opens it again.")
        return self._state

    @classmethod
    def find(cls, run: str | Path | None = None, task: str | None = None) -> Self:
        """An archive is checked, and unpacked for as long as this process lasts."""
        if run is not None and Path(run).is_file():
            from coral.runs.archives import unpack_for_process

            unpacked = cls(unpack_for_process(Path(run)))
            unpacked._shown_path = Path(run).resolve()
            return unpacked
        return cls(find_run(run, task))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._state:
            self._state.close()
        self._state = None

    def status(self, at: int | None = None) -> Status:
        """Now, or just after the event with that sequence number."""
        if at is None:
            status = status_of(self.folder, self.state, self._activity())
        else:
            status = status_at(self.folder, self.state, at)
        return cast("Status", {**status, "run": str(self._shown_path)})

    def _activity(self) -> dict[str, Any] | None:
        try:
            return self._ask("activity", patience=0) if self.folder.is_live() else None
        except CoralError:
            return {"agents": {}, "grading": []}

    def details(self, attempt: Attempt, *, diff: bool = False, path: str | None = None) -> dict[str, Any]:
        """What the operator may know of an attempt beyond what agents do."""
        details = self.state.withheld(attempt.commit_hash)
        details["spent"] = vars(self.state.spending(f"attempt/{attempt.commit_hash}"))
        details["holdout"] = self.state.data_of(attempt.commit_hash, "holdout")
        details["harness"] = (self.state.data_of(attempt.commit_hash, "seq") or {}).get("harness", {})
        details["lock"] = self.state.environment(details.get("environment", ""))
        if attempt.packages:
            details["installed"] = self.state.package_sets()[attempt.packages][1]
        if (logs := self.folder.public.eval_logs / attempt.commit_hash).is_dir():
            details["eval_logs"] = str(logs)
        if diff:
            from coral.store.repository import GitStore

            details["diff"] = GitStore(self.folder.public.store).diff(
                attempt.parent_hash, attempt.commit_hash, path
            )
        return details

    def event_lines(
        self, after: int = 0, event_type: str | None = None, *, follow: bool = False
    ) -> Iterator[str]:
        if event_type:
            from coral.ledger.storing import EVENT_TYPES

            if event_type not in EVENT_TYPES:
                raise CoralError(f"There is no event type {event_type}. There are: {', '.join(EVENT_TYPES)}.")
        while True:
            more_to_come, last = follow and self.folder.is_live(), self.state.last_seq()
            yield from self.state.event_lines(after, event_type, last)
            if not more_to_come:
                return
            after = max(after, last)
            time.sleep(0.1)

    def send(self, agent_ids: str | Sequence[str], text: str) -> str:
        """Puts a message in mailboxes, and returns its event's id once it is durable."""
        return str(self._ask("send", to=recipients(agent_ids), text=text)["event"])

    def stop(self, *, now: bool = False, wait: bool = True) -> None:
        """With `wait`, it returns once the run has stopped."""
        self._ask("stop", now=now)
        while wait and self.folder.is_live():
            time.sleep(0.02)

    def stop_agent(self, agent_id: str) -> None:
        """It stays stopped, across resumes too, until it is restarted."""
        self._ask("steer", agent=agent_id, held=True, session=None)
        while (
            self._ask("activity")["agents"][agent_id] not in ("held", "stopped")
            and self.state.agent(agent_id).held
        ):
            time.sleep(0.05)

    def restart_agent(self, agent_id: str, session: Literal["fork", "new"] | None = None) -> None:
        self._ask("steer", agent=agent_id, held=False, session=session)

    def waiting_calls(self) -> list[WaitingCall]:
        """The built-in harness's tool calls that await a decision, oldest first."""
        return cast("list[WaitingCall]", self.state.waiting_calls() if self.folder.is_live() else [])

    def decide_call(self, call_id: str, allow: bool, reason: str = "") -> None:
        """The model is told the reason for a denial."""
        self._ask("decide", call=call_id, allowed=allow is True, reason=reason)

    def trajectory(
        self, agent_id: str, turn: str = "", *, follow: bool = False, fork: str = ""
    ) -> Iterator[Entry]:
        """An agent's steps, or those of the turn whose id starts with `turn`."""
        if self.folder.manifest.exists():
            raise Refused("An archive holds no trajectories. They are in the run's own folder.")
        path = RunFolder(self.folder.path, fork).trajectory(self.state.within(fork).agent(agent_id).id)
        if turn and not follow:
            return entries_of_turn(path, turn)
        entries = read_entries(path, lambda: follow and self.folder.is_live())
        return (entry for entry in entries if entry["turn"].startswith(turn))

    def library(self, island: str | None = None) -> Library:
        """The notes and skills of one island, or of all."""
        from coral.runs.library import Library

        islands = sorted({agent.island for agent in self.state.agents()})
        if island is not None and island not in islands:
            raise CoralError(f"This run has no island {island}. Its islands: {', '.join(islands) or 'none'}.")
        return Library(self.folder, islands if island is None else [island], self.state.find_attempt)

    def change_heartbeat(self, agent_id: str | None, verb: str, given: dict[str, Any]) -> None:
        self._ask("heartbeat", agent=agent_id, verb=verb, given=given)

    def export(self, attempt: Attempt | str, branch: str, *, force: bool = False) -> Path:
        """Makes a branch of an attempt, or of a commit, and returns where to clone it from.

        An archive's repository does not last, so that is then a new Git bundle in the current folder.
        """
        from coral.store.git import GitError
        from coral.store.repository import GitStore

        if re.match("(coral|seed)(/|$)", branch):
            raise Refused(f"The branch {branch} is one that coral manages. Choose another name.")
        commit = attempt if isinstance(attempt, str) else attempt.commit_hash
        store, bundle = GitStore(self.folder.public.store), Path.cwd() / f"{branch.replace('/', '-')}.bundle"
        is_archive = self.folder.manifest.exists()
        if is_archive and os.path.lexists(bundle) and not force:
            raise Refused(f"{bundle} is there already. --force replaces it.")
        try:
            store.create_branch(branch, commit, force=force)
            if is_archive:
                store.git.run("bundle", "create", "-q", str(bundle), f"refs/heads/{branch}")
        except GitError as error:
            raise Refused(str(error)) from error
        return bundle if is_archive else store.path

    def verify(
        self, *, key: str | None = None, head: str | None = None, extends: str | None = None
    ) -> Verdict:
        """It can be held to a public key, to its last event's hash, or to the hash of an earlier one."""
        from coral.runs.verifying import Known, verify_run

        return verify_run(self.folder, self.state, Known.of(key, head, extends))

    def _ask(
        self,
        op: str,
        patience: float = _STARTING_SECONDS,
        progress: Progress | None = None,
        more: dict[str, Any] | None = None,
        **request: object,
    ) -> dict[str, Any]:
        """With `progress`, the answer may take any time."""
        import socket

        from coral.sandbox.wire import Wire

        if self.folder.manifest.exists():
            raise CoralError("An archive can only be read.")
        give_up = time.monotonic() + patience
        while self.folder.is_live():
            with socket.socket(socket.AF_UNIX) as connection, self.folder.socket_address() as address:
                connection.settimeout(None if progress else patience or 2)
                if connection.connect_ex(address) == 0:
                    with contextlib.suppress(OSError):
                        wire = Wire(connection.recv, connection.sendall)
                        wire.send(op=op, **request)
                        if more is not None:
                            wire.send(**more)
                        said = None
                        while "progress" in (answer := wire.receive(_MAX_ANSWER)):
                            if progress and said != answer["progress"]:
                                progress.step(said := answer["progress"])
                        return answer
                    raise CoralError(f"The run {self.folder.path} did not answer. See `coral status`.")
            if time.monotonic() >= give_up:
                raise CoralError(
                    f"The run {self.folder.path} is still starting. Try again when its agents run."
                )
            time.sleep(0.05)
        fix = (
            "`coral resume -i TEXT` starts it with a message"
            if op == "send"
            else "`coral resume` starts it again"
        )
        raise CoralError(f"The run {self.folder.path} is not running. {fix}.")


def recipients(agent_ids: str | Sequence[str]) -> list[str]:
    return [agent_ids] if isinstance(agent_ids, str) else list(agent_ids)


def statuses(task: str | None = None, count: int | None = None) -> list[Status]:
    """Of the runs under the nearest `results/`, newest first."""
    found = []
    for path in all_runs(task)[:count]:
        with Run(path) as run:
            found.append(run.status())
    return found
