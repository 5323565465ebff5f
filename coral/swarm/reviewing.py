"""What a swarm's agent may read of the ledger. Main sees every scope; a Fork, its own and what led to it."""

from __future__ import annotations

import json
import re
from typing import Any

from pydantic import Field

from coral.agents.inquiries import Request, reply
from coral.context import RunContext
from coral.errors import Refused
from coral.ledger import events
from coral.ledger.chain import Envelope, scope_of
from coral.ledger.schema import NEVER
from coral.ledger.storing import event_of
from coral.runs.folder import RunFolder
from coral.runs.trajectory import entries_of_turn
from coral.sandbox.channel import Stream
from coral.sandbox.wire import shorten
from coral.text import one_line

MAX_LISTED = 30
MAX_EXCERPT = 200_000
_FREE_TEXT = ("content", "message", "failure", "notice", "composerFault", "trajectory")
_LISTED = ("id", "seq", "type", "actor", "scope", "causation", "swarmRevision", "recordedAt")


class _Review(Request):
    agent: str | None = None
    event: str | None = None
    turn: str | None = None
    after: int | None = Field(None, ge=0, lt=NEVER)
    recent: bool = False
    number: int = Field(MAX_LISTED, ge=0, le=MAX_LISTED)


def as_seen_from(scope: str, envelope: Envelope) -> Envelope:
    """Whatever was written in a Fork may quote its tests, so Main sees none of its text."""
    data = event_of(envelope).for_agents()
    if scope_of(envelope) in ("", scope):
        return {**envelope, "data": data}
    seen = {key: envelope[key] for key in _LISTED if key in envelope}
    if envelope["actor"].startswith("test/"):
        return {**seen, "actor": "test", "data": {"from": "test", "to": data["to"]}}
    return {**seen, "data": {key: value for key, value in data.items() if key not in _FREE_TEXT}}


class Reviews:
    def __init__(self, context: RunContext, agent_id: str, frontier: int) -> None:
        """A Fork sees Main's events up to `frontier`."""
        self._context = context
        self._scope = context.state.scope
        self._agent_id = agent_id
        self._frontier = frontier

    def handle(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Review.model_validate(request)
        if wanted.agent is not None:
            answer: object = self._list(wanted.agent, wanted.after, wanted.number)
        elif wanted.turn is not None:
            answer = self._turn(self._find(wanted.turn))
        else:
            answer = self._find(wanted.event or "")
        reply(stream, json.dumps(answer, indent=2, ensure_ascii=False))

    def _list(self, who: str, after: int | None, count: int) -> list[Envelope]:
        state = self._context.state
        subject = {"all": "*", "self": f"agent/{self._agent_id}"}.get(
            who, f"agent/{who.removeprefix('agent/')}"
        )
        places = [("", self._frontier), (self._scope, NEVER)] if self._scope else [(None, NEVER)]
        found = [
            envelope
            for scope, last in places
            for envelope in state.events_about(
                subject, scope, after=after or 0, last=last, count=count, newest=after is None
            )
        ]
        if not found and subject != "*" and count and after is None:
            state.agent(subject.removeprefix("agent/"))
        chosen = found[:count] if after is not None else found[max(len(found) - count, 0) :]
        seen = (as_seen_from(self._scope, envelope) for envelope in chosen)
        return [{key: envelope[key] for key in _LISTED if key in envelope} for envelope in seen]

    def _find(self, event_id: str) -> Envelope:
        named = re.fullmatch(r"event_(\d{1,15})_[0-9a-f]{12}", event_id)
        envelope = self._context.state.event(int(named[1])) if named else None
        if envelope and envelope["id"] == event_id and event_of(envelope).shown_fields():
            scope = scope_of(envelope)
            if self._scope in ("", scope) or (not scope and envelope["seq"] <= self._frontier):
                return as_seen_from(self._scope, envelope)
        raise Refused(f"You can see no event {one_line(event_id)}. `coral review --agent all` lists them.")

    def _turn(self, envelope: Envelope) -> dict[str, Any]:
        if envelope["type"] != events.TurnRecorded.TYPE:
            raise Refused(f"{envelope['id']} is {envelope['type']}, and not a turn.")
        data, scope = envelope["data"], scope_of(envelope)
        path = RunFolder(self._context.folder.path, scope).trajectory(data["agentId"])
        trajectory: dict[str, Any] = {"checkpoint": data["trajectory"]} if "trajectory" in data else {}
        if scope not in ("", self._scope):
            trajectory |= {"available": False, "reason": "A Fork's turns hold the inputs of its tests."}
        elif steps := [
            f"[{entry['kind']}] {entry['text']}" for entry in entries_of_turn(path, data["turnId"])
        ]:
            trajectory |= {"available": True, "excerpt": shorten("\n".join(steps), MAX_EXCERPT)}
        else:
            trajectory |= {"available": False, "reason": "Its steps are no longer kept."}
        return {"event": envelope, "trajectory": trajectory}
