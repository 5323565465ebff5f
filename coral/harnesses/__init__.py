"""The programs that can be an agent. Each is described here, and run by the one turn loop."""

from coral.harnesses.base import Harness
from coral.harnesses.builtin import Builtin
from coral.harnesses.claude_code import ClaudeCode
from coral.harnesses.codex import Codex
from coral.harnesses.command import Command
from coral.harnesses.cursor_agent import CursorAgent
from coral.harnesses.kiro import Kiro
from coral.harnesses.opencode import OpenCode
from coral.harnesses.pi import Pi

HARNESSES: dict[str, type[Harness]] = {
    harness.name: harness
    for harness in (ClaudeCode, Codex, OpenCode, Pi, CursorAgent, Kiro, Builtin, Command)
}
_BY_ALIAS = {alias: name for name, harness in HARNESSES.items() for alias in (name, *harness.aliases)}


def canonical_name(name: str) -> str:
    return _BY_ALIAS.get(name.strip().lower(), name.strip())


def register(harness: type[Harness]) -> None:
    """For the operator's own program. A blueprint can name one, but never bring one."""
    HARNESSES[harness.name] = harness
    _BY_ALIAS.update(dict.fromkeys((harness.name, *harness.aliases), harness.name))
