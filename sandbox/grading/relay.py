"""Makes `subprocess` start programs in the submission's container.

Each Popen gets a real local child, a shell that waits to be told how to exit. So pids, timeouts,
process groups and asyncio all work as usual, and killing that stand-in kills the real process.
"""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import re
import resource
import signal
import socket
import subprocess
from typing import Any

from coral.sandbox import paths
from coral.sandbox.channel import start_thread
from coral.sandbox.grading import guard, verdicts
from coral.sandbox.grading.helpers import Helper
from coral.sandbox.grading.link import Link, private_path_in, refuse_if_private
from coral.sandbox.grading.witness import ON_STDERR
from coral.sandbox.spawning import RemoteProcess
from coral.sandbox.wire import CHUNK, STDERR, STDOUT, write_all

MAX_OUTPUT = 64 * 1024 * 1024
_NO_DOCKER = b"coral: a sandbox has no Docker engine."
_MISSING_FILE = re.compile(rb"No such file or directory: '([^']{1,500})'")

_STAND_IN = ["/bin/sh", "-c", 'read code || exit 125; [ "$code" -ge 0 ] || kill "$code" $$; exit "$code"']
_PRLIMIT_OPTIONS = {
    resource.RLIMIT_AS: "as",
    resource.RLIMIT_CPU: "cpu",
    resource.RLIMIT_DATA: "data",
    resource.RLIMIT_FSIZE: "fsize",
    resource.RLIMIT_NOFILE: "nofile",
    resource.RLIMIT_STACK: "stack",
}


def install(link: Link) -> None:
    popen: Any = subprocess.Popen
    start_here = popen._execute_child
    first_environment, grader_pid = dict(os.environ), os.getpid()

    # The parameters are those of Popen's own method, which are the same from Python 3.9 on.
    def start_there(self: Any, args: Any, executable: Any, preexec_fn: Any, *rest: Any) -> None:
        if guard.is_suspended():
            return start_here(self, args, executable, preexec_fn, *rest)  # type: ignore[no-any-return]
        _, pass_fds, cwd, env, _, _, shell, *pipes = rest[:13]
        if pass_fds or os.getpid() != grader_pid:
            guard.refuse_launcher("`pass_fds`" if pass_fds else "`subprocess` in a forked process")
        argv = [
            os.fsdecode(word) for word in ([args] if isinstance(args, (str, bytes, os.PathLike)) else args)
        ]
        argv = ["/bin/sh", "-c", *argv] if shell else argv
        argv[0] = os.fsdecode(executable or argv[0])
        variables = {os.fsdecode(k): os.fsdecode(v) for k, v in (os.environ if env is None else env).items()}
        folder = os.path.abspath(os.fsdecode(cwd or "."))

        is_call_worker = args is paths.CALL_WORKER
        if not is_call_worker:
            link.checkout()
        changed = [value for name, value in variables.items() if first_environment.get(name) != value]
        words = [*argv, folder, *changed]
        if helper := Helper.find(argv, folder):
            need = private_path_in([*helper.arguments, *changed]) or helper.private_need()
            if need or not helper.may_run_submission():
                link.guard.exposed = True
                with guard.suspended():
                    guarded = helper.guarded_command(need or "its files", link.guard.protected)
                    return start_here(self, guarded, None, preexec_fn, *rest)  # type: ignore[no-any-return]
            argv, variables = helper.as_lent(variables)
            words = [*helper.arguments, *helper.sources.values(), *changed]
            words += [] if guard.is_private(folder) else [folder]
        roots = [] if is_call_worker else link.shared_paths(words)
        link.send_changes([*roots, *(helper.sources if helper else ())])

        ours = _start_stand_in(self, start_here, preexec_fn, rest[13:])
        try:
            limited = [*_resource_limits(self.pid), *argv]
            process = RemoteProcess(link.channel, limited, folder, env=variables, inherit_env=False)
        except BaseException:
            ours.close()
            self.wait()
            raise
        link.guard.exposed = True
        _Relayed(link, process, ours, roots, pipes, watched=not is_call_worker)
        self._close_pipe_fds(*pipes)
        return None

    popen._execute_child = start_there
    multiprocessing.util.spawnv_passfds = lambda *_: guard.refuse_launcher("multiprocessing's spawn method")  # type: ignore[assignment]


