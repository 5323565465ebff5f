"""The base of every section of a definition, and the kinds of value that they share."""

from __future__ import annotations

import posixpath
import re
import shlex
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    model_validator,
)

MAX_COMMAND = 100_000


def inner_path(path: str) -> str:
    normal = posixpath.normpath(path)
    if normal.split("/")[0] in ("", ".", ".."):
        raise ValueError("should be a path inside the seed, such as evaluate.py")
    return normal


def as_words(value: object) -> object:
    if isinstance(value, str) and len(value) > MAX_COMMAND:  # The time to split one grows with its square.
        raise ValueError(f"should have at most {MAX_COMMAND:,} characters; put a script in a file")
    return shlex.split(value) if isinstance(value, str) else value


def lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def matching(pattern: str, example: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"should be {example}")
        return value

    return AfterValidator(check)


Number = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(ge=1, le=10**9), Number]
Whole = Annotated[int, Field(ge=0, le=10**9), Number]
Word = Annotated[str, BeforeValidator(lower), matching(r"(\w[\w-]{0,39})?", "one word, such as high")]
Seconds = Annotated[FiniteFloat, Field(ge=0, le=10**9), Number]
Text = Annotated[str, matching(r"(?s).*\S.*", "some text")]
Host = Annotated[
    str,
    BeforeValidator(lower),
    matching(
        r"(\*\.(?=.+\.))?[a-z0-9_-]+(\.[a-z0-9_-]+)*(:\d{1,5})?",
        "a host such as example.com, *.example.com or example.com:8443, with no scheme or path",
    ),
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, serialize_by_alias=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # A blank direction is not guessed: the wrong one would turn the ranking upside down.
        optional = cls.model_fields.keys() - {"direction"}
        return {key: value for key, value in data.items() if value is not None or key not in optional}
