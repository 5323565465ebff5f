"""Takes one turn for an agent: keeps its session, watches for a stall, and writes its trajectory."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from coral.agents.requests import AgentRequests
from coral.agents.turn import Turn, TurnEnd
from coral.context import RunContext
from coral.engine.sandbox import Sandbox, Stop
from coral.gateway.caller import Caller
from coral.harnesses.base import Harness, Launch, Session, Step
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.runs.trajectory import TrajectoryWriter
from coral.sandbox import paths
from coral.sandbox.wire import shorten

ACTOR = "agent/runtime"
_GO_ON = "You were interrupted. Go on with what you were last told."
_TRIAL_PROMPT = 4000


class Driver:
    def __init__(
        self,
        context: RunContext,
        agent_id: str,
        harness: Harness,
        caller: Caller,
        requests: AgentRequests,
        brief: str,
    ) -> None:
        self.turn: Turn | None = None
        """The latest, which may be over."""
        self._context = context
        self._agent_id = agent_id
        self._harness = harness
        self._caller = caller
        self._requests = requests
        self._brief = brief
        self._trajectory = TrajectoryWriter(context.folder.trajectory(agent_id))
        self._turn_id = ""
        self._session = Session()
        self._announced: str | None = None
        self._last_input = 0
        self._on_trial = self._noted = False

    def run(
        self,
        sandbox: Sandbox,
        turn_id: str,
        inputs: list[Envelope],
        has_mail: Callable[[], bool],
        is_called_off: Callable[[], bool],
        on_trial: bool,
    ) -> TurnEnd:
        """`on_trial` tries a new session with a short prompt. The old one stays unless the model answers."""
        agents = self._context.definition.agents
        self._turn_id = self._caller.turn_id = turn_id
        self._last_input, self._on_trial = inputs[-1]["seq"], on_trial

        def attempt(session: Session) -> tuple[Turn, TurnEnd]:
            self._session, self._announced, self._noted = session, None, False
            self.turn = turn = Turn(
                sandbox,
                self._harness,
                self._on_step,
                lambda calls: has_mail() or 0 < agents.max_turns <= calls,
            )
            if is_called_off():
                turn.interrupted = True
                return turn, TurnEnd()
            self._caller.may_call = turn.may_call
            try:
                with self._watched(sandbox, turn):
                    return turn, turn.run(self._launch(inputs, session), agents.min_clean_runtime_seconds)
            finally:
                self._caller.may_call = Caller.may_call

        session = Session() if on_trial else self._stored_session()
        turn, end = attempt(session)
        if session.id and end.failure and not (turn.has_session or end.hopeless or sandbox.stopped):
            self.log(
                Step("notice", f"Session {session.id} could not be opened ({end.failure}). Starting anew.")
            )
            turn, end = attempt(Session())
        if turn.calls and turn.has_session and not (on_trial or sandbox.stopped):
            self._note_told()  # It ended in good order after sending the prompt, so it has saved that.
        return end

    def log(self, step: Step) -> None:
        more = {name: value for name in ("id", "failed", "partial") if (value := getattr(step, name))}
        self._trajectory.write(self._turn_id, step.kind, step.text, **more)

    def close(self) -> None:
        self._trajectory.close()

    def _stored_session(self) -> Session:
        row = self._context.state.agent(self._agent_id)
        if row.next_session == "new" or row.session_harness != self._harness.name:
            return Session()
        return Session(row.session, fork=row.next_session == "fork")

    def _launch(self, inputs: list[Envelope], session: Session) -> Launch:
        harness, told = self._harness, self._context.state.agent(self._agent_id).told if session.id else 0
        prompt = "\n\n".join(_text_of(message) for message in inputs if message["seq"] > told) or _GO_ON
        self.log(Step("prompt", prompt))
        files = {harness.brief_file: self._brief} if harness.brief_file else {}
        if harness.has_sessions and not harness.brief_file and not session.id:
            prompt = f"{self._brief}\n{prompt}"
        if len(prompt) > (limit := _TRIAL_PROMPT if self._on_trial else harness.max_prompt):
            files[name := f"messages/{self._turn_id}.md"] = prompt
            prompt = f"{shorten(prompt, limit)}\n\nRead the whole of this message in {paths.HOME}/{name}."
        launch = harness.launch(prompt + "\n", session)
        return replace(launch, files={**launch.files, **files})

    def _on_step(self, step: Step) -> None:
        """A session is recorded at once, so that it outlives a kill during this turn."""
        heard = self.turn and self.turn.heard and self.turn.has_session
        if step.kind == "session" and step.text != self._session.id:
            self._announced = step.text
        if self._announced and (heard or not self._on_trial):
            started = events.SessionStarted(
                agent_id=self._agent_id,
                harness=self._harness.name,
                session_id=self._announced,
                forked_from=self._session.id if self._session.fork else None,
            )
            self._context.ledger.append(started, ACTOR)
            self._announced = None
        if heard:
            self._note_told()
        self.log(step)

    def _note_told(self) -> None:
        if not self._noted:
            self._noted = True
            self._context.ledger.append(
                events.SessionTold(agent_id=self._agent_id, seq=self._last_input), ACTOR
            )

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


def _text_of(message: Envelope) -> str:
    text = "\n".join(part["text"] for part in message["data"]["content"])
    return f"A message from the operator:\n{text}" if message["actor"].startswith("human/") else text
