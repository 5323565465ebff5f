"""A run folder that was copied here is as untrusted as a blueprint, since a blueprint can carry one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from coral.errors import CoralError
from coral.host.creation import operator
from coral.ledger import events
from coral.ledger.replay import chain_faults
from coral.ledger.writer import Ledger
from coral.runs.folder import RunFolder
from coral.runs.run import Run

# What lies below these is only ever resolved inside a sandbox.
_OPAQUE = re.compile(
    r"private|grader|extras/[^/]+|(forks/[^/]+/)?"
    r"(agents/[^/]+/[^/]+|state/[^/]+|plugins/[^/]+/code|(public|scopes/[^/]+)/(data|notes|skills|(heads|plugins)/[^/]+))"
)


def adopt_if_copied(folder: RunFolder) -> None:
    """Checks such a folder, and voids its grants: whoever gave them was not this operator, here."""
    with Run(folder.path) as run:
        if run.state.run().stamp == folder.stamp():
            return
        _refuse_links(folder)
        if faults := run.verify()["faults"]:
            raise CoralError(f"{folder.path} was copied here, and does not verify: {faults[0]}")
    folder.path.chmod(0o700)
    ledger = Ledger(folder.ledger)
    try:
        ledger.append(events.RunAdopted(stamp=folder.restamp()), operator())
    finally:
        ledger.close()


def check_if_touched(folder: RunFolder) -> None:
    """Follows the whole chain, unless the ledger is just as a host left it."""
    if not (folder.seal.is_file() and folder.seal.read_text() == folder.ledger_stamp()):
        for fault in chain_faults(folder.ledger):
            raise CoralError(f"The ledger of {folder.path} was altered: {fault}. See `coral verify`.")


@contextlib.contextmanager
def sealing(folder: RunFolder) -> Iterator[None]:
    folder.seal.unlink(missing_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Without it, the next opening is only slower.
            folder.seal.write_text(folder.ledger_stamp())


def _refuse_links(folder: RunFolder, inner: str = "") -> None:
    for entry in list(os.scandir(folder.path / inner)):
        name = str(Path(inner, entry.name))
        if entry.is_dir(follow_symlinks=False):
            if not _OPAQUE.fullmatch(name):
                _refuse_links(folder, name)
        elif not entry.is_file(follow_symlinks=False) and name != folder.socket.name:
            raise CoralError(f"{entry.path} is a link or a special file, which coral never puts there.")
