"""Says what is wrong with a key, and how to fix it."""

from __future__ import annotations

import difflib
import json
import re
from typing import TYPE_CHECKING

from coral.blueprint import legacy
from coral.blueprint.agents import Assignment
from coral.blueprint.definition import all_keys
from coral.text import key_name, one_line

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

OPERATOR_ONLY = {
    "sandbox.runtime": "CORAL_RUNTIME",
    "sandbox.engine": "DOCKER_HOST",
    "agents.base_url": "ANTHROPIC_BASE_URL or OPENAI_BASE_URL",
    "agents.api_key": "ANTHROPIC_API_KEY or OPENAI_API_KEY",
}
_EXPECTED = {
    "model_type": "should hold keys, indented below it",
    "dict_type": "should hold keys, indented below it",
    "list_type": "should be a list, such as [a, b]",
    "string_type": "should be text; put it in quotes",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "should be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "should be a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "should be true or false"),
}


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
