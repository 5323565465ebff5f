from __future__ import annotations

import json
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

_PACKAGE = "https://downloads.cursor.com/lab/2026.11.22-e9042b2/linux/{arch}/agent-cli-package.tar.gz"


class CursorAgent(Harness):
    name = "cursor_agent"
    aliases = ("cursor", "cursor-agent")
    default_model = "auto"
    options = ("mode", "stream_partial_output")
    install = Install("url", _PACKAGE, "$here/cursor-agent")
    login = Login("CURSOR_API_KEY", ["*.cursor.sh"])
    executable = "cursor-agent"
    folder = ".cursor"
    skills_folder = ".cursor/skills"
    max_prompt = 30_000  # It is an argument, which holds 128 KiB.
    can_fork = has_effort = False

    def launch(self, prompt: str, session: Session) -> Launch:
        options = self.setup.options
        argv = [
            *self.program,
            *("-p", "--output-format", "stream-json", "--force", "--trust", "--sandbox", "disabled"),
            *(
                "--model",
                self.setup.model,
                *flag("--mode", options.get("mode")),
                *flag("--resume", session.id),
            ),
            *(["--stream-partial-output"] if options.get("stream_partial_output") else []),
        ]
        return Launch([*argv, "--", prompt])

    def read(self, event: Event) -> Iterator[Step]:
        match event:
            case {"type": "system", "subtype": "init"}:
                yield Step("session", event["session_id"])
            case {"type": "assistant"}:
                # Streamed text is sent again whole, before each tool call and at the end.
                streamed = bool(self.setup.options.get("stream_partial_output"))
                if not streamed or ("timestamp_ms" in event and "model_call_id" not in event):
                    yield Step("text", text_of(event["message"]), partial=streamed)
            case {"type": "tool_call", "subtype": subtype, "call_id": id, "tool_call": calls}:
                name, call = next((name, call) for name, call in calls.items() if isinstance(call, dict))
                if subtype == "started":
                    yield tool_step(id, name.removesuffix("ToolCall"), call.get("args"))
                else:
                    result = call.get("result", {})
                    output = result.get("success", {}).get("stdout") or json.dumps(result, ensure_ascii=False)
                    yield Step("result", output, id, "success" not in result)
            case {"type": "result"}:
                failed = bool(event.get("is_error"))
                yield Step("end", text_of(event.get("result")) if failed else "", failed=failed)
