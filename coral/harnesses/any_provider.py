from __future__ import annotations

from coral.harnesses.base import Harness


class AnyProvider(Harness):
    """A CLI that names a model `PROVIDER/MODEL`. Any provider but Anthropic is at the OpenAI upstream."""

    @property
    def api(self) -> str:
        maker = self.setup.model.partition("/")[0]
        return {"anthropic": "messages", "claude": "messages", "openai": "responses"}.get(maker, "chat")

    @property
    def provider(self) -> str:
        return "anthropic" if self.api == "messages" else "openai"

    @property
    def needs_own_server(self) -> bool:
        return self.api == "chat" and "/" in self.setup.model

    @property
    def models(self) -> list[str]:
        return [self.setup.model.split("/", 1)[-1]]
