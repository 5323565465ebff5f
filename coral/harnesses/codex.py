from __future__ import annotations

import json
import signal
from collections.abc import Iterator

from coral.errors import CoralError
from coral.harnesses.base import GATEWAY, Event, Harness, Install, Launch, Login, Session, Step, text_of
from coral.sandbox import paths

# The login lies in memory, so that it is never in the run's folder.
_WITH_LOGIN = (
    'printf %s "$CODEX_AUTH_JSON" > /tmp/auth.json && ln -sf /tmp/auth.json ~/.codex/auth.json && exec "$@"'
)


def _without_refresh_token(text: str) -> str:
    """It works once, so an agent that used it would log the operator and every other agent out."""
    try:
        login = json.loads(text)
        login["tokens"]["refresh_token"] = ""
    except (ValueError, LookupError, TypeError):
        raise CoralError(
            "CODEX_AUTH_JSON must hold the text of ~/.codex/auth.json, from `codex login`."
        ) from None
    return json.dumps({**login, "OPENAI_API_KEY": None})


class Codex(Harness):
    name = "codex"
    aliases = ("openai", "openai-codex")
    default_model = "gpt-5.4"
    options = ("model_reasoning_effort", "fast_mode", "personality", "web_search")
    install = Install("pip", "openai-codex-cli-bin==0.173.0", "$here/codex_cli_bin/bin/codex")
    login = Login("CODEX_AUTH_JSON", ["chatgpt.com"], optional=True, prepare=_without_refresh_token)
    executable = "codex"
    folder = ".codex"
    skills_folder = ".agents/skills"
    sessions_folder = ".codex/sessions"
    parent_session = r'"history_base":\s*\{\s*"thread_id":\s*"([\w-]{20,})"'
    brief_file = ".codex/AGENTS.md"
    advice = (
        "If `coral eval` is still running when your shell returns, poll it with a long wait, or end your "
        "turn: the result then comes with your next message. Commands die when a turn ends, so start long "
        "jobs with `setsid nohup`."
    )
    most_overdue_calls = 10
    stop_signal = signal.SIGINT

    @property
    def provider(self) -> str | None:
        return None if self.setup.own_login else "openai"

    def launch(self, prompt: str, session: Session) -> Launch:
        argv = [
            *(["sh", "-c", _WITH_LOGIN, "login"] if self.setup.own_login else []),
            *(*self.program, "exec", "-C", paths.WORKSPACE),
            *(["fork" if session.fork else "resume", session.id] if session.id else []),
            *("--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"),
            *("-m", self.setup.model, "-"),
        ]
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in self._config().items() if value != ""]
        return Launch(argv, prompt, files={".codex/config.toml": "".join(lines)})

    def _config(self) -> dict[str, object]:
        setup, options = self.setup, self.setup.options
        # A provider of our own, since the built-in one ignores OPENAI_BASE_URL and tries WebSockets first.
        provider = {
            "name": "coral",
            "base_url": f"{GATEWAY}/v1",
            "wire_api": "responses",
            "env_key": "OPENAI_API_KEY",
            "stream_idle_timeout_ms": 3_600_000,
        }
        through_gateway = {f"model_providers.coral.{key}": value for key, value in provider.items()}
        return {
            **({} if setup.own_login else {"model_provider": "coral", **through_gateway}),
            "model_reasoning_effort": setup.effort or options.get("model_reasoning_effort", ""),
            "personality": options.get("personality", ""),
            "service_tier": "fast" if options.get("fast_mode") else "",
            "web_search": options.get("web_search", "live") if setup.research else "disabled",
            "allow_login_shell": False,  # Debian's profile would reset PATH.
            "background_terminal_max_timeout": setup.patience * 1000,
            "shell_environment_policy.ignore_default_excludes": True,
            "analytics.enabled": False,
            **{f"features.{name}": False for name in ("plugins", "apps", "unbounded_connection_retries")},
        }

    def read(self, event: Event) -> Iterator[Step]:
        match event:
            case {"type": "thread.started"}:
                yield Step("session", event["thread_id"])
            case {"type": "item.started", "item": {"type": "command_execution"} as item}:
                yield Step("tool", f"$ {item['command']}", item["id"])
            case {"type": "item.completed", "item": item}:
                yield from _read_item(item)
            case {"type": "error"}:  # It may be no more than a warning.
                yield Step("notice", text_of(event))
            case {"type": "turn.completed"}:
                yield Step("end")
            case {"type": "turn.failed"}:
                yield Step("end", text_of(event["error"]), failed=True)


def _read_item(item: Event) -> Iterator[Step]:
    match item["type"]:
        case "agent_message":
            yield Step("text", item["text"])
        case "reasoning":
            yield Step("thought", item["text"])
        case "error":
            yield Step("notice", text_of(item))
        case "command_execution":
            yield Step(
                "result", text_of(item.get("aggregated_output")), item["id"], item.get("exit_code") != 0
            )
        case kind:
            details = {key: value for key, value in item.items() if key not in ("id", "type", "status")}
            yield Step("tool", f"{kind} {json.dumps(details, ensure_ascii=False)}", item["id"])
            yield Step("result", "", item["id"], item.get("status") == "failed")
