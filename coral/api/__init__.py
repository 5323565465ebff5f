"""coral from Python. The command line and the dashboard are built on this. See docs/api.md."""

from coral.api.run import Run
from coral.errors import CoralError, Refused

__all__ = ["CoralError", "Refused", "Run"]
