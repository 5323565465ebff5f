"""Runs `coral` in a fork of a process that has done its imports, which are most of a short command's time.

`Preloaded` stands in for the `subprocess` module. Run as a program, this file is that process.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile

_MODULES = (
    *("coral.cli.running", "coral.cli.terminal", "coral.host.opening", "coral.web.server"),
    *("genai_prices.data", "git", "h11", "msgspec", "uvicorn"),
)
_MAX_REQUEST = 1024**2


class Forked:
    """The part of Popen that tests use."""

    def __init__(self, arguments, reports):
        self.args, self.returncode, self._reports = arguments, None, reports
        self.pid = int(reports.recv(20))

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._reports], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.recv(20))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Preloaded:
    def __init__(self, env):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                env={**env, "PYDANTIC_DISABLE_PLUGINS": "true"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def Popen(self, arguments, *, cwd, env, stdin, stdout, stderr, start_new_session=False):
        reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = json.dumps([arguments, str(cwd), env, start_new_session], default=os.fspath).encode()
        with theirs:
            descriptors = [each.fileno() for each in (theirs, stdin, stdout, stderr)]
            socket.send_fds(self._requests, [request], descriptors)
        return Forked(arguments, reports)

    def run(self, arguments, *, cwd, env, input, timeout, **_):
        """Always as with `capture_output` and `text`."""
        with contextlib.ExitStack() as stack:
            typed, out, errors = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3))
            typed.write(input), typed.seek(0)
            process = self.Popen(arguments, cwd=cwd, env=env, stdin=typed, stdout=out, stderr=errors)
            stack.callback(process.kill)
            process.wait(timeout)
            out.seek(0), errors.seek(0)
            return subprocess.CompletedProcess(arguments, process.returncode, out.read(), errors.read())

    def close(self):
        self._requests.close()
        self._server.wait()


def _fork_for_each(requests):
    """Returns only in the process that is to run a command. Its parent reports its id, and its exit."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST, 4)
        if not request:
            sys.exit()
        if not os.fork():
            break
        for descriptor in descriptors:
            os.close(descriptor)
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reports, *streams = descriptors
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    sys.argv, folder, env, own_session = json.loads(request)
    if own_session:
        os.setsid()
    os.write(reports, b"%d" % os.getpid())
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    for descriptor in descriptors:
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)


def _build_models(model):
    """Pydantic would build each at its first use."""
    for kind in model.__subclasses__():
        if kind.__module__.startswith("coral."):
            kind.model_rebuild()
        _build_models(kind)


if __name__ == "__main__":
    from pydantic import BaseModel

    from coral.cli import main

    for name in _MODULES:
        importlib.import_module(name)
    _build_models(BaseModel)
    gc.freeze()
    _fork_for_each(socket.socket(fileno=int(sys.argv[1])))
    main()
