"""Durations as people write them, such as 1h30m."""

import re

UNITS = {"h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}


def milliseconds(text: str) -> int:
    parts = re.findall(rf"(\d+)({'|'.join(UNITS)})", text)
    if not parts:
        raise ValueError(f"not a duration: {text}")
    return sum(int(number) * UNITS[unit] for number, unit in parts)
