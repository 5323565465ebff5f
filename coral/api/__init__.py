"""coral from Python. The command line and the dashboard are built on this. See docs/api.md."""

import importlib
from typing import TYPE_CHECKING

from coral.api.evidence import verify_archive
from coral.api.hosting import HostedRun, open_run, start
from coral.api.run import Run
from coral.errors import Busy, CoralError, NotFound, NotGranted, Refused, Unanswered
from coral.types import Attempt

if TYPE_CHECKING:
    from coral.api.benching import bench
    from coral.api.serving import Harnesses
    from coral.runs.comparing import compare

__all__ = [
    "Attempt",
    "Busy",
    "CoralError",
    "Harnesses",
    "HostedRun",
    "NotFound",
    "NotGranted",
    "Refused",
    "Run",
    "Unanswered",
    "bench",
    "compare",
    "open_run",
    "start",
    "verify_archive",
]


_LATE = {"Harnesses": "coral.api.serving", "bench": "coral.api.benching", "compare": "coral.runs.comparing"}


def __getattr__(name: str) -> object:
    """These load much that a command which only reads must not wait for."""
    if name not in _LATE:
        raise AttributeError(f"module 'coral.api' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name]), name)
