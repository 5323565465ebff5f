"""Faults of the machine: how the operator should hear of them, and what must not outlive one."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from coral.errors import CoralError


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """For work outside a run's folder, where no `resume` sweeps. It goes even if this process is killed."""
    import subprocess
    import tempfile

    folder = Path(tempfile.gettempdir(), f"coral-{os.urandom(8).hex()}").resolve()
    # After a kill, Git may still be writing there for a moment.
    script = 'read done && exit; for pause in 0 1; do sleep $pause; rm -rf "$1"; done'
    with subprocess.Popen(
        ["/bin/sh", "-c", script, "coral-janitor", folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    ) as janitor:
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            janitor.communicate(b"\n")


def explain(error: CoralError | OSError | sqlite3.Error) -> str:
    if is_disk_full(error):
        return "The disk is full. Nothing is lost: free some space, and run the command again."
    if isinstance(error, sqlite3.Error):
        return f"The run's ledger cannot be used: {error}. Check that its folder is yours, and not damaged."
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    return str(error)
