"""Shows the conversation, and hands what the user types to the swarm."""

import json
import threading
from pathlib import Path
from typing import Any

import messages

SHOWN = 200


class View:
    title = "Chat"

    def __init__(self, context: Any) -> None:
        self.plugin = context.id
        self._emit = context.emit
        self._state = Path(context.stateRoot)
        self._lock = threading.Lock()

    def render(self) -> str:
        return Path(__file__).with_name("page.html").read_text()

    def read(self, resource: str, params: dict[str, str], extras: object) -> dict[str, object]:
        if resource != "messages":
            return {"status": 404, "body": "There is no such resource."}
        with self._lock:
            return {
                "contentType": "application/json",
                "body": json.dumps(messages.latest(self._state, SHOWN)),
            }

    def handle(self, action: str, params: dict[str, str]) -> None:
        if action != "send":
            raise LookupError("There is no such action.")
        conversation = params.get("conversationId") or "main"
        text = params.get("text", "").replace("\r\n", "\n").strip()
        with self._lock:
            saved = messages.save(self._state, "in", conversation, text)
            data = {
                "from": messages.USER,
                "conversationId": conversation,
                "content": [{"type": "text", "text": text}],
                "source": {"externalRef": saved.stem},
            }
            try:
                self._emit({"type": "communication.sent", "actor": messages.USER, "data": data})
            except Exception:
                saved.unlink()  # The page must not show as sent what nobody will get.
                raise


def start(context: Any) -> dict[str, View]:
    return {"view": View(context)}
