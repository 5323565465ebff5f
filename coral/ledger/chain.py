"""An event's envelope, and the hash that ties it to the one before."""

from __future__ import annotations

import hashlib
import json
from typing import Any

Envelope = dict[str, Any]

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, check_circular=False)


def canonical(value: object) -> str:
    """Compact ASCII JSON with sorted keys."""
    return _CANONICAL.encode(value)


def with_identity(envelope: Envelope) -> Envelope:
    """The envelope with the `hash` and `id` that its other fields give."""
    content = {key: value for key, value in envelope.items() if key not in ("id", "hash")}
    digest = digest_of(content)
    return {**content, "hash": digest, "id": f"event_{envelope['seq']}_{digest[:12]}"}


def seq_of(event_id: str) -> int:
    return int(event_id.split("_")[1])


def scope_of(envelope: Envelope) -> str:
    """A Fork's id, or nothing."""
    return str(envelope["scope"].get("forkId", ""))


def thread_of(envelope: Envelope) -> str:
    """Of a swarm's message. One from outside begins a thread of its own."""
    return str(envelope.get("correlation", envelope["id"]))


def text_of(message: dict[str, Any]) -> str:
    """Of a message's data. A part that is not text is given as JSON."""
    return "\n".join(
        part["text"] if isinstance(part.get("text"), str) else json.dumps(part) for part in message["content"]
    )


def digest_of(value: object) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()
