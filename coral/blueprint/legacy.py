"""Keys with which CORAL chooses its own isolation. Most load and change nothing; the rest are refused."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, JsonValue

from coral.blueprint.section import Section, Whole, lower, matching
from coral.yaml_text import Key

_PORT_HARBOR = "Write the task's own name, description and grader; grader.sandboxes runs its images."
UNSUPPORTED = {
    **dict.fromkeys(("task.source", "task.reward"), _PORT_HARBOR),
    "agents.meta_evolve": "Compare strategies with agents.assignments and a role_file for each.",
    **dict.fromkeys(
        ("grader.type", "grader.module"), "Name the grader as `grader.entrypoint: module:Class`."
    ),
}
WITHOUT_EFFECT = (
    *("run.session", "agents.isolate_user", "agents.sandbox.enabled", "agents.sandbox.network"),
    *(
        "agents.gateway.enabled",
        "agents.gateway.port",
        "islands.migration.resync_bystanders",
        "workspace.base_dir",
    ),
)

_SRT_REPLACEMENTS = {
    "provider": "Choose a stronger container runtime with CORAL_RUNTIME.",
    "allowed_domains": "List the hosts in sandbox.allow_hosts.",
    "deny_read": "Agents see no host path. Keep files from them with grader.private.",
    "allow_read": "Give agents host files with workspace.data.",
    "allow_write": "Agents write only their own folders. Give them a copy with runtime_options.mounts.",
    **dict.fromkeys(("srt_command", "extra_settings"), "Set limits and hosts in the `sandbox:` section."),
}


class GatewaySection(Section):
    enabled: bool = False
    port: Whole = 4000
    config: str = ""
    api_key: Annotated[str, matching("[!-~]*", "a key without spaces")] = ""


class SrtSection(Section):
    enabled: bool = False
    provider: str = "srt"
    network: Annotated[Literal["open", "allowlist"], BeforeValidator(lower)] = "open"
    allowed_domains: list[str] = []
    deny_read: list[str] = []
    allow_read: list[str] = []
    allow_write: list[str] = []
    srt_command: list[str] = ["npx", "--no-install", "srt"]
    extra_settings: dict[str, JsonValue] = {}


def refusals(gateway: GatewaySection, srt: SrtSection) -> Iterator[tuple[Key, str]]:
    """Each with its key under `agents:`."""
    if gateway.enabled and gateway.config:
        fix = (
            "Run LiteLLM yourself, export its address as ANTHROPIC_BASE_URL or OPENAI_BASE_URL, and remove "
            "this."
        )
        yield ("gateway", "config"), f"a task may not choose where your keys are sent. {fix}"
    for name, replacement in _SRT_REPLACEMENTS.items():
        if getattr(srt, name) != SrtSection.model_fields[name].default:
            yield (
                ("sandbox", name),
                f"agents.sandbox.{name} is srt's, and agents run in containers. {replacement}",
            )
