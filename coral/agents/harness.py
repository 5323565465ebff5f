"""A harness turns one prompt into one turn of work inside an agent's sandbox."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from coral.engine.sandbox import Sandbox
from coral.sandbox import paths
from coral.sandbox.channel import start_thread
from coral.sandbox.spawning import RemoteProcess


@dataclass(frozen=True)
class TurnEnd:
    failure: str | None = None
    hopeless: bool = False
    """Trying again cannot help."""


class Harness(Protocol):
    def run_turn(self, sandbox: Sandbox, prompt: str, log: Callable[[bytes], object]) -> TurnEnd:
        """Raises ConnectionError if the sandbox ends first."""

    def interrupt(self) -> None:
        """Asks the turn under way to end. It may be called from any thread, and may block."""


class CommandHarness:
    """Any program as an agent. It runs once a turn in the worktree, with the prompt on its input."""

    def __init__(self, argv: list[str]) -> None:
        self._argv = argv
        self._process: RemoteProcess | None = None
        self._interrupted = False

    def run_turn(self, sandbox: Sandbox, prompt: str, log: Callable[[bytes], object]) -> TurnEnd:
        try:
            self._process = process = RemoteProcess(
                sandbox.channel, self._argv, paths.WORKSPACE, merge_output=True
            )
        except ConnectionError:
            raise
        except OSError as error:
            return TurnEnd(f"{self._argv[0]} cannot be started: {error.strerror}", hopeless=True)
        if self._interrupted:
            self.interrupt()
        start_thread(process.feed, [prompt.encode()])
        ending = b""

        def keep(_tag: int, data: bytes) -> None:
            nonlocal ending
            ending = (ending + data)[-300:]
            log(data)

        code = process.wait(keep)
        if code == 0:
            return TurnEnd()
        how = f"exit code {code}" if code > 0 else f"ended by signal {-code}"
        return TurnEnd(": ".join([how, *ending.decode(errors="replace").strip().splitlines()[-1:]]))

    def interrupt(self) -> None:
        self._interrupted = True
        if self._process:
            with contextlib.suppress(ConnectionError):
                self._process.signal(signal.SIGTERM)
