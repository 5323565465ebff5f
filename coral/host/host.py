"""A live run, from its first grading to its stop."""

from __future__ import annotations

import contextlib
import sqlite3
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import coral
from coral.agents.packages import Packages
from coral.agents.team import Team
from coral.agents.turn import GRACE_SECONDS
from coral.blueprint.grants import SELF_REPORTED, Consent
from coral.blueprint.team import harnesses_of
from coral.context import Haste, RunContext
from coral.engine import disk
from coral.errors import CoralError, Refused
from coral.gateway.server import Gateway
from coral.grading.grader import Cancelled, Grader
from coral.grading.queue import GradingQueue, record
from coral.host.conditions import met_condition
from coral.host.control import control_socket
from coral.host.creation import operator
from coral.host.images import Images
from coral.host.projections import Projections
from coral.host.readiness import describe_budget
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.progress import Progress
from coral.research import heartbeats
from coral.research.agenda import Agenda
from coral.research.moving import restore
from coral.runs.run import status_of
from coral.sandbox.wire import Wire
from coral.text import one_line
from coral.types import Attempt

MAX_GRADER_ERRORS = 20
MAX_MESSAGE = 100_000

_LAST_WORDS_SECONDS = 2
_WATCH_SECONDS = 0.5


def grade_seed(context: RunContext, grader: Grader, progress: Progress) -> Attempt:
    progress.step("Grading the seed")
    try:
        graded = grader.grade(Attempt(context.seed, "seed", "The seed"))
    except Cancelled:
        graded = None
    if context.ending.error or not graded:
        raise context.ending.error or context.cut_short()
    if graded.result.failure == "seal_broken":
        raise CoralError(graded.result.diagnostics.partition("\nThe end of its output:")[0])
    record(context, graded, events.SeedGraded, [])
    return context.state.find_attempt(context.seed)


