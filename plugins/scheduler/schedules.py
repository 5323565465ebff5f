"""Every agent's schedules, in one file that the command and the runtime take turns to change."""

import contextlib
import fcntl
import json
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

Schedule = dict[str, str]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def period(every: str) -> timedelta:
    if not (match := re.fullmatch(r"([1-9][0-9]{0,5})([smhd])", every)):
        raise ValueError(every)
    return timedelta(**{_UNITS[match[2]]: int(match[1])})


@contextlib.contextmanager
def opened(state: Path) -> Iterator[dict[str, Schedule]]:
    """By `agent/name`. Changes are saved at the end."""
    path, draft = state / "schedules.json", state / "schedules.draft"
    with (state / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before = path.read_text() if path.exists() else "{}"
        yield (schedules := json.loads(before))
        if (after := json.dumps(schedules)) != before:
            with draft.open("w") as file:
                file.write(after)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
