from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from typing import Any

import coral
from coral.harnesses.base import Event, Harness, Launch, Session, Step, tool_step
from coral.harnesses.claude_code import MODEL_ALIASES
from coral.sandbox import paths
from coral.sandbox.builtin.options import Options

COMMAND = paths.python_command("builtin.turn")
# The sandbox is the wall.
_IN_A_RUN: dict[str, Any] = {
    "allow_shell": True,
    "allow_shell_string": True,
    "readable_paths": ["/"],
    "writable_paths": ["/"],
}
_THE_HOSTS = ("approval_mode", "approval_timeout")


class Builtin(Harness):
    """coral's own tool loop."""

    name, version = "builtin", coral.__version__
    options = (*(name for name in Options._fields if name not in ("model", "effort")), *_THE_HOSTS)
    system_packages = ("ripgrep",)
    saves_prompt_first = True
    brief_file = paths.BUILTIN_BRIEF
    skills_folder = paths.BUILTIN_SKILLS
    sessions_folder = paths.BUILTIN_SESSIONS

    @property
    def adapter(self) -> str:
        usual = "messages" if self.setup.model.startswith("claude") else "chat"
        return str(
            self.setup.options.get("adapter")
            or ("scripted" if "mock_replies" in self.setup.options else usual)
        )

    @property
    def provider(self) -> str | None:
        return {"messages": "anthropic", "chat": "openai"}.get(self.adapter)

    @property
    def models(self) -> list[str]:
        return [self.setup.model] if self.provider else []

    def problems(self) -> Iterator[tuple[str, str]]:
        chosen = self._options()
        if self.provider and self.setup.model in ("", *MODEL_ALIASES):
            yield (
                "model",
                "builtin needs a model's full name, as its server knows it. Set one, or pass --model.",
            )
        if (self.adapter == "http") != bool(chosen.adapter_url):
            yield "runtime_options", "`adapter: http` and adapter_url go together."
        if 2 * chosen.reply_tokens > chosen.context_tokens:
            yield "runtime_options", "reply_tokens may be at most half of context_tokens."
        if "command" in self.setup.options:
            yield "runtime_options.command", "builtin runs no program of yours. Use `runtime: command`."

    def launch(self, prompt: str, session: Session) -> Launch:
        return self.launch_with(session, task=prompt)

    def launch_with(self, session: Session, **work: object) -> Launch:
        """The work is a `task`, or one tool's `call`."""
        given = {"options": self._options()._asdict(), "session": session.id, "fork": session.fork, **work}
        return Launch(COMMAND, json.dumps(given))

    def _options(self) -> Options:
        setup = self.setup
        own = {name: value for name, value in setup.options.items() if name in Options._fields}
        usual = Options(model=setup.model, effort=setup.effort)._replace(**_IN_A_RUN)
        usual = usual._replace(
            command_timeout=max(setup.patience, usual.command_timeout),
            reply_tokens=min(usual.reply_tokens, own.get("context_tokens", usual.context_tokens) // 4),
        )
        return usual._replace(**own)._replace(adapter=self.adapter)

    def read(self, event: Event) -> Iterator[Step]:
        role, text = event["role"], event["content"]
        if role == "assistant":
            yield from (
                Step("thought", each["thinking"])
                for each in event.get("thinking", ())
                if each.get("thinking")
            )
            if text or not event["tool_calls"]:
                yield Step("text", text)
            for call in event["tool_calls"]:
                arguments = call["arguments"]
                if call["name"] == "shell" and isinstance(arguments.get("args"), list):
                    arguments = {
                        "command": shlex.join(map(str, [arguments.get("command"), *arguments["args"]]))
                    }
                yield tool_step(call["id"], call["name"], arguments)
        elif role == "tool":
            yield Step("result", text, event["tool_call_id"], event["is_error"])
        elif role in ("session", "notice", "end"):
            yield Step(role, text, failed=event.get("is_error", False))
