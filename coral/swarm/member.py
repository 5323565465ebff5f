"""The duty of a swarm's agent: answer its mail. A turn's commits and actions take effect together."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from coral.agents.driver import ACTOR
from coral.agents.duty import Duty
from coral.context import Handler
from coral.engine.sandbox import FINISHED, Sandbox
from coral.ledger import events
from coral.ledger.chain import Envelope, thread_of
from coral.ledger.state import MAX_MAIL_A_TURN
from coral.runs.folder import RunFolder
from coral.swarm import checkouts, composing, prompts, proposing
from coral.swarm.actions import Actions, Intents
from coral.swarm.sessions import carry_session

if TYPE_CHECKING:
    from coral.swarm.scope import Scope


class Member(Duty):
    is_continuous = False

    def __init__(self, scope: Scope, agent_id: str) -> None:
        self.retries = not scope.id
        self.inputs: list[Envelope] = []
        """Those of the turn that is running."""
        self.actions = Actions(scope, agent_id)
        self._scope = scope
        self._context = scope.context
        self._id = agent_id
        self._entry = scope.swarm.member(agent_id)
        self._composition = composing.Composition([], None)
        self._composer: str | None = None
        self._prompt = ""

    def handlers(self) -> dict[str, Handler]:
        return self.actions.handlers()

    def take_mail(self) -> list[Envelope]:
        state, most = self._context.state, 1 if self._entry.turn_policy == "single-event" else MAX_MAIL_A_TURN
        with state.lock:
            self.waiting_for = "paused" if self._scope.paused else "idle"
            self.inputs = [] if self._scope.paused else state.mailbox(self._id, most)
            self._row, self._began_after = state.agent(self._id), state.last_seq()
        return self.inputs

    def release(self) -> None:
        with self._scope.changed:
            self.inputs, self.actions.intents = [], None
            self._scope.changed.notify_all()

    def begin(self, sandbox: Sandbox, turn_id: str, inputs: list[Envelope]) -> None:
        context, scope, row = self._context, self._scope, self._row
        plugins = prompts.plugin_facts(scope, self._id)
        drafts = {
            each["id"]: each["workspace"]["draftCommit"] for each in plugins if each["workspace"]["writable"]
        }
        self._checkouts, self._composition = (
            checkouts.Checkouts(context, row, drafts),
            composing.Composition([], None),
        )
        self._thread = scope.newest_thread(map(thread_of, inputs))
        scope.show_heads()
        with sandbox.deadline(checkouts.SECONDS, "its turn took too long to begin"):
            self._composer, notices = self._checkouts.begin(sandbox, turn_id)
            if row.session and row.session_scope != scope.id:
                home = RunFolder(context.folder.path, row.session_scope).agents / self._id / "home"
                carry_session(self.agent.harness, row.session, home, sandbox)
            facts = {
                "turnId": turn_id,
                "agentId": self._id,
                "scope": scope.label,
                "inputEvents": inputs,
                "swarm": prompts.swarm_facts(scope, self._id, plugins),
                "plugins": plugins,
            }
            self._composition = composing.compose(context, sandbox, row, self._composer, facts)
        notices = [*filter(None, [row.notice]), *notices]
        self._prompt = prompts.turn_text(turn_id, self._composition, notices, scope, self._id, plugins)
        self.actions.intents = Intents(self._thread)

    def prompt(self, inputs: list[Envelope], told: int) -> str:
        return self._prompt

    def record(self, sandbox: Sandbox, turn: events.TurnRecorded, session: str | None) -> events.TurnRecorded:
        work = self._checkouts
        if turn.outcome != "cancelled":
            work.collect(sandbox, turn.turn_id)
        # A harness can end normally after a full disk has refused its commit.
        lost_work = work.fault or work.notices()
        cancelled = turn.outcome == "cancelled" or bool(lost_work and self._is_blameless(sandbox))
        with self._context.ledger.transaction():
            work.compare_drafts()
            if cancelled:
                turn = turn.model_copy(update={"outcome": "cancelled", "failure": None, "consumed": False})
            elif work.fault:
                turn = turn.model_copy(update={"outcome": "failed", "failure": turn.failure or work.fault})
            if not (counts := not (cancelled or work.fault)):
                work.discard()
            intents = self.actions.intents or Intents(self._thread)
            turn = turn.model_copy(
                update={
                    "began_after": self._began_after,
                    "input_workspace_commit": self._row.head,
                    "workspace_commit": work.head,
                    "trajectory": session and self._checkpoint(session, turn.turn_id),
                    "discarded": None if counts else True,
                    "composer_commit": self._composition.commit,
                    "composer_fault": self._composition.fault,
                    "reached_limit": intents.reached_limit or None,
                    "notice": self._notice(turn, counts),
                }
            )
            if self._scope.is_open():
                self._append(turn, intents if counts else Intents(self._thread))
            self.actions.intents = None
        composing.stand_by(sandbox, self._composer)
        if work.head != self._row.head:
            self._scope.show_heads()
        return turn

    def was_fruitful(self, turn: events.TurnRecorded) -> bool:
        return turn.consumed

    def _is_blameless(self, sandbox: Sandbox) -> bool:
        """The host's own stop or fault is not the turn's, so it is taken again."""
        self._context.check_disk()
        return bool(
            sandbox.stopped is FINISHED or self.agent.was_knocked_out(sandbox) or self._context.ending.error
        )

    def _checkpoint(self, session: str, turn_id: str) -> dict[str, Any]:
        harness = self.agent.harness
        effort = {"effort": harness.setup.effort} if harness.setup.effort else {}
        return {
            "harness": self._entry.harness,
            "model": harness.setup.model,
            **effort,
            "sessionId": session,
            "turnId": turn_id,
        }

    def _notice(self, turn: events.TurnRecorded, counts: bool) -> str | None:
        lines = [f"Your last turn failed: {turn.failure}."] if turn.failure else []
        if not counts:
            lines.append("None of your last turn's commits, messages or Proposals took effect.")
        lines += self._checkouts.notices()
        return "\n".join(lines) or None

    def _append(self, turn: events.TurnRecorded, intents: Intents) -> None:
        ledger, causes, own, thread = (
            self._context.ledger,
            turn.input_event_ids,
            f"agent/{self._id}",
            self._thread,
        )
        for event, actor in self._checkouts.events(turn.turn_id):
            ledger.append(event, actor, causes, correlation=thread)
        recorded = ledger.append(turn, ACTOR, causes, correlation=thread)
        for message in intents.sends:
            ledger.append(message, own, [recorded["id"]], correlation=thread)
        if intents.proposal:
            proposing.record(self._context, intents.proposal, own, recorded)
