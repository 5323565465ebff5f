"""coral from Python. The command line and the dashboard are built on this. See docs/api.md."""

from typing import TYPE_CHECKING

from coral.api.hosting import HostedRun, open_run, start
from coral.api.run import Run
from coral.errors import Busy, CoralError, NotFound, NotGranted, Refused, Unanswered
from coral.types import Attempt

if TYPE_CHECKING:
    from coral.api.serving import Harnesses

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
    "open_run",
    "start",
]


def __getattr__(name: str) -> object:
    """It loads the whole host, which a command that only reads must not wait for."""
    if name != "Harnesses":
        raise AttributeError(f"module 'coral.api' has no attribute {name!r}")
    from coral.api.serving import Harnesses

    return Harnesses
