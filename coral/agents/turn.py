"""One run of a harness's program: its output read as steps, its outcome, and the ways to end it early."""

from __future__ import annotations

import codecs
import contextlib
import json
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from coral.engine.sandbox import Sandbox
from coral.errors import Refused
from coral.harnesses.base import Harness, Launch, Step
from coral.sandbox import files, paths
from coral.sandbox.channel import start_thread
from coral.sandbox.spawning import RemoteProcess
from coral.sandbox.wire import STDOUT
from coral.text import one_line

GRACE_SECONDS = 5
MAX_LINE = 16 * 1024**2
_EARLY_START_SECONDS = 60
_LINGER_SECONDS = 10
_OUTPUT_LAG_SECONDS = 0.25
_SESSION_ID = re.compile(r"\w[\w.:-]{0,199}", re.ASCII)


@dataclass(frozen=True)
class TurnEnd:
    failure: str | None = None
    hopeless: bool = False
    """Trying again cannot help."""


def start_early(sandbox: Sandbox, argv: list[str]) -> None:
    """Has a program wait for the next turn. One that was still starting then would be killed as a stray."""
    with (
        contextlib.suppress(ConnectionError, Refused),
        sandbox.deadline(_EARLY_START_SECONDS, "it took too long to start a program"),
    ):
        sandbox.channel.ask("standby", argv=argv, cwd=paths.WORKSPACE, env={}, idle=True)


class Turn:
    def __init__(
        self,
        sandbox: Sandbox,
        harness: Harness,
        on_step: Callable[[Step], object],
        should_yield: Callable[[int], bool],
    ) -> None:
        """`should_yield` is given the number of model calls so far, whenever the turn could end unharmed."""
        self.heard = False
        """Whether the prompt is known to have reached the model, or the program."""
        self.has_session = self.interrupted = False
        self.last_active = time.monotonic()
        self._sandbox = sandbox
        self._harness = harness
        self._on_step = on_step
        self._should_yield = should_yield
        self._process: RemoteProcess | None = None
        self._changed = threading.Condition()
        self._over = threading.Event()
        self._open_tools: set[str] = set()
        self.calls = self._overdue = 0
        self._end: Step | None = None
        self._lingering = False
        self._line = bytearray()
        self._last_words = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def run(self, launch: Launch, min_clean_seconds: float) -> TurnEnd:
        began = time.monotonic()
        try:
            code = self._converse(launch)
        except (ConnectionError, Refused) as error:
            stop = self._sandbox.explain(error)
            if not self.interrupted:
                return TurnEnd(f"its sandbox was stopped: {stop.detail}")
            code = 0
        except _Unstartable as error:
            return TurnEnd(str(error), hopeless=True)
        finally:
            self._over.set()
        # Exit codes say little: some CLIs exit 0 after an API error or a signal.
        if self._end and (self._lingering or not self.interrupted):
            return TurnEnd(one_line(self._end.text, 300) or "it failed" if self._end.failed else None)
        brief = self._harness.has_sessions and time.monotonic() - began < min_clean_seconds
        if self.interrupted or (code == 0 and not brief):
            return TurnEnd()
        how = (
            f"ended by signal {-code}" if code < 0 else f"exit code {code}" + " with no result" * (code == 0)
        )
        return TurnEnd(": ".join([how, *self._last_words.strip().splitlines()[-1:]]))

    def interrupt(self) -> None:
        """Asks the program to end. If it does not in time, its sandbox is replaced."""
        if not self.interrupted:
            self.interrupted = True
            start_thread(self._signal)
            start_thread(self._stop_if_ignored)

    def may_call(self, model: str) -> bool:
        """Before a call of its own model, with no tool running, the session holds all that it has done."""
        if self._harness.has_sessions and model == self._harness.models[0]:
            if self.calls and self._should_yield(self.calls):
                self._overdue += 1
                with self._changed:
                    idle = self._changed.wait_for(
                        lambda: self.heard and not self._open_tools, _OUTPUT_LAG_SECONDS
                    )
                if idle or (self.heard and self._overdue > self._harness.most_overdue_calls):
                    self.interrupt()
            self.calls += 1
        return not (self.interrupted and self._harness.has_sessions)

    def _stop_if_ignored(self) -> None:
        if not self._over.wait(GRACE_SECONDS):
            self._sandbox.stop()

    def _signal(self) -> None:
        if self._process:
            with contextlib.suppress(ConnectionError):
                self._process.signal(self._harness.stop_signal)

    def _converse(self, launch: Launch) -> int:
        channel, plain = self._sandbox.channel, not self._harness.has_sessions
        if launch.files:
            with channel.open("furnish") as stream:
                sender = files.FileSender(stream.write)
                for path, text in launch.files.items():
                    sender.add_bytes(path, text.encode())
                sender.finish()
                stream.receive()
        try:
            process = RemoteProcess(channel, launch.argv, paths.WORKSPACE, env=launch.env, merge_output=plain)
        except ConnectionError:
            raise
        except OSError as error:
            raise _Unstartable(f"{launch.argv[0]} cannot be started: {error.strerror}") from error
        self._process, self.heard = process, plain
        if self.interrupted:
            self._signal()
        start_thread(process.feed, [launch.input.encode(errors="replace")])
        code = process.wait(self._read_output)
        self._read_line(bytes(self._line))
        return code

    def _read_output(self, tag: int, data: bytes) -> None:
        self.last_active = time.monotonic()
        if tag != STDOUT or not self._harness.has_sessions:
            return self._take(Step("output", self._decoder.decode(data), partial=True))
        first, *rest = data.split(b"\n")
        self._line += first[: MAX_LINE - len(self._line)]
        for part in rest:
            self._read_line(bytes(self._line))
            self._line[:] = part
        return None

    def _read_line(self, line: bytes) -> None:
        if not line.strip():
            return
        try:
            steps = list(self._harness.read(json.loads(line)))
            if not all(isinstance(text, str) for step in steps for text in (step.text, step.id, step.tool)):
                raise TypeError
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):
            steps = [Step("output", line.decode(errors="replace") + "\n", partial=True)]
            if len(line) >= MAX_LINE:
                self._open_tools.clear()  # Only a tool's result is that long.
        for step in steps:
            self._take(step)

    def _take(self, step: Step) -> None:
        if step.kind == "session":
            if self.has_session or not _SESSION_ID.fullmatch(step.text):
                return
            self.has_session = True
        elif step.kind == "output":
            self._last_words = (self._last_words + step.text)[-300:]
        elif step.kind == "end":
            self._end = step
            if not self._lingering:
                self._lingering = not self.interrupted
                start_thread(self._end_if_it_lingers)
            return
        elif step.kind != "notice":
            self._follow_model(step)
        self._on_step(step)

    def _follow_model(self, step: Step) -> None:
        with self._changed:
            self.heard, self._end = True, None
            if step.kind == "tool" and len(self._open_tools) < 1000:
                self._open_tools.add(step.id[:200])
            elif step.kind == "result":
                self._open_tools.discard(step.id[:200])
            self._changed.notify_all()
        # The gateway never sees this harness's calls, so a tool's end is the best moment that there is.
        if self._harness.setup.own_login and step.kind == "result" and not self._open_tools:
            self.calls += 1
            if self._should_yield(self.calls):
                self.interrupt()

    def _end_if_it_lingers(self) -> None:
        while not self._over.wait(_LINGER_SECONDS):
            if self._end and time.monotonic() - self.last_active >= _LINGER_SECONDS:
                self.interrupt()


class _Unstartable(Exception):
    pass
