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

_APIS = {"messages": "anthropic-messages", "responses": "openai-responses", "chat": "openai-completions"}


class Pi(AnyProvider):
    name = "pi"
    aliases = ("pi-agent",)
    default_model = "zai/glm-5.1"
    install = Install(
        "npm", "@earendil-works/pi-coding-agent@1.11.0", "$here/node/bin/node $here/node_modules/.bin/pi"
    )
    executable = "pi"
    folder = ".pi"
    skills_folder = ".agents/skills"
    sessions_folder = ".pi/agent/sessions"
    brief_file = ".pi/agent/AGENTS.md"
    _failure = ""

    def launch(self, prompt: str, session: Session) -> Launch:
        (model,), effort = self.models, self.setup.effort
        self._failure = ""
        provider = {
            "baseUrl": GATEWAY if self.api == "messages" else f"{GATEWAY}/v1",
            "api": _APIS[self.api],
            "apiKey": DUMMY_KEY,
            "models": [{"id": model, **({"reasoning": True} if effort else {})}],
        }
        argv = [
            *self.program,
            "-p",
            "--mode",
            "json",
            "--model",
            f"coral/{model}",
            *flag("--thinking", effort),
        ]
        argv += flag("--fork" if session.fork else "--session", session.id)
        files = {".pi/agent/models.json": json.dumps({"providers": {"coral": provider}})}
        return Launch(argv, prompt, {"PI_OFFLINE": "1"}, files)

    def read(self, event: Event) -> Iterator[Step]:
        match event:
            case {"type": "session"}:
                yield Step("session", event["id"])
            case {"type": "message_end", "message": {"role": "assistant"} as message}:
                # It exits 0 either way, and may still retry, so only its last message tells.
                reason = message.get("stopReason")
                self._failure = text_of(message.get("errorMessage") or reason) * (
                    reason in ("error", "aborted")
                )
                if self._failure:
                    yield Step("notice", self._failure)
                for block in message["content"]:
                    if block["type"] in ("text", "thinking"):
                        yield Step("text" if block["type"] == "text" else "thought", block[block["type"]])
            case {"type": "tool_execution_start"}:
                yield tool_step(event["toolCallId"], event["toolName"], event.get("args"))
            case {"type": "tool_execution_end"}:
                yield Step(
                    "result", text_of(event.get("result")), event["toolCallId"], bool(event.get("isError"))
                )
            case {"type": "agent_settled"}:
                yield Step("end", self._failure, failed=bool(self._failure))
