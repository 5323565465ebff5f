"""Runs a submission's functions for `self.submission.call`, in the submission's container."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys

from coral.sandbox import paths
from coral.sandbox.grading import values
from coral.sandbox.wire import Disconnected, take_stdio

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_modules: dict[str, ModuleType] = {}


def _load(path: str) -> ModuleType:
    if path not in _modules:
        name = os.path.splitext(os.path.basename(path))[0]
        loader = importlib.machinery.SourceFileLoader(name, path)
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(name, module)
        sys.path[:0] = [os.path.dirname(path), paths.WORKSPACE]
        loader.exec_module(module)
        _modules[path] = module
    return _modules[path]


def _describe(error: BaseException, path: str) -> dict[str, object]:
    import traceback

    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    return {
        "problem": "raised",
        "kind": next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins"),
        "line": frames[-1].lineno if frames else getattr(error, "lineno", None),
        "details": "".join(traceback.format_exception(error)),
    }


def _call(file: str, function: str, args: tuple[object, ...], kwargs: dict[str, object]) -> list[bytes]:
    path = os.path.join(paths.WORKSPACE, file)
    if not os.path.isfile(path):
        return values.encode({"problem": "no file"})
    try:
        target = getattr(_load(path), function, None)
        if not callable(target):
            return values.encode({"problem": "no function"})
        return values.encode({"value": target(*args, **kwargs)})
    except values.NotPlain as error:
        return values.encode({"problem": "not plain", "details": str(error)})
    except BaseException as error:
        return values.encode(_describe(error, path))


def main() -> None:
    wire = take_stdio()
    for library in os.environ.pop("CORAL_PRELOAD", "").split():
        importlib.import_module(library)
    while True:
        try:
            request = values.receive_value(wire)
        except Disconnected:
            return
        reply = _call(*request)
        sys.stdout.flush()
        values.send_parts(wire, reply)
