"""Faults of the machine, and how the operator should hear of them."""

from __future__ import annotations

import errno
import sqlite3

from coral.errors import CoralError


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.Error):
        return getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def explain(error: CoralError | OSError | sqlite3.Error) -> str:
    if is_disk_full(error):
        return "The disk is full. Nothing is lost: free some space, and run the command again."
    if isinstance(error, sqlite3.Error):
        return f"The run's ledger cannot be used: {error}. Check that its folder is yours, and not damaged."
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
    return str(error)
