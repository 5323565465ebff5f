"""Shows the conversation, and hands what the user types to the swarm."""

import contextlib
import json
import threading
from pathlib import Path
from typing import Any

import messages

SHOWN, SHOWN_BYTES = 200, 2 * 1024**2


class View:
    title = "Chat"

    def __init__(self, context: Any) -> None:
        self.plugin = context.id
        self._emit = context.emit
        self._state = Path(context.stateRoot)
        self._lock = threading.Lock()
        # A crash may have come between saving and emitting it. If not, the host drops the repeat.
        if last := max(self._state.glob("inbox/*.json"), default=None):
            with contextlib.suppress(Exception):
                self._announce(last)

    def render(self) -> str:
        return Path(__file__).with_name("page.html").read_text()

    def read(self, resource: str, params: dict[str, str], extras: object) -> dict[str, object]:
        if resource != "messages":
            return {"status": 404, "body": "There is no such resource."}
        with self._lock:
            shown = messages.latest(self._state, SHOWN, SHOWN_BYTES)
        return {"contentType": "application/json", "body": json.dumps(shown)}

    def handle(self, action: str, params: dict[str, str]) -> None:
        if action != "send":
            raise LookupError("There is no such action.")
        text = params.get("text", "").replace("\r\n", "\n").strip()
        with self._lock:
            saved = messages.save(self._state, "in", params.get("conversationId") or "main", text)
            try:
                self._announce(saved)
            except Exception:
                saved.unlink()  # The page must not show as sent what nobody will get.
                raise

    def _announce(self, saved: Path) -> None:
        message = json.loads(saved.read_text())
        data = {
            "from": messages.USER,
            "conversationId": message["conversationId"],
            "content": [{"type": "text", "text": message["text"]}],
            "source": {"externalRef": message["id"]},
        }
        self._emit({"type": "communication.sent", "actor": messages.USER, "data": data})


def start(context: Any) -> dict[str, View]:
    return {"view": View(context)}
