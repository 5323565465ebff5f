"""A further sandbox, from an image that the task declares in `grader.sandboxes`."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from coral.errors import Refused
from coral.grader.submission import SubmissionError
from coral.sandbox import files, paths
from coral.sandbox.channel import Stream, start_thread
from coral.sandbox.grading import guard, link, relay
from coral.sandbox.grading.witness import ON_STDERR
from coral.sandbox.spawning import RemoteProcess
from coral.sandbox.wire import STDERR, STDOUT


class SandboxStopped(SubmissionError):
    """It reached a limit. The grading's other sandboxes go on."""


class ExtraSandbox:
    """It starts empty, with no network. /workspace and /tmp can be written; paths start from /workspace."""

    def __init__(self, name: str) -> None:
        self._link = link.current()
        self._life = self._link.channel.open("sandbox", name=name)
        self._number = self._life.receive()["number"]
        self._why_stopped = ""

    def __enter__(self) -> ExtraSandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._life.close()

    def run(
        self,
        command: str | Sequence[str],
        *,
        input: str = "",
        cwd: str = ".",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """A text is run by Bash. Raises subprocess.TimeoutExpired, after killing it, when its time is up."""
        argv = ["bash", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
        output, late = {STDOUT: bytearray(), STDERR: bytearray()}, threading.Event()

        def keep(tag: int, data: bytes) -> None:
            if sum(map(len, output.values())) > relay.MAX_OUTPUT:
                raise SubmissionError(f"A process printed more than {relay.MAX_OUTPUT >> 20} MiB.")
            output[tag] += data

        def give_up() -> None:
            late.set()
            process.stream.close()

        with self._explained():
            process = RemoteProcess(
                self._link.channel, argv, _inside(cwd), env=dict(env or {}), extra=self._number
            )
            start_thread(process.feed, [input.encode()])
            timer = threading.Timer(timeout or 0, give_up)
            if timeout is not None:
                timer.start()
            try:
                code = process.wait(keep)
            except ConnectionError:
                if late.is_set():
                    raise subprocess.TimeoutExpired(argv, timeout or 0) from None
                raise
            finally:
                timer.cancel()
        printed, errors = bytes(output[STDOUT]), bytes(output[STDERR])
        self._link.guard.exposed = True
        self._link.guard.hearsay.note_value([printed, errors])
        if witness := self._link.witness:
            printed, errors = witness.text(printed), witness.text(errors, ON_STDERR)
        return subprocess.CompletedProcess(
            argv, code, *(data.decode(errors="replace") for data in (printed, errors))
        )

    def put(self, source: str | os.PathLike[str], target: str = ".") -> None:
        """Copies a file to `target`, or a folder's contents into it. Links are left out."""
        root, name = os.path.realpath(source, strict=True), _writable(target)
        with guard.suspended():
            self._link.guard.handouts.note_files(root)

        def add(sender: files.FileSender) -> None:
            for path, _ in files.walk(root):
                if os.path.isdir(path) and not os.path.islink(path):
                    sender.add(files.FOLDER, name + path.removeprefix(root))
                sender.add_file(name + path.removeprefix(root), path)

        self._put(add)

    def write(self, target: str, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        self._put(lambda sender: sender.add_bytes(_writable(target), data))

    def get(self, source: str, target: str | os.PathLike[str]) -> None:
        """Copies a file or a folder out: regular files only, up to 256 MiB."""
        path = _inside(source)
        with guard.suspended(), tempfile.TemporaryDirectory() as scratch:
            with self._explained(), self._open("get", roots=[path], everything=True) as stream:
                files.receive_files(
                    stream, scratch, max_bytes=link.MAX_RETURNED_BYTES, max_files=link.MAX_RETURNED_FILES
                )
            if not os.path.exists(scratch + path):
                raise FileNotFoundError(f"The sandbox has no {path}")
            self._link.guard.exposed = True
            for arrived, _ in files.walk(scratch) if self._link.witness else ():
                self._link.show_to_witness(arrived)
            shutil.move(scratch + path, target)

    def read(self, source: str) -> bytes:
        with guard.suspended(), tempfile.TemporaryDirectory() as scratch:
            self.get(source, f"{scratch}/file")
            with open(f"{scratch}/file", "rb") as file:
                return file.read()

    def _put(self, add: Callable[[files.FileSender], None]) -> None:
        with guard.suspended(), self._explained(), self._open("put") as stream:
            add(sender := files.FileSender(stream.write))
            sender.finish()
            stream.receive()

    def _open(self, op: str, **request: Any) -> Stream:
        return self._link.channel.open(op, extra=self._number, **request)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (ConnectionError, Refused) as error:
            # If it has stopped, the host is about to say why.
            timer = threading.Timer(2, self.close)
            timer.start()
            with contextlib.suppress(ConnectionError):
                self._why_stopped = self._why_stopped or self._life.receive()["stopped"]
            timer.cancel()
            raise SandboxStopped(
                f"A sandbox was stopped: {self._why_stopped or 'it broke down'}.", str(error)
            ) from error


def _inside(path: str) -> str:
    return os.path.normpath(os.path.join(paths.WORKSPACE, path))


def _writable(target: str) -> str:
    path = _inside(target)
    if not any(paths.is_within(path, folder) for folder in (paths.WORKSPACE, paths.TEMP)):
        raise ValueError(f"{path} is read-only. Only {paths.WORKSPACE} and {paths.TEMP} can be written.")
    return path[1:]
