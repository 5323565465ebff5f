"""The duty of a served harness: one task or tool call at a time, each with an answer."""

from __future__ import annotations

import json
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from coral.agents.commits import receive_commit
from coral.agents.driver import ACTOR
from coral.agents.duty import Duty
from coral.agents.turn import start_early
from coral.context import Handler, RunContext
from coral.engine.sandbox import Sandbox
from coral.errors import Refused
from coral.harnesses.base import Launch, Session, Step
from coral.harnesses.builtin import COMMAND, Builtin
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.ledger.harness_events import HarnessAnswered
from coral.runs.served import AGENT
from coral.sandbox.builtin.tools import CATALOGUE
from coral.sandbox.wire import shorten
from coral.text import one_line

CANCELLED = "It was cancelled."
MAX_ANSWER = 2 * 1024**2
_SNAPSHOT_SECONDS = 300
_GO_ON = "You were interrupted. Go on with your task."


class _Outcome(NamedTuple):
    job: Envelope
    turn: events.TurnRecorded
    error: str | None
    answer: str = ""
    calls: int = 0


class Errand(Duty):
    is_continuous = True
    retries = may_renew_session = False
    reports_kills = True

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._job: Envelope | None = None
        """The message that a turn has taken."""
        self._owed: _Outcome | None = None
        """Of a job whose sandbox is gone. It is given once the next one has committed its changes."""
        self._is_called_off = self._is_saved = False
        self._last = Step("text")
        self._calls = 0

    def handlers(self) -> dict[str, Handler]:
        return {}

    def take_mail(self) -> list[Envelope]:
        if self._owed:
            self._finish(self._owed, self.agent.sandbox)
            return []  # A cancel meanwhile must not cut the next job short.
        with self._context.state.lock:
            inputs = self._context.state.mailbox(AGENT, 1)
            self._job, self._last, self._calls = next(iter(inputs), None), Step("text"), 0
        if not inputs:
            self.stand_by()
        return inputs

    def release(self) -> None:
        with self._context.state.lock:
            if self._owed:
                return
            self._job = None
            if self._is_called_off:  # It may have got no turn.
                self._is_called_off = False
                self._drop_waiting()

    def stand_down(self) -> None:
        if self._owed:
            self._finish(self._owed, None)

    def stand_by(self) -> None:
        """Starts the next turn's interpreter, which takes far longer than a tool call does."""
        if sandbox := self.agent.sandbox:
            start_early(sandbox, COMMAND)

    def cancel(self) -> None:
        with self._context.state.lock:
            if self._job:
                self._is_called_off = True
                self.agent.steer()
            else:
                self._drop_waiting()

    def give_up(self, job: Envelope, why: str) -> None:
        """On a job that an earlier host may have begun."""
        self._job, self._owed = job, _Outcome(job, _no_turn(job), why)

    def prompt(self, inputs: list[Envelope], told: int) -> str:
        if call := call_of(inputs[0]):
            return f"Call {call['name']} with {json.dumps(call['arguments'], ensure_ascii=False)}"
        return inputs[0]["data"]["content"][0]["text"] if inputs[0]["seq"] > told else _GO_ON

    def launch(self, prompt: str, session: Session) -> Launch:
        harness = self.agent.harness
        assert isinstance(harness, Builtin) and self._job
        call = call_of(self._job)
        return harness.launch_with(session, **({"call": call} if call else {"task": prompt}))

    def on_step(self, step: Step) -> None:
        self._calls += step.kind == "tool"
        if step.kind in ("text", "result") or step.failed:
            self._last = step

    def record(self, sandbox: Sandbox, turn: events.TurnRecorded, session: str | None) -> events.TurnRecorded:
        job, last = self._job, self._last
        assert job
        cancelled = turn.outcome == "cancelled"
        if cancelled and not self._is_called_off and not call_of(job):
            # Its host or its sandbox is being replaced, and the task goes on in the next.
            self._context.ledger.append(
                turn := turn.model_copy(update={"consumed": False}), ACTOR, [job["id"]]
            )
            return turn
        text = shorten(last.text, MAX_ANSWER).encode(errors="replace").decode()
        error = CANCELLED if cancelled else turn.failure or (text if last.failed else None)
        outcome = _Outcome(job, turn.model_copy(update={"consumed": True}), error, text, self._calls)
        if sandbox.stopped and not self.agent.retired:
            self._owed = outcome
        else:
            self._finish(outcome, sandbox)
        return outcome.turn

    def was_fruitful(self, turn: events.TurnRecorded) -> bool:
        return True

    def _drop_waiting(self) -> None:
        """Answers the mail that no turn has taken."""
        with self._context.ledger.transaction():
            for job in self._context.state.mailbox(AGENT):
                self._append(_Outcome(job, _no_turn(job), CANCELLED), self._context.state.agent(AGENT).head)

    def _finish(self, outcome: _Outcome, sandbox: Sandbox | None) -> None:
        head, call = self._context.state.agent(AGENT).head, call_of(outcome.job)
        try:
            if not (self._is_saved and call and CATALOGUE[str(call["name"])].only_reads):
                self._is_saved = False
                if not sandbox:
                    raise Refused("its agent is stopped")
                head = self._snapshot(sandbox, head, one_line(self.prompt([outcome.job], 0)))
                self._is_saved = True
        except (Refused, ConnectionError, ValidationError) as fault:
            why = f"Its changes could not be taken out of the sandbox: {one_line(str(fault), 300)}"
            outcome = outcome._replace(error="\n".join(filter(None, (outcome.error, why))))
        with self._context.ledger.transaction():
            self._append(outcome, head)
            self._job, self._owed, self._is_called_off = None, None, False

    def _snapshot(self, sandbox: Sandbox, head: str, message: str) -> str:
        with sandbox.deadline(_SNAPSHOT_SECONDS, "its files took too long to commit"):
            said = sandbox.channel.ask("snapshot", parent=head, message=message)
            if (commit := TypeAdapter(events.Commit).validate_python(said.get("commit"))) != head:
                with sandbox.channel.open("pack", name="", commit=commit) as stream:
                    if receive_commit(self._context, AGENT, stream, commit, self._context.seed)[:1] != [head]:
                        raise Refused("the commit does not follow the last one")
        return str(commit)

    def _append(self, outcome: _Outcome, head: str) -> None:
        answered = HarnessAnswered(
            is_task=not call_of(outcome.job),
            answer=None if outcome.error else outcome.answer,
            error=outcome.error,
            cancelled=outcome.turn.outcome == "cancelled",
            tool_calls=outcome.calls,
            commit=head,
        )
        for event in (outcome.turn, answered):
            self._context.ledger.append(event, ACTOR, [outcome.job["id"]])


def _no_turn(job: Envelope) -> events.TurnRecorded:
    return events.TurnRecorded(
        turn_id=job["id"], agent_id=AGENT, input_event_ids=[job["id"]], outcome="cancelled", seconds=0
    )


def call_of(job: Envelope) -> dict[str, object] | None:
    (part,) = job["data"]["content"]
    return {"name": part["name"], "arguments": part["arguments"]} if part["type"] == "tool_call" else None
