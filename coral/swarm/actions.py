"""What an agent asks for during one turn. It is checked at once, and carried out at the turn's end."""

from __future__ import annotations

import json
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import ConfigDict, Field

from coral.agents.inquiries import Request, reply
from coral.context import Handler
from coral.errors import Refused
from coral.ledger import events
from coral.ledger.swarm_events import without_hidden
from coral.sandbox import files
from coral.sandbox.channel import Stream
from coral.sandbox.wire import MAX_MAIL
from coral.swarm import proposing
from coral.swarm.reviewing import Reviews
from coral.text import one_line

if TYPE_CHECKING:
    from coral.swarm.scope import Scope

MAX_SEED_BYTES = 16 * 1024**2
MAX_SEED_FILES = 5000
_MAX_SEEDS_A_TURN = 32


class _Send(Request):
    model_config = ConfigDict(str_max_length=MAX_MAIL)
    to: list[str] = Field(min_length=1, max_length=1000)
    text: str


class _Propose(Request):
    name: str
    reason: str | None = None


class _Command(Request):
    model_config = ConfigDict(str_max_length=MAX_MAIL)
    command: str
    arguments: list[Annotated[str, Field(pattern="^[^\\x00]*$")]]


@dataclass
class Intents:
    thread: str
    sends: list[events.MessageSent] = field(default_factory=list)
    proposal: proposing.Draft | None = None
    reached_limit: bool = False
    seeds: int = 0


class Actions:
    def __init__(self, scope: Scope, agent_id: str) -> None:
        self._scope = scope
        self._context = scope.context
        self._id = agent_id
        self._proposing = threading.Lock()
        self.intents: Intents | None = None
        """Set while its turn runs."""

    def handlers(self) -> dict[str, Handler]:
        reviews, reading = Reviews(self._context, self._id, self._scope.frontier), threading.Lock()

        def review(stream: Stream, request: dict[str, Any]) -> None:
            with reading:  # One at a time, so that many open requests cannot multiply the host's memory use.
                reviews.handle(stream, request)

        own = {
            "send": self._send,
            "propose": self._propose,
            "review": review,
            "definition": self._definition,
            "plugin": self._plugin,
        }
        return {op: self._context.guarded(handler) for op, handler in own.items()}

    def _current(self) -> Intents:
        if not self.intents:
            raise Refused("That can be done only during a turn.")
        return self.intents

    def _send(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted, routes = _Send.model_validate(request), self._scope.swarm.sends_to(self._id)
        recipients = list(dict.fromkeys(name.removeprefix("agent/") for name in wanted.to))
        for recipient in recipients:
            if recipient not in routes:
                raise Refused(
                    f"You have no route to {one_line(recipient)}. You can send to: "
                    f"{', '.join(routes) or 'nobody'}."
                )
        if not wanted.text.strip():
            raise Refused("A message needs some text.")
        with self._context.state.lock:
            intents = self._current()
            if self._scope.deliveries(intents.thread) + len(recipients) > self._scope.max_deliveries:
                intents.reached_limit = True
                raise Refused(
                    f"This exchange has reached its limit of {self._scope.max_deliveries} deliveries since "
                    f"the "
                    "message from outside that began it. Nothing was sent. Commit what matters, and end "
                    "your turn."
                )
            intents.sends.append(events.MessageSent.of_text(f"agent/{self._id}", recipients, wanted.text))
        stream.send()

    def _propose(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Propose.model_validate(request)

        def fetch(written: str, folder: Path) -> Path:
            intents.seeds += 1
            if intents.seeds > _MAX_SEEDS_A_TURN:
                raise Refused(f"A turn can bring at most {_MAX_SEEDS_A_TURN} seeds.")
            stream.send(folder=written)
            files.receive_files(stream, str(folder), max_bytes=MAX_SEED_BYTES, max_files=MAX_SEED_FILES)
            return folder

        with self._proposing:
            _, text = stream.receive_packet()
            intents = self._current()
            if self._context.state.scope:
                raise Refused("This is a Fork, which tries a Proposal and cannot make one.")
            if intents.proposal:
                raise Refused("You have made a Proposal in this turn already, which is the limit.")
            intents.proposal = proposing.draft(
                self._context, text, one_line(wanted.name), wanted.reason, fetch
            )
        stream.send()

    def _plugin(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Command.model_validate(request)
        for plugin in self._scope.swarm.plugins:
            if plugin.command == wanted.command and self._id in plugin.exposed_to:
                return self._scope.plugins.require(plugin.id).run_command(self._id, wanted.arguments, stream)
        raise Refused("No plugin gives you that command.")

    def _definition(self, stream: Stream, request: dict[str, Any]) -> None:
        shown = without_hidden(self._scope.swarm.stored())
        reply(stream, json.dumps(shown, indent=2, ensure_ascii=False))
