from __future__ import annotations

from coral.harnesses.claude_code import MODEL_ALIASES


def grader_model(declared: str) -> tuple[str, str]:
    """The upstream of a model that a grader declares, and its name there."""
    provider, _, rest = declared.partition("/")
    if rest and provider in ("anthropic", "openai"):
        return provider, rest
    name = MODEL_ALIASES.get(declared.lower(), declared)
    return "anthropic" if name.startswith("claude") else "openai", name
