"""JSON that a person or an agent wrote, to plain data. Its size and nesting are bounded."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from coral.errors import Refused
from coral.text import one_line

MAX_BYTES = 512 * 1024
MAX_DEPTH = 50


def parse(data: bytes, source: str) -> Any:
    if len(data) > MAX_BYTES:
        raise Refused(f"{source} is over the limit of {MAX_BYTES // 1024} KiB.")
    with _explained(source):
        value = json.loads(data, object_pairs_hook=_without_repeats)
    check(value, source)
    return value


def check(value: object, source: str) -> None:
    """Refuses parsed JSON that a ledger could not hold."""
    with _explained(source):
        _check(value, MAX_DEPTH)


def leaves(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """All in it that is not an object, by its dotted name."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from leaves(inner, f"{name}.{key}" if name else key)
    else:
        yield name, value


def words_of(overrides: Mapping[str, object] | Sequence[str]) -> list[str]:
    """Overrides, as on the command line."""
    if not isinstance(overrides, Mapping):
        return list(overrides)
    return [
        f"{key}={json.dumps(value, ensure_ascii=False, default=os.fspath)}"
        for key, value in overrides.items()
    ]


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        found = one_line(error.doc[error.pos : error.pos + 20])
        where = f"before {found!a}" if found else "at its end"
        raise Refused(f"{source}:{error.lineno}: it is not valid JSON {where}: {error.msg}.") from error
    except UnicodeError as error:
        raise Refused(f"{source} is not UTF-8 text. Save it as that.") from error
    except RecursionError as error:
        raise Refused(f"{source} is nested more than {MAX_DEPTH} deep.") from error
    except ValueError as error:
        raise Refused(f"{source}: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {one_line(key)} is given twice")
        found[key] = value
    return found


def _check(value: object, room: int) -> None:
    if room < 0:
        raise RecursionError
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a number that JSON has")
    if isinstance(value, str):
        value.encode()  # Half of a character can be written as an escape.
    for inner in (
        [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        _check(inner, room - 1)
