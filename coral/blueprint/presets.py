"""Defaults that lie under a task's own keys."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from coral import yaml_text
from coral.errors import CoralError
from coral.yaml_text import Key

PRESETS: dict[str, dict[str, Any]] = {
    "local-claude": {"agents": {"runtime": "claude_code"}, "run": {"session": "local"}},
    "docker-opencode": {"agents": {"runtime": "opencode"}, "run": {"session": "docker"}},
    "multi-island": {"agents": {"count": 4}, "islands": {"count": 2}},
    "sandbox": {"agents": {"sandbox": {"enabled": True}}},
}


def load(name: str, folder: Path, place: str) -> tuple[dict[str, Any], dict[Key, int]]:
    if name.lower() in PRESETS:
        return copy.deepcopy(PRESETS[name.lower()]), {}
    path = folder / os.path.expanduser(name)
    if not os.path.isfile(path):
        raise CoralError(f"{place}: the preset {name} is not a file, nor one of {', '.join(PRESETS)}.")
    data, lines = yaml_text.parse_file(path)
    if not isinstance(data, dict) or "preset" in data:
        raise CoralError(f"{place}: {name} should hold keys such as `agents:`, and no preset of its own.")
    return data, lines


def merge(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return under if over is None else over
    return {name: merge(under.get(name), over.get(name)) for name in (*under, *over)}
