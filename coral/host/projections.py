"""The public folders' files. They follow the ledger, and the host never reads them back as truth."""

from __future__ import annotations

import json
import os
import shutil
import threading
from pathlib import Path

from coral.context import RunContext
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.ledger.state import AgentRow
from coral.research import prompts
from coral.research.agenda import Agenda
from coral.runs.report import as_json
from coral.types import Attempt

_RECENT_EVENTS = 100
_OF_ONE_ATTEMPT = (events.AttemptSubmitted, events.AttemptGraded, events.AttemptRegraded)
_CORRECTIONS = (events.AttemptInvalidated, events.RegradeOrdered, events.RegradeFinished)
# Long enough for a quick grading to finish first, and for a burst of commits to be written once.
_HEAD_DELAY_SECONDS = 0.1


class Projections:
    def __init__(self, context: RunContext, agenda: Agenda) -> None:
        self._context = context
        self._agenda = agenda
        self._heads_moved = threading.Event()
        self._closing = threading.Event()
        self._homes: dict[str, str] = {}
        """The scope in which each agent's head was last written."""
        agents = context.state.agents()
        for name in {"", *(context.scopes.name(agent.id, agent.island) for agent in agents)}:
            context.scopes.store(name)
            self._replace(
                context.folder.scope(name).path / prompts.BRIEF_FILE, prompts.brief(context.definition)
            )
        for agent in agents:
            self._write_role(agent.id)
        # An event is written out before the next transaction begins, so a kill can only have cost the last.
        for line in context.state.event_lines(after=context.state.last_seq() - _RECENT_EVENTS):
            envelope = json.loads(line)
            kind = events.EVENT_TYPES[envelope["type"]]
            if kind in (*_OF_ONE_ATTEMPT, *_CORRECTIONS, events.Migrated):
                self._write(kind.model_validate(envelope["data"]), envelope["seq"])
        context.ledger.listen(self._on_event)
        self._heads_moved.set()
        self._thread = context.spawn(self._follow_heads)

    def close(self) -> None:
        self._closing.set()
        self._heads_moved.set()
        self._thread.join()

    def _on_event(self, event: events.Event, envelope: Envelope) -> None:
        try:
            self._write(event, envelope["seq"])
        except OSError as error:
            self._context.fail(error)
        if isinstance(event, (events.AttemptSubmitted, events.Migrated, events.WorkspaceRestored)):
            self._heads_moved.set()

    def _write(self, event: events.Event, seq: int) -> None:
        state, scopes = self._context.state, self._context.scopes
        if isinstance(event, _OF_ONE_ATTEMPT):
            self._publish(event.commit_hash)
        elif isinstance(event, _CORRECTIONS):
            for commit in state.changed_by(seq):
                self._publish(commit)
        elif isinstance(event, events.Migrated):
            old, new = scopes.name(event.agent_id, event.origin), scopes.name(event.agent_id)
            self._write_role(event.agent_id)
            for commit in state.commits_of(event.agent_id) if old != new else ():
                self._write_attempt(new, state.find_attempt(commit))
                (self._context.folder.scope(old).attempts / f"{commit}.json").unlink(missing_ok=True)
                shutil.rmtree(self._context.folder.scope(old).eval_logs / commit, ignore_errors=True)
                scopes.store(old).drop_ref(f"attempts/{commit}")

    def _publish(self, commit: str) -> None:
        if commit == self._context.seed:
            return
        attempt = self._context.state.find_attempt(commit)
        for name in {"", self._context.scopes.name(attempt.agent_id)}:
            self._write_attempt(name, attempt)

    def _write_attempt(self, scope: str, attempt: Attempt) -> None:
        commit, folder = attempt.commit_hash, self._context.folder
        path, text = folder.scope(scope).attempts / f"{commit}.json", as_json(attempt) + "\n"
        # Each opening goes over the latest events again.
        if not (path.is_file() and path.read_bytes() == text.encode()):
            self._context.scopes.store(scope).set_ref(f"attempts/{commit}", commit)
            self._replace(path, text)
        if scope and attempt.status != "pending" and (logs := folder.public.eval_logs / commit).is_dir():
            shutil.rmtree(folder.scope(scope).eval_logs / commit, ignore_errors=True)
            shutil.copytree(logs, folder.scope(scope).eval_logs / commit, copy_function=os.link)

    def _write_role(self, agent_id: str) -> None:
        if role := self._agenda.role(agent_id):
            self._replace(self._context.scopes.public(agent_id).roles / f"{agent_id}.md", role)

    def _follow_heads(self) -> None:
        closing = False
        while not closing:
            self._heads_moved.wait()
            closing = self._closing.wait(_HEAD_DELAY_SECONDS)
            self._heads_moved.clear()
            closing = closing or self._closing.is_set()
            for agent in self._context.state.agents():
                if agent.attempts:
                    self._write_head(agent)

    def _write_head(self, agent: AgentRow) -> None:
        scopes, scope = self._context.scopes, self._context.scopes.name(agent.id, agent.island)
        if agent.migrated_at is not None and self._homes.get(agent.id) != scope:
            for island in self._context.definition.islands.names:
                if (other := scopes.name(agent.id, island)) != scope:
                    (self._context.folder.scope(other).heads / f"{agent.id}.commit").unlink(missing_ok=True)
                    shutil.rmtree(self._context.folder.scope(other).heads / agent.id, ignore_errors=True)
                    scopes.store(other).drop_ref(f"heads/coral/{agent.id}")
            self._homes[agent.id] = scope
        for name in {"", scope}:
            scopes.store(name).set_ref(f"heads/coral/{agent.id}", agent.head)
        self._context.store.show_head(self._context.folder.scope(scope).heads / agent.id, agent.head)

    def _replace(self, path: Path, text: str) -> None:
        draft = self._context.folder.scratch / path.name
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
