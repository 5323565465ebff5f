"""What coral needs to know of a harness: how to launch a turn, and how to read what it prints."""

from __future__ import annotations

import json
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from coral.sandbox import paths

GATEWAY = f"http://127.0.0.1:{paths.GATEWAY_PORT}"
DUMMY_KEY = "coral-gateway"
GATEWAY_VARIABLES = {
    "ANTHROPIC_BASE_URL": GATEWAY,
    "OPENAI_BASE_URL": f"{GATEWAY}/v1",
    **dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), DUMMY_KEY),
}
PROGRAM = f"{paths.HARNESS}/run"
Event = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    """One agent's settings, with every default filled in."""

    model: str = ""
    effort: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    research: bool = False
    own_login: bool = False
    """It talks to its maker with its own secret, and not through the gateway."""
    patience: int = 900
    """Seconds that a shell command must be allowed, for `coral eval` to return."""


@dataclass(frozen=True)
class Session:
    """With no id a new one starts. Otherwise it is resumed, or forked to a new id."""

    id: str | None = None
    fork: bool = False


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    input: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """Written first, by their paths from the agent's home."""


@dataclass(frozen=True)
class Step:
    """One thing that happened in a turn."""

    kind: Literal["prompt", "session", "text", "thought", "tool", "result", "notice", "output", "end"]
    text: str = ""
    id: str = ""
    """Pairs a tool's call with its result."""
    failed: bool = False
    partial: bool = False
    """The next step of its kind continues its text."""
    tool: str = ""


@dataclass(frozen=True)
class Install:
    source: Literal["pip", "npm", "url"]
    package: str
    """With its version. `{arch}` is x64 or arm64, and `{machine}` x86_64 or aarch64."""
    command: str
    """What starts it, as shell words; `$here` is the folder that it was installed in."""


@dataclass(frozen=True)
class Login:
    secret: str
    hosts: Sequence[str]
    optional: bool = False
    """If so it is used only when `sandbox.secrets` names it."""
    prepare: Callable[[str], str] = str


class Harness:
    name: ClassVar[str]
    version: ClassVar[str] = ""
    """If it has no `install`, which would say."""
    aliases: ClassVar[Sequence[str]] = ()
    default_model: ClassVar[str] = ""
    options: ClassVar[Sequence[str]] = ()
    """The keys of `runtime_options` that it takes, beside those that every harness does."""
    install: ClassVar[Install | None] = None
    system_packages: ClassVar[Sequence[str]] = ()
    login: ClassVar[Login | None] = None
    brief_file: ClassVar[str | None] = None
    """Where, in the home, it reads instructions. With none, a session's first prompt holds the brief."""
    executable: ClassVar[str] = ""
    """Its usual name. A `command` of just that means the CLI that coral installs."""
    folder: ClassVar[str | None] = None
    """Its folder in a project."""
    skills_folder: ClassVar[str | None] = None
    """Where, in the home, it looks for skills."""
    sessions_folder: ClassVar[str | None] = None
    """Where, in the home, it keeps sessions."""
    names_sessions: ClassVar[bool] = True
    """Whether each file there has its session's id in its path."""
    parent_session: ClassVar[str | None] = None
    """If a fork of a session cannot do without its parent: a pattern for that one's id in its first line."""
    advice: ClassVar[str] = ""
    """Added to its brief."""
    has_sessions: ClassVar[bool] = True
    saves_prompt_first: ClassVar[bool] = False
    """If not, a prompt that it has sent is known to be in its session only once it ends in good order."""
    can_fork: ClassVar[bool] = True
    has_effort: ClassVar[bool] = True
    max_prompt: ClassVar[int] = sys.maxsize
    most_overdue_calls: ClassVar[int] = sys.maxsize
    """How long a turn that is due to end waits for its tools, if the CLI can leave them running."""
    stop_signal: ClassVar[int] = signal.SIGTERM

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.program: list[str] = list(setup.options.get("command") or [PROGRAM])
        if self.executable and self.program[0] == self.executable:
            self.program[0] = PROGRAM

    @property
    def provider(self) -> str | None:
        """The upstream that it cannot work without."""
        return None

    @property
    def needs_own_server(self) -> bool:
        """Whether its model is one that the provider itself does not serve."""
        return False

    @property
    def models(self) -> list[str]:
        """What it may ask the gateway for. The first is its own, and the rest are helpers."""
        return [self.setup.model] if self.setup.model and not self.setup.own_login else []

    @property
    def provenance(self) -> dict[str, str]:
        """A program of the task's own has no version that coral knows."""
        installed = self.install.package if self.install and self.program[0] == PROGRAM else ""
        facts = {"version": self.version or installed, "model": self.setup.model, "effort": self.setup.effort}
        return {"name": self.name, **{key: value for key, value in facts.items() if value}}

    def problems(self) -> Iterator[tuple[str, str]]:
        """Each key of its agent's that it cannot work with, and why."""
        return iter(())

    def launch(self, prompt: str, session: Session) -> Launch:
        raise NotImplementedError

    def read(self, event: Event) -> Iterator[Step]:
        """The steps in one line of its output. It may raise on a line of the wrong shape."""
        raise NotImplementedError


def flag(name: str, value: str | None) -> list[str]:
    return [name, value] if value else []


def tool_step(id: str, name: str, arguments: object) -> Step:
    command = arguments.get("command") if isinstance(arguments, dict) else None
    name = str(name)[:200]
    if isinstance(command, str):
        return Step("tool", f"$ {command}", id, tool=name)
    return Step("tool", f"{name} {json.dumps(arguments, ensure_ascii=False)}", id, tool=name)


def text_of(content: object) -> str:
    """The words in a message's content, however its blocks are nested."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    if isinstance(content, dict):
        return text_of(content.get("text") or content.get("content") or content.get("message"))
    return "" if content is None else str(content)
