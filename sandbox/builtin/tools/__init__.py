"""The fixed catalogue of tools. Whatever is wrong with a call goes back to the model as its result."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from http.client import HTTPException
from typing import Any

from coral.errors import Refused
from coral.sandbox.builtin.options import Options
from coral.sandbox.builtin.tools import files, git, programs, subagents, web
from coral.sandbox.builtin.tools.base import Tool, Workplace
from coral.sandbox.wire import shorten

CATALOGUE = {
    name: found
    for module in (files, programs, git, web, subagents)
    for name, found in vars(module).items()
    if isinstance(found, Tool)
}
_ROOM_FOR_REMARKS = 200


def offered(options: Options) -> dict[str, Tool]:
    return {name: tool for name, tool in CATALOGUE.items() if not _objection(options, name)}


def parse(given: dict[str, Any]) -> dict[str, Any]:
    """A call as any API will take it back, whatever the model wrote."""
    name, id = (re.sub(r"[^A-Za-z0-9_-]", "_", str(given.get(key) or ""))[:64] for key in ("name", "id"))
    parsed = {"id": id or f"call_{os.urandom(6).hex()}", "name": name or "unnamed", "arguments": {}}
    arguments = given.get("arguments") or {}
    try:
        found = json.loads(arguments, parse_constant=str) if isinstance(arguments, str) else arguments
        if not isinstance(found, dict):
            raise ValueError("they must be an object")
    except (ValueError, RecursionError) as error:
        fault = f"Its arguments are not valid JSON ({error}), or were cut off: {shorten(str(arguments), 300)}"
        return {**parsed, "fault": fault}
    return {**parsed, "arguments": found}


def call(place: Workplace, parsed: dict[str, Any], approve: Callable[[], object]) -> tuple[str, bool]:
    """Its result, and whether it failed. `approve` may raise, and hears only of a call that could run."""
    name, failed = parsed["name"], True
    try:
        if fault := parsed.get("fault") or _objection(place.options, name):
            raise Refused(fault)
        arguments = _checked(CATALOGUE[name], parsed["arguments"])
        approve()
        text, failed = CATALOGUE[name].function(place, **arguments), False
    except (Refused, OSError, ValueError, HTTPException) as error:
        text = str(error)
    text = shorten(text, place.options.max_output_bytes + _ROOM_FOR_REMARKS)
    return text.encode(errors="replace").decode() or "(no output)", failed


def _objection(options: Options, name: str) -> str | None:
    if name not in CATALOGUE:
        return f"There is no tool {name}. There are: {', '.join(offered(options))}."
    if options.allowed_tools != "all" and name not in options.allowed_tools:
        return f"{name} is not among the allowed tools."
    missing = [option for option in CATALOGUE[name].needs.split() if not getattr(options, option)]
    return f"{name} needs the option {missing[0]}." if missing else None


def _checked(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in arguments.items() if value is not None}
    wrong = [
        name for name, value in given.items() if name not in tool.types or not tool.types[name][1](value)
    ]
    if wrong := wrong + [name for name in tool.required if name not in given]:
        raise Refused(
            f"Wrong or missing: {', '.join(wrong)}. It takes {json.dumps(tool.schema['parameters'])}"
        )
    return given
