"""The host of a served harness: it takes one task or tool call at a time, and answers it."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from coral.agents.errand import Errand, call_of
from coral.agents.team import Team
from coral.blueprint.grants import Consent
from coral.blueprint.served import reachable
from coral.context import RunContext
from coral.errors import Busy, CoralError, Refused
from coral.host.host import Host
from coral.host.images import Images
from coral.host.operator import operator
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.ledger.harness_events import HarnessAnswered, HarnessReset
from coral.progress import Progress
from coral.runs.served import AGENT
from coral.sandbox.agent.worktree import CLONE_ATTRIBUTES
from coral.sandbox.channel import start_thread

Answer = Future[HarnessAnswered]
# The seed holds the root's bytes as they were, so whatever Git converted would show as a change.
_AS_THEY_ARE = "* -text -ident -filter -working-tree-encoding\n"


class HarnessHost(Host):
    def __init__(self, context: RunContext, progress: Progress) -> None:
        images = Images(context, progress).for_agents()
        context.definition = reachable(context.definition)
        super().__init__(context, progress)
        attributes = context.folder.public.store / CLONE_ATTRIBUTES
        attributes.unlink(missing_ok=True)  # In a copied folder it could be a link.
        attributes.write_text(_AS_THEY_ARE)
        self._images = images
        self._errand = Errand(context)
        self._team = Team(context, images, self._gateway, self._watch, lambda _: self._errand)
        self._answers: list[Answer] = []
        context.ledger.listen(self._on_answer)
        # A task goes on where it was. A tool call that was cut off may have run, so is not made again.
        for job in filter(call_of, context.state.mailbox(AGENT)):
            self._errand.give_up(job, "Its server stopped. The call may have partly run.")

    @property
    def team(self) -> Team:
        return self._team

    def prepare(self, consent: Consent) -> None:
        self._team.prepare()
        self._team.await_sandboxes()
        if error := self.context.ending.error:
            raise error

    def send(self, agent_ids: Sequence[str], text: str) -> Envelope:
        with self.context.ledger.transaction():
            self._require_idle()
            if reached := self.context.ties.purse and self.context.ties.purse.reached():
                raise Refused(
                    f"No task can run, because {reached[1]}. Raise the server's run.stop.{reached[0]}."
                )
            for value in filter(None, map(os.environ.get, self.context.definition.sandbox.secrets)):
                in_context = json.dumps(value, ensure_ascii=False)[1:-1]
                text = text.replace(value, "[secret]").replace(in_context, "[secret]")
            return super().send(agent_ids, text)

    def run_task(self, text: str) -> Answer:
        with self.context.state.lock:
            self.send([], text)
            return self._next_answer()

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Answer:
        content = [{"type": "tool_call", "name": name, "arguments": arguments}]
        message = {"from": operator(), "to": [f"agent/{AGENT}"], "content": content}
        with self.context.state.lock:
            self._require_idle()
            self.context.ledger.append(events.MessageSent.model_validate(message), operator())
            return self._next_answer()

    def cancel(self) -> Answer | None:
        """The answer to what it cancelled, if it was at work."""
        with self.context.state.lock:
            if not self._is_busy():
                return None
            answer = self._next_answer()
            self._errand.cancel()
            return answer

    def reset(self) -> None:
        with self.context.ledger.transaction():
            self._require_idle()
            self.context.ledger.append(HarnessReset(), operator())

    def _is_busy(self) -> bool:
        if self.context.ending.haste:
            raise Busy("The harness's host is stopping. Try again.")
        return bool(self.context.state.mailbox_sizes())

    def _require_idle(self) -> None:
        if self._is_busy():
            raise Busy("The harness is at work. Wait for it, or cancel it.")

    def _next_answer(self) -> Answer:
        self._answers.append(answer := Answer())
        answer.set_running_or_notify_cancel()  # A caller who stops waiting cancels nothing.
        return answer

    def _on_answer(self, event: events.Event, _envelope: Envelope) -> None:
        while isinstance(event, HarnessAnswered) and self._answers:
            # A future's callbacks may call the harness, so must not run under the ledger's lock.
            start_thread(self._answers.pop().set_result, event)

    def _check_conditions(self) -> None:
        """With no budget left it takes no task, but its tools still work."""

    def _begin_work(self) -> None:
        self._record_start()
        self._team.begin()

    def _wind_down(self) -> None:
        self._team.interrupt()
        self._dismiss_team()

    def _end_work(self) -> None:
        self.stop(now=True)
        self._team.close()
        self._gateway.close()
        with self.context.state.lock:
            while self._answers:
                why = f"Its host stopped: {self.context.ending.detail}. A task goes on at the next start."
                start_thread(self._answers.pop().set_exception, CoralError(why))
