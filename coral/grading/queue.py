"""Attempts waiting for a result. Agents take turns, so one with many queued cannot starve the rest."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable

from coral.context import RunContext
from coral.errors import Refused
from coral.grading.grader import Graded, Grader
from coral.grading.runner import Cancelled
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.text import count
from coral.types import Attempt

ACTOR = "grader/runtime"


def record(context: RunContext, graded: Graded, kind: type[events.Result], causation: list[str]) -> Envelope:
    with context.ledger.transaction():
        if graded.checked:
            context.ledger.append(events.GraderChecked(self_reported=graded.result.self_reported), ACTOR)
        return context.ledger.append(kind(**vars(graded.result)), ACTOR, causation)


class GradingQueue:
    def __init__(
        self, context: RunContext, grader: Grader, on_result: Callable[[Attempt, str], None]
    ) -> None:
        """`on_result` runs in the transaction that records a result, and is given that event's id."""
        self._context = context
        self._on_result = on_result
        self._grader = grader
        # The ledger's lock, so that admission, the queue and the ledger always agree.
        self._work = threading.Condition(context.state.lock)
        self._pending = {attempt.commit_hash: attempt for attempt in context.state.pending()}
        self._waiting: dict[str, deque[Attempt]] = {}
        self._last_served: dict[str, int] = {}
        self._turns = itertools.count(1)
        self._waiters: dict[str, set[threading.Event]] = {}
        self._workers: list[threading.Thread] = []
        self._closing = self._halted = False
        self.grading: set[str] = set()
        for attempt in self._pending.values():
            self._waiting.setdefault(attempt.agent_id, deque()).append(attempt)
        context.ledger.listen(self._on_event)

    def start(self) -> None:
        workers = self._context.definition.grader.parallel.max_workers
        self._workers = [self._context.spawn(self._work_forever) for _ in range(workers)]

    def check_room(self, agent_id: str, *, tune: bool) -> None:
        definition = self._context.definition
        per_agent, budget = definition.grader.max_pending_per_agent, definition.run.stop.max_real_attempts
        with self._work:
            own = [attempt for attempt in self._pending.values() if attempt.agent_id == agent_id]
            if self._context.ending.haste:
                raise Refused("The run is stopping. Your files are kept; submit again when it resumes.")
            if per_agent and len(own) >= per_agent:
                raise Refused(
                    f"You have {count(len(own), 'attempt')} waiting for a result, which is the limit. "
                    f"Wait with: coral wait {own[0].commit_hash[:12]}"
                )
            # A tune attempt's score tells as much about the private data as a real one's.
            tunes = (
                budget if definition.grader.max_tune_attempts is None else definition.grader.max_tune_attempts
            )
            if tune and tunes is not None and self._context.state.total("tune") >= tunes:
                raise Refused(f"This run allows {count(tunes, 'tune attempt')}, and none is left.")
            if budget and not tune and self.is_budget_taken():
                raise Refused(f"This run allows {count(budget, 'attempt')}, and none is left.")

    def is_budget_taken(self) -> bool:
        """By attempts that were graded, or that are waiting to be."""
        state, budget = self._context.state, self._context.definition.run.stop.max_real_attempts
        with self._work:
            promised = sum(attempt.budget_class == "real" for attempt in self._pending.values())
            return bool(budget and state.total("real") + promised >= budget)

    def wait_for(self, commit: str, seconds: float, done: threading.Event) -> None:
        """Returns when the commit has its result, the time is up, or the caller sets `done`."""
        with self._work:
            if commit not in self._pending:
                return
            waiters = self._waiters.setdefault(commit, set())
            waiters.add(done)
        done.wait(seconds)
        with self._work:
            waiters.discard(done)

    def close(self, *, drain: bool) -> None:
        """Workers end after the whole queue, or else after the gradings under way."""
        with self._work:
            self._closing, self._halted = True, self._halted or not drain
            self._work.notify_all()

    def is_finished(self) -> bool:
        return not any(worker.is_alive() for worker in self._workers)

    def join(self) -> None:
        for worker in self._workers:
            worker.join()

    def _on_event(self, event: events.Event, _envelope: Envelope) -> None:
        if isinstance(event, events.AttemptSubmitted):
            attempt = self._pending[event.commit_hash] = self._context.state.find_attempt(event.commit_hash)
            self._waiting.setdefault(event.agent_id, deque()).append(attempt)
            self._work.notify()
        elif isinstance(event, events.AttemptGraded):
            del self._pending[event.commit_hash]
            self.grading.discard(event.commit_hash)
            for waiter in self._waiters.pop(event.commit_hash, ()):
                waiter.set()

    def _next(self) -> Attempt | None:
        with self._work:
            self._work.wait_for(lambda: self._closing or any(self._waiting.values()))
            ready = [agent_id for agent_id, attempts in self._waiting.items() if attempts]
            if self._halted or not ready:
                return None
            agent_id = min(
                ready, key=lambda id: (self._last_served.get(id, 0), self._waiting[id][0].timestamp)
            )
            self._last_served[agent_id] = next(self._turns)
            attempt = self._waiting[agent_id].popleft()
            self.grading.add(attempt.commit_hash)
            return attempt

    def _work_forever(self) -> None:
        while attempt := self._next():
            try:
                graded = self._grader.grade(attempt)
            except Cancelled:
                return
            if self._context.ending.error:
                return  # The host's own fault may have spoiled this grading, so it is done again later.
            cause = self._context.state.submission_event(attempt.commit_hash)
            with self._context.ledger.transaction():
                recorded = record(self._context, graded, events.AttemptGraded, [cause])
                self._on_result(self._context.state.find_attempt(attempt.commit_hash), recorded["id"])
            self._grader.tidy()
