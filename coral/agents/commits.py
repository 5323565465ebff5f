"""Takes in a commit that an agent's sandbox sends."""

from __future__ import annotations

import tempfile

from coral.context import RunContext
from coral.sandbox.channel import Stream
from coral.sandbox.wire import BYTES, Malformed
from coral.store import packs


def receive_commit(context: RunContext, agent_id: str, stream: Stream, commit: str, seed: str) -> list[str]:
    """It is checked against its scope's store alone, so it cannot name another scope's objects."""
    store = context.scopes.store(scope := context.scopes.name(agent_id))
    also = context.store if scope else None
    limit, scratch = context.settings.max_commit_size, context.folder.scratch
    with tempfile.TemporaryFile(dir=scratch) as pack:
        while True:
            tag, data = stream.receive_packet()
            if tag != BYTES:
                raise Malformed("a pack was expected")
            if not data:
                return store.admit(pack, commit, base=seed, limit=limit, quarantine=scratch, also=also)
            if pack.tell() + len(data) > limit:
                raise packs.too_large(limit)
            pack.write(data)
