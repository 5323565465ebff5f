"""The model APIs that pass, and what a request to each may hold. Whatever is not listed is withheld."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Api:
    name: str
    provider: str
    fields: frozenset[str]
    client_tools: re.Pattern[str]
    """Types of tool that the caller runs itself, or that only search the request's own tools."""
    metered: bool = True


def _fields(names: str) -> frozenset[str]:
    # The last few are samplers that local servers add.
    common = "model stream tools tool_choice temperature top_p metadata service_tier "
    return frozenset((common + names + " top_k min_p repeat_penalty repetition_penalty").split())


MESSAGES = Api(
    "messages",
    "anthropic",
    _fields(
        "messages system max_tokens stop_sequences thinking output_config output_format context_management "
        "cache_control"
    ),
    re.compile(
        r"custom|(bash|text_editor|computer|memory|tool_search_tool_[a-z0-9]+)(_\d+)?"
        r"|(computer|browser)_toolset_\d+"
    ),
)
RESPONSES = Api(
    "responses",
    "openai",
    _fields(
        "input instructions max_output_tokens max_tool_calls parallel_tool_calls reasoning text include "
        "store truncation stream_options top_logprobs prompt_cache_key prompt_cache_retention "
        "prompt_cache_options context_management safety_identifier user client_metadata"
    ),
    re.compile("function|custom|namespace|local_shell|apply_patch|tool_search"),
)
CHAT = Api(
    "chat",
    "openai",
    _fields(
        "messages max_tokens max_completion_tokens n stop seed stream_options parallel_tool_calls store user "
        "response_format reasoning_effort verbosity frequency_penalty presence_penalty logit_bias logprobs "
        "top_logprobs prompt_cache_key prompt_cache_retention safety_identifier chat_template_kwargs thinking"
    ),
    re.compile("function|custom"),
)
APIS = {
    "/v1/messages": MESSAGES,
    "/v1/messages/count_tokens": replace(MESSAGES, metered=False),
    "/v1/responses": RESPONSES,
    "/v1/chat/completions": CHAT,
}

# What `agents.research` adds. Tools that read the operator's stored files, or call other models, never pass.
RESEARCH_FIELDS = frozenset({"mcp_servers", "web_search_options"})
RESEARCH_TOOLS = re.compile(
    r"(web_search|web_search_preview|web_fetch|code_execution|code_interpreter|mcp|mcp_toolset)(_[\d_]+)?"
)

PASSED_HEADERS = re.compile(
    r"anthropic-(version|beta)|accept|user-agent|originator|(session|thread)[-_]id|x-openai-internal-codex-.*"
)
RETURNED_HEADERS = ("content-type", "retry-after", "x-should-retry", "request-id", "x-request-id")
