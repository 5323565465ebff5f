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

_PACKAGE = "https://desktop-release.q.us-east-1.amazonaws.com/2.32.0/kirocli-{machine}-linux.tar.gz"


class Kiro(Harness):
    name = "kiro"
    aliases = ("kiro-cli",)
    default_model = "auto"
    install = Install("url", _PACKAGE, "$here/bin/kiro-cli")
    login = Login("KIRO_API_KEY", ["*.kiro.dev"])
    executable = "kiro-cli"
    folder = ".kiro"
    skills_folder = ".kiro/skills"
    brief_file = ".kiro/steering/coral.md"
    can_fork = False

    def launch(self, prompt: str, session: Session) -> Launch:
        argv = [
            *self.program,
            "chat",
            "--no-interactive",
            "--trust-all-tools",
            "--output-format",
            "stream-json",
        ]
        argv += ["--v2", "--model", self.setup.model, *flag("--effort", self.setup.effort)]
        return Launch([*argv, *flag("--resume-id", session.id)], prompt)

    def read(self, event: Event) -> Iterator[Step]:
        data = event.get("data", {})
        if session := data.get("sessionId"):
            yield Step("session", session)
        match event["type"], data.get("update"):
            case "sessionUpdate", {"sessionUpdate": "agent_message_chunk", "content": content}:
                yield Step("text", text_of(content), partial=True)
            case "sessionUpdate", {"sessionUpdate": "tool_call", "toolCallId": id} as update:
                yield tool_step(id, update.get("title", "tool"), update.get("rawInput"))
            case "sessionUpdate", {"status": "completed" | "failed" as status, "toolCallId": id} as update:
                output = text_of(update.get("content")) or json.dumps(update.get("rawOutput", ""))
                yield Step("result", output, id, status == "failed")
            case "runFinished", _:
                failed = data.get("status") != "success"
                yield Step("end", f"its status is {data.get('status')}" if failed else "", failed=failed)
            case "runError", _:
                yield Step("end", text_of(data) or json.dumps(data), failed=True)
