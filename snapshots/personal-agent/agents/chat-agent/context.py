"""Builds each turn's prompt from this workspace. Commit a change here, and the next turn has it."""

import json
import os
from pathlib import Path

PROFILE = "memory/user.md"


def compose(context):
    peer = Path(os.environ["CORAL_PUBLIC"], "heads/memory-builder", PROFILE)
    own = [path.read_text(errors="replace") for path in sorted(Path("memory").glob("*.md"))]
    shared = (
        [peer.read_text(errors="replace")] if context.agentId != "memory-builder" and peer.is_file() else []
    )
    standing = [context.read("AGENTS.md"), *own, *shared, *(each["instructions"] for each in context.plugins)]
    # As JSON, so that text from outside cannot pass itself off as another message.
    news = [
        json.dumps({"eventId": event["id"], "at": event["recordedAt"], **event["data"]}, ensure_ascii=False)
        for event in context.inputEvents
    ]
    return [
        *({"role": "system", "content": text} for text in standing),
        *({"role": "user", "content": text} for text in news),
    ]
