"""A run folder that was copied here is as untrusted as a blueprint, since a blueprint can carry one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from coral.errors import CoralError
from coral.host.operator import operator
from coral.ledger import events
from coral.ledger.replay import chain_faults
from coral.ledger.writer import Ledger
from coral.runs.folder import RunFolder
from coral.runs.heads import head_fault, sign_head, signed_head
from coral.runs.run import Run

# What lies below these is only ever resolved inside a sandbox.
_OPAQUE = re.compile(
    r"((former|next-grader-\d+)/)?(\d+/)?(private|holdout|grader)|extras/[^/]+|(forks/[^/]+/)?"
    r"(agents/[^/]+/[^/]+|state/[^/]+|plugins/[^/]+/code|(public|scopes/[^/]+)/(data|notes|skills|(heads|plugins)/[^/]+))"
)


def adopt_if_copied(folder: RunFolder) -> None:
    """Checks such a folder, and voids its grants: whoever gave them was not this operator, here."""
    if folder.manifest.exists():
        raise CoralError("An archive can only be read. `coral reproduce` grades a task's again.")
    with Run(folder.path) as run:
        if not _is_copied(run):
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
    """Follows the whole chain, unless the ledger is just as a host left it. Else a host would sign a fake."""
    if not (folder.seal.is_file() and folder.seal.read_text() == folder.ledger_stamp()):
        with Run(folder.path) as run:
            for fault in chain_faults(folder.ledger) or filter(
                None, [head_fault(signed_head(folder), run.state)]
            ):
                raise CoralError(f"The ledger of {folder.path} was altered: {fault}. See `coral verify`.")


def refuse_links_if_copied(run: Run) -> None:
    if _is_copied(run):
        _refuse_links(run.folder)


@contextlib.contextmanager
def sealed_ledger(folder: RunFolder) -> Iterator[Ledger]:
    """Its head is signed when it closes."""
    folder.seal.unlink(missing_ok=True)
    ledger = Ledger(folder.ledger)
    try:
        yield ledger
    finally:
        with contextlib.suppress(OSError):  # Without these, the next opening is slower, and signs it then.
            with contextlib.closing(ledger):
                sign_head(folder, ledger.state.run().id, *ledger.head)
            folder.seal.write_text(folder.ledger_stamp())


def _is_copied(run: Run) -> bool:
    return not (stamp := run.folder.stamp()) or stamp != run.state.run().stamp


def _refuse_links(folder: RunFolder, inner: str = "") -> None:
    for entry in list(os.scandir(folder.path / inner)):
        name = str(Path(inner, entry.name))
        if entry.is_dir(follow_symlinks=False):
            if not _OPAQUE.fullmatch(name):
                _refuse_links(folder, name)
        elif not entry.is_file(follow_symlinks=False) and name != folder.socket.name:
            raise CoralError(f"{entry.path} is a link or a special file, which coral never puts there.")
