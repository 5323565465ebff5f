"""The turn loop: take the mailbox, run the harness, record the turn."""

from __future__ import annotations

import threading
import time
import uuid
from typing import Literal

from coral.agents import prompts
from coral.agents.harness import Harness, TurnEnd
from coral.agents.output import OutputLog
from coral.agents.quarters import Quarters
from coral.agents.requests import AgentRequests
from coral.context import RunContext
from coral.engine.client import EngineError
from coral.engine.sandbox import FINISHED, Sandbox
from coral.errors import Refused
from coral.ledger import events
from coral.ledger.chain import Envelope

ACTOR = "agent/runtime"

_BRIEF_TURN_SECONDS = 5
_FIRST_REST_SECONDS = 0.25
_LONGEST_REST_SECONDS = 60


class Agent:
    def __init__(
        self,
        context: RunContext,
        agent_id: str,
        harness: Harness,
        quarters: Quarters,
        requests: AgentRequests,
    ) -> None:
        self.id = agent_id
        self.halted: str | None = None
        """Why it gets no more turns until the run is resumed."""
        self.prepared = threading.Event()
        self._context = context
        self._harness = harness
        self._quarters = quarters
        self._requests = requests
        self._output = OutputLog(context.folder.agent_logs / f"{agent_id}.log")
        self._state = "starting"
        self._wake = threading.Event()
        self._retired = self._cut_short = False
        self._fruitless_turns = 0

    @property
    def state(self) -> str:
        return "awaiting result" if self._state == "working" and self._requests.awaiting else self._state

    def wake(self) -> None:
        self._wake.set()

    def retire(self) -> None:
        """It may finish its turn, but gets no other."""
        self._retired = True
        self._wake.set()

    def interrupt(self) -> None:
        self._cut_short = True
        self.retire()
        self._context.spawn(self._harness.interrupt)

    def kill(self) -> None:
        self._cut_short = True
        self.retire()
        if sandbox := self._quarters.sandbox:
            sandbox.stop()

    def run(self, may_begin: threading.Event) -> None:
        """The sandbox starts at once; turns wait for `may_begin`."""
        try:
            self._quarters.open()
            self.prepared.set()
            may_begin.wait()
            while not self._retired and not self.halted:
                self._step()
        finally:
            self.prepared.set()
            self._state = "halted" if self.halted else "stopped"
            self._quarters.close()
            self._output.close()

    def _step(self) -> None:
        self._wake.clear()
        sandbox = self._quarters.open()
        inputs = self._context.state.mailbox(self.id)
        if self._retired:
            return
        if not inputs:
            self._state = "idle"
            self._wake.wait()
            return
        fruitful = not sandbox.stopped and self._take_turn(sandbox, inputs)
        if sandbox.stopped:
            self._replace(sandbox)
        # A program that keeps ending at once would otherwise spin. A message from outside cuts this short.
        self._fruitless_turns = 0 if fruitful else self._fruitless_turns + 1
        if self._fruitless_turns and not self.halted and not self._retired:
            self._state = "resting"
            self._wake.wait(
                min(_FIRST_REST_SECONDS * 2 ** min(self._fruitless_turns - 1, 16), _LONGEST_REST_SECONDS)
            )

    def _take_turn(self, sandbox: Sandbox, inputs: list[Envelope]) -> bool:
        """Returns whether the turn did some work."""
        self._state = "working"
        started, submitted = time.monotonic(), self._requests.submitted
        self._context.log.info("turn started", agent=self.id, inputs=len(inputs))
        try:
            end = self._harness.run_turn(sandbox, _prompt(inputs), self._output.write)
        except (ConnectionError, Refused) as error:
            end = TurnEnd(f"its sandbox was stopped: {sandbox.explain(error).detail}")
        seconds = time.monotonic() - started
        # A program that exits cleanly when told to stop may not have acted on its messages either.
        cut_short = self._cut_short or (sandbox.stopped and sandbox.stopped.reason == "engine")
        outcome: Literal["cancelled", "failed", "completed"]
        outcome = "cancelled" if cut_short else "failed" if end.failure else "completed"
        causes = [message["id"] for message in inputs]
        turn = events.TurnRecorded(
            turn_id=str(uuid.uuid4()),
            agent_id=self.id,
            input_event_ids=causes,
            outcome=outcome,
            failure=end.failure if outcome == "failed" else None,
            consumed=outcome != "cancelled" and not end.hopeless,
            seconds=round(seconds, 3),
        )
        with self._context.ledger.transaction():
            recorded = self._context.ledger.append(turn, ACTOR, causes)
            if not self._context.state.mailbox(self.id):
                self._tell(prompts.CARRY_ON, recorded)
        self.halted = end.failure if end.hopeless else None
        return self._requests.submitted > submitted or (not end.failure and seconds >= _BRIEF_TURN_SECONDS)

    def _replace(self, sandbox: Sandbox) -> None:
        stop = sandbox.stopped
        assert stop
        if stop.reason == "engine":
            raise EngineError(stop.detail)
        if stop is not FINISHED:
            self._context.log.warning(
                "sandbox stopped", agent=self.id, output=sandbox.output.decode(errors="replace")
            )
            with self._context.ledger.transaction():
                event = events.SandboxStopped(agent_id=self.id, reason=stop.reason, detail=stop.detail)
                self._tell(prompts.sandbox_stopped(stop.detail), self._context.ledger.append(event, ACTOR))
        if stop.reason == "disk" and self._quarters.began_over_disk_limit:
            self.halted = "it went on writing while over its disk limit (sandbox.disk)"
        self._quarters.close()

    def _tell(self, text: str, cause: Envelope) -> None:
        message = events.MessageSent.of_text(prompts.SENDER, [self.id], text)
        self._context.ledger.append(message, prompts.SENDER, [cause["id"]])


def _prompt(inputs: list[Envelope]) -> str:
    def text_of(message: Envelope) -> str:
        text = "\n".join(part["text"] for part in message["data"]["content"])
        return text if message["actor"] == prompts.SENDER else f"A message from the operator:\n{text}"

    return "\n\n".join(map(text_of, inputs)) + "\n"
