"""Takes one turn for an agent: keeps its session, watches for a stall, and writes its trajectory."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from coral.agents.duty import Duty
from coral.agents.turn import Turn, TurnEnd
from coral.context import RunContext
from coral.engine.sandbox import Sandbox, Stop
from coral.gateway.caller import Caller
from coral.harnesses import canonical_name
from coral.harnesses.base import Harness, Launch, Session, Step
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.runs.trajectory import TrajectoryWriter
from coral.sandbox import paths
from coral.sandbox.wire import shorten

ACTOR = "agent/runtime"
_TRIAL_PROMPT = 4000


class Driver:
    def __init__(
        self,
        context: RunContext,
        agent_id: str,
        harness: Harness,
        caller: Caller,
        duty: Duty,
    ) -> None:
        self.turn: Turn | None = None
        """The latest, which may be over."""
        self.session_id: str | None = None
        """The session in which the model answered the latest turn."""
        self._context = context
        self._agent_id = agent_id
        self._harness = harness
        self._caller = caller
        self._duty = duty
        self._trajectory = TrajectoryWriter(context.folder.trajectory(agent_id))
        self._turn_id = ""
        self._session = Session()
        self._announced: str | None = None
        self._last_input = 0
        self._on_trial = self._noted = False

    def open_turn(self, turn_id: str) -> None:
        self._turn_id = self._caller.turn_id = turn_id
        self.turn = self.session_id = None

    def run(
        self,
        sandbox: Sandbox,
        inputs: list[Envelope],
        has_mail: Callable[[], bool],
        is_called_off: Callable[[], bool],
        on_trial: bool,
    ) -> TurnEnd:
        """`on_trial` tries a new session with a short prompt. The old one stays unless the model answers."""
        agents = self._context.definition.agents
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
        has_saved = self._harness.saves_prompt_first or not sandbox.stopped
        if turn.calls and turn.has_session and has_saved and not on_trial:
            self._note_told()
        return end

    def log(self, step: Step) -> None:
        more = {name: value for name in ("id", "failed", "partial", "tool") if (value := getattr(step, name))}
        entry = self._trajectory.write(self._turn_id, step.kind, step.text, **more)
        if on_event := self._context.ties.on_event:
            try:
                on_event({"agent": self._agent_id, **entry})
            except Exception as error:
                self._context.log.error("the on_event callback failed", exc_info=error)

    def close(self) -> None:
        self._trajectory.close()

    def _stored_session(self) -> Session:
        row = self._context.state.agent(self._agent_id)
        if row.next_session == "new" or canonical_name(row.session_harness or "") != self._harness.name:
            return Session()
        if not self._harness.can_fork:  # Then a session cannot leave the scope that it began in.
            return Session(row.session if row.session_scope == self._context.state.scope else None)
        return Session(row.session, fork=bool(row.session) and row.next_session == "fork")

    def _launch(self, inputs: list[Envelope], session: Session) -> Launch:
        harness, told = self._harness, self._context.state.agent(self._agent_id).told if session.id else 0
        prompt, brief = self._duty.prompt(inputs, told), self._duty.brief
        self.log(Step("prompt", prompt))
        files = {harness.brief_file: brief} if brief and harness.brief_file else {}
        if brief and harness.has_sessions and not harness.brief_file and not session.id:
            prompt = f"{brief}\n{prompt}"
        if len(prompt) > (limit := _TRIAL_PROMPT if self._on_trial else harness.max_prompt):
            files[name := f"messages/{self._turn_id}.md"] = prompt
            prompt = f"{shorten(prompt, limit)}\n\nRead the whole of this message in {paths.HOME}/{name}."
        launch = self._duty.launch(prompt, session)
        return replace(launch, files={**launch.files, **files})

    def _on_step(self, step: Step) -> None:
        """A continuous session is recorded at once, so that it outlives a kill during this turn."""
        heard = self.turn and self.turn.heard and self.turn.has_session
        if step.kind == "session" and step.text != self._session.id:
            self._announced = step.text
        if heard:
            self.session_id = self._announced or self._session.id
        if self._announced and self._duty.is_continuous and (heard or not self._on_trial):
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
        self._duty.on_step(step)
        self.log(step)

    def _note_told(self) -> None:
        if not self._noted and self._duty.is_continuous:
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
                if self._duty.is_excused() or self._caller.waiting:
                    turn.last_active = time.monotonic()
                active = max(turn.last_active, self._caller.last_active, self._duty.last_active)
                if (left := active + timeout - time.monotonic()) <= 0:
                    return sandbox.stop(Stop("stalled", f"it was silent for {timeout} s (agents.timeout)"))
            return None

        if timeout:
            self._context.spawn(watch)
        try:
            yield
        finally:
            over.set()
