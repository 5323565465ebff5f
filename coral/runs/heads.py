"""A run's signed head. A chain alone does not show that it was cut short, or written anew."""

from __future__ import annotations

from typing import Any

from coral import signing
from coral.durable import write_whole
from coral.ledger.state import State
from coral.runs.folder import RunFolder
from coral.sharing.reading import opened_within

FORMAT = "coral-head/1"
_MAX_BYTES = 64 * 1024


def sign_head(folder: RunFolder, run_id: str, events: int, head: str) -> None:
    write_whole(
        folder.signed_head, signing.sign({"format": FORMAT, "run": run_id, "events": events, "head": head})
    )


def signed_head(folder: RunFolder) -> dict[str, Any] | None:
    """That of an unpacked archive is its manifest."""
    name = (folder.manifest if folder.manifest.exists() else folder.signed_head).name
    for file in opened_within(folder.path, name):
        return signing.read_signed(file.read(_MAX_BYTES))
    return None


def head_fault(signed: dict[str, Any] | None, state: State) -> str | None:
    """Read `signed` first: the ledger of a live run is then never behind it."""
    if not signed or type(seq := signed.get("events")) is not int:
        return "the signed head: it is missing, or its signature is not valid"
    if seq > (last := state.last_seq()):
        return f"event {last + 1}: the ledger ends before it, though {seq:,} events were signed"
    if not (event := state.event(max(seq, 0))) or event["hash"] != signed.get("head"):
        return f"event {seq}: it is not the one that was signed, so it or an earlier one was rewritten"
    if "withheld" in event:  # An outline can claim any hash.
        return f"event {seq}: it was signed, but its words are withheld, so its hash cannot be checked"
    return None
