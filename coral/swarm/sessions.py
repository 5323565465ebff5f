"""Carries a harness's session from an agent's home in one scope to its home in another."""

from __future__ import annotations

import itertools
import os
import re
import stat
from pathlib import Path

from coral.engine.sandbox import Sandbox
from coral.harnesses.base import Harness
from coral.sandbox import files
from coral.sharing.reading import opened_within

MAX_BYTES = 1024**3
_MAX_FILES = 100_000
_MAX_HEADER = 1024**2


def carry_session(harness: Harness, session: str, home: Path, sandbox: Sandbox) -> None:
    """If its files cannot be read, the harness fails to open it, and a new one starts."""
    if not harness.sessions_folder:
        return
    found = itertools.islice(files.walk(f"{home}/{harness.sessions_folder}"), _MAX_FILES)
    unsent = {os.path.relpath(path, home) for path, status in found if stat.S_ISREG(status.st_mode)}
    wanted, room = [session if harness.names_sessions else ""], MAX_BYTES
    with sandbox.channel.open("furnish") as stream:
        sender = files.FileSender(stream.write)
        for each in itertools.islice(wanted, _MAX_FILES):
            for path in [path for path in unsent if each in path]:
                unsent.remove(path)
                for file in opened_within(home, path):
                    if (room := room - (size := os.fstat(file.fileno()).st_size)) >= 0:
                        if harness.parent_session:
                            wanted += re.findall(
                                harness.parent_session, file.readline(_MAX_HEADER).decode(errors="replace")
                            )[:1]
                        file.seek(0)
                        sender.add(files.FILE, path, size, file.read)
        sender.finish()
        stream.receive()
