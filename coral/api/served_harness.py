"""One served harness. Its sandbox starts when it is needed; reading it needs none."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from coral import json_text
from coral.api.hosting import HostedRun
from coral.api.run import Run
from coral.blueprint.served import Terms
from coral.context import Approval, Ties
from coral.errors import Busy, CoralError, NotFound, Unanswered
from coral.host import opening
from coral.host.harness_host import Answer, HarnessHost
from coral.host.operator import operator
from coral.ledger.harness_events import HarnessClosed
from coral.progress import Progress
from coral.runs import served
from coral.runs.shapes import HarnessStatus, HarnessSummary
from coral.runs.stores import store_of
from coral.sandbox.builtin.tools import CATALOGUE
from coral.text import one_line


class ServedHarness:
    def __init__(self, path: Path, terms: Terms, ties: Ties, progress: Progress) -> None:
        self.id = path.name
        self.path = path
        self.is_closed = False
        self._terms = terms
        self._ties = ties
        self._progress = progress
        self._hosted: HostedRun | None = None
        self._is_retired = False
        self._lock = threading.RLock()

    def run(self, task: str, context: object = None) -> str:
        """Waits for the answer."""
        return _answer_of(self.begin(task, context))

    def begin(self, task: str, context: object = None) -> Answer:
        """Returns once the task is durable. `context` is text or plain data, and follows the task."""
        if context and task.strip():
            text = context if isinstance(context, str) else json.dumps(context, ensure_ascii=False)
            task += f"\n\nContext:\n{text}"
        return self.start().run_task(task)

    def call(self, tool: str, /, **arguments: Any) -> str:
        """Calls one tool, under the same permissions and approvals as the model's calls."""
        return _answer_of(self.begin_call(tool, arguments))

    def begin_call(self, tool: str, arguments: dict[str, Any]) -> Answer:
        if tool not in CATALOGUE:
            raise NotFound(f"There is no tool {one_line(tool)}.")
        plain = json_text.parse(
            json.dumps(arguments, ensure_ascii=False).encode(errors="replace"), "The call"
        )
        return self.start().call_tool(tool, plain)

    def cancel(self) -> bool:
        """Returns once the work has stopped, and says whether there was any."""
        if answer := self.summary()["running"] and self.start().cancel():
            return answer.result().cancelled
        return False

    def reset(self) -> None:
        """Clears the conversation. Options and files stay."""
        self.start().reset()

    def decide(self, call_id: str, allow: bool, reason: str = "") -> None:
        with Run(self.path) as run:
            if call_id not in (call["id"] for call in run.waiting_calls()):
                raise NotFound(f"No tool call {one_line(call_id)} is waiting for a decision.")
            run.decide_call(call_id, allow, reason)

    def attach(
        self, approval: Approval | None = None, on_event: Callable[[dict[str, Any]], object] | None = None
    ) -> None:
        """Gives it its callbacks again, since they do not outlive a process."""
        with self._lock:
            self._stop()
            self._ties = replace(self._ties, approval=approval, on_event=on_event)
            if self.summary()["running"]:
                self.start()

    def summary(self) -> HarnessSummary:
        with Run(self.path) as run:
            return served.summary(run.folder, run.state)

    def status(self) -> HarnessStatus:
        with Run(self.path) as run:
            row = run.state.harness()
            status = {
                **served.summary(run.folder, run.state),
                "messages": served.messages(run.folder, run.state),
                "tool_activity": served.tool_activity(run.folder, row.reset_at if row else None),
                "waiting_calls": run.waiting_calls(),
                "spent": vars(run.state.spending("run")),
            }
        return cast("HarnessStatus", status)

    def messages(self) -> list[dict[str, Any]]:
        with Run(self.path) as run:
            return served.messages(run.folder, run.state)

    def diff(self) -> bytes:
        """What its finished tasks and calls have changed, for `git apply` in the root."""
        with Run(self.path) as run:
            return store_of(run.folder).patch(run.state.run().seed, run.state.agent(served.AGENT).head)

    def branch(self, name: str, *, force: bool = False) -> dict[str, str]:
        """The same changes, as commits after `base` in a repository that you can fetch from."""
        with Run(self.path) as run:
            run.export(head := run.state.agent(served.AGENT).head, name, force=force)
            repository = str(run.folder.public.store)
            return {"repository": repository, "branch": name, "base": run.state.run().seed, "commit": head}

    def close(self) -> None:
        """Ends it for good. Its folder stays, with its ledger and its changes."""
        with self._lock:
            if self.is_closed:
                return
            with contextlib.suppress(CoralError):  # One that cannot start can still be closed.
                self.cancel()
            self._stop()
            opening.append_to(self.path, HarnessClosed(), operator())
            self.is_closed = True

    def start(self) -> HarnessHost:
        with self._lock:
            if self.is_closed:
                raise NotFound(f"The harness {self.id} is closed.")
            if self._is_retired:
                raise Busy("The server is stopping.")
            if self._hosted and self._hosted.host.context.ending.haste:
                self._stop()
            if not self._hosted:
                with Run(self.path) as run:
                    row = run.state.harness()
                assert row
                definition = self._terms.definition_for(row.options, Path(row.root) if row.root else None)
                self._hosted = HostedRun(
                    opening.harness(self.path, definition, self._terms.grants, self._progress, self._ties)
                )
            return cast("HarnessHost", self._hosted.host)

    def retire(self) -> None:
        with self._lock:
            self._is_retired = True
            self._stop()

    def _stop(self) -> None:
        hosted, self._hosted = self._hosted, None
        try:
            if hosted:
                hosted.__exit__()
        except CoralError as error:
            self._progress.note(f"The harness {self.id} had stopped. {error}")


def _answer_of(pending: Answer) -> str:
    if (answered := pending.result()).answer is None:
        raise Unanswered(answered.error)
    return answered.answer
