"""What an agent may ask the host to do. Its channel is its identity: no request names who is asking."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

from pydantic import Field

from coral.agents.commits import receive_commit
from coral.agents.inquiries import Inquiries, Lookup, Request, reply
from coral.agents.packages import MAX_REQUIREMENTS, Packages
from coral.context import Handler, RunContext
from coral.errors import Refused
from coral.grading.queue import GradingQueue
from coral.ledger import events
from coral.research import heartbeats
from coral.sandbox.channel import Stream
from coral.sharing.history import History

MAX_TITLE = 4000


class _Submit(Request):
    title: str = Field(max_length=MAX_TITLE)
    tune: bool = False


class _Commit(Request):
    commit: events.Commit


class _Add(Request):
    requirements: list[str] = Field(max_length=MAX_REQUIREMENTS)
    remove: bool = False


class _Heartbeat(Request):
    verb: Literal["set", "remove", "reset"] | None = None
    given: dict[str, Any] = Field(default_factory=dict)


class AgentRequests(Inquiries):
    def __init__(
        self,
        context: RunContext,
        queue: GradingQueue,
        agent_id: str,
        packages: Packages,
        histories: Mapping[str, History],
    ) -> None:
        """`histories` are by island."""
        super().__init__(context, queue, agent_id)
        self.submitted = 0
        self.harness_facts: dict[str, str] = {}
        self.check_may_submit: Callable[[], None] = lambda: None
        self._packages = packages
        self._histories = histories
        self.submitting = threading.Lock()

    def handlers(self) -> dict[str, Handler]:
        own = {
            "submit": self._submit,
            "resolve": self._resolve,
            "add": self._add,
            "heartbeat": self._heartbeat,
        }
        return {op: self._context.guarded(handler) for op, handler in (super().handlers() | own).items()}

    def has_attempts_left(self) -> bool:
        return not self._queue.is_budget_taken()

    def _submit(self, stream: Stream, request: dict[str, Any]) -> None:
        """The client says what it wants, then which commit, then sends the pack. Each step can be refused."""
        context, wanted = self._context, _Submit.model_validate(request)
        if not wanted.title.strip():
            raise Refused('Say what you changed: coral eval -m "..."')
        with self.submitting:
            self.check_may_submit()
            self._queue.check_room(self._agent_id, tune=wanted.tune)
            stream.send()
            commit = _Commit.model_validate(stream.receive()).commit
            earlier, agent = context.state.attempt(commit), context.state.agent(self._agent_id)
            if earlier and (
                earlier.budget_class in ("grader_error", "real" if wanted.tune else "tune")
                or earlier.packages != agent.packages
            ):
                stream.send(again=True)
                commit = _Commit.model_validate(stream.receive()).commit
            self._require_new(commit)
            stream.send(again=False)
            ancestors = receive_commit(context, self._agent_id, stream, commit, context.seed)
            parent = next(filter(None, map(context.state.attempt, ancestors)), None)
            history = self._histories[agent.island]
            event = events.AttemptSubmitted(
                commit_hash=commit,
                agent_id=self._agent_id,
                title=wanted.title,
                parent_hash=parent.commit_hash if parent else context.seed,
                tune=wanted.tune,
                shared_state_hash=history.checkpoint(
                    self._agent_id, wanted.title * context.definition.sharing.attempts
                ),
                parent_shared_state_hash=parent.shared_state_hash if parent else None,
                harness=self.harness_facts,
            )
            with context.ledger.transaction():
                self._queue.check_room(self._agent_id, tune=wanted.tune)
                self._require_new(commit)
                context.ledger.append(event, f"agent/{self._agent_id}")
            self.submitted, self.last_active = self.submitted + 1, time.monotonic()
        stream.send()

    def _require_new(self, commit: str) -> None:
        if self._context.state.attempt(commit):
            raise Refused(
                f"There are no changes to submit. See this commit's result with: coral wait {commit[:12]}"
            )

    def _resolve(self, stream: Stream, request: dict[str, Any]) -> None:
        attempt = self.find(Lookup.model_validate(request).hash)
        stream.send(
            commit=attempt.commit_hash, packages=self._packages.adopt(self._agent_id, attempt.packages)
        )

    def _add(self, stream: Stream, request: dict[str, Any]) -> None:
        wanted = _Add.model_validate(request)
        key = self._packages.change(self._agent_id, wanted.requirements, remove=wanted.remove)
        self.last_active = time.monotonic()
        stream.send(packages=key, installed=self._context.state.package_sets()[key][1] if key else [])

    def _heartbeat(self, stream: Stream, request: dict[str, Any]) -> None:
        context, wanted = self._context, _Heartbeat.model_validate(request)
        if wanted.verb:
            heartbeats.change(context, f"agent/{self._agent_id}", self._agent_id, wanted.verb, wanted.given)
        actions = heartbeats.actions_for(context.definition.agents, context.state, self._agent_id)
        reply(stream, heartbeats.describe(actions, wanted.as_json))
