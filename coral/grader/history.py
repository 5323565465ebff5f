from __future__ import annotations

from coral.sandbox.grading import link
from coral.types import Attempt


def earlier_attempts(count: int = 1000) -> list[Attempt]:
    """Newest first and the seed last, with what a result withheld from agents too."""
    found = []
    with link.current().channel.open("attempts", count=count) as stream:
        while attempt := stream.receive():
            found.append(Attempt.from_dict(attempt))
    return found
