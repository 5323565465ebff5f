"""task.yaml and command-line overrides to a definition, or to a message that says what to fix."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from coral import yaml_text
from coral.blueprint import bindings, legacy, presets
from coral.blueprint.agents import Assignment
from coral.blueprint.definition import Definition, all_keys
from coral.errors import CoralError
from coral.harnesses import canonical_name
from coral.text import one_line
from coral.yaml_text import Key

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

OPERATOR_ONLY = {
    "sandbox.runtime": "CORAL_RUNTIME",
    "sandbox.engine": "DOCKER_HOST",
    "agents.base_url": "ANTHROPIC_BASE_URL or OPENAI_BASE_URL",
    "agents.api_key": "ANTHROPIC_API_KEY or OPENAI_API_KEY",
}

_REFERENCE = re.compile(rf"\$\{{((?:{'|'.join(Definition.model_fields.keys() - {'swarm'})})(?:\.[\w-]+)+)\}}")
_EXPECTED = {
    "model_type": "should hold keys, indented below it",
    "dict_type": "should hold keys, indented below it",
    "list_type": "should be a list, such as [a, b]",
    "string_type": "should be text; put it in quotes",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "should be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "should be a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "should be true or false"),
}


@dataclass
class Origins:
    """Where each value came from."""

    file: str
    lines: dict[Key, int] = field(default_factory=dict)
    overrides: dict[Key, str] = field(default_factory=dict)
    preset: str = ""
    preset_lines: dict[Key, int] = field(default_factory=dict)

    def override_of(self, key: Key) -> str | None:
        return next((word for start, word in self.overrides.items() if key[: len(start)] == start), None)

    @property
    def words(self) -> list[str]:
        return list(dict.fromkeys(word for word in self.overrides.values() if "=" in word))

    def place(self, key: Key) -> str:
        inner = (word for start, word in self.overrides.items() if start[: len(key)] == key)
        if word := self.override_of(key) or (key not in self.lines and next(inner, None)):
            return f"The override {one_line(word)}"
        if key not in self.lines and key in self.preset_lines:
            return f"{self.preset}:{self.preset_lines[key]}"
        line = next(
            (self.lines[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.lines), None
        )
        return f"{self.file}:{line}" if line else self.file


@dataclass(frozen=True)
class Blueprint:
    definition: Definition
    file: Path
    origins: Origins

    @property
    def folder(self) -> Path:
        return self.file.parent

    def fault(self, key: Key, problem: str) -> CoralError:
        return CoralError(f"{self.origins.place(key)}: {problem}")


def load_blueprint(path: Path, overrides: Sequence[str] = ()) -> Blueprint:
    file = path / "task.yaml" if path.is_dir() else path
    if not file.is_file() and (path / "snapshot.json").exists():
        raise CoralError(f"{path} is a snapshot, which has no seed to grade. Check it with `coral inspect`.")
    if not file.is_file():
        raise CoralError(
            f"There is no task at {file}. Name a task.yaml or its folder, or make one with `coral init`."
        )
    located = file.absolute().parent.resolve() / file.name
    if not located.resolve().is_relative_to(located.parent):
        raise CoralError(
            f"{file} is a link that leaves its folder. Name the file itself: {located.resolve()}"
        )
    data, lines = yaml_text.parse_file(file)
    if not isinstance(data, dict):
        raise CoralError(
            f"{file} should hold keys such as `task:` and `grader:`. `coral init` makes an example."
        )
    origins = Origins(str(file), lines)
    _apply_overrides(data, overrides, origins)
    if preset := data.get("preset"):
        defaults, origins.preset_lines = presets.load(str(preset), located.parent, origins.place(("preset",)))
        origins.preset, data = str(preset), presets.merge(defaults, data)
    if "swarm" in data:
        raise CoralError(
            f"{origins.place(('swarm',))}: a task has no key swarm. A swarm starts from a snapshot."
        )
    for key in bindings.apply(data, origins.place):
        origins.overrides.setdefault(key, "from your binding")
    return Blueprint(_validate(_References(data, origins).expand(data, ()), origins), located, origins)


def stored_definition(stored: dict[str, Any], source: str = "The run's definition") -> Definition:
    """It can name a harness that only the program which started the run knows."""
    return _validate(stored, Origins(source))


def override_definition(stored: dict[str, Any], overrides: Sequence[str]) -> tuple[Definition, Origins]:
    origins = Origins("The run's definition")
    data = json.loads(json.dumps(stored))
    _apply_overrides(data, overrides, origins)
    if ("swarm",) in (key[:1] for key in origins.overrides):
        raise CoralError("An override cannot set a swarm's definition. That changes by `coral propose`.")
    return _validate(data, origins), origins


def _apply_overrides(data: dict[str, Any], overrides: Sequence[str], origins: Origins) -> None:
    _drop_options_of_replaced_runtime(data, overrides)
    for word in overrides:
        name, equals, text = word.partition("=")
        if not equals or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
            raise CoralError(f"'{one_line(word)}' is not an override. Write key=value, as in agents.count=4.")
        if name.count(".") >= yaml_text.MAX_DEPTH:
            raise CoralError(f"The override {one_line(word)} is nested more than {yaml_text.MAX_DEPTH} deep.")
        value, _ = yaml_text.parse(text.encode(errors="surrogateescape"), f"The override {name}")
        for key, leaf in _leaves(tuple(name.split(".")), value):
            section = data
            for part in map(str, key[:-1]):
                if section.get(part) is None:
                    section[part] = {}
                section = section[part]
                if not isinstance(section, dict):
                    raise CoralError(
                        f"The override {one_line(word)}: {part} has no keys. Give its whole value."
                    )
            section[str(key[-1])] = leaf
            origins.overrides[key] = word


def _drop_options_of_replaced_runtime(data: dict[str, Any], overrides: Sequence[str]) -> None:
    """Above all its `command`, which would be run in place of the new runtime's program."""
    chosen = [word.partition("=")[2] for word in overrides if word.startswith("agents.runtime=")]
    agents = data.get("agents")
    if chosen and isinstance(agents, dict) and isinstance(options := agents.get("runtime_options"), dict):
        before = agents.get("runtime") or ("command" if options.get("command") else "")
        if before and canonical_name(str(before)) != canonical_name(chosen[-1].strip("\"'")):
            agents["runtime_options"] = {
                name: options[name] for name in options.keys() & {"mounts", "role_file"}
            }


