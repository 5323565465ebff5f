"""The two sandboxes of a grading. They share no file or descriptor: the host relays between them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from coral.context import RunContext
from coral.engine.sandbox import SIGNALLED, Sandbox, Stop
from coral.engine.spec import Image, Mount, Spec
from coral.gateway.caller import Caller
from coral.gateway.server import Gateway
from coral.grading.checkouts import Checkouts
from coral.grading.extras import ExtraSandboxes
from coral.grading.models import grader_model
from coral.grading.pool import WarmPool
from coral.harnesses.base import GATEWAY_VARIABLES
from coral.ledger.state import State
from coral.sandbox import paths
from coral.sandbox.channel import Stream, splice, start_thread
from coral.sandbox.wire import Disconnected
from coral.types import Attempt

_RELAYED = ("spawn", "signal", "put", "get")
_MAX_ATTEMPTS_READ = 1000
_CONFIG_KEYS = {"entrypoint", "timeout", "args", "private", "protected", "direction", "trust_submission"}


History = Callable[[], AbstractContextManager[State]]
"""Gives the state in which a grader finds its `earlier_attempts`."""


@dataclass
class Habits:
    """What this task's gradings have needed so far. A waiting sandbox prepares exactly that."""

    checkout: bool = False
    submission: bool = False
    calls: bool = False
    numpy: bool = False


def grading_spec(context: RunContext, role: str, image: Image, cpuset: str = "") -> Spec:
    folder, scratch = context.folder, [paths.WORKSPACE, paths.TEMP]
    command = paths.python_command("supervisor", "submission")
    mounts = [Mount(folder.data, paths.DATA)] if context.definition.workspace.data else []
    if role == "grader":
        command = paths.python_command("grading.worker", packages=True)
        mounts.append(Mount(folder.private, paths.PRIVATE))
    elif role == "submission":
        mounts.append(Mount(folder.packages, paths.PACKAGES))
        scratch += [paths.PRIVATE, paths.GRADER_SOURCE]  # Empty, until the grader lends it a script.
    return Spec(
        role,
        image,
        command,
        replace(context.limits, cpuset=cpuset),
        run_id=context.run_id,
        mounts=mounts,
        scratch=scratch,
        env={"HOME": paths.TEMP, "CORAL_PUBLIC": paths.PUBLIC, "PYTHONDONTWRITEBYTECODE": "1"},
    )


class _Side:
    sandbox: Sandbox

    def __init__(self, checkouts: Checkouts, habits: Habits) -> None:
        self._checkouts = checkouts
        self._habits = habits
        self._has_seed = False

    def load_seed(self) -> None:
        if not self._has_seed:
            self._has_seed = True
            self._checkouts.send_seed(self.sandbox)

    def load(self, commit: str) -> None:
        self.load_seed()
        self._checkouts.send_changes(self.sandbox, commit)


class SubmissionSide(_Side):
    """Has the commit and the task's data. It can ask the host for nothing."""

    def __init__(
        self, context: RunContext, image: Image, cpuset: str, checkouts: Checkouts, habits: Habits
    ) -> None:
        super().__init__(checkouts, habits)
        self.sandbox = Sandbox(context.engine, grading_spec(context, "submission", image, cpuset))

    def warm(self) -> None:
        if self._habits.calls:
            env = {"CORAL_PRELOAD": "numpy" if self._habits.numpy else ""}
            self.sandbox.channel.ask("standby", argv=paths.CALL_WORKER, cwd=paths.WORKSPACE, env=env)
        self.load_seed()


