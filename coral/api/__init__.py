"""coral from Python. The command line and the dashboard are built on this. See docs/api.md."""

from coral.api.hosting import HostedRun, open_run, start
from coral.api.run import Run
from coral.errors import CoralError, Refused
from coral.types import Attempt

__all__ = [
    "Attempt",
    "CoralError",
    "HostedRun",
    "Refused",
    "Run",
    "open_run",
    "start",
]
