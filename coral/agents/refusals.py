"""What the proxy or the gateway denied an agent. Each thing is recorded once, and only so many."""

from __future__ import annotations

from coral.context import RunContext
from coral.ledger import events

MAX_RECORDED = 100


class Refusals:
    def __init__(self, context: RunContext, agent_id: str) -> None:
        self._context = context
        self._agent_id = agent_id = f"{context.state.scope}/{agent_id}".lstrip("/")
        self._seen = {target for agent, target, _ in context.state.refusals() if agent == agent_id}

    def record(self, target: str, reason: str) -> None:
        if target not in self._seen and len(self._seen) < MAX_RECORDED:
            self._seen.add(target)
            event = events.ConnectionRefused(agent_id=self._agent_id, target=target, reason=reason)
            self._context.ledger.within("").append(event, "network/runtime")
