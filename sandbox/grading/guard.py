"""Stops an honest grader from running submitted code beside the private files.

Audit hooks catch the ways in which graders load code by habit. They do not confine a grader that sets
out to get round them, and need not: the private files are that grader's own.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from coral.sandbox import paths
from coral.sandbox.grading import verdicts
from coral.sandbox.grading.handouts import Handouts
from coral.sandbox.grading.hearsay import Hearsay

_OTHER_LAUNCHERS = {"os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.forkpty", "pty.spawn"}
_LOADERS = ("<frozen importlib", "<frozen runpy", "<frozen zipimport")
_OWN = (paths.PRIVATE, paths.GRADER_SOURCE, paths.ENVIRONMENT)
_MAX_COMPARED_FILE = 1024 * 1024
_MIN_QUOTED_CODE = 24
_BINARY_PICKLES = (b"\x80", b"PK\3", b"\x1f\x8b", b"x\x9c", b"x^", b"\x93NUMPY")  # Plain, or in an archive.

# What pickles of arrays and containers refer to. None of it can be made to run other code.
_HARMLESS_GLOBALS = {
    "builtins": {"set", "frozenset", "complex", "bytearray", "range", "slice"},
    "collections": {"OrderedDict", "deque"},
    "numpy": {"ndarray", "dtype"},
    "numpy.core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy.core.numeric": {"_frombuffer"},
    "numpy._core.numeric": {"_frombuffer"},
}

_suspended = contextvars.ContextVar("suspended", default=False)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def is_suspended() -> bool:
    return _suspended.get()


class Guard:
    def __init__(self, protected: list[str], allow_subprocess: bool = True) -> None:
        self.protected = protected
        self.handouts = Handouts()
        self.made: set[str] = set()
        """Temporary paths with names that nobody could guess."""
        self.exposed = False
        """Whether anything of the submission's has been read, so that temporary files may hold it."""
        self.hearsay = Hearsay()
        self.returned: set[str] = set()
        """Files that were copied back from the submission's container."""
        self._files_read: set[str] = set()
        self._files_unheard: set[str] = set()
        self._compiled = threading.local()
        self._checks: dict[str, Callable[..., object]] = {
            "open": self._on_open,
            "compile": self._on_compile,
            "exec": self._on_exec,
            "import": lambda _module, path, *_: self._refuse_if_submitted(path),
            "ctypes.dlopen": self._refuse_if_submitted,
            "pickle.find_class": self._on_unpickle,
            "socket.connect": lambda _, address: "docker.sock" in str(address) and verdicts.refuse_docker(),
            **dict.fromkeys(
                ("tempfile.mkdtemp", "tempfile.mkstemp"), lambda path: self.made.add(os.fsdecode(path))
            ),
            **({} if allow_subprocess else {"subprocess.Popen": lambda *_: refuse_launcher("`subprocess`")}),
        }

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        check = self._checks.get(event)
        if (check or event in _OTHER_LAUNCHERS) and not _suspended.get():
            if not check:
                refuse_launcher(event)
            else:
                with suspended():
                    check(*arguments)

    def is_named_by_submission(self, path: str) -> bool:
        if any(paths.is_within(path, own) for own in list(self.made)):
            return False
        while self._files_unheard:
            with suspended(), contextlib.suppress(OSError), open(self._files_unheard.pop(), "rb") as file:
                self.hearsay.note_value(file.read(_MAX_COMPARED_FILE))
        return self.hearsay.names(path)

    def touches_protected(self, path: str) -> bool:
        return self._is_protected(path) or any(paths.is_within(inner, path) for inner in self.protected)

    def _is_protected(self, path: str) -> bool:
        return any(paths.is_within(path, folder) for folder in self.protected)

    def _submitted(self, path: object) -> str | None:
        if not isinstance(path, (str, bytes, os.PathLike)) or os.fsdecode(path).startswith("<"):
            return None
        real = os.path.realpath(os.fsdecode(path))
        in_checkout = paths.is_within(real, paths.WORKSPACE) and not self._is_protected(real)
        may_be = in_checkout or (self.exposed and paths.is_within(real, paths.TEMP))
        return real if may_be and os.path.isfile(real) else None

    def _refuse_if_submitted(self, path: object) -> None:
        if real := self._submitted(path):
            _refuse_loading(real)

    def _on_open(self, path: object, _mode: object, flags: int) -> None:
        if flags & os.O_ACCMODE != os.O_WRONLY and (real := self._submitted(path)):
            if _caller().startswith(_LOADERS):
                _refuse_loading(real)
            self.exposed = True
            self._files_read.add(real)
            if paths.is_within(real, paths.WORKSPACE) or real in self.returned:
                self._files_unheard.add(real)
        elif isinstance(path, (str, os.PathLike)) and is_private(name := os.path.abspath(path)):
            self.handouts.note_read(name)

    def _on_compile(self, source: object, _filename: object) -> None:
        """Parsing submitted text is fine. Only running the result is refused."""
        if isinstance(source, (bytes, str)):
            code = source if isinstance(source, bytes) else source.encode(errors="replace")
            quoted = (path for path in list(self._files_read) if _quotes(code, path))
            self._compiled.origin = None if _caller().startswith(_LOADERS) else next(quoted, None)
            if not self._compiled.origin and _caller().startswith(_OWN) and self.hearsay.is_quoted_by(code):
                self._compiled.origin = "the submission's output, as code,"

    def _on_exec(self, code: Any) -> None:
        self._refuse_if_submitted(code.co_filename)
        if (origin := getattr(self._compiled, "origin", None)) and not _caller().startswith(_LOADERS):
            _refuse_loading(origin)

    def _on_unpickle(self, module: str, name: str) -> None:
        if not self.exposed or name in _HARMLESS_GLOBALS.get(module, ()) or "/multiprocessing/" in _caller():
            return
        opened = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
        submitted = next(filter(None, map(self._submitted, opened)), None)
        if submitted or not any(_is_private_pickle(path, module, name) for path in opened):
            source = submitted or "data that may be the submission's"
            verdicts.refuse_unsealed(
                f"unpickles {module}.{name} from {source}, and a pickle can run any code"
            )


