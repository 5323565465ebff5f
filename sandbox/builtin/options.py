"""A harness's options, with their defaults. The host has checked their types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from coral.sandbox import paths

INSTRUCTIONS = """\
You are a careful software engineer, working alone in a sandbox. Use the tools to look before you change
anything, and check each change by running it. When the work is done, answer briefly, with no tool call."""


class Options(NamedTuple):
    adapter: str = "chat"
    adapter_url: str = ""
    mock_replies: Sequence[Any] = ()
    model: str = ""
    effort: str = ""
    instructions: str = INSTRUCTIONS
    extra_instructions: str = ""
    root: str = paths.WORKSPACE
    cwd: str = "."

    allow_shell: bool = False
    allow_shell_string: bool = False
    allow_network: bool = False
    subagent_allow_writes: bool = False
    allowed_hosts: Sequence[str] | None = None
    readable_paths: Sequence[str] = (".",)
    writable_paths: Sequence[str] = (".",)
    allowed_tools: str | Sequence[str] = "all"

    max_output_bytes: int = 30_000
    max_download_bytes: int = 50 * 1024**2
    timeout: float | None = None
    command_timeout: float = 900
    max_steps: int = 200
    subagent_limit: int = 4
    context_tokens: int = 128_000
    reply_tokens: int = 8192

    web_search_backend: str = ""
    default_test_command: Sequence[str] = ()
    transcript: str = ""
    secrets: Sequence[str] = ()
