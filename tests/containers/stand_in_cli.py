"""Stands in for a CLI that cannot be installed everywhere, with the events that its maker documents.

It notes how it was called, and then does what ~/plan says: `work`, `fail`, `linger` or `vanish`.
"""

import json
import os
import pathlib
import subprocess
import sys
import time

kind, *arguments = sys.argv[1:]
home = pathlib.Path.home()
with open(home / "calls", "a") as calls:
    print(json.dumps({"argv": arguments, "input": sys.stdin.read(), "env": dict(os.environ)}), file=calls)
while not (home / "plan").exists():
    time.sleep(0.02)
plan = (home / "plan").read_text()
(home / "plan").unlink()
command = "date +%N > value.txt; coral eval -m streamed"
output = subprocess.getoutput(command)
failed, session = plan == "fail", "forked" if "--fork" in arguments else "first"


def pi():
    yield {"type": "session", "id": session}
    yield {
        "type": "tool_execution_start",
        "toolCallId": "c",
        "toolName": "bash",
        "args": {"command": command},
    }
    yield {"type": "tool_execution_end", "toolCallId": "c", "result": {"content": [{"text": output}]}}
    how = {"stopReason": "error", "errorMessage": "BROKE"} if failed else {"stopReason": "stop"}
    said = {"role": "assistant", "content": [{"type": "text", "text": "SAID"}], **how}
    yield from ({"type": "message_end", "message": said}, {"type": "agent_end"}, {"type": "agent_settled"})


def opencode():
    state = {"status": "completed", "input": {"command": command}, "output": output}
    parts = [("tool_use", {"callID": "c", "tool": "bash", "state": state}), ("text", {"text": "SAID"})]
    parts += [("step_finish", {"reason": "tool-calls" if failed else "stop"})]
    yield from ({"type": name, "sessionID": session, "part": part} for name, part in parts)
    if failed:
        yield {
            "type": "error",
            "sessionID": session,
            "error": {"name": "APIError", "data": {"message": "BROKE"}},
        }


def cursor():
    yield {"type": "system", "subtype": "init", "session_id": session}
    for subtype, more in (("started", {}), ("completed", {"result": {"success": {"stdout": output}}})):
        call = {"shellToolCall": {"args": {"command": command}, **more}}
        yield {"type": "tool_call", "subtype": subtype, "call_id": "c", "tool_call": call}
    yield {"type": "assistant", "message": {"content": [{"type": "text", "text": "SAID"}]}}
    yield {"type": "result", "is_error": failed, "result": "BROKE" if failed else "SAID"}


def kiro():
    yield {"type": "runStarted", "data": {"payloadSchema": "acp"}}
    result = {"status": "completed", "content": [{"type": "content", "content": {"text": output}}]}
    for update in (
        {"sessionUpdate": "tool_call", "toolCallId": "c", "title": "Shell", "rawInput": {"command": command}},
        {"sessionUpdate": "tool_call_update", "toolCallId": "c", **result},
        *({"sessionUpdate": "agent_message_chunk", "content": {"text": text}} for text in ("SA", "ID")),
    ):
        yield {"type": "sessionUpdate", "data": {"sessionId": session, "update": update}}
    yield {"type": "runFinished", "data": {"sessionId": session, "status": "BROKE" if failed else "success"}}


print('a warning\n[1]\n{"type": "tool_execution_start"}\n{"type": "assistant", "message": 7, "data": 7}')
for event in list(globals()[kind]())[: -1 if plan == "vanish" else None]:
    print(json.dumps(event), flush=True)
time.sleep(99 if plan == "linger" else 0)