class GraderSide(_Side):
    """Has the private files. What it asks to run goes to a submission side, taken on first need."""

    def __init__(
        self,
        context: RunContext,
        image: Image,
        cpuset: str,
        checkouts: Checkouts,
        habits: Habits,
        submissions: WarmPool[SubmissionSide],
        gateway: Gateway,
        extra_specs: Mapping[str, Spec],
        history: History,
    ) -> None:
        super().__init__(checkouts, habits)
        self.submission: SubmissionSide | None = None
        self.submission_stopped_first = False
        self._context = context
        self._submissions = submissions
        self._history = history
        self._attempt = Attempt("", "", "")
        self._extras = ExtraSandboxes(context, extra_specs, cpuset, self._stop_with_extra)
        self._models = {name: grader_model(name) for name in context.definition.grader.all_models}
        self.caller = Caller("grader", [name for _, name in self._models.values()], outlasts_stop=True)
        self._stream: Stream | None = None
        self._assigned = threading.Event()
        self._lock = threading.Lock()
        handlers = {op: context.guarded(functools.partial(self._relay, op)) for op in _RELAYED}
        handlers["checkout"] = context.guarded(self._handle_checkout)
        handlers["sandbox"] = context.guarded(self._extras.handle)
        handlers["attempts"] = context.guarded(self._handle_attempts)
        handlers["gateway"] = gateway.handler(self.caller)
        self.sandbox = Sandbox(context.engine, grading_spec(context, "grader", image, cpuset), handlers)
        self.sandbox.on_stop(lambda _: self._assigned.set())

    def warm(self) -> None:
        self._open()
        if self._habits.checkout:
            self.load_seed()

    def begin(self, attempt: Attempt, **job: object) -> Stream:
        """Hands it a commit. The result, and then the eval logs, arrive on the stream."""
        stream = self._stream or self._open()
        self._attempt = attempt
        self._assigned.set()
        stream.send(**job)
        return stream

    def _open(self) -> Stream:
        grader = self._context.definition.grader
        config = {**grader.model_dump(include=_CONFIG_KEYS), "entrypoint": grader.loaded}
        self._stream = self.sandbox.channel.open(
            "grade",
            config=config,
            models=self._models,
            env=GATEWAY_VARIABLES if self._models else {},
            preload=["numpy"] * self._habits.numpy,
        )
        self._stream.receive()
        return self._stream

    def _await_commit(self) -> str:
        self._assigned.wait()
        if self.sandbox.stopped:
            raise Disconnected("the grading is over")
        return self._attempt.commit_hash

    def _handle_checkout(self, stream: Stream, _request: dict[str, Any]) -> None:
        self._habits.checkout = True
        self.load(self._await_commit())
        stream.send()

    def _handle_attempts(self, stream: Stream, request: dict[str, Any]) -> None:
        count = min(int(request["count"]), _MAX_ATTEMPTS_READ)
        with self._history() as state:
            latest = state.attempts(count=count, recent=True, budget_class=None)
            for attempt in filter(None, (*latest, state.attempt(self._context.seed))):
                hidden = state.withheld(attempt.commit_hash).get("hidden") or {}
                metadata = hidden.get("metadata", {}) | attempt.metadata
                stream.send(**{**vars(attempt), **hidden, "metadata": metadata})
        stream.send()

    def _stop_with_submission(self, why: Stop) -> None:
        self.submission_stopped_first = not self.sandbox.stopped
        self.sandbox.stop(why)

    def _stop_with_extra(self, why: Stop) -> None:
        """Else the grader would take its end for the submission's doing."""
        if why.from_outside or why is SIGNALLED:
            self.sandbox.stop(why)

    def _relay(self, op: str, near: Stream, request: dict[str, Any]) -> None:
        target = self._extras.get(request["extra"]) if "extra" in request else self._submission_for(request)
        with target.channel.open(op, **request) as far:
            near.on_close(lambda: start_thread(far.close))
            splice(near, far, far.close)

    def _submission_for(self, request: dict[str, Any]) -> Sandbox:
        self._habits.submission = True
        self._habits.calls |= request.get("argv") == paths.CALL_WORKER
        with self._lock:
            commit = self._await_commit()
            if self.submission is None:
                self.submission = submission = self._submissions.take(self.sandbox.spec.limits.cpuset)
                self.sandbox.on_stop(submission.sandbox.stop)
                submission.sandbox.on_stop(self._stop_with_submission)
                submission.load(commit)
                if self._attempt.packages:
                    submission.sandbox.channel.ask("packages", key=self._attempt.packages)
        return self.submission.sandbox