def is_private(path: str) -> bool:
    return paths.is_within(path, paths.PRIVATE) or paths.is_within(path, paths.GRADER_SOURCE)


def refuse_launcher(name: str) -> None:
    raise verdicts.record(
        "seal_broken",
        f"The grader starts a program with {name}, which would run it beside the private files.\n"
        "Use `subprocess`, which runs it in the submission's sandbox, or `self.run_helper` for a program "
        "of the grader's own.",
    )


def _is_private_pickle(path: str, module: str, name: str) -> bool:
    """Whether it is a file of the grader's own that could be the pickle which names this global."""
    with contextlib.suppress(OSError):
        if is_private(path):
            with open(path, "rb") as file:
                start = file.read(_MAX_COMPARED_FILE)
            return start.startswith(_BINARY_PICKLES) or f"c{module}\n{name}\n".encode() in start
    return False


def _refuse_loading(path: str) -> None:
    verdicts.refuse_unsealed(f"loads {path.removeprefix(paths.WORKSPACE + '/')} into its own process")


def _quotes(code: bytes, path: str) -> bool:
    """Whether `code` is the text of the file, contains it, or is a good part of it."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        text = file.read(_MAX_COMPARED_FILE).replace(b"\r\n", b"\n").strip()
        code = code.replace(b"\r\n", b"\n").strip()
        shorter, longer = sorted((code, text), key=len)
        return code == text or (len(shorter) >= _MIN_QUOTED_CODE and shorter in longer)
    return False


def _caller() -> str:
    """The file of the code that raised the audit event."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename == _caller.__code__.co_filename:
        frame = frame.f_back
    return str(frame.f_code.co_filename) if frame else ""
