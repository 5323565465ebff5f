"""The turn loop: take the mailbox, run the harness, record the turn."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable
from typing import Literal

from coral.agents.driver import ACTOR, Driver
from coral.agents.pacing import Pacing
from coral.agents.quarters import Quarters
from coral.agents.requests import AgentRequests
from coral.agents.turn import TurnEnd
from coral.context import RunContext
from coral.engine.client import EngineError
from coral.engine.sandbox import FINISHED, Sandbox
from coral.errors import Refused
from coral.gateway.caller import Caller
from coral.harnesses.base import Harness, Step
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.research import prompts
from coral.research.agenda import Agenda
from coral.research.moving import migrate
from coral.text import format_duration

_BRIEF_TURN_SECONDS = 5
_FIRST_TRIES = 3
_REJECTED = (400, 403, 413)


class Agent:
    def __init__(
        self,
        context: RunContext,
        agent_id: str,
        harness: Harness,
        quarters: Quarters,
        requests: AgentRequests,
        caller: Caller,
        agenda: Agenda,
    ) -> None:
        self.id = agent_id
        self.harness = harness
        self.halted: str | None = None
        """Why it gets no more turns until it is restarted, or the run is resumed."""
        self.prepared = threading.Event()
        self._context = context
        self._quarters = quarters
        self._requests = requests
        self._caller = caller
        self._driver = Driver(context, agent_id, harness, caller, requests, agenda.brief(agent_id))
        self._agenda = agenda
        self._waiting_for: str | None = None
        self._overstayed = False
        requests.check_may_submit = self._check_may_submit
        self._pacing = Pacing(context.definition.agents)
        self._state = "starting"
        self._wake = threading.Event()
        self._retired = self._cut_short = self._steered = False

    @property
    def state(self) -> str:
        if self._state != "working":
            return self._state
        return self._caller.waiting or ("awaiting result" if self._requests.awaited else "working")

    def wake(self) -> None:
        """It has mail. A model's turn ends for that at its next call, when no work can be lost."""
        self._wake.set()

    def on_graded(self) -> None:
        if self._waiting_for:
            self._wake.set()

    def retire(self) -> None:
        """It may finish its turn, but gets no other."""
        self._retired = True
        self._wake.set()

    def interrupt(self) -> None:
        self._cut_short = True
        if turn := self._driver.turn:
            turn.interrupt()

    def steer(self) -> None:
        """The operator has stopped or restarted it, as the ledger says."""
        self.interrupt()
        self._steered = True  # Last, since the loop answers this by forgetting the interruption.
        self._wake.set()

    def kill(self) -> None:
        self._cut_short = True
        self.retire()
        if sandbox := self._quarters.sandbox:
            sandbox.stop()

    def run(self, may_begin: threading.Event, delay: float, on_halt: Callable[[Agent], None]) -> None:
        """The sandbox starts at once; turns wait for `may_begin`, and then for `delay` seconds."""
        try:
            self._quarters.open()
            self.prepared.set()
            may_begin.wait()
            self._wake.wait(delay)
            while not self._retired:
                self._step()
                if self.halted:
                    on_halt(self)
        finally:
            self.prepared.set()
            self._state = "stopped"
            self._quarters.close()
            self._driver.close()

    def _step(self) -> None:
        self._wake.clear()
        if self._steered:
            self._steered = self._cut_short = False
            self.halted, self._pacing = None, Pacing(self._context.definition.agents)
            self._quarters.close()
        if self._context.state.agent(self.id).destination:
            self._move()
        if self.halted or self._context.state.agent(self.id).held:
            self._quarters.close()
            with self._context.ledger.transaction():
                self._agenda.excuse(self.id)
            return self._wait("halted" if self.halted else "held")
        sandbox = self._quarters.open()
        inputs = self._mail()
        if not inputs:
            return self._wait(str(self._waiting_for))
        if self._retired:
            return None
        submitted, began = self._requests.submitted, time.monotonic()
        end = TurnEnd(sandbox.stopped.detail) if sandbox.stopped else self._take_turn(sandbox, inputs)
        if sandbox.stopped:
            self._replace(sandbox)
        if not (self.halted or self._cut_short or self._context.ending.haste):
            steady = time.monotonic() - began >= _BRIEF_TURN_SECONDS or self._has_yielded()
            self._rest(end, fruitful=self._requests.submitted > submitted or (steady and not end.failure))
        return None

    def _move(self) -> None:
        self._state, self._overstayed = "migrating", False
        self._quarters.detach()
        if not self._retired:  # Otherwise it may have been cut off before its clone could stand alone.
            with self._requests.submitting:
                migrate(self._context, self._agenda, self.id)

    def _check_may_submit(self) -> None:
        """A plain program may never end its turn, so it gets one more attempt before it is moved."""
        self._agenda.check_may_submit()
        if not self.harness.has_sessions and (island := self._context.state.agent(self.id).destination):
            if self._overstayed and self._driver.turn:
                self._driver.turn.interrupt()
                raise Refused(
                    f"You are moving to {island}. Your files are kept; submit them in your next turn."
                )
            self._overstayed = True

    def _has_ever_worked(self) -> bool:
        """If so, whatever is wrong may pass. If not, it is most likely a mistake in the task."""
        row, spent = self._context.state.agent(self.id), self._context.state.spending(self._caller.id)
        return bool(
            spent.calls > spent.estimated_calls or (self.harness.setup.own_login and row.told) or row.attempts
        )

    def _has_yielded(self) -> bool:
        return bool(self._driver.turn and self._driver.turn.interrupted)

    def _wait(self, state: str, seconds: float | None = None) -> None:
        self._state = state
        if not self._retired:
            self._wake.wait(seconds)

    def _rest(self, end: TurnEnd, *, fruitful: bool) -> None:
        """A message from outside cuts a rest short."""
        seconds = self._pacing.rest(fruitful)
        upstream_busy = self._caller.last_status == 429 or self._caller.last_status >= 500
        if self._pacing.unanswered >= _FIRST_TRIES and not upstream_busy and not self._has_ever_worked():
            self.halted = end.failure
        elif end.failure and not (fruitful or upstream_busy) and (pause := self._pacing.pause_after_crash()):
            self._context.ledger.append(events.AgentPaused(agent_id=self.id, seconds=pause), ACTOR)
            self._wait("paused", pause)
        elif seconds:
            self._wait("resting", seconds)

    def _mail(self) -> list[Envelope]:
        state = self._context.state
        with self._context.ledger.transaction():
            inputs = state.mailbox(self.id)
            self._waiting_for = None if inputs else self._agenda.when_idle(self.id)
            return inputs or state.mailbox(self.id)

    def _take_turn(self, sandbox: Sandbox, inputs: list[Envelope]) -> TurnEnd:
        context, turn_id, began = self._context, str(uuid.uuid4()), time.monotonic()
        self._state = "working"
        context.log.info("turn started", agent=self.id, inputs=len(inputs))
        # The upstream may be rejecting something in the session's history, which every call sends again.
        on_trial = self._pacing.unanswered % 3 == 2 and self._caller.last_status in _REJECTED
        self._caller.last_status = 0
        end = self._driver.run(sandbox, turn_id, inputs, self._wake.is_set, lambda: self._cut_short, on_trial)
        seconds = time.monotonic() - began
        heard = bool(self._driver.turn and self._driver.turn.heard)
        self._pacing.unanswered = self._pacing.unanswered + 1 if end.failure and not heard else 0
        lost_engine = sandbox.stopped and sandbox.stopped.reason == "engine"
        cancelled = self._cut_short or lost_engine or (end.failure and context.ending.haste)
        outcome: Literal["cancelled", "failed", "completed"]
        outcome = "cancelled" if cancelled else "failed" if end.failure else "completed"
        causes = [message["id"] for message in inputs]
        turn = events.TurnRecorded(
            turn_id=turn_id,
            agent_id=self.id,
            input_event_ids=causes,
            outcome=outcome,
            failure=end.failure if outcome == "failed" else None,
            # A session keeps what it was told. A plain program that is stopped may not have acted on it.
            consumed=outcome == "completed" or (heard and (self.harness.has_sessions or not cancelled)),
            seconds=round(seconds, 3),
        )
        with context.ledger.transaction():
            context.ledger.append(turn, ACTOR, causes)
            if not (cancelled or sandbox.stopped or self._retired):
                self._mail()  # In this transaction, the next prompt costs no sync of its own.
        spent = context.state.spending(f"turn/{turn_id}")
        summary = [f"{outcome} after {format_duration(seconds)}", turn.failure, spent.calls and str(spent)]
        self._driver.log(Step("end", "; ".join(map(str, filter(None, summary))), failed=outcome == "failed"))
        self.halted = end.failure if end.hopeless else None
        return end

    def _replace(self, sandbox: Sandbox) -> None:
        stop = sandbox.stopped
        assert stop
        if stop.reason == "engine":
            raise EngineError(stop.detail)
        if stop is not FINISHED:
            output = sandbox.output.decode(errors="replace")
            self._context.log.warning("sandbox stopped", agent=self.id, output=output)
            with self._context.ledger.transaction():
                event = events.SandboxStopped(agent_id=self.id, reason=stop.reason, detail=stop.detail)
                cause = self._context.ledger.append(event, ACTOR)["id"]
                self._agenda.tell([self.id], prompts.sandbox_stopped(stop.detail), cause)
        if stop.reason == "disk" and self._quarters.began_over_disk_limit:
            self.halted = "it went on writing while over its disk limit (sandbox.disk)"
        self._quarters.close()
