"""How long an agent rests between turns, so that one which keeps failing neither spins nor spends."""

from __future__ import annotations

import time
from collections import deque

from coral.blueprint.agents import AgentsSection

_FIRST_REST_SECONDS = 0.25
_LONGEST_REST_SECONDS = 60


class Pacing:
    def __init__(self, agents: AgentsSection) -> None:
        self.fruitless = 0
        """Turns in a row that did no work."""
        self.unanswered = 0
        """Turns in a row that failed before the model had answered."""
        self._agents = agents
        self._crashes: deque[float] = deque(maxlen=agents.restart_burst_threshold)

    def pause_after_crash(self) -> float:
        """Seconds, if this crash completes a burst."""
        agents, now = self._agents, time.monotonic()
        self._crashes.append(now)
        recent = sum(now - moment < agents.restart_burst_window for moment in self._crashes)
        if not recent or recent < agents.restart_burst_threshold:
            return 0
        self._crashes.clear()
        return agents.restart_pause_seconds

    def rest(self, fruitful: bool) -> float:
        self.fruitless = 0 if fruitful else self.fruitless + 1
        return self.fruitless and min(
            _FIRST_REST_SECONDS * 2.0 ** min(self.fruitless - 1, 16), _LONGEST_REST_SECONDS
        )
