"""Holds model calls to the run's caps, and puts each one's cost in the ledger, however it ends."""

from __future__ import annotations

import contextlib
import json
import threading
import time
import uuid
from dataclasses import dataclass, field, replace

from coral.context import RunContext
from coral.gateway.caller import Caller
from coral.gateway.metering import BYTES_A_TOKEN, Meter, Usage
from coral.gateway.prices import cost_of
from coral.gateway.screening import Rejection
from coral.ledger import events
from coral.spending import Purse, Spending

ACTOR = "gateway/runtime"
TOKENS_A_SECOND = 200
"""Hidden reasoning is not streamed, so a call that was cut off is also charged by how long it ran."""
_RECENT_EVENTS = 1000


@dataclass
class Call:
    caller: str
    turn_id: str | None
    model: str
    request_bytes: int
    max_output: int
    service_tier: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    began: float = 0


@dataclass(frozen=True)
class _Open:
    call: Call
    meter: Meter


class Budget:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._changed = Purse.changed
        self._open: dict[str, _Open] = {}
        self._closed = False
        # A copy, so that a call need not wait for the ledger's lock, which is held through each sync.
        own = Purse(context.caps, context.state.spending("run"))
        self._purses = [own, *filter(None, [context.ties.purse])]

    def admit(self, call: Call, meter: Meter, caller: Caller, gone: threading.Event) -> None:
        """Waits for room, as long as the caller is still there."""
        worst = _spending(call, Usage(input=call.request_bytes, output=call.max_output))
        with self._changed:
            while True:
                for reached in filter(None, map(Purse.reached, self._purses)):
                    caller.out_of_budget = True
                    raise Rejection(429, f"This run is stopping: {reached[1]}.")
                if self._closed or (self._context.ending.haste and not caller.outlasts_stop):
                    raise Rejection(429, "This run is stopping.")
                if all(map(Purse.has_room, self._purses)):
                    break
                caller.note_wait("awaiting budget", 1)
                if gone.is_set():
                    raise ConnectionAbortedError
                self._changed.wait(1)
            self._open[call.id] = _Open(call, meter)
            for purse in self._purses:
                purse.promised[call.id] = worst
        # A note that outlives a kill of this process. It needs no sync for that, and so costs no time.
        call.began = time.time()
        (self._context.folder.open_calls / call.id).write_text(json.dumps(vars(call)))

    def release(self, call: Call) -> None:
        """For a call that the upstream never took on."""
        self._forget(call, Spending())

    def settle(self, call: Call) -> None:
        """Charges the call, unless that is already done."""
        if call.id not in self._open:
            return
        with self._context.state.lock:
            if (opened := self._open.get(call.id)) and opened.meter.was_refused:
                self.release(call)
            elif opened:
                self._forget(call, _record(self._context, call, opened.meter, time.time()))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            unsettled = list(self._open.values())
        for each in unsettled:
            self.settle(each.call)

    def _forget(self, call: Call, spent: Spending) -> None:
        (self._context.folder.open_calls / call.id).unlink(missing_ok=True)
        with self._changed:
            self._open.pop(call.id, None)
            for purse in self._purses:
                purse.settle(call.id, spent)


def settle_after_kill(context: RunContext, until: float) -> None:
    """Charges the calls that were open when the last host died."""
    context.folder.open_calls.mkdir(exist_ok=True)
    state = context.state
    for note in list(context.folder.open_calls.iterdir()):
        # A note goes before the next transaction begins, so only a late event can have left one.
        recent = state.event_lines(state.last_seq() - _RECENT_EVENTS, events.ModelCalled.TYPE)
        if not any(note.name in line for line in recent):
            with contextlib.suppress(json.JSONDecodeError):  # Half written, so the call had not begun.
                spent = _record(context, Call(**json.loads(note.read_text())), None, until)
                if context.ties.purse:
                    context.ties.purse.settle(note.name, spent)
        note.unlink()


def _record(context: RunContext, call: Call, meter: Meter | None, until: float) -> Spending:
    usage, seconds = meter.usage() if meter else Usage(), max(until - (call.began or until), 0)
    if estimated := not (meter and meter.exact):
        unseen = 0 if meter and meter.ended else int(seconds * TOKENS_A_SECOND)
        usage = replace(
            usage,
            input=usage.input or call.request_bytes // BYTES_A_TOKEN,
            output=min(max(usage.output, unseen, 1), call.max_output),
        )
    event = events.ModelCalled(
        call_id=call.id,
        caller=call.caller,
        turn_id=call.turn_id,
        model=call.model,
        input_tokens=usage.input,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        output_tokens=usage.output,
        cost_usd=cost_of(call.model, usage, (meter and meter.service_tier) or call.service_tier),
        estimated=estimated,
        seconds=round(seconds, 3),
    )
    context.ledger.append(event, ACTOR)
    return event.spending()


def _spending(call: Call, usage: Usage) -> Spending:
    cost = cost_of(call.model, usage, call.service_tier)
    return Spending(
        input_tokens=usage.input,
        output_tokens=usage.output,
        unpriced_tokens=usage.input + usage.output if cost is None else 0,
        cost_usd=cost or 0,
    )
