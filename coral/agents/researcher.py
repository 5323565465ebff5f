"""The duty of a task's agent: keep making attempts, prompted by the task's agenda."""

from __future__ import annotations

from coral.agents.driver import ACTOR
from coral.agents.duty import Duty
from coral.agents.requests import AgentRequests
from coral.context import Handler, RunContext
from coral.engine.sandbox import Sandbox
from coral.errors import Refused
from coral.ledger import events
from coral.ledger.chain import Envelope, text_of
from coral.research import prompts
from coral.research.agenda import Agenda
from coral.research.moving import migrate

_BRIEF_TURN_SECONDS = 5
_GO_ON = "You were interrupted. Go on with what you were last told."


class Researcher(Duty):
    is_continuous = yields_to_mail = True

    def __init__(self, context: RunContext, agent_id: str, agenda: Agenda, requests: AgentRequests) -> None:
        self.brief = agenda.brief(agent_id)
        self._context = context
        self._id = agent_id
        self._agenda = agenda
        self._requests = requests
        self._submitted_before = 0
        self._overstayed = False
        requests.check_may_submit = self._check_may_submit

    @property
    def activity(self) -> str:
        return "awaiting result" if self._requests.awaited else "working"

    def handlers(self) -> dict[str, Handler]:
        return self._requests.handlers()

    def is_excused(self) -> bool:
        self.last_active = self._requests.last_active
        return self._requests.is_awaiting_grade()

    def settle(self) -> None:
        if self._context.state.agent(self._id).destination:
            self._overstayed = False
            if self.agent.detach():
                with self._requests.submitting:
                    migrate(self._context, self._agenda, self._id)

    def stand_down(self) -> None:
        with self._context.ledger.transaction():
            self._agenda.excuse(self._id)

    def take_mail(self) -> list[Envelope]:
        state = self._context.state
        with self._context.ledger.transaction():
            inputs = state.mailbox(self._id)
            self.waiting_for = "" if inputs else self._agenda.when_idle(self._id) or ""
            return inputs or state.mailbox(self._id)

    def begin(self, sandbox: Sandbox, turn_id: str, inputs: list[Envelope]) -> None:
        self._submitted_before = self._requests.submitted
        self._requests.harness_facts = self.agent.harness.provenance

    def prompt(self, inputs: list[Envelope], told: int) -> str:
        return "\n\n".join(_prompt_of(message) for message in inputs if message["seq"] > told) or _GO_ON

    def record(self, sandbox: Sandbox, turn: events.TurnRecorded, session: str | None) -> events.TurnRecorded:
        with self._context.ledger.transaction():
            # A plain program ends with the error of its refused `coral eval`, through no fault of its own.
            is_plain = not (self.agent.harness.has_sessions or sandbox.stopped)
            if turn.failure and is_plain and not self._requests.has_attempts_left():
                unfailed = {"outcome": "cancelled", "failure": None, "upstream_status": None}
                turn = turn.model_copy(update=unfailed)
            self._context.ledger.append(turn, ACTOR, turn.input_event_ids)
            if not (turn.outcome == "cancelled" or sandbox.stopped or self.agent.retired):
                self.take_mail()  # In this transaction, the next prompt costs no sync of its own.
        return turn

    def was_fruitful(self, turn: events.TurnRecorded) -> bool:
        steady = turn.seconds >= _BRIEF_TURN_SECONDS or bool(self.agent.turn and self.agent.turn.interrupted)
        return self._requests.submitted > self._submitted_before or (steady and not turn.failure)

    def on_sandbox_stopped(self, detail: str, cause: str) -> None:
        self._agenda.tell([self._id], prompts.sandbox_stopped(detail), cause)

    def _check_may_submit(self) -> None:
        """A plain program may never end its turn, so it gets one more attempt before it is moved."""
        self._agenda.check_may_submit()
        if not self.agent.harness.has_sessions and (
            island := self._context.state.agent(self._id).destination
        ):
            if self._overstayed and self.agent.turn:
                self.agent.turn.interrupt()
                raise Refused(
                    f"You are moving to {island}. Your files are kept; submit them in your next turn."
                )
            self._overstayed = True


def _prompt_of(message: Envelope) -> str:
    text = text_of(message["data"])
    return f"A message from the operator:\n{text}" if message["actor"].startswith("human/") else text
