"""A harness's messages, kept as JSON lines so that a later process can resume or fork them."""

from __future__ import annotations

import json
import os
from typing import Any

Message = dict[str, Any]
BYTES_A_TOKEN = 3


class Conversation:
    def __init__(self, path: str | None = None, source: str | None = None) -> None:
        """With no path it is not kept. It starts as a copy of the file `source`."""
        self.messages: list[Message] = []
        self._path = path
        if source:
            with open(source) as file:
                # A kill can leave the last line unfinished.
                self.messages = [json.loads(line) for line in file if line.endswith("\n")]
        self.replace(self.messages)

    def add(self, message: Message) -> None:
        self.messages.append(message)
        if self._path:
            with open(self._path, "a") as file:
                file.write(json.dumps(message) + "\n")

    def replace(self, messages: list[Message]) -> None:
        self.messages = messages
        if self._path:
            with open(self._path + ".new", "w") as file:
                file.writelines(json.dumps(message) + "\n" for message in messages)
            os.replace(self._path + ".new", self._path)

    def unanswered_calls(self) -> list[Message]:
        answered = set()
        for message in reversed(self.messages):
            if message["role"] != "tool":
                return [call for call in message.get("tool_calls", ()) if call["id"] not in answered]
            answered.add(message["tool_call_id"])
        return []

    def tokens(self, fixed: object) -> int:
        """The model's own latest count, and an estimate of the rest. `fixed` is sent with every call."""
        since = 0
        for message in reversed(self.messages):
            if message.get("tokens"):
                return int(message["tokens"]) + since
            since += estimate(message)
        return since + estimate(fixed)


def estimate(value: object) -> int:
    return len(json.dumps(value)) // BYTES_A_TOKEN
