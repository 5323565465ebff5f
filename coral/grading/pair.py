"""The two sandboxes of a grading. They share no file or descriptor: the host relays between them."""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass
from typing import Any

from coral.context import RunContext
from coral.engine.sandbox import Sandbox, Stop
from coral.engine.spec import Image, Mount, Spec
from coral.grading.checkouts import Checkouts
from coral.grading.pool import WarmPool
from coral.sandbox import paths
from coral.sandbox.channel import Stream, splice, start_thread
from coral.sandbox.wire import Disconnected

_RELAYED = ("spawn", "signal", "put", "get")
_CONFIG_KEYS = {"entrypoint", "timeout", "args", "private", "protected", "direction", "trust_submission"}


@dataclass
class Habits:
    """What this task's gradings have needed so far. A waiting sandbox prepares exactly that."""

    checkout: bool = False
    submission: bool = False
    calls: bool = False
    numpy: bool = False


def _spec(context: RunContext, role: str, image: Image, command: list[str], *mounts: Mount) -> Spec:
    data = [Mount(context.folder.data, paths.DATA)] if context.definition.workspace.data else []
    return Spec(
        role,
        image,
        command,
        context.limits,
        run_id=context.run_id,
        mounts=[*data, *mounts],
        scratch=[paths.WORKSPACE, paths.TEMP],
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

    def __init__(self, context: RunContext, image: Image, checkouts: Checkouts, habits: Habits) -> None:
        super().__init__(checkouts, habits)
        command = paths.python_command("supervisor", "submission")
        self.sandbox = Sandbox(context.engine, _spec(context, "submission", image, command))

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
        checkouts: Checkouts,
        habits: Habits,
        submissions: WarmPool[SubmissionSide],
    ) -> None:
        super().__init__(checkouts, habits)
        self.submission: SubmissionSide | None = None
        self.submission_stopped_first = False
        self._context = context
        self._submissions = submissions
        self._commit = ""
        self._stream: Stream | None = None
        self._assigned = threading.Event()
        self._lock = threading.Lock()
        handlers = {op: context.guarded(functools.partial(self._relay, op)) for op in _RELAYED}
        handlers["checkout"] = context.guarded(self._handle_checkout)
        command = paths.python_command("grading.worker", packages=True)
        spec = _spec(context, "grader", image, command, Mount(context.folder.private, paths.PRIVATE))
        self.sandbox = Sandbox(context.engine, spec, handlers)
        self.sandbox.on_stop(lambda _: self._assigned.set())

    def warm(self) -> None:
        self._open()
        if self._habits.checkout:
            self.load_seed()

    def begin(self, commit: str, **job: object) -> Stream:
        """Hands it a commit. The result, and then the eval logs, arrive on the stream."""
        stream = self._stream or self._open()
        self._commit = commit
        self._assigned.set()
        stream.send(**job)
        return stream

    def _open(self) -> Stream:
        config = self._context.definition.grader.model_dump(include=_CONFIG_KEYS)
        self._stream = self.sandbox.channel.open(
            "grade", config=config, preload=["numpy"] * self._habits.numpy
        )
        self._stream.receive()
        return self._stream

    def _await_commit(self) -> str:
        self._assigned.wait()
        if self.sandbox.stopped:
            raise Disconnected("the grading is over")
        return self._commit

    def _handle_checkout(self, stream: Stream, _request: dict[str, Any]) -> None:
        self._habits.checkout = True
        self.load(self._await_commit())
        stream.send()

    def _stop_with_submission(self, why: Stop) -> None:
        self.submission_stopped_first = not self.sandbox.stopped
        self.sandbox.stop(why)

    def _relay(self, op: str, near: Stream, request: dict[str, Any]) -> None:
        self._habits.submission = True
        self._habits.calls |= request.get("argv") == paths.CALL_WORKER
        with self._lock:
            commit = self._await_commit()
            if self.submission is None:
                self.submission = submission = self._submissions.take()
                self.sandbox.on_stop(submission.sandbox.stop)
                submission.sandbox.on_stop(self._stop_with_submission)
                submission.load(commit)
        with self.submission.sandbox.channel.open(op, **request) as far:
            near.on_close(lambda: start_thread(far.close))
            splice(near, far, far.close)
