"""Puts `key=value` words over a definition's data."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from coral import yaml_text
from coral.blueprint.origins import Origins
from coral.errors import CoralError
from coral.harnesses import canonical_name
from coral.text import one_line
from coral.yaml_text import Key


def apply_overrides(data: dict[str, Any], overrides: Sequence[str], origins: Origins) -> None:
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
