"""Expands a task's references to its own keys."""

from __future__ import annotations

import re
from typing import Any

from coral import yaml_text
from coral.blueprint.definition import Definition
from coral.blueprint.origins import Origins
from coral.errors import CoralError
from coral.yaml_text import Key

_REFERENCE = re.compile(rf"\$\{{((?:{'|'.join(Definition.model_fields.keys() - {'swarm'})})(?:\.[\w-]+)+)\}}")


class References:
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
