"""Who the ledger says that the operator is."""

from __future__ import annotations

import getpass
import os


def operator() -> str:
    try:
        return f"human/{getpass.getuser()}"
    except (KeyError, OSError):
        return f"human/uid-{os.getuid()}"
