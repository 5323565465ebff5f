"""The duty of a served harness: one task or tool call at a time, each with an answer."""

from __future__ import annotations

import contextlib
import json

from pydantic import TypeAdapter, ValidationError

from coral.agents.commits import receive_commit
from coral.agents.driver import ACTOR
from coral.agents.duty import Duty
from coral.context import Handler, RunContext
from coral.engine.sandbox import Sandbox
from coral.errors import Refused
from coral.harnesses.base import Launch, Session, Step
from coral.harnesses.builtin import COMMAND, Builtin
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.ledger.harness_events import HarnessAnswered
from coral.runs.served import AGENT
from coral.sandbox import paths
from coral.sandbox.builtin.tools import CATALOGUE
from coral.sandbox.wire import shorten
from coral.text import one_line

CANCELLED = "It was cancelled."
MAX_ANSWER = 2 * 1024**2
_SNAPSHOT_SECONDS = 300
_GO_ON = "You were interrupted. Go on with your task."


class Errand(Duty):
    is_continuous = True
    retries = False

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._job: Envelope | None = None
        """The message that a turn has taken."""
        self._is_called_off = self._is_saved = False
        self._last = Step("text")
        self._calls = 0

    def handlers(self) -> dict[str, Handler]:
        return {}

    def take_mail(self) -> list[Envelope]:
        with self._context.state.lock:
            inputs = self._context.state.mailbox(AGENT, 1)
            self._job, self._last, self._calls = next(iter(inputs), None), Step("text"), 0
        if not inputs:
            self.stand_by()
        return inputs

    def release(self) -> None:
        with self._context.state.lock:
            self._job = None
            if self._is_called_off:  # It may have got no turn.
                self._is_called_off = False
                self.drop_waiting(CANCELLED)

    def stand_by(self) -> None:
        """Starts the next turn's interpreter, which takes far longer than a tool call does."""
        if sandbox := self.agent.sandbox:
            with contextlib.suppress(ConnectionError, Refused):
                sandbox.channel.ask("standby", argv=COMMAND, cwd=paths.WORKSPACE, env={}, idle=True)

    def cancel(self) -> None:
        with self._context.state.lock:
            if self._job:
                self._is_called_off = True
                self.agent.steer()
            else:
                self.drop_waiting(CANCELLED)

    def drop_waiting(self, why: str) -> None:
        """Answers the mail that no turn has taken."""
        with self._context.ledger.transaction():
            for job in self._context.state.mailbox(AGENT):
                turn = events.TurnRecorded(
                    turn_id=job["id"],
                    agent_id=AGENT,
                    input_event_ids=[job["id"]],
                    outcome="cancelled",
                    seconds=0,
                )
                self._append(job, turn, None, why, self._context.state.agent(AGENT).head, 0)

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
        head = self._context.state.agent(AGENT).head
        try:
            if not (self._is_saved and (call := call_of(job)) and CATALOGUE[str(call["name"])].only_reads):
                self._is_saved = False
                head, self._is_saved = self._snapshot(sandbox, head, one_line(self.prompt([job], 0))), True
        except (Refused, ConnectionError, ValidationError) as fault:
            error = error or f"Its changes could not be taken out of the sandbox: {one_line(str(fault), 300)}"
        turn = turn.model_copy(update={"consumed": True})
        with self._context.ledger.transaction():
            self._append(job, turn, None if error else text, error, head, self._calls)
            self._job, self._is_called_off = None, False
        return turn

    def was_fruitful(self, turn: events.TurnRecorded) -> bool:
        return True

    def _snapshot(self, sandbox: Sandbox, head: str, message: str) -> str:
        with sandbox.deadline(_SNAPSHOT_SECONDS, "its files took too long to commit"):
            said = sandbox.channel.ask("snapshot", parent=head, message=message)
            if (commit := TypeAdapter(events.Commit).validate_python(said.get("commit"))) != head:
                with sandbox.channel.open("pack", name="", commit=commit) as stream:
                    if receive_commit(self._context, AGENT, stream, commit, self._context.seed)[:1] != [head]:
                        raise Refused("the commit does not follow the last one")
        return str(commit)

    def _append(
        self,
        job: Envelope,
        turn: events.TurnRecorded,
        answer: str | None,
        error: str | None,
        head: str,
        calls: int,
    ) -> None:
        answered = HarnessAnswered(
            is_task=not call_of(job),
            answer=answer,
            error=error,
            cancelled=turn.outcome == "cancelled",
            tool_calls=calls,
            commit=head,
        )
        for event in (turn, answered):
            self._context.ledger.append(event, ACTOR, [job["id"]])


def call_of(job: Envelope) -> dict[str, object] | None:
    (part,) = job["data"]["content"]
    return {"name": part["name"], "arguments": part["arguments"]} if part["type"] == "tool_call" else None
