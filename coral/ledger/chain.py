"""An event's envelope, and the hash that ties it to the one before."""

from __future__ import annotations

import hashlib
import json
from typing import Any

Envelope = dict[str, Any]


def canonical(value: object) -> str:
    """Compact ASCII JSON with sorted keys."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def with_identity(envelope: Envelope) -> Envelope:
    """The envelope with the `hash` and `id` that its other fields give."""
    content = {key: value for key, value in envelope.items() if key not in ("id", "hash")}
    digest = hashlib.sha256(canonical(content).encode()).hexdigest()
    return {**content, "hash": digest, "id": f"event_{envelope['seq']}_{digest[:12]}"}


def seq_of(event_id: str) -> int:
    return int(event_id.split("_")[1])
