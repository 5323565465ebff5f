"""Takes one turn for an agent: keeps its session, watches for a stall, and writes its trajectory."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from coral.agents import prompts
from coral.agents.requests import AgentRequests
from coral.agents.turn import Turn, TurnEnd
from coral.context import RunContext
from coral.engine.sandbox import Sandbox, Stop
from coral.gateway.caller import Caller
from coral.harnesses.base import Harness, Launch, Session, Step
from coral.ledger import events
from coral.runs.trajectory import TrajectoryWriter

ACTOR = "agent/runtime"


class Driver:
    def __init__(
        self, context: RunContext, agent_id: str, harness: Harness, caller: Caller, requests: AgentRequests
    ) -> None:
        self.turn: Turn | None = None
        """The latest, which may be over."""
        self.forget_session = False
        self._context = context
        self._agent_id = agent_id
        self._harness = harness
        self._caller = caller
        self._requests = requests
        self._trajectory = TrajectoryWriter(context.folder.trajectory(agent_id))
        self._turn_id = ""
        self._session = Session()

    def run(
        self,
        sandbox: Sandbox,
        turn_id: str,
        prompt: str,
        has_mail: Callable[[], bool],
        is_called_off: Callable[[], bool],
    ) -> TurnEnd:
        agents = self._context.definition.agents
        self._turn_id = self._caller.turn_id = turn_id
        self.log(Step("prompt", prompt))

        def attempt(session: Session) -> tuple[Turn, TurnEnd]:
            self._session = session
            self.turn = turn = Turn(
                sandbox,
                self._harness,
                self._on_step,
                lambda calls: has_mail() or 0 < agents.max_turns <= calls,
            )
            if is_called_off():
                return turn, TurnEnd()
            self._caller.may_call = turn.may_call
            try:
                with self._watched(sandbox, turn):
                    return turn, turn.run(self._launch(prompt, session), agents.min_clean_runtime_seconds)
            finally:
                self._caller.may_call = Caller.may_call

        session = self._stored_session()
        turn, end = attempt(session)
        if session.id and end.failure and not (turn.has_session or end.hopeless or sandbox.stopped):
            self.log(
                Step("notice", f"Session {session.id} could not be opened ({end.failure}). Starting anew.")
            )
            _, end = attempt(Session())
        return end

    def log(self, step: Step) -> None:
        more = {name: value for name in ("id", "failed", "partial") if (value := getattr(step, name))}
        self._trajectory.write(self._turn_id, step.kind, step.text, **more)

    def close(self) -> None:
        self._trajectory.close()

    def _stored_session(self) -> Session:
        row = self._context.state.agent(self._agent_id)
        forget, self.forget_session = self.forget_session, False
        if forget or row.next_session == "new" or row.session_harness != self._harness.name:
            return Session()
        return Session(row.session, fork=row.next_session == "fork")

    def _launch(self, prompt: str, session: Session) -> Launch:
        harness = self._harness
        brief = prompts.brief(self._context.definition, harness.advice)
        if harness.has_sessions and not harness.brief_file and not session.id:
            prompt = f"{brief}\n{prompt}"
        launch = harness.launch(prompt, session)
        return (
            replace(launch, files={**launch.files, harness.brief_file: brief})
            if harness.brief_file
            else launch
        )

    def _on_step(self, step: Step) -> None:
        # Recorded at once, so that the session outlives a kill during this turn.
        if step.kind == "session" and step.text != self._session.id:
            started = events.SessionStarted(
                agent_id=self._agent_id,
                harness=self._harness.name,
                session_id=step.text,
                forked_from=self._session.id if self._session.fork else None,
            )
            self._context.ledger.append(started, ACTOR)
        self.log(step)

    @contextlib.contextmanager
    def _watched(self, sandbox: Sandbox, turn: Turn) -> Iterator[None]:
        timeout, over = self._context.definition.agents.timeout, threading.Event()

        def watch() -> None:
            left: float = timeout
            while not over.wait(left):
                if self._caller.waiting or self._requests.is_awaiting_grade():
                    turn.last_active = time.monotonic()
                active = max(turn.last_active, self._caller.last_active, self._requests.last_active)
                if (left := active + timeout - time.monotonic()) <= 0:
                    return sandbox.stop(Stop("stalled", f"it was silent for {timeout} s (agents.timeout)"))
            return None

        if timeout:
            self._context.spawn(watch)
        try:
            yield
        finally:
            over.set()