def _start_stand_in(popen: Any, start: Any, preexec_fn: Any, identity: tuple[Any, ...]) -> socket.socket:
    """Starts the stand-in as `popen`'s child, leaving the caller's pipes open for the real process."""
    ours, theirs = socket.socketpair()
    devnull = vars(popen).pop("_devnull", None)
    try:
        with guard.suspended(), theirs:
            pipes = (theirs.fileno(), -1, -1, -1, -1, -1)
            start(popen, _STAND_IN, None, preexec_fn, True, (), None, {}, None, 0, False, *pipes, *identity)
    finally:
        popen._closed_child_pipe_fds = False
        if devnull is not None:
            popen._devnull = devnull
    return ours


def _resource_limits(pid: int) -> list[str]:
    """Carries over the limits that a `preexec_fn` set on the stand-in."""
    options = [
        f"--{name}={soft}:{hard}"
        for number, name in _PRLIMIT_OPTIONS.items()
        for soft, hard in [resource.prlimit(pid, number)]
        if (soft, hard) != resource.getrlimit(number)
    ]
    return ["prlimit", *options, "--"] if options else []


class _Relayed:
    def __init__(
        self,
        link: Link,
        process: RemoteProcess,
        stand_in: socket.socket,
        roots: list[str],
        pipes: list[int],
        watched: bool,
    ) -> None:
        self._link = link
        self._process = process
        self._stand_in = stand_in
        self._roots = roots
        stdin, _, _, stdout, _, stderr = pipes
        self._outputs = {
            STDOUT: os.dup(1 if stdout < 0 else stdout),
            STDERR: os.dup(2 if stderr < 0 else stderr),
        }
        # The call worker's stdout carries values, which have a limit and a witness of their own.
        self._watched = (STDOUT, STDERR) if watched else (STDERR,)
        self._witness = link.witness if watched else None
        self._unfinished = {STDOUT: b"", **({} if stderr < 0 else {STDERR: b""})}
        """For each stream that the grader can read, a number that the next chunk may go on with."""
        self._written = 0
        link.guard.hearsay.note(b"\n")
        start_thread(self._feed, os.dup(max(stdin, 0)))
        start_thread(self._follow)

    def _feed(self, descriptor: int) -> None:
        with guard.suspended(), open(descriptor, "rb", buffering=0) as pipe:
            self._process.feed(map(self._hand_over, iter(lambda: pipe.read(CHUNK), b"")))

    def _hand_over(self, data: bytes) -> bytes:
        if STDOUT in self._watched:  # What a call is given is an input by definition.
            self._link.guard.handouts.note_text(data.decode(errors="replace"))
        return data

    def _follow(self) -> None:
        watcher = start_thread(self._end_with_stand_in)
        try:
            code = self._process.wait(self._forward)
            for tag, rest in self._unfinished.items():
                self._deliver(tag, rest)
            self._link.fetch_changes(self._roots)
        except Exception:
            code = -signal.SIGKILL
        for descriptor in self._outputs.values():
            os.close(descriptor)
        with self._stand_in, contextlib.suppress(OSError):
            self._stand_in.sendall(b"%d\n" % code)
            watcher.join()

    def _end_with_stand_in(self) -> None:
        with contextlib.suppress(OSError):
            self._stand_in.recv(1)
        self._process.stream.close()

    def _forward(self, tag: int, data: bytes) -> None:
        self._written += len(data) if tag in self._watched else 0
        if self._written > MAX_OUTPUT:
            raise verdicts.record("output_limit", f"A process printed more than {MAX_OUTPUT >> 20} MiB.")
        if tag in self._watched:
            self._link.guard.hearsay.note(data)
            if _NO_DOCKER in data:
                verdicts.refuse_docker()
            if self._link.guard.handouts.given and (missing := _MISSING_FILE.search(data)):
                refuse_if_private(
                    missing[1].decode(errors="replace")
                )  # A lent script looked for its neighbour.
        if self._witness and tag in self._unfinished:
            data = self._unfinished[tag] + data
            whole = (
                len(data)
                if data.endswith(b"\n") or len(data) > CHUNK
                else len(data.rstrip(b"0123456789.eE+-"))
            )
            data, self._unfinished[tag] = data[:whole], data[whole:]
        self._deliver(tag, data)

    def _deliver(self, tag: int, data: bytes) -> None:
        if self._witness and tag in self._unfinished:
            data = self._witness.text(data, ON_STDERR * (tag == STDERR))
        with contextlib.suppress(BrokenPipeError):
            write_all(self._outputs[tag], data)
