"""What a tool is, and the place that it works in."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from coral.errors import Refused
from coral.sandbox.builtin.halting import Halt
from coral.sandbox.builtin.options import Options

TYPES: dict[str, tuple[dict[str, Any], Callable[[Any], bool]]] = {
    "str": ({"type": "string"}, lambda value: type(value) is str),
    "int": ({"type": "integer"}, lambda value: type(value) is int and value >= 0),
    "bool": ({"type": "boolean"}, lambda value: type(value) is bool),
    "Sequence[str]": (
        {"type": "array", "items": {"type": "string"}},
        lambda value: type(value) is list and all(type(item) is str for item in value),
    ),
}


class Workplace(NamedTuple):
    options: Options
    halt: Halt
    delegate: Callable[[str], str]

    @property
    def folder(self) -> str:
        return os.path.join(self.options.root, self.options.cwd)

    def readable(self, path: str) -> str:
        return self._within(path, self.options.readable_paths, "readable_paths")

    def writable(self, path: str) -> str:
        found = self._within(path, self.options.writable_paths, "writable_paths")
        if ".git" in found.split("/"):  # Git's configuration can name programs to run.
            raise Refused(f"{path} is Git's own.")
        return found

    def _within(self, path: str, folders: Sequence[str], option: str) -> str:
        found = os.path.realpath(os.path.join(self.folder, os.path.expanduser(path)))
        # Their own links are not followed, since a patch can make one, and so move a folder anywhere.
        root = os.path.realpath(self.options.root)
        allowed = (os.path.normpath(os.path.join(root, folder)) for folder in folders)
        if all(os.path.commonpath([found, folder]) != folder for folder in allowed):
            raise Refused(f"{path} is outside {option}: {', '.join(map(repr, folders)) or 'there are none'}.")
        return found


class Tool:
    """A function of a Workplace and keywords. Its signature and docstring are what the model is shown."""

    def __init__(self, function: Callable[..., str], only_reads: bool, needs: str) -> None:
        self.function = function
        self.only_reads = only_reads
        self.needs = needs
        """An option without which it is not offered."""
        self.types = {name: TYPES[kind] for name, kind in list(function.__annotations__.items())[1:-1]}
        self.required = [name for name in self.types if name not in (function.__kwdefaults__ or {})]
        properties = {name: schema for name, (schema, _) in self.types.items()}
        self.schema = {
            "name": function.__name__,
            "description": " ".join(str(function.__doc__).split()),
            "parameters": {"type": "object", "properties": properties, "required": self.required},
        }


def tool(*, only_reads: bool = False, needs: str = "") -> Callable[[Callable[..., str]], Tool]:
    return lambda function: Tool(function, only_reads, needs)
