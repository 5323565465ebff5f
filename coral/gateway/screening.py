"""Turns what a sandbox sent into the request that the upstream gets."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from coral.gateway.apis import CHAT, RESEARCH_FIELDS, RESEARCH_TOOLS, Api
from coral.text import one_line

MAX_VALUES = 2_000_000
UNSTATED_OUTPUT = 128_000
"""The most that a model is taken to write when the request sets no limit."""
_STORED_STATE = ("previous_response_id", "conversation", "prompt", "background")
_OUTPUT_LIMITS = ("max_tokens", "max_output_tokens", "max_completion_tokens")
# Where messages nest. Not a tool call's arguments or a tool's schema, which may say anything.
_NESTING = {"content", "output", "source", "file", "tool", "audio"}
_LINKS = ("url", "image_url", "file_url", "video_url", "audio_url", "file_data")
_TELLING = {*_LINKS, "file_id", "id", "tools", "definition"}


class Rejection(Exception):
    def __init__(self, status: int, message: str, subject: str = "a model call") -> None:
        super().__init__(message)
        self.status = status
        self.subject = subject


@dataclass(frozen=True)
class Screened:
    body: bytes
    model: str
    max_output: int
    service_tier: str
    withheld: list[str]
    streamed: bool
    hide_usage: bool
    """The gateway asked for a stream's usage, and the caller does not expect it."""


def screen(api: Api, raw: bytes, models: Collection[str], research: bool) -> Screened:
    try:
        return _screen(api, _parse(raw), models, research)
    except RecursionError as error:
        raise Rejection(400, "The request is nested too deep.") from error


def _screen(api: Api, sent: dict[str, Any], models: Collection[str], research: bool) -> Screened:
    import msgspec

    model = sent.get("model")
    if not isinstance(model, str) or model not in models:
        allowed = f"Use {' or '.join(sorted(models))}." if models else "The task must set agents.model."
        name = one_line(str(model))
        raise Rejection(403, f"The model {name} is not one of this agent's. {allowed}", name)
    for name in _STORED_STATE:
        if sent.get(name):
            raise Rejection(400, f"`{name}` is not supported. Send the whole conversation with each request.")
    if sent.get("n") not in (None, 1):
        raise Rejection(400, "`n` must be 1.")

    fields = api.fields | RESEARCH_FIELDS if research else api.fields
    body = {name: value for name, value in sent.items() if name in fields}
    withheld = [name for name in sent if name not in fields and sent[name] is not None]
    withheld += _withhold_tools(body, api, research)
    for part in _telling_parts([body.get(name) for name in ("messages", "input", "system", "instructions")]):
        _check_references(part, research)
        withheld += _withhold_tools(part, api, research)
    if withheld and body.get("tools") == []:
        body = {name: value for name, value in body.items() if name not in ("tools", "tool_choice")}

    hide_usage = False
    if api is CHAT and body.get("stream"):
        options = body["stream_options"] if isinstance(body.get("stream_options"), dict) else {}
        hide_usage = not options.get("include_usage")
        body["stream_options"] = {"include_usage": True}
    limits = [body[name] for name in _OUTPUT_LIMITS if type(body.get(name)) is int and body[name] > 0]
    return Screened(
        # Written anew, so that the upstream cannot read it differently, as with a repeated key.
        msgspec.json.encode(body),
        model,
        min(max(limits, default=UNSTATED_OUTPUT), 10**7),
        one_line(str(body.get("service_tier") or ""), 20),
        sorted({one_line(name, 40) for name in withheld[:20]}),
        bool(body.get("stream")),
        hide_usage,
    )


def _parse(raw: bytes) -> dict[str, Any]:
    import msgspec

    # Parsed, a list of empty lists takes twenty times its size.
    if len(raw) > MAX_VALUES and sum(map(raw.count, b",[{")) > MAX_VALUES:
        raise Rejection(413, f"The request holds more than {MAX_VALUES:,} values.")
    try:
        sent = msgspec.json.decode(raw)
    except ValueError as error:
        raise Rejection(400, f"The request is not JSON: {error}.") from error
    if not isinstance(sent, dict):
        raise Rejection(400, "The request is not a JSON object.")
    return sent


def _telling_parts(messages: list[object]) -> Iterator[dict[str, Any]]:
    """The messages, and blocks inside them, that may hold more than words. What is removed is not visited."""
    waiting = list(messages)
    while waiting:
        value = waiting.pop()
        if isinstance(value, list):
            waiting += value
        elif isinstance(value, dict):
            if not _TELLING.isdisjoint(value):
                yield value
            for name in value:
                if name in _NESTING:
                    waiting.append(value[name])


def _check_references(part: dict[str, Any], research: bool) -> None:
    by_id = "id" in part and part.get("type") in (None, "item_reference") and "role" not in part
    if part.get("file_id") or by_id:
        raise Rejection(
            403, "What is stored with the provider is out of reach. Send the content itself.", "a stored file"
        )
    for name in () if research else part.keys() & _LINKS:
        link = part[name].get("url") if isinstance(part[name], dict) else part[name]
        inline = isinstance(link, str) and (
            link.startswith("data:") or (name == "file_data" and ":" not in link)
        )
        if link and not inline:
            raise Rejection(
                403, "The provider may not fetch a URL: this run has no agents.research.", "a URL"
            )


def _forbidden_kind(tool: dict[str, Any], api: Api, research: bool) -> str | None:
    kind = str(tool.get("type") or ("custom" if "name" in tool else "untyped"))
    if tool.get("container") not in (None, {"type": "auto"}):  # Any other names what the provider stores.
        return kind
    return None if api.client_tools.fullmatch(kind) or (research and RESEARCH_TOOLS.fullmatch(kind)) else kind


def _withhold_tools(holder: dict[str, Any], api: Api, research: bool) -> list[str]:
    # A tool that is added in mid-conversation cannot be left out without changing what was said.
    if isinstance(added := holder.get("definition"), dict) and (
        kind := _forbidden_kind(added, api, research)
    ):
        raise Rejection(403, "This tool is withheld from model calls.", one_line(kind, 40))
    tools = holder.get("tools")
    if tools is None:
        return []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise Rejection(400, "`tools` must be a list of objects.")
    holder["tools"], withheld = [], []
    for tool in tools:
        if not (kind := _forbidden_kind(tool, api, research)):
            holder["tools"].append(tool)
            withheld += _withhold_tools(tool, api, research)
        else:
            withheld.append(kind)
    return withheld
