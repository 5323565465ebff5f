"""Streams a commit into a sandbox: first the seed, which can go ahead, then what the commit changes."""

from __future__ import annotations

import os
import tempfile
import threading
from typing import IO

from coral.context import RunContext
from coral.engine.sandbox import Sandbox
from coral.sandbox import files
from coral.sandbox.paths import is_within
from coral.sandbox.wire import CHUNK
from coral.store.repository import EMPTY_TREE


class Checkouts:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._seed: IO[bytes] | None = None
        self._lock = threading.Lock()

    def send_seed(self, sandbox: Sandbox) -> None:
        seed = self._seed_file()
        with sandbox.channel.open("checkout", seed=True) as stream:
            for offset in range(0, os.fstat(seed.fileno()).st_size, CHUNK):
                stream.write(os.pread(seed.fileno(), CHUNK, offset))
            stream.receive()

    def send_changes(self, sandbox: Sandbox, commit: str) -> None:
        """Protected paths keep the seed's content, because their changes are never sent."""
        store, protected = self._context.store, self._context.definition.grader.protected
        changes = [
            change
            for change in store.changes(self._context.seed, commit)
            if not any(is_within(change.path, path) or is_within(path, change.path) for path in protected)
        ]
        with sandbox.channel.open("checkout", seed=False) as stream:
            store.send(changes, files.FileSender(stream.write))
            stream.receive()

    def close(self) -> None:
        if self._seed:
            self._seed.close()

    def _seed_file(self) -> IO[bytes]:
        with self._lock:
            if self._seed is None:
                store = self._context.store
                seed = tempfile.TemporaryFile(dir=self._context.folder.scratch)  # noqa: SIM115
                store.send(store.changes(EMPTY_TREE, self._context.seed), files.FileSender(seed.write))
                seed.flush()
                self._seed = seed
            return self._seed
