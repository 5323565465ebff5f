"""Calls a submission's functions without loading its code."""

from __future__ import annotations

import builtins
import os
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

from coral.sandbox import paths
from coral.sandbox.grading import link, values
from coral.sandbox.wire import Wire, write_all


class SubmissionError(Exception):
    """The submission gave no answer.

    The message is safe to show to agents. `details` is the submission's own text, such as its traceback:
    as feedback it would let a submission copy out the inputs that it was given.
    """

    def __init__(self, message: str, details: str = "", kind: str = "") -> None:
        super().__init__(message)
        self.details = details
        self.kind = kind
        """The name of the built-in exception that it raised, if it raised one."""


class SubmissionTimeout(SubmissionError):
    pass


class Submission:
    """One Python process in the submission's sandbox. A file is loaded once, and keeps its state."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def call(
        self, file: str, function: str, /, *args: Any, timeout: float | None = None, **kwargs: Any
    ) -> Any:
        """Returns `function(*args, **kwargs)` from `file`. Only plain data crosses, either way.

        Temporary files and folders that the arguments name are copied over and back.
        """
        return self.apply(file, function, args, kwargs, timeout)

    def apply(
        self, file: str, function: str, args: Any, kwargs: dict[str, Any], timeout: float | None = None
    ) -> Any:
        """As `call`, for a function that has a keyword `timeout` of its own."""
        this = link.current()
        args, kwargs = _with_text_paths(args), _with_text_paths(kwargs)
        request = values.encode((os.fspath(file), function, args, kwargs))
        name = f"{function}() in {file}"
        with self._lock:
            if this.sealed:
                roots = this.shared_paths(_paths_in([os.fspath(file), *args, *kwargs.values()]))
                this.send_changes(roots)
                reply = self._exchange(request, name, timeout)
                this.fetch_changes(roots)
                this.guard.hearsay.note_value(reply.get("value"))
            else:
                this.checkout()
                reply = self._exchange(request, name, timeout)
        if "value" not in reply:
            raise SubmissionError(
                _summarise(reply, file, name), str(reply.get("details", "")), str(reply.get("kind", ""))
            )
        return this.witness.value(reply["value"]) if this.witness else reply["value"]

    def _exchange(self, request: list[bytes], name: str, timeout: float | None) -> dict[str, Any]:
        worker = self._worker = self._worker or subprocess.Popen(
            paths.CALL_WORKER, cwd=paths.WORKSPACE, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert worker.stdin and worker.stdout
        incoming, outgoing = worker.stdout.fileno(), worker.stdin.fileno()
        wire = Wire(lambda size: os.read(incoming, size), lambda data: write_all(outgoing, data))
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self._worker = None
            worker.kill()

        timer = threading.Timer(timeout or 0, give_up)
        if timeout is not None:
            timer.start()
        try:
            values.send_parts(wire, request)
            reply = values.receive_value(wire)
            if isinstance(reply, dict):
                return reply
        except ImportError:
            raise
        except Exception:
            pass  # It died, or wrote something else where the answer belongs.
        finally:
            timer.cancel()
        self._worker = None
        with worker:
            worker.kill()
        if late.is_set():
            raise SubmissionTimeout(f"{name} did not finish within {timeout:g} s.")
        raise SubmissionError(f"{name} ended its process without an answer.")


def _summarise(reply: dict[str, Any], file: str, name: str) -> str:
    """Words of our own, since the submission may have written the whole reply."""
    problem, line = reply.get("problem"), reply.get("line")
    if problem == "no file":
        return f"{file} is missing."
    if problem == "no function":
        return f"{name} is not defined."
    if problem == "not plain":
        return f"{name} must return JSON values, tuples, bytes or NumPy arrays, of at most 256 MiB."
    kind = getattr(builtins, str(reply.get("kind")), None)
    raised = kind.__name__ if isinstance(kind, type) and issubclass(kind, BaseException) else "an exception"
    return f"{name} raised {raised}" + (
        f" at line {line}." if type(line) is int and 0 < line < 100_000 else "."
    )


def _with_text_paths(arguments: Any) -> Any:
    if isinstance(arguments, dict):
        return dict(zip(arguments, _with_text_paths(arguments.values()), strict=True))
    return tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in arguments)


def _paths_in(arguments: list[Any]) -> Iterator[str]:
    return (item for item in arguments if isinstance(item, str) and item.startswith("/"))
