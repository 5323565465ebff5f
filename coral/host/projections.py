"""The public folder's files. They follow the ledger, and the host never reads them back as truth."""

from __future__ import annotations

import json
import shutil
import threading
from pathlib import Path

from coral.agents import prompts
from coral.context import RunContext
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.runs.report import as_json
from coral.store.repository import EMPTY_TREE

_RECENT_EVENTS = 100
# Long enough for a quick grading to finish first, and for a burst of commits to be written once.
_HEAD_DELAY_SECONDS = 0.1


class Projections:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._heads_moved = threading.Event()
        self._closing = threading.Event()
        self._replace(context.folder.public / prompts.BRIEF_FILE, prompts.brief(context.definition))
        # An attempt is written before the next transaction begins, so a kill can only have cost the last.
        for line in context.state.event_lines(after=context.state.last_seq() - _RECENT_EVENTS):
            if commit := json.loads(line)["data"].get("commitHash"):
                self._write_attempt(commit)
        context.ledger.listen(self._on_event)
        self._heads_moved.set()
        self._thread = context.spawn(self._follow_heads)

    def close(self) -> None:
        self._closing.set()
        self._heads_moved.set()
        self._thread.join()

    def _on_event(self, event: events.Event, _envelope: Envelope) -> None:
        if isinstance(event, (events.AttemptSubmitted, events.AttemptGraded)):
            try:
                self._write_attempt(event.commit_hash)
            except OSError as error:
                self._context.fail(error)
        if isinstance(event, events.AttemptSubmitted):
            self._heads_moved.set()

    def _write_attempt(self, commit: str) -> None:
        if commit != self._context.seed:
            attempt = self._context.state.attempt(commit)
            self._replace(self._context.folder.attempts / f"{commit}.json", as_json(attempt) + "\n")
            self._context.store.set_ref(f"attempts/{commit}", commit)

    def _follow_heads(self) -> None:
        closing = False
        while not closing:
            self._heads_moved.wait()
            closing = self._closing.wait(_HEAD_DELAY_SECONDS)
            self._heads_moved.clear()
            closing = closing or self._closing.is_set()
            for agent in self._context.state.agents():
                if agent.attempts:
                    self._write_head(agent.id, agent.head)

    def _write_head(self, agent_id: str, head: str) -> None:
        folder = self._context.folder.heads / agent_id
        marker = folder.with_name(f"{agent_id}.commit")
        held = marker.read_text().strip() if marker.exists() else None
        if held == head:
            return
        # The marker is absent while the files change, so a half-written folder is begun again.
        marker.unlink(missing_ok=True)
        if not held:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        self._context.store.write_files(held or EMPTY_TREE, head, folder)
        self._context.store.set_ref(f"heads/coral/{agent_id}", head)
        self._replace(marker, head + "\n")

    def _replace(self, path: Path, text: str) -> None:
        draft = self._context.folder.scratch / path.name
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
