from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence

from coral.errors import Refused
from coral.sandbox.builtin.tools.base import Workplace, tool
from coral.sandbox.builtin.tools.running import run

_PYTEST = "python -m pytest -q"
_TEST_COMMANDS = {
    "Cargo.toml": "cargo test",
    "go.mod": "go test ./...",
    "package.json": "npm test",
    **dict.fromkeys(("pytest.ini", "pyproject.toml", "conftest.py"), _PYTEST),
    "Makefile": "make test",
    **dict.fromkeys(("tests", "test/*.py", "test_*.py", "*_test.py"), _PYTEST),
}


@tool(needs="allow_shell")
def shell(place: Workplace, *, command: str, args: Sequence[str] = ()) -> str:
    """Runs the program `command` with `args`. With no args, `command` may be a line of Bash."""
    return run(place, _argv(place, command, args))


@tool()
def run_tests(place: Workplace, *, command: str = "", args: Sequence[str] = ()) -> str:
    """Runs the project's tests. Give a command only if the usual one is wrong."""
    if (command or args) and not place.options.allow_shell:
        raise Refused("A command or arguments of your own need the option allow_shell. Give neither.")
    if command:
        return run(place, _argv(place, command, args))
    found = (line.split() for name, line in _TEST_COMMANDS.items() if glob.glob(name, root_dir=place.folder))
    if not (usual := list(place.options.default_test_command) or next(found, [])):
        raise Refused("No tests were found, and there is no default_test_command.")
    return run(place, [*usual, *args])


def _argv(place: Workplace, command: str, args: Sequence[str]) -> list[str]:
    if args and " " in command and not os.path.exists(os.path.join(place.folder, command)):
        raise Refused("With `args`, `command` is the program's name alone. Put its other words in `args`.")
    if args or re.fullmatch(r"[\w./+-]+", command):
        return [command, *args]
    if not place.options.allow_shell_string:
        raise Refused("A line of Bash needs the option allow_shell_string. Give a program, and its args.")
    return ["bash", "-c", command]
