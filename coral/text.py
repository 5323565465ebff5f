"""Showing text and numbers on a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

# Control codes, the overrides that reorder text, and halves of characters.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = "BKMGT"


def inert(text: str) -> str:
    """Makes control codes visible, so that text from a sandbox cannot steer the terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 72) -> str:
    line = inert(" ".join(text[: width * 8].split()))
    return line if len(line) <= width else line[: width - 1] + "…"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.10g}"


def format_size(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g}{_UNITS[power]}"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def parse_size(text: str) -> int:
    """`512M`, `2g` or `1.5 GiB`. As in Docker, every unit is a power of 1024."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?)\s*(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise ValueError("should be a size such as 512M or 4G")
    return int(float(match[1]) * 1024 ** _UNITS.index(match[2] or "B"))


def key_name(key: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


def first_problem(error: Any) -> tuple[tuple[str | int, ...], str]:
    """The key and the reason, from pydantic's error."""
    problem = error.errors()[0]
    return problem["loc"], problem["msg"].removeprefix("Value error, ")


def problem_text(error: Any, whole: str = "The request") -> str:
    key, reason = first_problem(error)
    return f"{key_name(key) or whole}: {reason}."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")