class Host:
    """Call `prepare`, then `run`. The other methods may be called from any thread."""

    def __init__(self, context: RunContext, progress: Progress) -> None:
        self.context = context
        self._progress = progress
        self._stack = contextlib.ExitStack()
        self._seconds_before = context.state.run().seconds
        self._began = time.monotonic()
        self._grader_errors = 0
        self._consent = Consent()
        self._handlers = {
            "activity": self._handle_activity,
            "send": self._handle_send,
            "steer": self._handle_steer,
            "heartbeat": self._handle_heartbeat,
            "stop": self._handle_stop,
        }
        images = Images(context, progress)
        self._images = {"submission": images.submission, "grader": images.grader, **images.for_agents()}
        self._watch = disk.DiskWatch(context.folder.path)
        self._agenda = agenda = Agenda(context, harnesses_of(context.definition))
        with context.ledger.transaction():
            agenda.enrol()
        self._stack.callback(Projections(context, agenda).close)
        self._gateway = Gateway(context)
        self._grader = Grader(
            context, self._gateway, images.submission, images.grader, images.for_extra_sandboxes()
        )
        self._queue = GradingQueue(context, self._grader, agenda.on_result)
        packages = Packages(context, images.install_wheels)
        self._team = Team(context, self._images, self._queue, self._gateway, self._watch, agenda, packages)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_work()
        self._stack.close()

    def prepare(self, consent: Consent) -> None:
        """Grades the seed, if that is still to do, while the agents' sandboxes start."""
        context, self._consent = self.context, replace(consent, ask=None)
        if not met_condition(context, self._seconds_before):
            self._team.prepare()
        for line in describe_budget(context):
            self._progress.note(line)
        if context.state.attempt(context.seed) is None:
            with control_socket(context, {**self._handlers, "stop": self._handle_early_stop}):
                seed = grade_seed(context, self._grader, self._progress)
            if given := sorted(self._grader.given):
                self._progress.note(f"The grader lets submitted code read {one_line(', '.join(given), 300)}.")
            if seed.score is None:
                cause = (
                    context.state.withheld(context.seed)["diagnostics"].partition("\nThe end of")[0].strip()
                )
                why = one_line(
                    (cause if seed.failure == "grader_error" else seed.feedback or cause).rpartition("\n")[2],
                    200,
                )
                self._progress.note(f"The seed has no score ({seed.failure}). {why}")
        if context.state.run().self_reported:
            self._accept_self_reported(consent)

    def run(self) -> None:
        """Returns when the run has stopped. Raises if a fault stopped it."""
        context, ending = self.context, self.context.ending
        metered = any(agent.harness.models for agent in self._team.agents.values())
        metered |= bool(context.definition.grader.all_models)
        started = events.RunStarted(
            coral_version=coral.__version__,
            images={name: image.id for name, image in self._images.items()},
            caps=vars(context.caps) if metered else None,
        )
        self._began = time.monotonic()
        context.ledger.append(started, operator())
        context.ledger.listen(self._on_event)
        with control_socket(context, self._handlers):
            self._check_conditions()
            self._queue.start()
            if not ending.haste:
                self._team.begin()
                context.spawn(self._warm_grader)
            watcher = context.spawn(self._watch_disk)
            limit = context.definition.run.stop.max_seconds
            while not ending.wait(Haste.DRAIN, limit and max(limit - self._seconds(), 0.001)):
                self._check_conditions()
            self._wind_down()
            watcher.join()
        stopped = events.RunStopped(
            reason=ending.reason, detail=ending.detail, seconds=round(time.monotonic() - self._began, 3)
        )
        # On a full disk this cannot be written, and `resume` treats the run as killed.
        with contextlib.suppress(*([sqlite3.Error] if ending.error else [])):
            context.ledger.append(stopped, "host")
        if ending.error:
            raise ending.error

    def stop(self, *, now: bool = False) -> None:
        self.context.ending.request("operator", "the operator stopped it", Haste.NOW if now else Haste.SOON)

    def send(self, agent_ids: Sequence[str], text: str) -> Envelope:
        """With no ids, to every agent."""
        if not text.strip() or len(text) > MAX_MESSAGE:
            raise Refused(f"A message needs some text, and at most {MAX_MESSAGE:,} characters.")
        recipients = list(
            dict.fromkeys(name.removeprefix("agent/") for name in agent_ids or self._team.agents)
        )
        for agent_id in recipients:
            self._team.require(agent_id)
        message = events.MessageSent.of_text(operator(), recipients, text.encode(errors="replace").decode())
        return self.context.ledger.append(message, operator())

    def steer(self, agent_id: str, *, held: bool, session: Literal["fork", "new"] | None = None) -> None:
        """Ends an agent's turn and its sandbox. Unless it is `held`, it goes on in a new one."""
        harness = self._team.require(agent_id).harness
        if session and not (harness.can_fork if session == "fork" else harness.has_sessions):
            raise Refused(
                f"{agent_id} runs {harness.name}, which has no sessions to {session.replace('new', 'renew')}."
            )
        event = events.AgentSteered(agent_id=agent_id, held=held, next_session=session)
        self.context.ledger.append(event, operator())

    def restore(self, prefix: str) -> None:
        """Call it before `prepare`."""
        chosen = restore(self.context, self._agenda, list(self._team.agents), prefix, operator())
        self._progress.note(f"Set back to {prefix}: {', '.join(chosen)}.")

    def status(self) -> dict[str, Any]:
        return status_of(self.context.folder, self.context.state, self._activity())

    def _activity(self) -> dict[str, Any]:
        with self.context.state.lock:
            states = {agent.id: "stopped" for agent in self.context.state.agents()}
            states |= {agent.id: agent.state for agent in self._team.agents.values()}
            return {"agents": states, "grading": sorted(self._queue.grading)}

    def _seconds(self) -> float:
        return self._seconds_before + time.monotonic() - self._began

    def _check_conditions(self) -> None:
        if met := met_condition(self.context, self._seconds()):
            self.context.ending.request(*met, Haste.DRAIN)

    def _on_event(self, event: events.Event, _envelope: Envelope) -> None:
        if isinstance(event, events.GraderChecked) and event.self_reported:
            self.context.spawn(self._accept_self_reported, self._consent)
        if isinstance(event, events.ModelCalled):
            self._check_conditions()
        if isinstance(event, events.AttemptGraded):
            self._check_conditions()
            if event.failure == "grader_error":
                self._check_grader_works(event)

    def _accept_self_reported(self, consent: Consent) -> None:
        for request, how in consent.decide([SELF_REPORTED], self.context.state.grants()).items():
            self.context.ledger.append(events.Granted(request=request, how=how), operator())

    def _check_grader_works(self, event: events.AttemptGraded) -> None:
        """Grader errors use none of the attempt budget, so a broken grader would let a run go on for ever."""
        self._grader_errors += 1
        state = self.context.state
        never_worked = not state.total("real") and state.find_attempt(self.context.seed).score is None
        if never_worked and self._grader_errors >= MAX_GRADER_ERRORS:
            problem = (
                f"The grader has failed on the seed and on {self._grader_errors} attempts, and scored none."
            )
            self.context.fail(CoralError(f"{problem} See why with: coral show {event.commit_hash[:12]}"))

    def _warm_grader(self) -> None:
        self._team.await_sandboxes()  # They come first for the processor.
        self._grader.tidy()

    def _watch_disk(self) -> None:
        context = self.context
        while not context.ending.wait(Haste.NOW, _WATCH_SECONDS):
            context.folder.lock_file.touch()
            self._watch.check()
            if disk.free_space(context.folder.path) < context.settings.min_free_disk:
                raise context.disk_full()

    def _wind_down(self) -> None:
        ending = self.context.ending
        self._queue.close(drain=ending.haste == Haste.DRAIN)
        self._team.retire()
        # At a stop condition, an agent that has just been given its result gets time to note it down.
        self._wait(self._team.is_finished, Haste.SOON, time.monotonic() + _LAST_WORDS_SECONDS)
        grace_ends = time.monotonic() + GRACE_SECONDS
        self._team.interrupt()
        self._wait(self._team.is_finished, Haste.NOW, grace_ends)
        if ending.haste == Haste.DRAIN:
            self._team.close()
            self._wait(self._queue.is_finished, Haste.SOON, float("inf"))
            grace_ends = time.monotonic() + GRACE_SECONDS
        self._queue.close(drain=False)
        self._wait(self._queue.is_finished, Haste.NOW, grace_ends)
        self._end_work()

    def _wait(self, is_done: Callable[[], bool], haste: Haste, until: float) -> None:
        while not is_done() and time.monotonic() < until and not self.context.ending.wait(haste, 0.02):
            pass

    def _end_work(self) -> None:
        self.stop(now=True)
        self._queue.close(drain=False)
        closing = self.context.spawn(self._grader.close)
        self._team.close()
        closing.join()
        self._queue.join()
        self._gateway.close()

    def _handle_activity(self, wire: Wire, _request: dict[str, Any]) -> None:
        wire.send(**self._activity())

    def _handle_send(self, wire: Wire, request: dict[str, Any]) -> None:
        wire.send(event=self.send(request["to"], request["text"])["id"])

    def _handle_steer(self, wire: Wire, request: dict[str, Any]) -> None:
        self.steer(request["agent"], held=request["held"], session=request["session"])
        wire.send()

    def _handle_heartbeat(self, wire: Wire, request: dict[str, Any]) -> None:
        heartbeats.change(self.context, operator(), request["agent"], request["verb"], request["given"])
        wire.send()

    def _handle_early_stop(self, wire: Wire, request: dict[str, Any]) -> None:
        self._handle_stop(wire, request)
        self._grader.close()

    def _handle_stop(self, wire: Wire, request: dict[str, Any]) -> None:
        wire.send()
        self.stop(now=request["now"])
