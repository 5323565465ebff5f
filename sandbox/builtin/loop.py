"""Asks the model, runs the tools that it calls, and repeats until it calls none."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable
from http.client import HTTPException

from coral.errors import Refused
from coral.sandbox.builtin import compaction, tools
from coral.sandbox.builtin.adapters import Adapter, Data, adapter_for
from coral.sandbox.builtin.approval import require_approval
from coral.sandbox.builtin.conversation import Conversation, estimate
from coral.sandbox.builtin.halting import Halt
from coral.sandbox.builtin.options import Options
from coral.sandbox.builtin.tools.base import Workplace
from coral.sandbox.builtin.transport import ModelError

_ATTEMPTS = 6
_CUT = re.compile(r"(\n\[[\d,]+ \w+ left out\]\n)")
_FULL = 0.8
_OVERFLOW = re.compile(r"context[_ ](length|size|window)|prompt is too long", re.IGNORECASE)


class Unfinished(Exception):
    pass


class Loop:
    def __init__(
        self,
        options: Options,
        conversation: Conversation,
        halt: Halt,
        on_event: Callable[[Data], object],
        adapter: Adapter | None = None,
    ) -> None:
        self._options = options
        self._conversation = conversation
        self._halt = halt
        self._window = options.context_tokens
        self._on_event = on_event
        replies = sum(message["role"] == "assistant" for message in conversation.messages)
        self._adapter = adapter or adapter_for(options, replies)
        self._place = Workplace(options, halt, self._delegate)
        self._instructions = f"{options.instructions}\n\n{options.extra_instructions}".strip()
        self._tools = [tool.schema for tool in tools.offered(options).values()]
        self._secrets = [value for name in options.secrets if (value := os.environ.get(name))]

    def run(self, task: str) -> str:
        """Returns the answer. Raises Halted, Unfinished or ModelError."""
        for call in self._conversation.unanswered_calls():
            self._conversation.add(_result(call, "It was interrupted, and may have partly run.", failed=True))
        self._conversation.add({"role": "user", "content": self._mask(task)})
        for _ in range(self._options.max_steps):
            self._conversation.add(reply := self._next_reply())
            self._on_event(reply)
            if not reply["tool_calls"]:
                if reply.get("is_cut"):
                    raise Unfinished("Its answer was cut off, at reply_tokens or the end of its window.")
                return str(reply["content"])
            for call in reply["tool_calls"]:
                self._conversation.add(result := self._execute(call))
                self._on_event(result)
        raise Unfinished(f"It stopped after {self._options.max_steps} steps.")

    def call_tool(self, call: Data) -> None:
        """For a caller other than the model, so it leaves the conversation alone."""
        self._on_event(reply := self._tidied({"tool_calls": [call]}))
        self._on_event(self._execute(reply["tool_calls"][0]))

    def _execute(self, call: Data) -> Data:
        self._halt.check()
        text, failed = tools.call(self._place, call, lambda: require_approval(call, self._halt))
        return _result(call, self._mask(text), failed)

    def _next_reply(self) -> Data:
        options, conversation = self._options, self._conversation
        used = conversation.tokens([self._instructions, self._tools])
        is_full = used > _FULL * (self._window - min(options.reply_tokens, self._window // 2))
        # If it is the instructions and tools that fill the window, a summary gains nothing.
        if (
            is_full
            and len(conversation.messages) > 1
            and estimate(conversation.messages) > self._window // 10
        ):
            self._compact(self._window)
        try:
            return self._ask(self._instructions, conversation.messages, self._tools)
        except ModelError as error:
            if not _OVERFLOW.search(str(error)):
                raise
        self._window = min(used, self._window)  # It is smaller than we were told.
        self._compact(self._window // 2)
        return self._ask(self._instructions, conversation.messages, self._tools)

    def _compact(self, context_tokens: int) -> None:
        def summarize(record: str) -> str:
            return str(
                self._ask(compaction.INSTRUCTIONS, [{"role": "user", "content": record}], [])["content"]
            )

        self._conversation.replace(compaction.compact(self._conversation.messages, context_tokens, summarize))
        self._on_event({"role": "notice", "content": "The conversation was compacted."})

    def _ask(self, instructions: str, messages: list[Data], offered: list[Data]) -> Data:
        options = self._options
        asked: Data = {
            "model": options.model,
            "instructions": instructions,
            "messages": messages,
            "tools": offered,
        }
        asked["options"] = {"effort": options.effort, "reply_tokens": options.reply_tokens}
        for attempt in range(1, _ATTEMPTS + 1):
            self._halt.check()
            try:
                return self._tidied(self._adapter(asked, self._halt))
            except ModelError as error:
                fault = error
            except (OSError, HTTPException) as error:
                fault = ModelError(f"The model's connection failed: {error}")
            except (ValueError, LookupError, TypeError, AttributeError, Refused) as error:
                raise ModelError(f"The model gave no answer that can be read: {error!r}") from error
            if attempt == _ATTEMPTS or not fault.may_pass or _OVERFLOW.search(str(fault)):
                break
            self._on_event({"role": "notice", "content": f"Trying again after: {fault}"})
            self._halt.check(wait=2**attempt / 4 if fault.wait is None else fault.wait)
        raise fault

    def _tidied(self, reply: Data) -> Data:
        calls = [tools.parse(call) for call in reply.get("tool_calls") or ()]
        if len({call["id"] for call in calls}) < len(calls):
            calls = [{**call, "id": f"{call['id']}_{number}"} for number, call in enumerate(calls)]
        more = {key: reply[key] for key in ("tokens", "thinking", "is_cut") if reply.get(key)}
        return {"role": "assistant", "content": str(reply.get("content") or ""), "tool_calls": calls, **more}

    def _mask(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]").replace(json.dumps(secret)[1:-1], "[secret]")
            parts = _CUT.split(text)  # One that lay across a cut is there in pieces.
            sizes = range(len(secret) - 1, 3, -1) if parts[1:] else ()
            for at, size in itertools.product(range(1, len(parts), 2), sizes):
                parts[at - 1] = parts[at - 1].removesuffix(secret[:size])
                parts[at + 1] = parts[at + 1].removeprefix(secret[-size:])
            text = "".join(parts)
        return text

    def _delegate(self, task: str) -> str:
        options = self._options
        names = [
            name
            for name, tool in tools.offered(options).items()
            if name != "subagents" and (tool.only_reads or options.subagent_allow_writes)
        ]
        own = options._replace(allowed_tools=names)
        try:
            return Loop(own, Conversation(), self._halt, lambda _: None, self._adapter).run(task)
        except (ModelError, Unfinished) as error:
            return f"It did not finish. {error}"


def _result(call: Data, text: str, failed: bool) -> Data:
    return {
        "role": "tool",
        "tool_call_id": call["id"],
        "name": call["name"],
        "content": text,
        "is_error": failed,
    }
