"""A swarm's plugins: their pins and drafts, their pages, and input for them from outside."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from coral.api.evidence import Evidence
from coral.durable import write_once
from coral.errors import Refused
from coral.progress import Progress
from coral.runs.trajectory import last_entries
from coral.sandbox.wire import MAX_PLUGIN_BODY
from coral.text import one_line


class PluginResponse(NamedTuple):
    """All of it is the plugin's, and so hostile."""

    status: int
    content_type: str
    body: bytes


class PluginAccess(Evidence):
    def plugins(self) -> list[dict[str, Any]]:
        """Each one's entry, with its draft, that one's latest commits, and those that were set aside."""
        from coral.blueprint.swarm import Plugin
        from coral.runs.evolution import plugin_facts

        lineage, running = self.lineage(), self.status().get("swarm", {}).get("runningPlugins", {})
        granted = self.state.grants()
        return [
            {
                **plugin_facts(lineage, plugin, 20),
                "ungranted": [
                    name for name in Plugin.model_validate(plugin).key_grants() if name not in granted
                ],
                "state": "stopped",
                "title": None,
                "problem": None,
                **running.get(plugin["id"], {}),
            }
            for plugin in lineage.active().definition["plugins"]
        ]

    def plugin(self, plugin_id: str, *, diff: bool = True) -> dict[str, Any]:
        """With the diff from its pin to its draft, and the end of what its runtime printed."""
        self._require_plugin(plugin_id)
        found = next(each for each in self.plugins() if each["id"] == plugin_id)
        printed, _ = last_entries(self.folder.plugins / plugin_id / "log.jsonl", None, 8000)
        patch = self.diff(found["commit"], found["draftCommit"]) if diff else ""
        return {**found, "diff": patch, "log": "".join(entry["text"] for entry in printed)[-8000:]}

    def input_key(self, plugin_id: str) -> str:
        """It lets its holder hand this plugin input, and do nothing else. It lasts as long as the run."""
        import secrets

        path = self.folder.plugins / self._require_plugin(plugin_id) / "input.key"
        if not path.exists():
            write_once(path, secrets.token_urlsafe(24).encode())
        return path.read_text()

    def render_plugin(self, plugin_id: str) -> PluginResponse:
        return self._ask_plugin(plugin_id, "render", {})

    def read_plugin(self, plugin_id: str, resource: str, query: str = "") -> PluginResponse:
        return self._ask_plugin(plugin_id, "read", {"name": resource, "query": query})

    def act_on_plugin(self, plugin_id: str, action: str, query: str = "") -> None:
        self._ask_plugin(plugin_id, "handle", {"name": action, "query": query})

    def feed_plugin(
        self, plugin_id: str, path: str, body: bytes, headers: Mapping[str, str] | None = None
    ) -> PluginResponse:
        import base64

        if len(body) > MAX_PLUGIN_BODY:
            raise Refused(f"A plugin takes at most {MAX_PLUGIN_BODY >> 20} MiB at once.")
        given = {"path": path, "headers": dict(headers or {}), "body": base64.b64encode(body).decode()}
        return self._ask_plugin(plugin_id, "receive", given)

    def _require_plugin(self, plugin_id: str) -> str:
        if plugin_id not in (pins := self.lineage().active().pins):
            raise Refused(
                f"The swarm has no plugin '{one_line(plugin_id)}'. Its plugins: {', '.join(pins) or 'none'}."
            )
        return plugin_id

    def _ask_plugin(self, plugin_id: str, action: str, given: dict[str, Any]) -> PluginResponse:
        import base64
        import re

        answer = self._ask(
            "plugin", progress=Progress(), more=given, plugin=self._require_plugin(plugin_id), action=action
        )["answer"]
        status, kind = answer.get("status", 200), str(answer.get("contentType") or "text/plain")
        with contextlib.suppress(ValueError, TypeError):
            if status in (*range(200, 300), *range(400, 600)) and re.fullmatch(
                r'[\w.+-]+/[\w.+;=" -]*[\w"]', kind, re.ASCII
            ):
                body = b"" if status in (204, 205) else base64.b64decode(answer.get("body", ""))
                return PluginResponse(int(status), kind, body)
        raise Refused(f"The plugin {plugin_id} gave an answer with no valid status, content type or body.")
