"""An event's outline: the event less its words, which an archive holds in its place.

Such an event has a random `salt`, so that its hash gives nothing away. That hash cannot be checked from the
outline, so the next event names the outline's own digest, in `previousOutline`.
"""

from __future__ import annotations

from typing import Any, Literal

from coral.ledger.chain import Envelope, digest_of

Kind = Literal["chat", "private"]
MARK = "[withheld]"
_OF_GRADER = {"diagnostics": MARK, "hidden": None}
_BLANKS: dict[str, tuple[Kind, dict[str, Any]]] = {
    "communication.sent": ("chat", {"content": [{"type": "text", "text": MARK}]}),
    "tool.requested": ("chat", {"arguments": {}}),
    "harness.answered": ("chat", {"answer": MARK, "error": MARK}),
    **dict.fromkeys(
        ("attempt.graded", "attempt.regraded", "seed.graded", "swarm.fork.graded"), ("private", _OF_GRADER)
    ),
    "holdout.graded": ("private", {**_OF_GRADER, "feedback": MARK, "metadata": {}}),
}


def has_words(event_type: str, data: dict[str, Any]) -> bool:
    kind, blanks = _BLANKS.get(event_type, ("", {}))
    return kind == "chat" or any(data.get("result", data)[key] for key in blanks)


def kind_of(envelope: Envelope) -> Kind | None:
    return _BLANKS[envelope["type"]][0] if "salt" in envelope else None


def outline(envelope: Envelope) -> Envelope:
    """An outline's outline is itself."""
    data, blanks = envelope["data"], _BLANKS[envelope["type"]][1]
    if "content" in blanks:  # Its sender chose its other keys.
        data = {"from": data["from"], "to": data["to"], **blanks}
    elif "result" in data:
        data = {**data, "result": _blanked(data["result"], blanks)}
    else:
        data = _blanked(data, blanks)
    kept = {key: value for key, value in envelope.items() if key not in ("salt", "evidence")}
    return {**kept, "data": data, "withheld": True}


def link_to(previous: Envelope) -> str | None:
    """The `previousOutline` of the event after this one."""
    return digest_of(outline(previous)) if "salt" in previous or "withheld" in previous else None


def _blanked(data: dict[str, Any], blanks: dict[str, Any]) -> dict[str, Any]:
    return {**data, **{key: blank for key, blank in blanks.items() if data[key]}}
