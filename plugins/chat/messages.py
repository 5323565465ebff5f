"""The conversation, as one file a message. Names sort by time."""

import json
import os
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

FOLDERS = {"in": "inbox", "out": "outbox"}
USER = "external/user/local"
MAX_CHARACTERS = 40_000


def save(state: Path, direction: str, conversation: str, text: str, **more: str | None) -> Path:
    if not text.strip():
        raise ValueError("The message is blank.")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"A message may have {MAX_CHARACTERS:,} characters.")
    id, at = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}", datetime.now(UTC).isoformat()
    message = {"id": id, "direction": direction, "conversationId": conversation, "text": text, "at": at}
    path = state / FOLDERS[direction] / f"{id}.json"
    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".draft").open("w") as draft:
        json.dump(message | more, draft)
        draft.flush()
        os.fsync(draft.fileno())
    return path.with_suffix(".draft").replace(path)


def latest(state: Path, count: int, size: int) -> list[dict[str, str]]:
    """Oldest first, within `size` bytes."""
    named = sorted(
        (name, folder)
        for folder in FOLDERS.values()
        if (state / folder).is_dir()
        for name in os.listdir(state / folder)
        if name.endswith(".json")
    )
    texts = ((state / folder / name).read_text() for name, folder in reversed(named[-count:]))
    return [json.loads(text) for text in texts if (size := size - len(text)) >= 0][::-1]
