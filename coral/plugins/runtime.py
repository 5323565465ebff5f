"""The host's end of a plugin's runtime: it asks, and is told of messages to emit."""

from __future__ import annotations

import contextlib
import itertools
import json
import queue
import threading
import uuid
from collections.abc import Callable
from typing import Any

from coral.engine.sandbox import Sandbox, Stop
from coral.errors import Refused
from coral.sandbox import paths
from coral.sandbox.channel import start_thread
from coral.sandbox.spawning import RemoteProcess
from coral.sandbox.wire import MAX_PLUGIN_BODY, STDOUT, Lines, Malformed, parse_message
from coral.text import format_size, one_line

MAX_LINE = 3 * MAX_PLUGIN_BODY // 2
_MAX_OPEN = 16
_MAX_UNREAD = 1000


class Runtime:
    def __init__(
        self,
        sandbox: Sandbox,
        file: str,
        emit: Callable[[object, int], dict[str, Any]],
        log: Callable[[str], object],
        spawn: Callable[[Callable[[], None]], object],
    ) -> None:
        """`emit` takes an event and its size. When the process ends, its sandbox is stopped."""
        self._sandbox = sandbox
        self._emit = emit
        self._log = log
        self._mark = uuid.uuid4().hex.encode()
        self._numbers = itertools.count()
        self._open: dict[int, queue.SimpleQueue[dict[str, Any]]] = {}
        self._room = threading.Semaphore(_MAX_OPEN)
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lines = Lines()
        self._last_words = ""
        self._process = RemoteProcess(
            sandbox.channel, [*paths.RUNTIME_HOSTS[file], self._mark.decode()], paths.TEMP
        )
        start_thread(self._process.feed, iter(self._outgoing.get, b""))
        spawn(self._follow)  # It writes to the ledger and the log, and a failure of those ends the run.

    def ask(self, op: str, seconds: float, **given: object) -> dict[str, Any]:
        if not self._room.acquire(blocking=False):
            raise Refused(f"it has {_MAX_OPEN} requests open already")
        answers = self._open[number := next(self._numbers)] = queue.SimpleQueue()
        try:
            self._send(id=number, op=op, given=given)
            answer = (
                {"error": self._sandbox.stopped.detail}
                if self._sandbox.stopped
                else answers.get(timeout=seconds)
            )
        except queue.Empty:
            # Otherwise requests that it never reads would pile up here. After a stop, only commands remain.
            if op != "stop":
                self._sandbox.stop(Stop("timeout", f"it did not answer within {seconds:g} s"))
            raise Refused(f"it did not answer within {seconds:g} s") from None
        finally:
            del self._open[number]
            self._room.release()
        if "error" in answer:
            raise Refused(one_line(str(answer["error"]), 500))
        return result if isinstance(result := answer.get("result"), dict) else {}

    def _send(self, **message: object) -> None:
        self._outgoing.put(json.dumps(message).encode() + b"\n")

    def _follow(self) -> None:
        try:
            code = self._process.wait(self._read)
            self._sandbox.stop(
                Stop(
                    "exited",
                    f"its runtime ended with exit code {code}: {self._last_words}".removesuffix(": "),
                )
            )
        except (ConnectionError, Refused) as error:
            self._sandbox.explain(error)
        finally:
            self._sandbox.stop()
            self._outgoing.put(b"")
            for answers in list(self._open.values()):
                answers.put({"error": self._sandbox.stopped and self._sandbox.stopped.detail})

    def _read(self, tag: int, data: bytes) -> None:
        if tag != STDOUT:
            return self._note(data)
        for line in self._lines.add(data):
            if line.startswith(self._mark):
                self._take(parse_message(line[len(self._mark) :]), len(line))
            elif line:
                self._note(line + b"\n")
        if len(self._lines.unfinished) > MAX_LINE or self._outgoing.qsize() > _MAX_UNREAD:
            raise Malformed(
                f"its runtime sent over {format_size(MAX_PLUGIN_BODY)} at once, or reads no answers"
            )
        return None

    def _note(self, data: bytes) -> None:
        self._log(text := data.decode(errors="replace"))
        self._last_words = one_line(text.strip().rpartition("\n")[2], 200) or self._last_words

    def _take(self, message: dict[str, Any], size: int) -> None:
        if isinstance(number := message.get("emit"), int):
            try:
                self._send(emitted=number, result=self._emit(message.get("event"), size))
            except Refused as refusal:
                self._send(emitted=number, error=str(refusal))
        else:
            with contextlib.suppress(KeyError, TypeError):
                self._open[message["id"]].put(message)
