"""Runs a workspace's context.py once. The job comes on standard input, and the answer follows its mark."""

from __future__ import annotations

import json
import os
import sys
import types
from typing import Any

from coral.sandbox import paths


class Context(dict[str, Any]):
    """Its keys can be read as attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def read(path: str) -> str:
    if not path or path.startswith("/") or ".." in path.split("/"):
        raise ValueError(f"read() takes a path inside the workspace, not {path!r}")
    with open(f"{paths.WORKSPACE}/{path}", encoding="utf-8-sig") as file:
        return file.read()


def _compose(folder: str, facts: dict[str, Any]) -> object:
    sys.path.insert(0, folder)
    module = sys.modules["context"] = types.ModuleType("context")
    module.__file__ = f"{folder}/context.py"
    with open(module.__file__, "rb") as file:
        exec(compile(file.read(), "context.py", "exec", dont_inherit=True), vars(module))
    result = module.compose(Context(facts, read=read))
    if isinstance(result, types.CoroutineType):
        import asyncio

        return asyncio.run(result)
    return result


def main() -> None:
    job = json.loads(sys.stdin.buffer.read())
    try:
        answer = json.dumps({"messages": _compose(job["folder"], job["facts"])})
    except BaseException as error:
        import traceback

        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == "context.py"]
        place = f" (line {lines[-1]})" if lines else ""
        answer = json.dumps({"fault": f"{type(error).__name__}: {error}{place}"})
    print(job["mark"] + answer, file=sys.__stdout__, flush=True)
    os._exit(0)
