"""One running container and its channel."""

from __future__ import annotations

import contextlib
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, cast

from coral.engine.client import Engine, EngineError
from coral.engine.spec import Kind, Spec, container_config
from coral.sandbox.channel import Channel, Stream, start_thread
from coral.sandbox.wire import CHUNK, Malformed, Wire
from coral.text import format_size

if TYPE_CHECKING:
    from coral.sandbox.channel import Handlers

OUTPUT_TAIL = 16_000
MAX_OUTPUT = 256 * 1024**2

_ATTACH_HEADER = struct.Struct(">BxxxI")
_STDOUT = 1
_MEASURE_LASTS = 15
_CAUSE_SECONDS = 10
_LEAVING_SECONDS = 0.5
_EXIT_BY_SIGKILL = "137"


@dataclass(frozen=True)
class Stop:
    """Why a sandbox ended."""

    reason: str
    """memory, pids, disk, output, timeout, protocol, exited, or finished when the host was done with it."""
    detail: str
    from_outside: bool = False
    """Nothing inside it can have caused this."""


FINISHED = Stop("finished", "it was no longer needed")
KILLED = Stop("exited", "it was killed from outside", from_outside=True)
CUT_OFF = Stop("exited", "the connection to the Docker engine broke", from_outside=True)
SIGNALLED = Stop("exited", "its first process was killed")
"""Most likely by `kill -9` on the host. But the engine saw nobody do it, and a sandbox can feign it."""
_EXITED = Stop("exited", "its first process ended")


