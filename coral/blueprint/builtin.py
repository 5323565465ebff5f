"""The keys of `runtime_options` that the built-in harness takes. Their defaults are its own."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, JsonValue

from coral.blueprint.section import Count, Number, Section, Text, Whole, as_words, lower, matching


def _tool(name: str) -> str:
    from coral.sandbox.builtin.tools import CATALOGUE

    if name not in CATALOGUE:
        raise ValueError(f"should be one of {', '.join(CATALOGUE)}")
    return name


_Url = Annotated[str, matching(r"https?://\S+", "an http or https URL")]
_Tool = Annotated[str, BeforeValidator(lower), AfterValidator(_tool)]
_Tools = Annotated[list[_Tool] | Literal["all"], BeforeValidator(lower)]
_Seconds = Annotated[FiniteFloat, Field(gt=0, le=10**7), Number]


class BuiltinOptions(Section):
    adapter: (
        Annotated[Literal["chat", "messages", "http", "scripted", "mock"], BeforeValidator(lower)] | None
    ) = None
    adapter_url: _Url | None = None
    mock_replies: list[str | dict[str, JsonValue]] | None = None
    instructions: Text | None = None
    extra_instructions: str | None = None
    root: Annotated[str, matching(r"/[^\0]*", "a path in the sandbox, from /")] | None = None
    cwd: Text | None = None
    allow_shell: bool | None = None
    allow_shell_string: bool | None = None
    allow_network: bool | None = None
    subagent_allow_writes: bool | None = None
    allowed_hosts: list[Text] | None = None
    readable_paths: list[Text] | None = None
    writable_paths: list[Text] | None = None
    allowed_tools: _Tools | None = None
    max_output_bytes: Annotated[Count, Field(ge=100, le=1024**2)] | None = None
    max_download_bytes: Count | None = None
    timeout: _Seconds | None = None
    command_timeout: _Seconds | None = None
    max_steps: Count | None = None
    subagent_limit: Annotated[Whole, Field(le=16)] | None = None
    context_tokens: Annotated[Count, Field(ge=2000)] | None = None
    reply_tokens: Count | None = None
    approval_mode: Annotated[Literal["none", "interactive", "deny_risky"], BeforeValidator(lower)] | None = (
        None
    )
    approval_timeout: _Seconds | None = None
    web_search_backend: _Url | None = None
    default_test_command: Annotated[list[str], BeforeValidator(as_words)] | None = None
    transcript: Text | None = None
    secrets: list[Text] | None = None
