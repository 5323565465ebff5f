"""The turn loop: take the mailbox, run the harness, record the turn."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable
from typing import Literal

from coral.agents.driver import ACTOR, Driver
from coral.agents.duty import Duty
from coral.agents.pacing import Pacing
from coral.agents.quarters import Quarters
from coral.agents.turn import Turn, TurnEnd
from coral.context import RunContext
from coral.engine.sandbox import CUT_OFF, FINISHED, KILLED, SIGNALLED, Sandbox, Stop
from coral.errors import Refused
from coral.gateway.caller import Caller
from coral.harnesses.base import Harness, Step
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.text import format_duration, one_line

_FIRST_TRIES = 3
_REJECTED = (400, 403, 413)


class Agent:
    def __init__(
        self,
        context: RunContext,
        agent_id: str,
        harness: Harness,
        quarters: Quarters,
        caller: Caller,
        duty: Duty,
    ) -> None:
        self.id = agent_id
        self.harness = harness
        self.halted: str | None = None
        """Why it gets no more turns until it is restarted, or the run is resumed."""
        self.prepared = threading.Event()
        self._context = context
        self._quarters = quarters
        self._caller = caller
        self._duty = duty
        self._driver = Driver(context, agent_id, harness, caller, duty)
        self._pacing = Pacing(context.definition.agents)
        self._state = "starting"
        self._wake = threading.Event()
        self.retired = self._cut_short = self._steered = False
        duty.agent = self

    @property
    def state(self) -> str:
        return self._caller.waiting or self._duty.activity if self._state == "working" else self._state

    @property
    def turn(self) -> Turn | None:
        """The latest, which may be over."""
        return self._driver.turn

    @property
    def sandbox(self) -> Sandbox | None:
        return self._quarters.sandbox

    def resources(self) -> dict[str, float]:
        return sandbox.resources() if (sandbox := self.sandbox) else {}

    def wake(self) -> None:
        """It has mail. A model's turn ends for that at its next call, when no work can be lost."""
        self._wake.set()

    def on_graded(self) -> None:
        if self._duty.waiting_for:
            self._wake.set()

    def retire(self) -> None:
        """It may finish its turn, but gets no other."""
        self.retired = True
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
        if sandbox := self.sandbox:
            sandbox.stop()

    def run(self, may_begin: threading.Event, delay: float, on_halt: Callable[[Agent], None]) -> None:
        """The sandbox starts at once; turns wait for `may_begin`, and then for `delay` seconds."""
        try:
            self._quarters.open()
            self.prepared.set()
            may_begin.wait()
            self._wake.wait(delay)
            while not self.retired:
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
        self._duty.settle()
        if self.halted or self._context.state.agent(self.id).held:
            self._quarters.close()
            self._duty.stand_down()
            return self._wait("halted" if self.halted else "held")
        sandbox, turn = self._quarters.open(), None
        try:
            inputs = self._duty.take_mail()
            # A sandbox that broke while it was idle costs no turn, unless no better one is to be had.
            usable = not sandbox.stopped or (
                not self._duty.retries and self._pacing.fruitless >= _FIRST_TRIES
            )
            if inputs and usable and not self.retired:
                turn = self._take_turn(sandbox, inputs)
        finally:
            self._duty.release()
        if not inputs or (self.retired and not turn):
            return self._wait(self._duty.waiting_for)
        stop = None if self.was_knocked_out(sandbox) else sandbox.stopped
        failure = turn.failure if turn else stop.detail if stop else None
        if sandbox.stopped:
            self._replace(sandbox)
        if not (self.halted or self._cut_short or self._context.ending.haste):
            self._rest(failure, fruitful=bool(turn and self._duty.was_fruitful(turn)))
        return None

    def detach(self) -> bool:
        """Closes its sandbox for a move. It is not fit to move if it was cut off meanwhile."""
        self._state = "migrating"
        self._quarters.detach()
        return not self.retired

    def was_knocked_out(self, sandbox: Sandbox) -> bool:
        """Then its turn is taken again. One that is never retried could feign a signal to go on for ever."""
        stop = sandbox.stopped
        killed = stop is KILLED or (stop is SIGNALLED and self._duty.retries)
        return stop is CUT_OFF or (killed and not self._duty.reports_kills)

    def _has_ever_worked(self) -> bool:
        """If so, whatever is wrong may pass. If not, it is most likely a mistake in the task."""
        row, spent = self._context.state.agent(self.id), self._context.state.spending(self._caller.id)
        logged_in = self.harness.setup.own_login and (row.told or (row.root and row.session))
        return bool(spent.calls > spent.estimated_calls or logged_in or row.attempts)

    def _wait(self, state: str, seconds: float | None = None) -> None:
        self._state = state
        if not self.retired:
            self._wake.wait(seconds)

    def _rest(self, failure: str | None, *, fruitful: bool) -> None:
        """A message from outside cuts a rest short."""
        seconds = self._pacing.rest(fruitful)
        upstream_busy = self._caller.is_upstream_down
        if not self._duty.retries:
            return
        if self._pacing.unanswered >= _FIRST_TRIES and not upstream_busy and not self._has_ever_worked():
            self.halted = failure
        elif failure and not (fruitful or upstream_busy) and (pause := self._pacing.pause_after_crash()):
            self._context.ledger.append(events.AgentPaused(agent_id=self.id, seconds=pause), ACTOR)
            self._wait("paused", pause)
        elif seconds:
            self._wait("resting", seconds)

    def _take_turn(self, sandbox: Sandbox, inputs: list[Envelope]) -> events.TurnRecorded:
        context, duty, turn_id, began = self._context, self._duty, str(uuid.uuid4()), time.monotonic()
        self._state = "working"
        context.log.info("turn started", agent=self._caller.id, inputs=len(inputs))
        end = self._run_harness(sandbox, turn_id, inputs)
        seconds = time.monotonic() - began
        heard = bool(self.turn and self.turn.heard)
        if end.failure:
            context.check_disk()
        if not (knocked_out := self.was_knocked_out(sandbox)):
            self._pacing.unanswered = self._pacing.unanswered + 1 if end.failure and not heard else 0
        cancelled = self._cut_short or (end.failure and (knocked_out or context.ending.haste))
        outcome: Literal["cancelled", "failed", "completed"]
        outcome = "cancelled" if cancelled else "failed" if end.failure else "completed"
        # A session keeps what it was told. A plain program that is stopped may not have acted on it.
        kept = heard and self.harness.has_sessions and duty.is_continuous
        turn = events.TurnRecorded(
            turn_id=turn_id,
            agent_id=self.id,
            input_event_ids=[message["id"] for message in inputs],
            outcome=outcome,
            failure=end.failure if outcome == "failed" else None,
            consumed=kept if cancelled else heard or not (end.failure and duty.retries),
            seconds=round(seconds, 3),
            upstream_status=self._caller.last_status
            if outcome == "failed" and self._caller.is_upstream_at_fault
            else None,
        )
        turn = duty.record(sandbox, turn, self._driver.session_id)
        spent = context.state.spending(f"turn/{turn_id}")
        summary = [
            f"{turn.outcome} after {format_duration(seconds)}",
            turn.failure,
            spent.calls and str(spent),
        ]
        self._driver.log(Step("end", "; ".join(map(str, filter(None, summary))), failed=bool(turn.failure)))
        self.halted = end.failure if end.hopeless and duty.retries else None
        return turn

    def _run_harness(self, sandbox: Sandbox, turn_id: str, inputs: list[Envelope]) -> TurnEnd:
        # The upstream may be rejecting something in the session's history, which every call sends again.
        is_rejected = self._pacing.unanswered % 3 == 2 and self._caller.last_status in _REJECTED
        on_trial = is_rejected and self._duty.may_renew_session
        self._caller.last_status = 0
        self._driver.open_turn(turn_id)
        try:
            self._duty.begin(sandbox, turn_id, inputs)
        except Refused as refusal:
            sandbox.stop(Stop("worktree", f"its turn could not begin: {one_line(str(refusal), 300)}"))
        except ConnectionError as error:
            sandbox.explain(error)
        if sandbox.stopped:
            return TurnEnd(f"its sandbox was stopped: {sandbox.stopped.detail}")
        has_mail = self._wake.is_set if self._duty.yields_to_mail else bool
        return self._driver.run(sandbox, inputs, has_mail, lambda: self._cut_short, on_trial)

    def _replace(self, sandbox: Sandbox) -> None:
        stop = sandbox.stopped
        assert stop
        if stop is not FINISHED:
            output = sandbox.output.decode(errors="replace")
            self._context.log.warning("sandbox stopped", agent=self.id, output=output)
            with self._context.ledger.transaction():
                event = events.SandboxStopped(agent_id=self.id, reason=stop.reason, detail=stop.detail)
                cause = self._context.ledger.append(event, ACTOR)["id"]
                self._duty.on_sandbox_stopped(stop.detail, cause)
        if stop.reason == "disk" and self._quarters.began_over_disk_limit and self._duty.retries:
            self.halted = "it went on writing while over its disk limit (sandbox.disk)"
        self._quarters.close()