class Sandbox:
    """Started by its constructor. Whoever starts one must call `close`."""

    id: str
    _socket: socket.socket

    def __init__(
        self,
        engine: Engine,
        spec: Spec,
        handlers: Handlers | None = None,
        *,
        files: Mapping[str, IO[bytes]] | None = None,
        on_output: Callable[[bytes], object] | None = None,
    ) -> None:
        self.spec = spec
        self.stopped: Stop | None = None
        self.output = b""
        """The end of its standard error."""
        self._engine = engine
        self._on_output = on_output
        self._on_stop: list[Callable[[Stop], object]] = []
        self._lock = threading.Lock()
        self._output_size = self._left_in_frame = 0
        self._started_at = time.time()
        self._measuring = threading.Lock()
        self._use: dict[str, float] = {}
        self._measured_at = 0.0
        self._cause_is_known = threading.Event()
        engine.patiently(lambda: self._start(files or {}))
        self._incoming = cast("IO[bytes]", self._socket.makefile("rb", CHUNK * 4))
        pipe = Wire(self._read_stdout, self._write_stdin)
        self.channel = Channel(pipe, {**(handlers or {}), "limit": self._handle_limit}, host=True)
        self._reader = start_thread(self._pump)

    def stop(self, why: Stop = FINISHED) -> None:
        """Cuts it off at once, which wakes everyone who waits on it. The first reason is the one kept."""
        with self._lock:
            if self.stopped:
                return
            self.stopped = why
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for callback in self._on_stop:
            callback(why)
        self._cause_is_known.set()
        self.channel.shut_down()

    def stop_at_limit(self, limit: str) -> None:
        limits = self.spec.limits
        details = {
            "memory": f"it used more than its {format_size(limits.memory)} of memory (sandbox.memory)",
            "pids": f"it reached its limit of {limits.pids} processes and threads (sandbox.pids)",
            "disk": f"it wrote more than its {format_size(limits.disk)} of files (sandbox.disk)",
        }
        if limit in details:
            self.stop(Stop(limit, details[limit]))

    def on_stop(self, callback: Callable[[Stop], object]) -> None:
        with self._lock:
            if not self.stopped:
                self._on_stop.append(callback)
                return
        callback(self.stopped)

    def explain(self, error: BaseException) -> Stop:
        """Stops it after a conversation with it broke off, and gives the cause."""
        if not self.stopped and not isinstance(error, Malformed):
            self._reader.join(1)  # If the container died, the reader is finding out why.
        self.stop(Stop("protocol", f"it broke off or garbled a conversation with the host ({error})"))
        assert self.stopped
        return self.stopped

    @contextlib.contextmanager
    def deadline(self, seconds: float, detail: str) -> Iterator[None]:
        """Stops it if the block takes longer. Zero means no limit."""
        timer = threading.Timer(seconds, self.stop, [Stop("timeout", detail)])
        timer.daemon = True
        if seconds:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def wait(self, seconds: float) -> bool:
        self._reader.join(seconds)
        return not self._reader.is_alive()

    def resources(self) -> dict[str, float]:
        """Its limits, and its use when last measured. The engine takes a second, so it is asked meanwhile."""
        if self._measuring.acquire(blocking=False):
            start_thread(self._measure)
        limits = {
            f"max_{name}": getattr(self.spec.limits, name) for name in ("memory", "cpus", "pids", "disk")
        }
        return {**limits, **(self._use if time.monotonic() - self._measured_at < _MEASURE_LASTS else {})}

    def _measure(self) -> None:
        with contextlib.suppress(EngineError, KeyError), self._engine.calling("measure a container"):
            stats: Any = self._engine.api.stats(self.id, stream=False, one_shot=True)
            memory = stats["memory_stats"]
            self._use, self._measured_at = (
                {
                    "memory": memory["usage"] - memory["stats"].get("inactive_file", 0),
                    "cpu_seconds": stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9,
                    "pids": stats["pids_stats"]["current"],
                },
                time.monotonic(),
            )
        self._measuring.release()

    def exit_code(self) -> int:
        with self._engine.calling("wait for a container"):
            return int(self._engine.api.wait(self.id)["StatusCode"])

    def close(self) -> None:
        """Returns once the container is gone."""
        self.stop()
        try:
            if self.stopped is FINISHED and self.spec.kind is Kind.SANDBOX:
                # It ends with its input, which costs the engine less than a kill does.
                self._engine.await_removal(self.id, _LEAVING_SECONDS)
            self._engine.remove_container(self.id)
        finally:
            self._reader.join()
            # The response owns the attachment. Left open, it prints a traceback when Python 3.13 collects it.
            for handle in (self._incoming, self._attachment._response, self._socket):
                handle.close()

    def _start(self, files: Mapping[str, IO[bytes]]) -> None:
        engine = self._engine
        self._outage = engine.next_outage()
        created = engine.create_container(container_config(self.spec, engine.host_id, engine.runtime))
        self.id = created["Id"]
        try:
            for warning in created.get("Warnings") or ():
                if "discarded" in warning:
                    raise EngineError(f"The Docker engine cannot enforce a sandbox's limits: {warning}")
            with engine.calling("start a container"):
                for folder, archive in files.items():
                    archive.seek(0)
                    engine.api.put_archive(self.id, folder, archive)
                streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
                self._attachment: Any = engine.api.attach_socket(self.id, streams)
                self._socket = self._attachment._sock
                self._socket.settimeout(None)
                engine.api.start(self.id)
        except BaseException:
            with contextlib.suppress(EngineError):
                engine.remove_container(self.id)
            raise

    def _handle_limit(self, stream: Stream, request: dict[str, Any]) -> None:
        # The kernel enforces the limit. A sandbox that lies about reaching it only stops itself.
        self.stop_at_limit(str(request.get("limit")))

    def _pump(self) -> None:
        try:
            self.channel.pump()
            if not self.stopped and self.spec.scratch:
                self._find_cause()
        except Malformed as error:
            self.stop(Stop("protocol", f"it sent the host something malformed ({error})"))
        except EngineError:
            self.stop(CUT_OFF)
        finally:
            self.stop(_EXITED)

    def _find_cause(self) -> None:
        events = {} if self._outage.is_set() else self._engine.last_events(self.id, self._started_at)
        if "oom" in events:
            self.stop_at_limit("memory")
        elif "kill" in events:
            self.stop(KILLED)
        elif self._outage.wait(0.1):
            self.stop(CUT_OFF)
        elif events.get("die", {}).get("exitCode") == _EXIT_BY_SIGKILL:
            self.stop(SIGNALLED)

    def _write_stdin(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except OSError:
            # Nobody may act on its end before the reader has found out whose fault that is.
            if not self.stopped and threading.current_thread() is not self._reader:
                self._cause_is_known.wait(_CAUSE_SECONDS)
            raise

    def _read_stdout(self, size: int) -> bytes:
        """The engine interleaves standard output and error, each piece behind an 8-byte header."""
        while not self._left_in_frame:
            header = self._incoming.read(_ATTACH_HEADER.size)
            if len(header) < _ATTACH_HEADER.size:
                return b""
            source, length = _ATTACH_HEADER.unpack(header)
            if source == _STDOUT:
                self._left_in_frame = length
            else:
                self._keep_output(self._incoming.read(length))
        data = self._incoming.read(min(size, self._left_in_frame))
        self._left_in_frame -= len(data)
        return data

    def _keep_output(self, data: bytes) -> None:
        self.output = (self.output + data)[-OUTPUT_TAIL:]
        self._output_size += len(data)
        if self._output_size > MAX_OUTPUT:
            self.stop(Stop("output", f"it printed more than {format_size(MAX_OUTPUT)}"))
        if self._on_output:
            self._on_output(data)
