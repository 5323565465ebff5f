"""Each adapter turns `{model, instructions, messages, tools, options}` into `{content, tool_calls}`.

A message is the user's, an assistant's reply, or `{role: "tool", tool_call_id, name, content, is_error}`.
A call's `arguments` may come back as JSON text, and a reply may add `tokens`, `thinking` and `is_cut`.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from typing import Any

from coral.sandbox.builtin.halting import Halt
from coral.sandbox.builtin.options import Options
from coral.sandbox.builtin.transport import ModelError, request, require_success, stream

Data = dict[str, Any]
Adapter = Callable[[Data, Halt], Data]
_CACHED = {"cache_control": {"type": "ephemeral"}}
_TOO_LONG = ("max_tokens", "model_context_window_exceeded")
_CUT_OFF = "The model's answer broke off."


def adapter_for(options: Options, replies_so_far: int) -> Adapter:
    script = iter(options.mock_replies[replies_so_far:])

    def scripted(_asked: Data, _halt: Halt) -> Data:
        reply = next(script, "The script has no more replies.")
        return {"content": reply} if isinstance(reply, str) else reply

    def http(asked: Data, halt: Halt) -> Data:
        with request(options.adapter_url, halt, asked) as response:
            require_success(response)
            return dict(json.load(response))

    return {"chat": chat, "messages": messages, "http": http}.get(options.adapter, scripted)


def chat(asked: Data, halt: Halt) -> Data:
    """Chat Completions. Providers cache its unchanged start by themselves."""
    body = {
        "model": asked["model"],
        "messages": [
            {"role": "system", "content": asked["instructions"]},
            *map(_for_chat, asked["messages"]),
        ],
        "tools": [{"type": "function", "function": tool} for tool in asked["tools"]],
        "max_completion_tokens": asked["options"]["reply_tokens"],
        "reasoning_effort": asked["options"]["effort"],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    calls: dict[object, Data] = {}
    text, tokens, finished = "", 0, ""
    for event in stream("/v1/chat/completions", _given(body), halt):
        if usage := event.get("usage"):
            tokens = usage["prompt_tokens"] + usage["completion_tokens"]
        for choice in event.get("choices") or ():
            delta, finished = choice.get("delta") or {}, finished or choice.get("finish_reason")
            text += delta.get("content") or delta.get("refusal") or ""
            for piece in delta.get("tool_calls") or ():
                call = calls.setdefault(piece.get("index", piece.get("id")), {"name": "", "arguments": ""})
                function = piece.get("function") or {}
                call |= _given({"id": piece.get("id"), "name": function.get("name")})
                call["arguments"] += function.get("arguments") or ""
    if not finished:
        raise ModelError(_CUT_OFF)
    return {
        "content": text,
        "tool_calls": list(calls.values()),
        "tokens": tokens,
        "is_cut": finished == "length",
    }


def _for_chat(message: Data) -> Data:
    calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"])},
        }
        for call in message.get("tool_calls", ())
    ]
    more = _given({"tool_calls": calls, "tool_call_id": message.get("tool_call_id")})
    return {"role": message["role"], "content": message["content"], **more}


def messages(asked: Data, halt: Halt) -> Data:
    """Anthropic Messages, with a cache mark after the instructions and one that follows the conversation."""
    turns: list[Data] = [
        {"role": "assistant" if replies else "user", "content": [b for m in run for b in _as_blocks(m)]}
        for replies, run in itertools.groupby(asked["messages"], lambda each: each["role"] == "assistant")
    ]
    turns[-1]["content"][-1] |= _CACHED
    body = {
        "model": asked["model"],
        "system": [{"type": "text", "text": asked["instructions"], **_CACHED}],
        "messages": turns,
        "tools": [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in asked["tools"]
        ],
        "max_tokens": asked["options"]["reply_tokens"],
        "output_config": _given({"effort": asked["options"]["effort"]}),
        "stream": True,
    }
    blocks: dict[int, Data] = {}
    usage: Data = {}
    finished = is_cut = False
    for event in stream("/v1/messages", _given(body), halt, anthropic_version="2023-06-01"):
        usage |= _given(event.get("message", event).get("usage") or {})
        finished = finished or event["type"] == "message_stop"
        is_cut = is_cut or event.get("delta", {}).get("stop_reason") in _TOO_LONG
        if event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for key in event["delta"].keys() & {"text", "thinking", "signature", "partial_json"}:
                block[key] = block.get(key, "") + event["delta"][key]
    if not finished:
        raise ModelError(_CUT_OFF)
    return {
        "content": "\n".join(block["text"] for block in blocks.values() if block["type"] == "text"),
        "tool_calls": [
            {
                "id": block["id"],
                "name": block["name"],
                "arguments": block.get("partial_json") or block["input"],
            }
            for block in blocks.values()
            if block["type"] == "tool_use"
        ],
        "thinking": [block for block in blocks.values() if block["type"].endswith("thinking")],
        "tokens": sum(count for name, count in usage.items() if name.endswith("_tokens")),
        "is_cut": is_cut,
    }


def _as_blocks(message: Data) -> list[Data]:
    if message["role"] == "tool":
        result = {"content": message["content"], "is_error": message["is_error"]}
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], **result}]
    calls = [
        {"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["arguments"]}
        for call in message.get("tool_calls", ())
    ]
    # The API refuses a blank text, and a message with no block.
    text = message["content"] if message["content"].strip() else "" if calls else "(nothing)"
    return [*message.get("thinking", ()), *[{"type": "text", "text": text}] * bool(text), *calls]


def _given(fields: Data) -> Data:
    return {name: value for name, value in fields.items() if value}
