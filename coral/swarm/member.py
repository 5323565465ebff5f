"""The duty of a swarm's agent: answer its mail. A turn's commits and actions take effect together."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ValidationError

from coral.agents.commits import receive_commit
from coral.agents.driver import ACTOR
from coral.agents.duty import Duty
from coral.context import Handler
from coral.engine.sandbox import FINISHED, Sandbox
from coral.errors import Refused
from coral.ledger import events, swarm_events
from coral.ledger.chain import Envelope, thread_of
from coral.ledger.lineage import Lineage
from coral.ledger.state import MAX_MAIL_A_TURN
from coral.runs.folder import RunFolder
from coral.sandbox import paths
from coral.sandbox.wire import Malformed
from coral.store import chains
from coral.swarm import composing, prompts, proposing
from coral.swarm.actions import Actions, Intents
from coral.swarm.sessions import carry_session
from coral.text import one_line

if TYPE_CHECKING:
    from coral.swarm.scope import Scope

MAX_COMMITS = 200
_WORKTREE_SECONDS = 300


class _Worktree(BaseModel):
    """What a sandbox says of its worktree."""

    head: events.Commit | None = None
    left: events.Commit | Literal["/home/coral/discarded"] | None = None
    composer: str | None = None


@dataclass
class _Work:
    commits: list[chains.Link] = field(default_factory=list)
    left: list[tuple[str, bool]] = field(default_factory=list)
    """Each commit or folder that holds dropped work, and whether the host has it too."""
    fault: str | None = None
    """Why none of the turn counts."""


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
        self._work = _Work()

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
        self._work, self._composition = _Work(), composing.Composition([], None)
        self._thread = scope.newest_thread(map(thread_of, inputs))
        scope.show_heads()
        with sandbox.deadline(_WORKTREE_SECONDS, "its turn took too long to begin"):
            worktree = self._ask(sandbox, "begin", head=row.head, turn=turn_id)
            notices = [row.notice] if row.notice else []
            if (
                worktree.left
                and not Lineage(context.state).commit(worktree.left)
                and worktree.left not in (row.notice or "")
            ):
                self._keep(sandbox, worktree.left)
                notices.append(prompts.left_behind(worktree.left))
            if row.session and row.session_scope != scope.id:
                home = RunFolder(context.folder.path, row.session_scope).agents / self._id / "home"
                carry_session(self.agent.harness, row.session, home, sandbox)
            facts = {
                "turnId": turn_id,
                "agentId": self._id,
                "scope": scope.label,
                "inputEvents": inputs,
                "swarm": prompts.swarm_facts(scope.swarm, self._id, scope.source, scope.label),
                "plugins": [],
            }
            self._composition = composing.compose(context, sandbox, row, worktree.composer, facts)
        self._composer = worktree.composer
        self._prompt = prompts.turn_text(
            turn_id, self._composition, notices, scope.swarm, self._id, bool(scope.id)
        )
        self.actions.intents = Intents(self._thread)

    def prompt(self, inputs: list[Envelope], told: int) -> str:
        return self._prompt

    def record(self, sandbox: Sandbox, turn: events.TurnRecorded, session: str | None) -> events.TurnRecorded:
        context, row, work = self._context, self._row, self._work
        if turn.outcome != "cancelled":
            self._collect(sandbox, turn.turn_id)
        # The host's own stop is no fault of the turn's, so it is taken again.
        cancelled = turn.outcome == "cancelled" or bool(work.fault and sandbox.stopped is FINISHED)
        if cancelled:
            turn = turn.model_copy(update={"outcome": "cancelled", "failure": None, "consumed": False})
        elif work.fault:
            turn = turn.model_copy(update={"outcome": "failed", "failure": turn.failure or work.fault})
        counts = not (cancelled or work.fault)
        commits = work.commits if counts else []
        head = commits[-1].commit if commits else row.head
        tree = chains.between(context.store, None, head, 1)[0].tree if work.left else None
        with context.ledger.transaction():
            intents = self.actions.intents or Intents(self._thread)
            turn = turn.model_copy(
                update={
                    "began_after": self._began_after,
                    "input_workspace_commit": row.head,
                    "workspace_commit": head,
                    "trajectory": session and self._checkpoint(session, turn.turn_id),
                    "discarded": None if counts else True,
                    "composer_commit": self._composition.commit,
                    "composer_fault": self._composition.fault,
                    "reached_limit": intents.reached_limit or None,
                    "notice": self._notice(turn, counts),
                }
            )
            if self._scope.is_open():
                self._append(turn, commits, tree, intents if counts else Intents(self._thread))
            self.actions.intents = None
        composing.stand_by(sandbox, self._composer)
        if commits:
            self._scope.show_heads()
        return turn

    def was_fruitful(self, turn: events.TurnRecorded) -> bool:
        return turn.consumed

    def _ask(self, sandbox: Sandbox, op: str, **request: object) -> _Worktree:
        try:
            return _Worktree.model_validate(sandbox.channel.ask(op, **request))
        except ValidationError as error:
            raise Malformed("a worktree was described wrongly") from error

    def _collect(self, sandbox: Sandbox, turn_id: str) -> None:
        work, base = self._work, self._row.head
        try:
            with sandbox.deadline(_WORKTREE_SECONDS, "its commits took too long to collect"):
                worktree = self._ask(sandbox, "end", turn=turn_id)
                if worktree.left:
                    self._keep(sandbox, worktree.left)
                if worktree.head and worktree.head != base:
                    self._take_commits(sandbox, worktree.head)
        except Refused as refusal:
            work.fault = f"its commits were refused: {one_line(str(refusal), 300)}"
        except ConnectionError as error:
            work.fault = f"its sandbox was stopped: {sandbox.explain(error).detail}"

    def _take_commits(self, sandbox: Sandbox, head: str) -> None:
        work, base = self._work, self._row.head
        work.left.append((head, False))
        self._fetch(sandbox, head)
        work.left[-1] = (head, True)
        commits = chains.between(self._context.store, base, head, MAX_COMMITS + 1)
        if len(commits) > MAX_COMMITS:
            raise Refused(f"a turn can make at most {MAX_COMMITS}")
        if not chains.is_chain(commits, base):
            raise Refused(f"they must follow one another from {base[:12]}, with no merge, amend or reset")
        work.commits = commits
        work.left.pop()

    def _fetch(self, sandbox: Sandbox, commit: str) -> None:
        with sandbox.channel.open("pack", commit=commit) as stream:
            receive_commit(self._context, self._id, stream, commit, str(self._row.root))

    def _keep(self, sandbox: Sandbox, commit: str) -> None:
        """What is too large for the store is still in the agent's clone."""
        self._work.left.append((commit, False))
        if commit != paths.DISCARDED:
            with contextlib.suppress(Refused):
                self._fetch(sandbox, commit)
                self._work.left[-1] = (commit, True)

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
        lines += [prompts.left_behind(commit) for commit, _ in self._work.left]
        return "\n".join(lines) or None

    def _append(
        self, turn: events.TurnRecorded, commits: list[chains.Link], tree: str | None, intents: Intents
    ) -> None:
        ledger, causes, own, thread = (
            self._context.ledger,
            turn.input_event_ids,
            f"agent/{self._id}",
            self._thread,
        )
        for link in commits:
            committed = swarm_events.WorkspaceCommitted(
                agent_id=self._id,
                commit=link.commit,
                tree=link.tree,
                parent_commit=link.parents[0],
                message=link.message,
                turn_id=turn.turn_id,
            )
            ledger.append(committed, own, causes, correlation=thread)
        for commit, is_stored in self._work.left:
            restored = events.WorkspaceRestored(
                agent_id=self._id,
                commit=str(turn.workspace_commit),
                tree=tree,
                turn_id=turn.turn_id,
                discarded_commit=commit if is_stored else None,
            )
            ledger.append(restored, "workspace/runtime", causes, correlation=thread)
        recorded = ledger.append(turn, ACTOR, causes, correlation=thread)
        for message in intents.sends:
            ledger.append(message, own, [recorded["id"]], correlation=thread)
        if intents.proposal:
            proposing.record(self._context, intents.proposal, own, recorded)
