"""Starts processes for the host, and reaps every child, as the first process of a container must."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import threading

from coral.sandbox.channel import start_thread
from coral.sandbox.wire import BYTES, CHUNK, STDERR, STDOUT, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from coral.sandbox.channel import Stream
    from coral.sandbox.wire import Message


class Process:
    """A child in a session of its own, with pipes for its streams."""

    def __init__(self, argv: list[str], cwd: str, env: dict[str, str], merge_output: bool) -> None:
        self.popen = subprocess.Popen(
            argv,
            cwd=cwd,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if merge_output else subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._exited, self._tell_exit = os.pipe()

    def record_exit(self, status: int) -> None:
        self.popen.returncode = os.waitstatus_to_exitcode(status)
        os.close(self._tell_exit)

    def signal(self, number: int) -> None:
        if self.popen.returncode is None:
            try:
                os.killpg(self.popen.pid, number)
            except ProcessLookupError:
                pass

    def feed(self, chunks: Iterator[bytes]) -> None:
        assert self.popen.stdin
        with self.popen.stdin as pipe:
            try:
                for chunk in chunks:
                    write_all(pipe.fileno(), chunk)
            except OSError:
                pass  # A program need not read its input.

    def output(self) -> Iterator[tuple[int, bytes]]:
        """What it writes until it exits. A process that it leaves behind does not hold this up."""
        streams = ((STDOUT, self.popen.stdout), (STDERR, self.popen.stderr))
        tags = {pipe.fileno(): tag for tag, pipe in streams if pipe}
        poller = select.poll()
        for descriptor in (*tags, self._exited):
            poller.register(descriptor, select.POLLIN)
        try:
            exited = False
            while not exited:
                ready = [descriptor for descriptor, _ in poller.poll()]
                if exited := self._exited in ready:
                    ready = [descriptor for descriptor, _ in poller.poll(0)]
                for descriptor in tags.keys() & ready:
                    # One read empties a pipe, which holds CHUNK bytes.
                    if data := os.read(descriptor, CHUNK):
                        yield tags[descriptor], data
                    else:
                        poller.unregister(descriptor)
        finally:
            os.close(self._exited)
            for _, pipe in streams:
                if pipe:
                    pipe.close()


class Processes:
    def __init__(self, check_limits: Callable[[], None]) -> None:
        self.any_running = threading.Event()
        self.any_working = threading.Event()
        """Not set by a process that is only standing by."""
        self._check_limits = check_limits
        self._children: dict[int, Process] = {}
        self._standing_by: dict[tuple[str, ...], Process] = {}
        self._lock = threading.Lock()

    def start(self, argv: list[str], cwd: str, env: dict[str, str], merge_output: bool = False) -> Process:
        with self._lock:
            process = Process(argv, cwd, env, merge_output)
            self._children[process.popen.pid] = process
            self.any_running.set()
            self.any_working.set()
        return process

    def reap_forever(self) -> None:
        while self.any_running.wait():
            try:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            except ChildProcessError:
                pass
            # The lock keeps a child from being reaped before `start` has registered it.
            with self._lock:
                try:
                    pid, status = os.waitpid(-1, os.WNOHANG)
                except ChildProcessError:
                    self.any_running.clear()
                    self.any_working.clear()
                    continue
                if process := self._children.pop(pid, None):
                    process.record_exit(status)

    def handle_standby(self, stream: Stream, request: Message) -> None:
        """Starts a process early. The first `spawn` with the same command and environment gets it."""
        argv = request["argv"]
        self.dismiss_standby()
        self._standing_by[tuple(argv)] = self.start(argv, request["cwd"], {**os.environ, **request["env"]})
        if request.get("idle"):
            self.any_working.clear()
        stream.send()

    def end_all(self) -> None:
        """Kills whatever a turn left running, so that nothing changes the worktree between turns."""
        seen = {1, *(process.popen.pid for process in self._standing_by.values())}
        while new := {int(name) for name in os.listdir("/proc") if name.isdigit()} - seen:
            seen |= new
            for pid in new:
                try:
                    os.kill(pid, signal.SIGKILL)
                except (ProcessLookupError, PermissionError):
                    pass

    def dismiss_standby(self) -> None:
        while self._standing_by:
            process = self._standing_by.popitem()[1]
            process.signal(signal.SIGKILL)
            start_thread(list, process.output())  # Which closes its pipes.

    def handle_spawn(self, stream: Stream, request: Message) -> None:
        """Replies `{pid}` or `{errno}`, takes BYTES for input, sends output and finally `{exit}`."""
        env = {**(os.environ if request.get("inherit_env", True) else {}), **request.get("env", {})}
        waiting = self._standing_by.get(tuple(request["argv"]))
        if waiting and (waiting.popen.returncode is not None or env != dict(os.environ)):
            self.dismiss_standby()
        self.any_working.set()
        try:
            process = self._standing_by.pop(tuple(request["argv"]), None) or self.start(
                request["argv"], request["cwd"], env, request.get("merge_output", False)
            )
        except OSError as error:
            self._check_limits()
            stream.send(errno=error.errno, filename=error.filename)
            return
        stream.on_close(lambda: process.signal(signal.SIGKILL))
        stream.send(pid=process.popen.pid)
        start_thread(process.feed, _input_of(stream))
        for tag, data in process.output():
            stream.send_packet(tag, data)
        self._check_limits()
        stream.send(exit=process.popen.returncode)

    def handle_signal(self, stream: Stream, request: Message) -> None:
        if process := self._children.get(request["pid"]):
            process.signal(request["signal"])
        stream.send()


def _input_of(stream: Stream) -> Iterator[bytes]:
    while True:
        tag, data = stream.receive_packet()
        if tag != BYTES or not data:
            return
        yield data
