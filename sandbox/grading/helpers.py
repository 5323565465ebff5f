"""A private Python file that the grader runs as a program.

One that runs other code, and needs no private data, is lent to the submission's sandbox with the modules
that it imports, as a `-c` script would be. Any other runs beside the grader, under the same guard, so it
cannot load submitted code.
"""

from __future__ import annotations

import contextlib
import filecmp
import functools
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import NoReturn

from coral.sandbox import files, paths
from coral.sandbox.grading import guard, verdicts

_VERDICT = "/dev/shm/coral-verdict"
_RUNS_CODE = re.compile(
    r"importlib|runpy|__import__|sys\.path|subprocess|ctypes|pickle|pytest|unittest|\b(exec\w*|eval|system|popen)\("
)
_DEFINES_CODE = re.compile(r"(?m)^(async +def|def|class) ")
_PLAIN_FLAG = re.compile(r"-[uBOEIsSq]+")


@dataclass(frozen=True)
class Helper:
    path: str
    module: str | None
    command: list[str]
    """The same command, with the file's whole path where a module or a relative path was."""
    arguments: list[str]

    @classmethod
    def find(cls, argv: list[str], folder: str) -> Helper | None:
        if not re.fullmatch(r"python[\d.]*", os.path.basename(argv[0])):
            return None
        start = next((n for n, word in enumerate(argv) if n and not _PLAIN_FLAG.fullmatch(word)), len(argv))
        words = argv[start:]
        module = words[1] if words[:1] == ["-m"] and len(words) > 1 else None
        path = os.path.realpath(
            os.path.join(folder, (_file_of(module, folder) if module else words and words[0]) or ".")
        )
        path = _source_of(path)
        if not guard.is_private(path) or not os.path.isfile(path):
            return None
        arguments = words[2 if module else 1 :]
        return cls(path, module, [*argv[:start], path, *arguments], arguments)

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        """Its text, and that of the private modules which it imports, by their paths."""
        found, waiting = {self.path: _read(self.path)}, [self.path]
        while waiting:
            for path in _modules_of(importer := waiting.pop(), found[importer]):
                # The grader itself is never lent, nor a module that holds nothing but data.
                if (
                    path not in found
                    and _DEFINES_CODE.search(text := _read(path))
                    and "TaskGrader" not in text
                ):
                    found[path] = text
                    waiting.append(path)
        return found

    def private_need(self) -> str | None:
        """A private file or folder that its code names or imports, and that cannot be lent."""
        for source, text in self.sources.items():
            quoted = set(re.findall(r"""(?<=["'/])[^"'/\n]+(?=["'/])""", text))
            for path in (*_near(source, quoted), *_modules_of(source, text)):
                if not any(paths.is_within(lent, path) for lent in self.sources):
                    return path
        return None

    def may_run_submission(self) -> bool:
        own = {name.removesuffix(".py") for name in os.listdir(paths.WORKSPACE)}
        return any(_RUNS_CODE.search(text) or own & _imported(text) for text in self.sources.values())

    def as_lent(self, variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """Its command and environment where no package of the grader's is installed."""
        if len(self.sources) == 1:
            return self.command, variables
        search = ":".join(filter(None, (variables.get("PYTHONPATH"), *_folders_above(self.path))))
        start = ["-m", self.module] if self.module else [self.path]
        python = self.command[: self.command.index(self.path)]
        return [*python, *start, *self.arguments], {**variables, "PYTHONPATH": search}

    def guarded_command(self, need: str, protected: list[str]) -> list[str]:
        job = {"helper": asdict(self), "need": need, "protected": protected, "path": sys.path}
        return paths.python_command("grading.helpers", json.dumps(job), packages=True)


def _read(path: str) -> str:
    with guard.suspended(), open(path, errors="replace") as file:
        return file.read()


def _imported(text: str) -> set[str]:
    lines = re.findall(r"(?m)^\s*(?:from|import)\s+[^#\n]*", text)
    return {word for line in lines for word in re.findall(r"\w+", line)}


def _folders_above(path: str) -> Iterator[str]:
    while guard.is_private(path := os.path.dirname(path)):
        yield path


def _near(path: str, names: set[str]) -> Iterator[str]:
    # A name that the commit has too most likely means the commit's.
    names = names - set(os.listdir(paths.WORKSPACE))
    for folder in _folders_above(path):
        yield from (f"{folder}/{name}" for name in sorted(names.intersection(os.listdir(folder))))


def _modules_of(path: str, text: str) -> Iterator[str]:
    words = _imported(text)
    waiting = list(_near(path, names := words | {f"{word}.py" for word in words}))
    while waiting:
        if os.path.isdir(found := waiting.pop()):
            inner = names if paths.is_within(path, found) else {"__init__.py", *names}
            waiting += [f"{found}/{name}" for name in inner.intersection(os.listdir(found))]
        elif found.endswith(".py") and os.path.getsize(found):
            yield found


def _source_of(path: str) -> str:
    """A package that was installed as a copy has its source in the task's folder."""
    _, installed, inner = path.partition("/site-packages/")
    if installed and os.path.isfile(path):
        with guard.suspended():
            for source, _ in files.walk(paths.GRADER_SOURCE):
                if (
                    source.endswith(f"/{inner}")
                    and "/build/" not in source
                    and filecmp.cmp(source, path, False)
                ):
                    return source
    return path


def _file_of(module: str, folder: str) -> str | None:
    if os.path.isfile(local := f"{folder}/{module.replace('.', '/')}.py"):
        return local
    top = None
    with guard.suspended(), contextlib.suppress(ImportError, ValueError):
        top = importlib.util.find_spec(module.partition(".")[0])
    if not top or not top.submodule_search_locations:
        return top.origin if top else None
    inner = os.path.join(next(iter(top.submodule_search_locations)), *module.split(".")[1:])
    return f"{inner}/__main__.py" if os.path.isdir(inner) else f"{inner}.py"


def collect_verdict() -> None:
    """Makes a helper's verdict the grading's."""
    if os.path.exists(_VERDICT):
        with open(_VERDICT) as file:
            verdicts.record("seal_broken", file.read())


def main() -> None:
    import runpy

    job = json.loads(sys.argv[1])
    helper = Helper(**job["helper"])

    def give_up(message: str) -> NoReturn:
        with guard.suspended(), open(_VERDICT, "w") as file:
            file.write(
                message.replace(
                    "The grader", f"The grader sends {helper.path} to read {job['need']}, and that", 1
                )
            )
        os._exit(1)

    verdicts.on_record = give_up
    watcher = guard.Guard(job["protected"], allow_subprocess=False)
    watcher.exposed = True
    sys.argv, sys.path[:] = [helper.path, *helper.arguments], [os.path.dirname(helper.path), *job["path"]]
    sys.addaudithook(watcher)
    if helper.module:
        runpy.run_module(helper.module, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(helper.path, run_name="__main__")
