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
    """One that another of the submission's files has imported keeps its state."""
    root, name = os.path.split(os.path.splitext(path)[0])
    while root != paths.WORKSPACE and path.endswith(".py") and os.path.isfile(f"{root}/__init__.py"):
        root, package = os.path.split(root)
        name = f"{package}.{name}"
    sys.path[:0] = [root, os.path.dirname(path), paths.WORKSPACE]
    if root != os.path.dirname(path):
        importlib.import_module(name.removesuffix(".__init__"))
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == path:
            return module
    spec = importlib.util.spec_from_file_location(
        name, path, loader=importlib.machinery.SourceFileLoader(name, path)
    )
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        if sys.modules.get(name) is module:
            del sys.modules[name]
        raise
    return module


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
    path = os.path.normpath(os.path.join(paths.WORKSPACE, file))
    if not os.path.isfile(path):
        return values.encode({"problem": "no file"})
    try:
        if path not in _modules:
            _modules[path] = _load(path)
        target = getattr(_modules[path], function, None)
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
