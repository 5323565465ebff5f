"""YAML to plain data, with the line of every key, and with aliases and nesting bounded."""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import yaml

from coral.errors import CoralError

MAX_BYTES = 1024**2
MAX_VALUES = 100_000
MAX_DEPTH = 50

Key = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    def __init__(self, text: bytes, source: str, max_values: int) -> None:
        super().__init__(text)
        self._source, self._max_values, self._values = source, max_values, 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Counts as it goes, since a node takes hundreds of times the bytes of its text."""
        self._values += 1
        if self._values > self._max_values:
            raise CoralError(f"{self._source} is over the limit of {self._max_values:,} values.")
        return super().compose_node(parent, index)


# YAML 1.1 would read 1e-6 as text, and 2027-01-02 as a date, which JSON cannot carry to a grader.
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), "-+0123456789."
)
_Loader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)
# It would also read 0300 as 192, and 1:30 as 90. These stay text, and a key that takes a number reads that.
_OTHER_BASE = re.compile(r"[-+]?0[\d_]+\Z|.*:", re.DOTALL)


def parse_file(path: Path) -> tuple[Any, dict[Key, int]]:
    with path.open("rb") as file:
        return parse(file.read(MAX_BYTES + 1), str(path))


def parse(text: bytes, source: str, max_values: int = MAX_VALUES) -> tuple[Any, dict[Key, int]]:
    if len(text) > MAX_BYTES:
        raise CoralError(f"{source} is over the limit of 1 MiB. Put large inputs in files of their own.")
    try:
        loader = _Loader(text, source, max_values)
        root = loader.get_single_node()
        reader = _Reader(loader, source, max_values)
        return (None if root is None else reader.read(root, ())), reader.lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Indent with spaces." if "\\t" in str(error.problem) else "Check its indentation and quotes."
        if "escape" in str(error.problem):
            fix = "Put text with backslashes, such as a Windows path, in single quotes."
        if odd := re.search(rb"(?m)^[ \w-]*:?\xc2\xa0", text):
            line, fix = text[: odd.end()].count(b"\n") + 1, "Replace its no-break spaces with plain ones."
        raise CoralError(f"{source}:{line}: this is not valid YAML: {error.problem}. {fix}") from error
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count(b"\n") + 1
        raise CoralError(f"{source}:{line}: this is not text ({error.reason}). Save it as UTF-8.") from error
    except (ValueError, OverflowError) as error:  # The scanner does not check the range of `\U` or `%YAML`.
        raise CoralError(
            f"{source}:{loader.line + 1}: an escape or a version here is out of range."
        ) from error
    except RecursionError as error:
        raise CoralError(f"{source} is nested more than {MAX_DEPTH} deep.") from error


class _Reader:
    def __init__(self, loader: _Loader, source: str, max_values: int) -> None:
        self._max_values = max_values
        self.lines: dict[Key, int] = {}
        self._loader = loader
        self._source = source
        self._values = self._characters = 0

    def read(self, node: yaml.Node, key: Key) -> Any:
        self._spend(node, len(key))
        self.lines.setdefault(key, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*key, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, key)
        if node.tag in (_TAG + "int", _TAG + "float") and _OTHER_BASE.match(node.value):
            return node.value
        try:
            value = self._loader.construct_object(node)
        except (ValueError, LookupError) as error:
            raise self._fault(node, "this value cannot be read. Put it in quotes") from error
        if not isinstance(value, (str, int, float, type(None))) or (
            isinstance(value, (int, float)) and not abs(value) <= sys.float_info.max
        ):
            raise self._fault(node, "only text and finite numbers can be values. Put it in quotes")
        return value

    def _read_mapping(self, node: yaml.MappingNode, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self._fault(name, "a key must be plain text")
            if name.tag == _TAG + "merge":
                sources = self.read(value, (*key, "<<"))
                for source in reversed(sources if isinstance(sources, list) else [sources]):
                    if not isinstance(source, dict):
                        raise self._fault(name, "`<<` merges only mappings")
                    merged |= source
            elif name.value in own:
                first = self.lines[(*key, name.value)]
                raise self._fault(name, f"`{name.value}` is already set on line {first}. Join the two")
            else:
                self._spend(name, len(key))
                self.lines[(*key, name.value)] = name.start_mark.line + 1
                own[name.value] = self.read(value, (*key, name.value))
        return merged | own

    def _spend(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        text = node.value if isinstance(node, yaml.ScalarNode) else ""
        self._characters += len(text)
        if self._values > self._max_values or self._characters > MAX_BYTES or depth > MAX_DEPTH:
            limits = f"{self._max_values:,} values, 1 MiB or {MAX_DEPTH} levels"
            raise self._fault(node, f"with its aliases expanded, the file is over the limit of {limits}")
        if re.search("[\0\ud800-\udfff]", text):
            raise self._fault(node, "this text has an escape that is no character")

    def _fault(self, node: yaml.Node, problem: str) -> CoralError:
        return CoralError(f"{self._source}:{node.start_mark.line + 1}: {problem}.")
