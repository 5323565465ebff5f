"""What a turn did in the agent's workspace, and in the drafts of its plugins."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ValidationError

from coral.agents.commits import receive_commit
from coral.context import RunContext
from coral.engine.sandbox import Sandbox
from coral.errors import Refused
from coral.ledger import events, swarm_events
from coral.ledger.lineage import Lineage
from coral.ledger.state import AgentRow
from coral.sandbox import paths
from coral.sandbox.wire import Malformed
from coral.store import chains
from coral.swarm import prompts
from coral.text import one_line

MAX_COMMITS = 200
SECONDS = 300


class _Found(BaseModel):
    head: events.Commit | None = None
    left: events.Commit | Literal["/home/coral/discarded"] | None = None


class _Answer(BaseModel):
    checkouts: dict[str, _Found]
    composer: str | None = None


@dataclass
class _Checkout:
    base: str
    commits: list[chains.Link] = field(default_factory=list)
    left: dict[str, bool] = field(default_factory=dict)
    """Each commit or folder that holds dropped work, and whether the host has it too."""

    @property
    def head(self) -> str:
        return self.commits[-1].commit if self.commits else self.base


class Checkouts:
    """Each is named by its plugin, and the workspace by nothing."""

    def __init__(self, context: RunContext, agent: AgentRow, drafts: Mapping[str, str]) -> None:
        self.fault: str | None = None
        """Why none of the turn counts."""
        self._context = context
        self._agent = agent
        self._all = {name: _Checkout(base) for name, base in {"": agent.head, **drafts}.items()}

    @property
    def head(self) -> str:
        return self._all[""].head

    def begin(self, sandbox: Sandbox, turn_id: str) -> tuple[str | None, list[str]]:
        """Returns the workspace's composer, and notices of what a broken turn had left behind."""
        answer, notices = self._ask(sandbox, "begin", turn_id), []
        for name in self._all:
            left = answer.checkouts[name].left
            if (
                left
                and not Lineage(self._context.state).commit(left)
                and left not in (self._agent.notice or "")
            ):
                self._keep(sandbox, name, left)
                notices.append(prompts.left_behind(left, name))
        return answer.composer, notices

    def collect(self, sandbox: Sandbox, turn_id: str) -> None:
        try:
            with sandbox.deadline(SECONDS, "its commits took too long to collect"):
                answer = self._ask(sandbox, "end", turn_id)
                for name, checkout in self._all.items():
                    found = answer.checkouts[name]
                    if found.left:
                        self._keep(sandbox, name, found.left)
                    if found.head and found.head != checkout.base:
                        self._take_commits(sandbox, name, found.head)
        except Refused as refusal:
            self.fault = f"its commits were refused: {one_line(str(refusal), 300)}"
        except ConnectionError as error:
            self.fault = f"its sandbox was stopped: {sandbox.explain(error).detail}"

    def compare_drafts(self) -> None:
        """Call it in the turn's transaction: a draft advances only from where the turn found it."""
        for name, checkout in self._all.items():
            if (
                name
                and checkout.commits
                and (now := Lineage(self._context.state).draft(name)) != checkout.base
            ):
                self.fault = (
                    self.fault or f"another agent had meanwhile moved the draft of {name} to {now[:12]}"
                )

    def discard(self) -> None:
        for checkout in self._all.values():
            if checkout.commits:
                checkout.left[checkout.head], checkout.commits = True, []

    def notices(self) -> list[str]:
        return [
            prompts.left_behind(left, name) for name, checkout in self._all.items() for left in checkout.left
        ]

    def events(self, turn_id: str) -> Iterator[tuple[events.Event, str]]:
        """With the actor of each. Those of plugins come first."""
        agent_id = self._agent.id
        for name, checkout in reversed(self._all.items()):
            committed, restored = (
                (swarm_events.PluginCommitted, swarm_events.PluginRestored)
                if name
                else (swarm_events.WorkspaceCommitted, events.WorkspaceRestored)
            )
            owner = {"turn_id": turn_id, **({"plugin_id": name} if name else {"agent_id": agent_id})}
            for link in checkout.commits:
                made = {
                    "commit": link.commit,
                    "tree": link.tree,
                    "parent_commit": link.parents[0],
                    "message": link.message,
                }
                yield committed.model_validate({**owner, **made}), f"agent/{agent_id}"
            for left, is_stored in checkout.left.items():
                now = Lineage(self._context.state).draft(name) if name else checkout.head
                kept = {
                    "commit": now,
                    "tree": chains.tree_of(self._context.store, now),
                    "discarded_commit": left if is_stored else None,
                }
                yield restored.model_validate({**owner, "agent_id": agent_id, **kept}), "workspace/runtime"

    def _ask(self, sandbox: Sandbox, op: str, turn_id: str) -> _Answer:
        heads = {name: checkout.base for name, checkout in self._all.items()}
        with contextlib.suppress(ValidationError):
            answer = _Answer.model_validate(sandbox.channel.ask(op, turn=turn_id, heads=heads))
            if answer.checkouts.keys() == heads.keys():
                return answer
        raise Malformed("its checkouts were described wrongly")

    def _take_commits(self, sandbox: Sandbox, name: str, head: str) -> None:
        checkout = self._all[name]
        checkout.left[head] = False
        self._fetch(sandbox, name, head)
        checkout.left[head] = True
        commits = chains.between(self._context.store, checkout.base, head, MAX_COMMITS + 1)
        if len(commits) > MAX_COMMITS:
            raise Refused(f"a turn can make at most {MAX_COMMITS}")
        if not chains.is_chain(commits, checkout.base):
            raise Refused(
                f"they must follow one another from {checkout.base[:12]}, with no merge, amend or reset"
            )
        checkout.commits = commits
        del checkout.left[head]

    def _fetch(self, sandbox: Sandbox, name: str, commit: str) -> None:
        with sandbox.channel.open("pack", name=name, commit=commit) as stream:
            receive_commit(
                self._context,
                self._agent.id,
                stream,
                commit,
                self._context.seed if name else str(self._agent.root),
            )

    def _keep(self, sandbox: Sandbox, name: str, left: str) -> None:
        """What is too large for the store is still in the agent's clone."""
        self._all[name].left[left] = False
        if left != paths.DISCARDED:
            with contextlib.suppress(Refused):
                self._fetch(sandbox, name, left)
                self._all[name].left[left] = True