def _leaves(key: Key, value: object) -> Iterator[tuple[Key, object]]:
    """A mapping overrides only the keys that it names, so the rest stay the blueprint's own requests."""
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _leaves((*key, name), inner)
    else:
        yield key, value


class _References:
    """`${grader.timeout}` is another key's value. `${HOME}` and the like are left for the shell."""

    def __init__(self, data: dict[str, Any], origins: Origins) -> None:
        self._data = data
        self._origins = origins
        self._spent = 0

    def expand(self, value: Any, key: Key, chain: tuple[str, ...] = ()) -> Any:
        self._spent += 16 + (len(value) if isinstance(value, str) else 0)
        if self._spent > 4 * yaml_text.MAX_BYTES or len(chain) + len(key) > 2 * yaml_text.MAX_DEPTH:
            raise CoralError(
                f"{self._origins.place(key)}: with ${{...}} expanded, the file is over 4 MiB or too deep."
            )
        if isinstance(value, dict):
            return {name: self.expand(item, (*key, name), chain) for name, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, (*key, index), chain) for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        if whole := _REFERENCE.fullmatch(value):
            return self._look_up(whole[1], key, chain)
        return _REFERENCE.sub(lambda match: str(self._look_up(match[1], key, chain)), value)

    def _look_up(self, name: str, key: Key, chain: tuple[str, ...]) -> Any:
        value: Any = self._data
        for part in name.split("."):
            if name in chain or not isinstance(value, dict) or part not in value:
                problem = "refers to itself" if name in chain else "names a key that is not set"
                raise CoralError(f"{self._origins.place(key)}: ${{{name}}} {problem}.")
            value = value[part]
        return self.expand(value, key, (*chain, name))


def _validate(data: object, origins: Origins) -> Definition:
    try:
        return Definition.model_validate(data)
    except ValidationError as error:
        # A mistyped key also shows up as a missing one; the typo is the cause.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        raise CoralError(f"{origins.place(problem['loc'])}: {explain(problem)}") from error


def key_name(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)[1:]


def explain(problem: ErrorDetails) -> str:
    name = key_name(problem["loc"])
    if problem["type"] == "missing":
        return f"{name} is required. Add it."
    if name in legacy.UNSUPPORTED:
        return f"{name} is not supported. {legacy.UNSUPPORTED[name]}"
    if name in OPERATOR_ONLY:
        return f"only the operator can choose {name}, with {OPERATOR_ONLY[name]}. Remove it."
    if problem["type"] == "extra_forbidden":
        return f"there is no key {one_line(name)}. {_suggest(name)}"
    expected = _EXPECTED.get(problem["type"]) or re.sub("^(Value error,|Input) ", "", problem["msg"])
    return f"{name} is {one_line(json.dumps(problem['input'], ensure_ascii=False), 40)}, but {expected}."


def _suggest(name: str, only: set[str] | None = None) -> str:
    if group := re.match(r"agents\.assignments\[\d+\]", name):
        return _suggest("agents" + name[group.end() :], set(Assignment.model_fields)).replace("agents.", "")
    if "[" in name or name.startswith("grader.sandboxes."):
        return "docs/tasks.md lists the keys."
    known = sorted({key.rsplit(".", cut)[0] for key in all_keys() for cut in range(3)})
    known = [key for key in known if not only or only & set(key.split("."))]
    section, _, last = name.rpartition(".")
    siblings = [key.rpartition(".")[2] for key in known if key.rpartition(".")[0] == section]
    close = [
        f"{section}.{match}".lstrip(".")
        for match in difflib.get_close_matches(last.lower(), siblings, 1, 0.7)
    ]
    namesakes = [key for key in known if key.rpartition(".")[2] == last]
    close = close or [key for key in namesakes if key.count(".") == min(n.count(".") for n in namesakes)]
    return f"Did you mean {' or '.join(close)}?" if close else f"The keys here are {', '.join(siblings)}."
