"""Makes a turn's prompt. The agent's own composer does that, in the agent's sandbox."""

from __future__ import annotations

import contextlib
import json
import threading
import uuid
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from coral.agents.turn import start_early
from coral.context import RunContext
from coral.engine.sandbox import Sandbox
from coral.errors import Refused
from coral.ledger.chain import text_of
from coral.ledger.state import AgentRow
from coral.sandbox import paths
from coral.sandbox.channel import start_thread
from coral.sandbox.spawning import RemoteProcess
from coral.sandbox.wire import CHUNK, STDOUT
from coral.text import format_size, one_line, problem_text

SECONDS = 10
MAX_OUTPUT = 8 * 1024**2


class Message(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)
    role: Literal["system", "user", "assistant"]
    content: str


class _Answer(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)
    messages: list[Message]


class _Broken(Exception):
    pass


class _Answered(Exception):
    pass


@dataclass(frozen=True)
class Composition:
    messages: list[Message]
    commit: str | None
    """The one whose composer made it. None for coral's own."""
    fault: str | None = None
    """What is wrong with the composer at the agent's head."""


def compose(
    context: RunContext, sandbox: Sandbox, agent: AgentRow, file: object, facts: dict[str, Any]
) -> Composition:
    """`file` is the composer that the sandbox found in the worktree."""
    try:
        return Composition(_run(sandbox, file, paths.WORKSPACE, facts), agent.head)
    except _Broken as broken:
        fault = one_line(str(broken), 500).encode(errors="replace").decode()
    if agent.composer not in (None, agent.head):
        with contextlib.suppress(_Broken, Refused):
            recalled = sandbox.channel.ask("recall", commit=agent.composer)
            messages = _run(sandbox, recalled.get("composer"), str(recalled.get("folder")), facts)
            return Composition(messages, agent.composer, fault)
    instructions = (context.store.read(agent.head, "AGENTS.md") or b"").decode("utf-8-sig", "replace")
    messages = [Message(role="system", content=instructions)] * bool(instructions)
    messages += [Message(role="system", content=plugin["instructions"]) for plugin in facts["plugins"]]
    messages += [Message(role="user", content=_plain(event)) for event in facts["inputEvents"]]
    # An agent that never had a composer is content with this one.
    return Composition(messages, None, fault if file or agent.composer else None)


def stand_by(sandbox: Sandbox, file: object) -> None:
    """Starts the next composer's interpreter, which takes longer than composing does."""
    if argv := paths.COMPOSERS.get(str(file)):
        start_early(sandbox, argv)


def _plain(event: dict[str, Any]) -> str:
    data = event["data"]
    extras = {key: value for key, value in data.items() if key not in ("from", "to", "content", "source")}
    return (
        f"From {data['from']} ({event['id']}{f', {json.dumps(extras)}' if extras else ''}):\n{text_of(data)}"
    )


def _run(sandbox: Sandbox, file: object, folder: str, facts: dict[str, Any]) -> list[Message]:
    if not (argv := paths.COMPOSERS.get(str(file))):
        raise _Broken(f"there is no {' or '.join(paths.COMPOSERS)}")
    try:
        process = RemoteProcess(sandbox.channel, argv, paths.WORKSPACE)
    except ConnectionError:
        raise
    except OSError as error:
        cause = (
            "Node.js is added to the sandbox at the next start" if file == "context.ts" else error.strerror
        )
        raise _Broken(f"{file} cannot be run: {cause}") from error
    mark = uuid.uuid4().hex
    job, output = json.dumps({"folder": folder, "mark": mark, "facts": facts}).encode(), bytearray()

    def keep(tag: int, data: bytes) -> None:
        output.extend(data if tag == STDOUT else b"")
        if len(output) > MAX_OUTPUT:
            raise _Broken(f"{file} gave more than {format_size(MAX_OUTPUT)}")
        if data.endswith(b"}\n") and mark.encode() in output:
            raise _Answered  # An interpreter is slow to exit, and closing its stream kills it.

    timer = threading.Timer(SECONDS, process.stream.close)
    timer.start()
    try:
        process.feed([job]) if len(job) < CHUNK else start_thread(process.feed, [job])
        code = process.wait(keep)
    except _Answered:
        code = 0
    except ConnectionError:
        if sandbox.stopped or sandbox.wait(0.1):
            raise
        raise _Broken(f"{file} took more than {SECONDS} s") from None
    finally:
        timer.cancel()
    return _messages(str(file), bytes(output).partition(mark.encode())[2].partition(b"\n")[0], code)


def _messages(file: str, line: bytes, code: int) -> list[Message]:
    try:
        answer = json.loads(line)
        if "fault" in answer:
            raise _Broken(f"{file} raised {answer['fault']}")
        return _Answer.model_validate(answer).messages
    except ValidationError as error:
        wanted = "a list of {role: system|user|assistant, content: text}"
        raise _Broken(f"{file} should return {wanted}; {problem_text(error).removesuffix('.')}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise _Broken(f"{file} ended with exit code {code} and no result") from error
