"""One conversation with a swarm, through its chat plugin."""

from __future__ import annotations

import json
from urllib.parse import urlencode

from coral.api.run import Run
from coral.errors import CoralError
from coral.text import one_line


class Conversation:
    def __init__(self, run: Run, name: str) -> None:
        self._run = run
        self._name = name
        self._listeners = run.plugin("chat", diff=False)["ingressTo"]
        self._seen: set[str] = set()
        self._read_to = run.state.last_seq()

    def say(self, text: str) -> None:
        self._run.act_on_plugin("chat", "send", urlencode({"conversationId": self._name, "text": text}))

    def news(self) -> list[dict[str, str]]:
        """The messages that no call before this returned."""
        body = self._run.read_plugin("chat", "messages").body
        try:
            found = [
                {key: str(each[key]) for key in ("id", "direction", "text")}
                for each in json.loads(body)
                if each["conversationId"] == self._name and str(each["id"]) not in self._seen
            ]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            given = one_line(body[:200].decode(errors="replace"))
            raise CoralError(f"The chat plugin's messages cannot be read: {given}") from error
        self._seen.update(each["id"] for each in found)
        return found

    def is_awaited(self) -> bool:
        """Whether an agent that hears the chat still has mail."""
        return any(agent_id in self._listeners for agent_id in self._run.state.mailbox_sizes())

    def faults(self) -> list[str]:
        """The turns of such agents that have failed since the call before."""
        found = []
        for event in self._run.events(self._read_to, "agent.turn.recorded"):
            self._read_to, turn = event["seq"], event["data"]
            if (
                turn["outcome"] == "failed"
                and turn["agentId"] in self._listeners
                and "forkId" not in event["scope"]
            ):
                found.append(f"A turn of {turn['agentId']} failed: {turn['failure']}")
        return found
