from __future__ import annotations

import json
import signal
from collections.abc import Iterator

from coral.harnesses.base import (
    Event,
    Harness,
    Install,
    Launch,
    Login,
    Session,
    Step,
    flag,
    text_of,
    tool_step,
)

# What the pinned version means by each alias. The gateway must know the real names.
MODEL_ALIASES = {
    "haiku": "claude-haiku-5-5",
    "sonnet": "claude-sonnet-5-6",
    "opus": "claude-opus-5-6",
    "fable": "claude-fable-5-2",
}
_LONG_CONTEXT = "[1m]"


class ClaudeCode(Harness):
    name = "claude_code"
    aliases = ("claude", "claude-code")
    default_model = "sonnet"
    options = ("add_dirs",)
    install = Install("pip", "claude-agent-sdk==0.2.207", "$here/claude_agent_sdk/_bundled/claude")
    login = Login("CLAUDE_CODE_OAUTH_TOKEN", ["api.anthropic.com"], optional=True)
    executable = "claude"
    folder = ".claude"
    skills_folder = ".claude/skills"
    sessions_folder = ".claude/projects"
    brief_file = ".claude/CLAUDE.md"
    stop_signal = signal.SIGINT

    @property
    def provider(self) -> str | None:
        return None if self.setup.own_login else "anthropic"

    @property
    def models(self) -> list[str]:
        return [] if self.setup.own_login else list(dict.fromkeys((self._model, self._helper)))

    @property
    def _model(self) -> str:
        name = self.setup.model.removesuffix(_LONG_CONTEXT)
        return MODEL_ALIASES.get(name.lower(), name)

    @property
    def _helper(self) -> str:
        """Another maker's server has no Haiku."""
        return MODEL_ALIASES["haiku"] if self._model.startswith("claude-") else self._model

    def launch(self, prompt: str, session: Session) -> Launch:
        setup = self.setup
        model = self._model + _LONG_CONTEXT * setup.model.endswith(_LONG_CONTEXT)
        argv = [
            *self.program,
            *("-p", "--output-format", "stream-json", "--verbose", "--dangerously-skip-permissions"),
            # A checkout of another agent's attempt must not bring its hooks and servers to life.
            *("--settings", json.dumps({"disableAllHooks": True}), "--strict-mcp-config"),
            *("--model", model, *flag("--effort", setup.effort)),
            *([] if setup.research else ["--disallowedTools", "WebSearch,WebFetch"]),
            *(f"--add-dir={folder}" for folder in setup.options.get("add_dirs", ())),
            *flag("--resume", session.id),
            *(["--fork-session"] if session.fork else []),
        ]
        env = {
            # A subagent that asks for another model by its alias gets this one.
            **{f"ANTHROPIC_DEFAULT_{alias.upper()}_MODEL": self._model for alias in MODEL_ALIASES},
            "ANTHROPIC_DEFAULT_HAIKU_MODEL": self._helper,
            **dict.fromkeys(("BASH_DEFAULT_TIMEOUT_MS", "BASH_MAX_TIMEOUT_MS"), str(setup.patience * 1000)),
            "API_TIMEOUT_MS": "3600000",  # The gateway holds a call through a rate limit.
            "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        return Launch(argv, prompt, env)

    def read(self, event: Event) -> Iterator[Step]:
        match event:
            case {"type": "system", "subtype": "init"}:
                yield Step("session", event["session_id"])
            case {"type": "system", "subtype": "api_retry"}:
                yield Step("notice", f"Retrying after {event.get('error_status') or event.get('error')}")
            case {"type": "assistant", "message": {"model": "<synthetic>"} as message}:
                yield Step("notice", text_of(message))
            case {"type": "assistant" | "user", "message": {"content": list(blocks)}}:
                for block in blocks:
                    yield from _read_block(block, from_model=event["type"] == "assistant")
            case {"type": "result"}:
                # A failed call to the API has the subtype "success" too.
                failed = bool(event.get("is_error"))
                reason = event.get("result") or event.get("errors") or event.get("subtype")
                yield Step("end", text_of(reason) if failed else "", failed=failed)


def _read_block(block: Event, from_model: bool) -> Iterator[Step]:
    match block:
        case {"type": "text"} if from_model:
            yield Step("text", block["text"])
        case {"type": "thinking"}:
            yield Step("thought", block["thinking"])
        case {"type": "tool_use"}:
            yield tool_step(block["id"], block["name"], block["input"])
        case {"type": "tool_result"}:
            yield Step("result", text_of(block), block["tool_use_id"], bool(block.get("is_error")))
