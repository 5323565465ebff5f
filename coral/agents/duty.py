"""What an agent's turns are for. The turn loop is the same for a task's researcher and a swarm's member."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from coral.context import Handler
from coral.engine.sandbox import Sandbox
from coral.harnesses.base import Launch, Session, Step
from coral.ledger import events
from coral.ledger.chain import Envelope

if TYPE_CHECKING:
    from coral.agents.agent import Agent


class Duty(ABC):
    agent: Agent
    is_continuous: bool
    """Its turns are one conversation. If not, each counts whole or not at all."""
    yields_to_mail = False
    """Whether new mail ends a turn at its next model call."""
    may_renew_session = True
    """Whether a session that the upstream keeps rejecting may be given up for a new one."""
    reports_kills = False
    """Whether a turn whose container was killed fails, so that whoever waits for it is told."""
    retries = True
    """Whether mail that a failed turn never read is delivered again."""
    brief = ""
    waiting_for = "idle"
    """Its state while it has no mail to take."""
    last_active = 0.0

    @abstractmethod
    def handlers(self) -> dict[str, Handler]:
        """What its sandbox may ask of the host."""

    @abstractmethod
    def take_mail(self) -> list[Envelope]:
        """The inputs of its next turn. `release` follows, whether or not that is taken."""

    @abstractmethod
    def prompt(self, inputs: list[Envelope], told: int) -> str:
        """Its session already holds the mail up to the event `told`."""

    @abstractmethod
    def record(self, sandbox: Sandbox, turn: events.TurnRecorded, session: str | None) -> events.TurnRecorded:
        """Writes the turn to the ledger, with all that it did, and returns it as written."""

    @abstractmethod
    def was_fruitful(self, turn: events.TurnRecorded) -> bool:
        """If not, the agent rests before the next."""

    @property
    def activity(self) -> str:
        return "working"

    def is_excused(self) -> bool:
        """Whether it has a reason to be silent."""
        return False

    def settle(self) -> None:
        """Called between turns."""
        return

    def stand_down(self) -> None:
        """It gets no turns for now, so nothing should wait for it."""
        return

    def begin(self, sandbox: Sandbox, turn_id: str, inputs: list[Envelope]) -> None:
        return

    def launch(self, prompt: str, session: Session) -> Launch:
        return self.agent.harness.launch(prompt + "\n", session)

    def on_step(self, step: Step) -> None:
        return

    def release(self) -> None:
        return

    def on_sandbox_stopped(self, detail: str, cause: str) -> None:
        """Called in the transaction that records it."""
        return
