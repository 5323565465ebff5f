"""Reads a model's answer as it passes, for the tokens that it used."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json

from coral.gateway.apis import MESSAGES, Api

BYTES_A_TOKEN = 3
"""Fewer than text usually takes, so that an estimate errs on the high side."""
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


@dataclass(frozen=True)
class Usage:
    input: int = 0
    """All of the input, cached or not."""
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    """The part of `cache_write` that is kept for an hour, and costs more."""
    output: int = 0
    searches: int = 0


class Meter:
    def __init__(self, api: Api, hide_usage: bool) -> None:
        self.exact = False
        """Whether the upstream has given its final count."""
        self.ended = False
        self.service_tier = ""
        self.error = b""
        """An error that the upstream sent as an event."""
        self._api = api
        self._hide_usage = hide_usage
        self._reported: dict[str, Any] = {}
        self._written = self._searches = 0

    def read_lines(self, lines: bytes) -> bytes:
        """Takes whole lines of an event stream, and returns those that the caller should get."""
        return b"".join(line for line in lines.splitlines(keepends=True) if self._read_line(line))

    def read_whole(self, body: bytes) -> None:
        self._written, self.ended = len(body), True
        self._read_usage(_object(body))
        self.exact = bool(self._reported)

    @property
    def was_refused(self) -> bool:
        return bool(self.error) and not self._reported and not self._written

    def usage(self) -> Usage:
        """What has been reported. Until that is exact, the output is at least what has been seen."""
        reported = self._reported
        if self._api is MESSAGES:
            usage = _anthropic_usage(reported)
        else:
            details = reported.get("input_tokens_details") or reported.get("prompt_tokens_details")
            total = _count(reported, "input_tokens") or _count(reported, "prompt_tokens")
            read = min(_count(details, "cached_tokens"), total)
            usage = Usage(
                input=total,
                cache_read=read,
                cache_write=min(_count(details, "cache_write_tokens"), total - read),
                output=_count(reported, "output_tokens") or _count(reported, "completion_tokens"),
                searches=self._searches,
            )
        return (
            usage if self.exact else replace(usage, output=max(usage.output, self._written // BYTES_A_TOKEN))
        )

    def _read_line(self, line: bytes) -> bool:
        if not line.startswith(b"data:"):
            return True
        event = _object(line[5:])
        kind, choices = event.get("type"), event.get("choices")
        choice = _first(choices)
        self._written += _text_size(event.get("delta") or choice.get("delta"))
        self.ended |= kind in _LAST_EVENTS or line[5:].strip() == b"[DONE]"
        if kind in ("error", "response.failed") or (kind is None and event.get("error")):
            self.error, self.ended = line, True
        if not self._read_usage(event.get("message") or event.get("response") or event):
            return True
        self.exact |= kind in (*_LAST_EVENTS, "message_delta") or (
            kind is None and (not choices or bool(choice.get("finish_reason")))
        )
        return bool(choices) or not self._hide_usage

    def _read_usage(self, answer: object) -> bool:
        if not isinstance(answer, dict) or not isinstance(usage := answer.get("usage"), dict):
            return False
        # Counts are running totals. Some servers send 0 for those that a later event leaves unchanged.
        # Nor may garbage take the place of a count.
        self._reported |= {
            name: value
            for name, value in usage.items()
            if value and (_count(usage, name) or not _count(self._reported, name))
        }
        self.service_tier = str(answer.get("service_tier") or self.service_tier)
        if isinstance(items := answer.get("output"), list):
            self._searches = sum(_first([item]).get("type") == "web_search_call" for item in items)
        return True


def _anthropic_usage(reported: dict[str, Any]) -> Usage:
    """Its `input_tokens` leaves out the cache, and its totals leave out a compaction's own round."""
    listed = reported.get("iterations")
    rounds = listed if isinstance(listed, list) else [reported]

    def total(name: str) -> int:
        return max(sum(_count(each, name) for each in rounds), _count(reported, name))

    read, written = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    return Usage(
        input=total("input_tokens") + read + written,
        cache_read=read,
        cache_write=written,
        cache_write_1h=min(_count(reported.get("cache_creation"), "ephemeral_1h_input_tokens"), written),
        output=total("output_tokens"),
        searches=_count(reported.get("server_tool_use"), "web_search_requests"),
    )


def _object(text: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        return _first([from_json(text)])
    return {}


def _first(items: object) -> dict[str, Any]:
    return items[0] if isinstance(items, list) and items and isinstance(items[0], dict) else {}


def _count(holder: object, name: str) -> int:
    value = holder.get(name) if isinstance(holder, dict) else None
    return value if type(value) is int and 0 < value < 2**40 else 0


def _text_size(delta: object) -> int:
    if isinstance(delta, dict):
        return sum(_text_size(value) for name, value in delta.items() if name not in ("type", "signature"))
    if isinstance(delta, list):
        return sum(map(_text_size, delta))
    return len(delta) if isinstance(delta, str) else 0
