from __future__ import annotations

import json
from collections.abc import Iterator

from coral.harnesses.any_provider import AnyProvider
from coral.harnesses.base import (
    DUMMY_KEY,
    GATEWAY,
    Event,
    Install,
    Launch,
    Session,
    Step,
    flag,
    text_of,
    tool_step,
)

_CLIENTS = {
    "messages": "@ai-sdk/anthropic",
    "responses": "@ai-sdk/openai",
    "chat": "@ai-sdk/openai-compatible",
}
_SWITCHED_OFF = ("MODELS_FETCH", "AUTOUPDATE", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")


class OpenCode(AnyProvider):
    name = "opencode"
    aliases = ("open-code",)
    default_model = "openai/gpt-5"
    install = Install(
        "npm", "opencode-linux-{arch}@1.19.6", "$here/node_modules/opencode-linux-{arch}/bin/opencode"
    )
    executable = "opencode"
    folder = ".opencode"
    skills_folder = ".agents/skills"
    sessions_folder = ".local/share/opencode"
    names_sessions = False
    brief_file = ".config/opencode/AGENTS.md"

    def launch(self, prompt: str, session: Session) -> Launch:
        setup, (model,) = self.setup, self.models
        effort = {"effort" if self.api == "messages" else "reasoningEffort": setup.effort}
        provider = {
            "npm": _CLIENTS[self.api],
            "options": {"baseURL": f"{GATEWAY}/v1", "apiKey": DUMMY_KEY},
            "models": {model: {"options": effort} if setup.effort else {}},
        }
        web = dict.fromkeys(("webfetch", "websearch"), "allow" if setup.research else "deny")
        config = {"provider": {"coral": provider}, "permission": {"*": "allow", **web}}
        env = {
            "OPENCODE_CONFIG_CONTENT": json.dumps(config),
            **{f"OPENCODE_DISABLE_{name}": "1" for name in _SWITCHED_OFF},
            "OPENCODE_EXPERIMENTAL_BASH_DEFAULT_TIMEOUT_MS": str(setup.patience * 1000),
            "npm_config_offline": "true",
        }
        # With no title it would spend a call on making one up.
        argv = [*self.program, "run", "--format", "json", "-m", f"coral/{model}", "--title", "coral"]
        return Launch(
            [*argv, *flag("--session", session.id), *(["--fork"] if session.fork else [])], prompt, env
        )

    def read(self, event: Event) -> Iterator[Step]:
        if session := event.get("sessionID"):
            yield Step("session", session)
        match event:
            case {"type": "text" | "reasoning", "part": {"text": text}}:
                yield Step("text" if event["type"] == "text" else "thought", text)
            case {"type": "tool_use", "part": {"callID": id, "tool": tool, "state": state}}:
                yield tool_step(id, tool, state.get("input"))
                failed = state.get("status") == "error"
                yield Step("result", text_of(state.get("error" if failed else "output")), id, failed)
            case {"type": "step_finish", "part": {"reason": "stop"}}:
                yield Step("end")
            case {"type": "error", "error": error}:
                yield Step("end", text_of(error.get("data")) or text_of(error.get("name")), failed=True)
