"""Field types that settings and blueprints share."""

from typing import Annotated

from pydantic import BeforeValidator

from coral.text import parse_size


def _size(value: object) -> int:
    size = parse_size(str(value))
    if size < 1024**2:
        raise ValueError("should be at least 1M; write the unit, as in 512M or 4G")
    return size


Size = Annotated[int, BeforeValidator(_size)]
