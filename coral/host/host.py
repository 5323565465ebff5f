"""A live run, until its stop: what a task's host and a swarm's have in common."""

from __future__ import annotations

import contextlib
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import coral
from coral.agents import approvals
from coral.agents.team import Team
from coral.agents.turn import GRACE_SECONDS
from coral.blueprint.grants import Consent
from coral.blueprint.team import harnesses_of
from coral.context import Handler, Haste, RunContext
from coral.engine import disk
from coral.engine.spec import Image
from coral.errors import Refused
from coral.gateway.server import Gateway
from coral.host.conditions import met_condition
from coral.host.control import control_socket
from coral.host.operator import operator
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.progress import Progress
from coral.runs.heads import sign_head
from coral.runs.status import status_of
from coral.sandbox.wire import MAX_MAIL, Wire

_LAST_WORDS_SECONDS = 2
_WATCH_SECONDS = 0.5
_SIGNING_SECONDS = 5


class Host(ABC):
    """Call `prepare`, then `run`. The other methods may be called from any thread."""

    def __init__(self, context: RunContext, progress: Progress) -> None:
        self.context = context
        self._progress = progress
        self._stack = contextlib.ExitStack()
        self._seconds_before = context.state.run().seconds
        self._began = time.monotonic()
        self._start_is_recorded = False
        self._images: Mapping[str, Image] = {}
        self._watch = disk.DiskWatch(context.folder.path)
        self._gateway = Gateway(context)
        approvals.note_callback(context)
        self._handlers: dict[str, Handler] = {
            "activity": lambda wire, _: wire.send(**self._activity()),
            "send": lambda wire, request: wire.send(event=self.send(request["to"], request["text"])["id"]),
            "resources": lambda wire, request: wire.send(**self.team.require(request["agent"]).resources()),
            "decide": self._handle_decide,
            "steer": self._handle_steer,
            "stop": self._handle_stop,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_work()
        self._stack.close()

    @property
    @abstractmethod
    def team(self) -> Team: ...

    @abstractmethod
    def prepare(self, consent: Consent) -> None: ...

    @abstractmethod
    def _begin_work(self) -> None: ...

    @abstractmethod
    def _wind_down(self) -> None: ...

    @abstractmethod
    def _end_work(self) -> None:
        """At once. It may be called again."""

    def run(self) -> None:
        """Returns when the run has stopped. Raises if a fault stopped it."""
        context, ending = self.context, self.context.ending
        self._began = time.monotonic()
        context.ledger.listen(self._on_event)
        self._begin_work()
        with control_socket(context, self._handlers):
            watcher = context.spawn(self._watch_disk)
            limit = context.definition.run.stop.max_seconds
            while not ending.wait(Haste.DRAIN, limit and max(limit - self._seconds(), 0.001)):
                self._check_conditions()
            self._wind_down()
            self._end_work()
            watcher.join()
        stopped = events.RunStopped(
            reason=ending.reason, detail=ending.detail, seconds=round(time.monotonic() - self._began, 3)
        )
        # On a full disk this cannot be written, and `resume` treats the run as killed.
        with contextlib.suppress(*([sqlite3.Error] if ending.error else [])):
            approvals.withdraw_all(context)
            if self._start_is_recorded or ending.reason != "operator":
                self._record_start()
                context.ledger.append(stopped, "host")
        if ending.error:
            raise ending.error

    def stop(self, *, now: bool = False) -> None:
        self.context.ending.request("operator", "the operator stopped it", Haste.NOW if now else Haste.SOON)

    def send(self, agent_ids: Sequence[str], text: str) -> Envelope:
        """With no ids, to every agent."""
        with self.context.ledger.transaction():
            message = self._message(agent_ids or list(self.team.agents), text)
            for agent_id in message.recipients:
                self._require_agent(agent_id)
            return self.context.ledger.append(message, operator())

    def steer(self, agent_id: str, *, held: bool, session: Literal["fork", "new"] | None = None) -> None:
        """Ends an agent's turn and its sandbox. Unless it is `held`, it goes on in a new one."""
        harness = self.team.require(agent_id).harness
        if session and not (harness.can_fork if session == "fork" else harness.has_sessions):
            raise Refused(
                f"{agent_id} runs {harness.name}, which has no sessions to {session.replace('new', 'renew')}."
            )
        event = events.AgentSteered(agent_id=agent_id, held=held, next_session=session)
        self.context.ledger.append(event, operator())

    def status(self) -> dict[str, Any]:
        return status_of(self.context.folder, self.context.state, self._activity())

    def _require_agent(self, agent_id: str) -> None:
        self.team.require(agent_id)

    def _message(self, agent_ids: Sequence[str], text: str) -> events.MessageSent:
        if not text.strip() or len(text) > MAX_MAIL:
            raise Refused(f"A message needs some text, and at most {MAX_MAIL:,} characters.")
        recipients = list(dict.fromkeys(name.removeprefix("agent/") for name in agent_ids))
        return events.MessageSent.of_text(operator(), recipients, text.encode(errors="replace").decode())

    def _record_start(self) -> None:
        context = self.context
        with context.state.lock:
            if self._start_is_recorded:
                return
            models = [harness.models for harness in harnesses_of(context.definition).values()]
            started = events.RunStarted(
                coral_version=coral.__version__,
                images={name: image.id for name, image in self._images.items()},
                caps=vars(context.caps) if any(models) or context.definition.grader.all_models else None,
            )
            context.ledger.append(started, operator())
            self._start_is_recorded = True

    def _activity(self) -> dict[str, Any]:
        with self.context.state.lock:
            states = dict.fromkeys(self.context.state.heads(), "stopped")
            return {
                "agents": states | {agent.id: agent.state for agent in self.team.agents.values()},
                "grading": [],
            }

    def _seconds(self) -> float:
        return self._seconds_before + time.monotonic() - self._began

    def _check_conditions(self) -> None:
        if met := met_condition(self.context, self._seconds()):
            self.context.ending.request(*met, Haste.DRAIN)

    def _on_event(self, event: events.Event, _envelope: Envelope) -> None:
        if isinstance(event, (events.ModelCalled, events.AttemptGraded)):
            self._check_conditions()

    def _watch_disk(self) -> None:
        context, signed, signed_at = self.context, (0, ""), time.monotonic()
        while not context.ending.wait(Haste.NOW, _WATCH_SECONDS):
            context.folder.lock_file.touch()
            if time.monotonic() - signed_at > _SIGNING_SECONDS and context.ledger.head != signed:
                signed, signed_at = context.ledger.head, time.monotonic()
                sign_head(context.folder, context.run_id, *signed)
            self._watch.check()
            context.check_disk()

    def _dismiss_team(self) -> float:
        """Returns when its grace was to end."""
        self.team.retire()
        # At a stop condition, an agent that has just been given its result gets time to note it down.
        self._wait(self.team.is_finished, Haste.SOON, time.monotonic() + _LAST_WORDS_SECONDS)
        grace_ends = time.monotonic() + GRACE_SECONDS
        self.team.interrupt()
        self._wait(self.team.is_finished, Haste.NOW, grace_ends)
        return grace_ends

    def _wait(self, is_done: Callable[[], bool], haste: Haste, until: float) -> None:
        while not is_done() and time.monotonic() < until and not self.context.ending.wait(haste, 0.02):
            pass

    def _handle_decide(self, wire: Wire, request: dict[str, Any]) -> None:
        approvals.decide(self.context, request["call"], request["allowed"], request["reason"], operator())
        wire.send()

    def _handle_steer(self, wire: Wire, request: dict[str, Any]) -> None:
        self.steer(request["agent"], held=request["held"], session=request["session"])
        wire.send()

    def _handle_stop(self, wire: Wire, request: dict[str, Any]) -> None:
        wire.send()
        self.stop(now=request["now"])
