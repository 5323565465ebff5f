"""One plugin at one pin, in one scope. On Main it is kept running; in a Fork it only serves commands."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from coral.blueprint.swarm import Plugin
from coral.context import RunContext
from coral.engine.disk import DiskWatch
from coral.engine.sandbox import Sandbox
from coral.engine.spec import Image
from coral.errors import CoralError, Refused
from coral.plugins import quarters
from coral.plugins.commands import run_command
from coral.plugins.ingress import Ingress
from coral.plugins.runtime import Runtime
from coral.runs.pins import Pin
from coral.runs.trajectory import TrajectoryWriter
from coral.sandbox import paths
from coral.sandbox.channel import Stream
from coral.text import one_line

_START_SECONDS = 30
_STOP_SECONDS = 5
_ANSWER_SECONDS = 60
_LONGEST_REST = 60


class Instance:
    def __init__(self, context: RunContext, plugin: Plugin, pin: Pin, image: Image, watch: DiskWatch) -> None:
        self.plugin = plugin
        self.title: str | None = None
        """That of its page, if it has one."""
        self.problem: str | None = None
        self._context = context
        self._pin = pin
        self._image = image
        self._watch = watch
        self._state_root = f"{paths.PLUGIN_STATE}/{plugin.id}"
        self._lock = threading.RLock()
        self._stack = contextlib.ExitStack()
        self._sandbox: Sandbox | None = None
        self._runtime: Runtime | None = None
        self._ending = threading.Event()
        self._closed = False

    @property
    def state(self) -> str:
        if self._ending.is_set():
            return "stopped"
        return "running" if self._runtime and self._sandbox and not self._sandbox.stopped else "restarting"

    def start(self, admit: Callable[[], object]) -> None:
        """Raises if its runtime cannot start. One that ends later is started again."""
        ingress = Ingress(self._context, self.plugin, admit)
        try:
            sandbox = self._start_runtime(ingress)
        except CoralError:
            if not (self._sandbox and self._sandbox.stopped and self._sandbox.stopped.from_outside):
                raise
            sandbox = self._sandbox
        self._context.spawn(self._keep_running, sandbox, ingress)

    def ask(self, op: str, **given: object) -> dict[str, Any]:
        if not (runtime := self._runtime) or self.state != "running":
            raise Refused(f"The plugin {self.plugin.id} is {self.state}.")
        try:
            return runtime.ask(op, _ANSWER_SECONDS, **given)
        except Refused as refusal:
            raise Refused(f"The plugin {self.plugin.id}: {refusal}") from refusal

    def run_command(self, agent_id: str, arguments: Sequence[str], caller: Stream) -> None:
        env = {
            "CORAL_PLUGIN_STATE": self._state_root,
            "CORAL_AGENT_ID": agent_id,
            "CORAL_PLUGIN_MODE": quarters.mode_of(self._context, self.plugin),
        }
        state = self._context.folder.plugin_state / self.plugin.id
        run_command(self._open(), self.plugin, self._pin.command, arguments, env, state, caller)

    def stop_runtime(self) -> None:
        """Its commands still work."""
        if not self._ending.is_set():
            self._ending.set()
            with contextlib.suppress(Refused):
                if runtime := self._runtime:
                    runtime.ask("stop", _STOP_SECONDS)

    def close(self) -> None:
        self._ending.set()
        self._closed = True
        if sandbox := self._sandbox:
            sandbox.stop()
        with self._lock:
            self._stack.close()

    def _open(self) -> Sandbox:
        with self._lock:
            if self._closed:
                raise Refused("it has been stopped")
            if not self._sandbox or self._sandbox.stopped:
                self._stack.close()
                try:
                    self._sandbox = quarters.open_sandbox(
                        self._context, self.plugin, self._image, self._watch, self._stack
                    )
                except CoralError as error:
                    raise Refused(f"its sandbox did not start: {error}") from error
                if stop := self._sandbox.stopped:
                    raise Refused(f"its sandbox did not start: {stop.detail}")
            return self._sandbox

    def _start_runtime(self, ingress: Ingress) -> Sandbox:
        context, plugin = self._context, self.plugin
        try:
            with self._lock:
                sandbox = self._open()
                log = TrajectoryWriter(context.folder.plugins / plugin.id / "log.jsonl")

                def write(text: str) -> None:
                    with contextlib.suppress(ValueError):  # Its last words can come after the close.
                        log.write("", "output", text, partial=True)

                self._stack.callback(log.close)
                runtime = Runtime(sandbox, self._pin.runtime, ingress.emit, write, context.spawn)
            facts = {
                "id": plugin.id,
                "mode": quarters.mode_of(context, plugin),
                "stateRoot": self._state_root,
            }
            view = runtime.ask(
                "start", _START_SECONDS, **facts, env=quarters.variables_of(context, plugin)
            ).get("view")
            if view and (not isinstance(view, dict) or view.get("plugin") != plugin.id):
                raise Refused(f"its view's `plugin` should be {plugin.id}")
        except (Refused, OSError) as error:
            raise CoralError(
                f"The plugin {plugin.id} at {plugin.commit[:12]} cannot start: {error}"
            ) from error
        self._runtime, self.title = (
            runtime,
            one_line(str(view.get("title") or plugin.id), 40) if view else None,
        )
        return sandbox

    def _keep_running(self, sandbox: Sandbox, ingress: Ingress) -> None:
        rest = 0.25
        while True:
            began, ended = time.monotonic(), threading.Event()
            sandbox.on_stop(lambda _, ended=ended: ended.set())  # type: ignore[misc]
            ended.wait()
            self._runtime, why = None, sandbox.stopped and sandbox.stopped.detail
            rest = 0.25 if time.monotonic() - began > _LONGEST_REST else rest
            while not self._runtime:
                if self._ending.is_set():
                    return
                self.problem = f"{why}, at {time.strftime('%F %T UTC', time.gmtime())}"
                self._context.log.warning("plugin stopped", plugin=self.plugin.id, why=why)
                if self._ending.wait(rest := min(2 * rest, _LONGEST_REST)):
                    return
                try:
                    sandbox = self._start_runtime(ingress)
                except CoralError as error:
                    why = str(error)
                    if self._sandbox:
                        self._sandbox.stop()
