"""Turns what a plugin's runtime emits into a message. The host says who sent it, and to whom it may go."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from coral import json_text
from coral.blueprint.swarm import Plugin, Swarm
from coral.context import RunContext
from coral.errors import Refused
from coral.ledger import events
from coral.ledger.lineage import Lineage
from coral.text import format_size, one_line, problem_text

MAX_BYTES = 256 * 1024
BURST, A_SECOND = 100, 5
MAX_WAITING = 1000
_Name = Annotated[str, Field(max_length=300)]


class _Source(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, defer_build=True)
    plugin: str | None = None
    external_ref: _Name | int | None = Field(None, alias="externalRef")


class _Data(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, defer_build=True)
    sender: _Name | None = Field(None, alias="from")
    to: list[str] = []
    content: list[dict[str, JsonValue]]
    source: _Source = Field(default_factory=_Source)


class _Emitted(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)
    type: Literal["communication.sent"] = "communication.sent"
    actor: _Name | None = None
    data: _Data
    schema_name: _Name | None = Field(None, alias="schema")
    correlation: _Name | None = None
    evidence: JsonValue = None


class Ingress:
    def __init__(self, context: RunContext, plugin: Plugin, admit: Callable[[], object]) -> None:
        """`admit` raises if the run takes no input."""
        self._context = context
        self._plugin = plugin
        self._admit = admit
        self._tokens, self._counted_at = float(BURST), time.monotonic()
        self._edges: tuple[str | None, list[str] | None] = (None, None)

    def emit(self, event: object, size: int) -> dict[str, Any]:
        plugin, state = self._plugin, self._context.state
        now = time.monotonic()
        self._tokens, self._counted_at = min(self._tokens + (now - self._counted_at) * A_SECOND, BURST), now
        if self._tokens < 1:
            time.sleep(1 / A_SECOND)  # One that tries again at once must not keep the host busy.
            raise Refused(f"A plugin may emit {BURST} messages at once, and then {A_SECOND} a second.")
        self._tokens -= 1
        emitted = self._validate(event, size)
        data, ref = emitted.data, emitted.data.source.external_ref
        ref = ref if ref is None else str(ref)
        actor = emitted.actor or f"plugin/{plugin.id}"
        for name in (actor, data.sender or actor, f"plugin/{data.source.plugin or plugin.id}"):
            if name != f"plugin/{plugin.id}" and not name.startswith("external/"):
                raise Refused(
                    f"It can speak as plugin/{plugin.id} or external/..., and not as {one_line(name)}."
                )
        with state.lock:
            allowed = [f"agent/{agent_id}" for agent_id in self._recipients()]
            to = list(dict.fromkeys(data.to)) or allowed
            if not allowed or not set(to) <= set(allowed):
                raise Refused(f"Its ingress leads only to: {', '.join(allowed) or 'nobody'}.")
            for (seq,) in state.rows(
                "SELECT seq FROM external_refs WHERE plugin = ? AND ref = ?", plugin.id, ref
            ):
                return {**_receipt(state.event(seq) or {}), "repeated": True}
            sizes = state.mailbox_sizes()
            if any(sizes.get(name.removeprefix("agent/"), 0) >= MAX_WAITING for name in to):
                raise Refused(f"A recipient has {MAX_WAITING:,} messages waiting already.")
            self._admit()
            # The envelope's correlation names a thread, which is the host's to count.
            stamps = {"plugin": plugin.id, "externalRef": ref, "correlation": emitted.correlation}
            source = {
                **(data.source.model_extra or {}),
                **{key: value for key, value in stamps.items() if value},
            }
            given = {
                **(data.model_extra or {}),
                "from": data.sender or actor,
                "to": to,
                "content": data.content,
            }
            message = events.MessageSent.model_validate({**given, "source": source})
            return _receipt(
                self._context.ledger.append(
                    message, actor, schema=emitted.schema_name, evidence=emitted.evidence
                )
            )

    def _validate(self, event: object, size: int) -> _Emitted:
        if size > MAX_BYTES:
            raise Refused(
                f"A message may hold {format_size(MAX_BYTES)}. Keep the rest in the plugin's state."
            )
        json_text.check(event, "The message")
        try:
            return _Emitted.model_validate(event)
        except ValidationError as error:
            raise Refused(problem_text(error, "The message")) from error

    def _recipients(self) -> list[str]:
        """By the active Revision, which is a moment ahead of the runtimes at an approval."""
        if (revision := self._context.state.revision_id()) != self._edges[0]:
            swarm = Swarm.model_validate(Lineage(self._context.state).active().definition)
            is_current = any(each.runs_as(self._plugin) for each in swarm.plugins)
            self._edges = (revision, swarm.ingress_of(self._plugin.id) if is_current else None)
        if self._edges[1] is None:
            raise Refused("This runtime has been superseded.")
        return self._edges[1]


def _receipt(envelope: dict[str, Any]) -> dict[str, Any]:
    return {"id": envelope["id"], "seq": envelope["seq"]}
