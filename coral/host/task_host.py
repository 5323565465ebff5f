"""The host of a task: its agents make attempts, and it grades them."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from typing import Any

from coral.agents.packages import Packages
from coral.agents.requests import AgentRequests
from coral.agents.researcher import Researcher
from coral.agents.team import Team
from coral.agents.turn import GRACE_SECONDS
from coral.blueprint.grants import SELF_REPORTED, Consent
from coral.blueprint.team import harnesses_of
from coral.context import Haste, RunContext
from coral.errors import CoralError
from coral.grading.grader import Grader
from coral.grading.queue import GradingQueue, record
from coral.grading.runner import Cancelled
from coral.host import corrections, holdout
from coral.host.conditions import SHARED_BUDGET, met_condition
from coral.host.control import control_socket
from coral.host.host import Host
from coral.host.images import Images
from coral.host.operator import operator
from coral.host.projections import Projections
from coral.host.readiness import describe_budget
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.progress import Progress
from coral.research import heartbeats
from coral.research.agenda import Agenda
from coral.research.moving import restore
from coral.runs.report import grader_words
from coral.sandbox.wire import Wire
from coral.sharing.history import History
from coral.text import one_line
from coral.types import Attempt

MAX_GRADER_ERRORS = 20
_HEAD_START_SECONDS = 0.25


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


class TaskHost(Host):
    def __init__(self, context: RunContext, progress: Progress) -> None:
        images, folder = Images(context, progress), context.folder
        built = {"submission": images.submission, "grader": images.grader, **images.for_agents()}
        super().__init__(context, progress)
        self._images, self._recipes = built, images
        self._grader_errors = 0
        self._consent = Consent()
        self._handlers |= {"heartbeat": self._handle_heartbeat, "invalidate": self._handle_invalidate}
        self._agenda = agenda = Agenda(context, harnesses_of(context.definition))
        with context.ledger.transaction():
            agenda.enrol()
        self._stack.callback(Projections(context, agenda).close)
        self._grader = images.make_grader(self._gateway)
        self._queue = queue = GradingQueue(context, self._grader, agenda.on_result)
        packages = Packages(context, images.install_wheels)
        histories = {
            name: History(folder.history(name), folder.scope(name).path)
            for name in context.definition.islands.names
        }

        def duty_of(agent_id: str) -> Researcher:
            return Researcher(
                context, agent_id, agenda, AgentRequests(context, queue, agent_id, packages, histories)
            )

        self._team = Team(context, self._images, self._gateway, self._watch, duty_of)

    @property
    def team(self) -> Team:
        return self._team

    def prepare(self, consent: Consent) -> None:
        """Grades the seed, if that is still to do, while the agents' sandboxes start."""
        context, self._consent = self.context, replace(consent, ask=None)
        corrections.finish_regrade(context, self._grader, self._agenda, self._progress)
        if not met_condition(context, self._seconds_before):
            self._team.prepare()
        for line in describe_budget(context):
            self._progress.note(line)
        if context.state.attempt(context.seed) is None:
            with control_socket(context, {**self._handlers, "stop": self._handle_early_stop}):
                seed = grade_seed(context, self._grader, self._progress)
            if given := sorted(self._grader.runner.given):
                self._progress.note(f"The grader lets submitted code read {one_line(', '.join(given), 300)}.")
            if seed.score is None:
                why = one_line(grader_words({**vars(seed), **context.state.withheld(context.seed)}), 200)
                self._progress.note(f"The seed has no score ({seed.failure}). {why}")
        if context.state.run().self_reported:
            self._accept_self_reported(consent)

    def restore(self, prefix: str) -> None:
        """Call it before `prepare`."""
        chosen = restore(self.context, self._agenda, list(self._team.agents), prefix, operator())
        self._progress.note(f"Set back to {prefix}: {', '.join(chosen)}.")

    def _begin_work(self) -> None:
        self._record_start()
        self._check_conditions()
        self._queue.start()
        if not self.context.ending.haste:
            self._team.begin()
            self.context.spawn(self._warm_grader)

    def _activity(self) -> dict[str, Any]:
        with self.context.state.lock:
            return {**super()._activity(), "grading": sorted(self._queue.grading)}

    def _on_event(self, event: events.Event, envelope: Envelope) -> None:
        super()._on_event(event, envelope)
        if isinstance(event, events.GraderChecked) and event.self_reported:
            self.context.spawn(self._accept_self_reported, self._consent)
        if isinstance(event, events.AttemptGraded) and event.failure == "grader_error":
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
        """The agents' sandboxes and programs come first for the processor."""
        self._team.await_sandboxes()
        if not self.context.ending.wait(Haste.DRAIN, _HEAD_START_SECONDS):
            self._grader.tidy()

    def _wind_down(self) -> None:
        ending = self.context.ending
        self._queue.close(drain=ending.haste == Haste.DRAIN)
        grace_ends = self._dismiss_team()
        if ending.haste == Haste.DRAIN:
            self._team.close()
            self._wait(self._queue.is_finished, Haste.SOON, float("inf"))
            grace_ends = time.monotonic() + GRACE_SECONDS
        self._queue.close(drain=False)
        self._wait(self._queue.is_finished, Haste.NOW, grace_ends)
        if ending.haste == Haste.DRAIN and ending.reason != SHARED_BUDGET:
            self._grade_held_out()

    def _grade_held_out(self) -> None:
        context, best = self.context, self.context.state.best()
        if not (context.definition.grader.holdout and best) or context.state.data_of(
            best.commit_hash, "holdout"
        ):
            return

        def grade() -> None:
            with contextlib.suppress(Cancelled):
                holdout.grade_held_out(context, grader, best.commit_hash)

        self._grader.close()
        with holdout.holdout_grader(context, self._recipes, self._gateway) as grader:
            grading = context.spawn(grade)
            self._wait(lambda: not grading.is_alive(), Haste.SOON, float("inf"))
        grading.join()

    def _end_work(self) -> None:
        self.stop(now=True)
        self._queue.close(drain=False)
        closing = self.context.spawn(self._grader.close)
        self._team.close()
        closing.join()
        self._queue.join()
        self._gateway.close()

    def _handle_heartbeat(self, wire: Wire, request: dict[str, Any]) -> None:
        heartbeats.change(self.context, operator(), request["agent"], request["verb"], request["given"])
        wire.send()

    def _handle_invalidate(self, wire: Wire, request: dict[str, Any]) -> None:
        wire.send(
            commits=corrections.invalidate(self.context, self._agenda, request["hashes"], request["reason"])
        )

    def _handle_early_stop(self, wire: Wire, request: dict[str, Any]) -> None:
        self._handle_stop(wire, request)
        self._grader.close()
