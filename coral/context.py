"""What the parts of a running host share, and how any of them ends the run."""

from __future__ import annotations

import enum
import functools
import os
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from coral.blueprint.definition import Budget, Definition
from coral.blueprint.swarm import Swarm
from coral.engine import disk
from coral.engine.client import Engine, EngineError
from coral.engine.spec import Limits
from coral.errors import CoralError, Halted, Refused
from coral.faults import is_disk_full
from coral.ledger.state import State
from coral.ledger.writer import Ledger
from coral.runs.folder import RunFolder
from coral.runs.scopes import Scopes
from coral.sandbox.channel import start_thread
from coral.settings import Settings
from coral.spending import Caps, Purse
from coral.store.repository import GitStore
from coral.text import problem_text

Handler = Callable[[Any, dict[str, Any]], None]
Approval = Callable[[str, dict[str, Any]], bool | str]
"""Given a tool's name and arguments. True allows the call; False, or a reason, denies it."""


@dataclass(frozen=True)
class Ties:
    """What a run has from the program that hosts it."""

    approval: Approval | None = None
    on_event: Callable[[dict[str, Any]], object] | None = None
    """Given each step of each agent's trajectory."""
    purse: Purse | None = None
    """A budget that it shares with other runs."""


class Haste(enum.IntEnum):
    DRAIN = 1
    """Agents stop, and every queued attempt is still graded."""
    SOON = 2
    """Agents and running gradings get a few seconds. The queue waits for `resume`."""
    NOW = 3


class Ending:
    """The decision to stop. The first reason stands, but the haste can grow."""

    def __init__(self) -> None:
        self.reason = self.detail = ""
        self.haste = 0
        self.error: BaseException | None = None
        self._changed = threading.Condition()

    def request(self, reason: str, detail: str, haste: Haste, error: BaseException | None = None) -> None:
        with self._changed:
            if not self.haste or (error and not self.error):
                self.reason, self.detail, self.error = reason, detail, error
            self.haste = max(self.haste, haste)
            self._changed.notify_all()

    def wait(self, haste: Haste, seconds: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.haste >= haste, seconds)


def caps_of(stop: Budget, own: Settings) -> Caps:
    return Caps(stop.max_cost_usd or own.max_cost_usd, stop.max_tokens or own.max_tokens, not stop.max_tokens)


@dataclass
class RunContext:
    folder: RunFolder
    ledger: Ledger
    store: GitStore
    engine: Engine
    definition: Definition
    settings: Settings
    run_id: str
    seed: str
    log: Any
    ties: Ties = field(default_factory=Ties)
    ending: Ending = field(default_factory=Ending)

    @property
    def state(self) -> State:
        return self.ledger.state

    def within(self, scope: str, swarm: Swarm) -> RunContext:
        """For Main or a Fork, with that definition."""
        return replace(
            self,
            folder=RunFolder(self.folder.path, scope),
            ledger=self.ledger.within(scope),
            definition=self.definition.with_swarm(swarm),
        )

    @property
    def limits(self) -> Limits:
        asked = self.definition.sandbox
        own = self.settings
        return Limits(
            asked.cpus or own.cpus,
            asked.memory or own.memory,
            asked.pids or own.pids,
            asked.disk or own.disk,
            asked.gpus,
            self._share_cpus()[0],
        )

    @property
    def cpus_for_grading(self) -> list[str]:
        """With grader.exclusive_cpus, those of each worker. No other sandbox of the run has them."""
        return self._share_cpus()[1:]

    def _share_cpus(self) -> list[str]:
        grader = self.definition.grader
        if not (each := grader.exclusive_cpus):
            return [""]
        cpus = [str(number) for number in sorted(os.sched_getaffinity(0))]
        if (left := len(cpus) - each * grader.parallel.max_workers) < 1:
            raise CoralError(
                f"This host has {len(cpus)} CPUs, and grader.exclusive_cpus for each grading worker "
                "would leave agents none. Lower it, or grader.parallel.max_workers."
            )
        return [
            ",".join(cpus[:left]),
            *(",".join(cpus[at : at + each]) for at in range(left, len(cpus), each)),
        ]

    @property
    def default_limits(self) -> Limits:
        own = self.settings
        return Limits(own.cpus, own.memory, own.pids, own.disk)

    @functools.cached_property
    def scopes(self) -> Scopes:
        return Scopes(self.folder, self.state, self.seed, self.definition.sharing.attempts)

    @property
    def caps(self) -> Caps:
        return caps_of(self.definition.run.stop, self.settings)

    def fail(self, error: BaseException) -> None:
        """Ends the run at once. Whatever was acknowledged is in the ledger, so `resume` can go on."""
        if is_disk_full(error):
            error = self.disk_full()
        self.ending.request("halted" if isinstance(error, Halted) else "error", str(error), Haste.NOW, error)
        self.log.error("run failed", exc_info=error)

    def cut_short(self) -> CoralError:
        reached = self.caps.reached(self.state.spending("run"))
        return CoralError(
            f"The run was stopped while its seed was being graded{f': {reached[1]}' if reached else ''}."
        )

    def disk_full(self) -> CoralError:
        return CoralError(
            f"The disk that holds {self.folder.path} is full or nearly so. Nothing is lost: free some space, "
            "and run `coral resume`."
        )

    def check_disk(self) -> None:
        """Call it before blaming a sandbox for a failure that a full disk would explain."""
        if disk.free_space(self.folder.path) < self.settings.min_free_disk:
            self.fail(self.disk_full())

    def spawn(self, work: Callable[..., object], *arguments: object) -> threading.Thread:
        """A thread whose failure ends the run, so that none dies unnoticed."""

        def run() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self.fail(error)

        return start_thread(run)

    def guarded(self, handler: Handler) -> Handler:
        """For requests from outside the host. Only a failing disk or engine lets one end the run."""

        def handle(stream: Any, request: dict[str, Any]) -> None:
            try:
                handler(stream, request)
            except (Refused, ConnectionError):
                raise
            except ValidationError as error:
                raise Refused(problem_text(error)) from error
            except Exception as error:
                if is_disk_full(error) or isinstance(error, (sqlite3.OperationalError, EngineError)):
                    self.fail(error)
                else:
                    self.log.error("request failed", exc_info=error)
                raise Refused("The host could not do that. Its log says why.") from error

        return handle
