"""What a plugin's pinned commit must hold."""

from __future__ import annotations

from dataclasses import dataclass

from coral.errors import Refused
from coral.store.git import LISTING
from coral.store.repository import GitStore

MAX_PROMPT = 100_000
_LANGUAGES = (".py", ".mjs")


@dataclass(frozen=True)
class Pin:
    runtime: str
    command: str
    """Both are paths in the commit."""
    prompt: str
    root: str

    @property
    def needs_node(self) -> bool:
        return any(path.endswith(".mjs") for path in (self.runtime, self.command))


def read_pin(store: GitStore, plugin_id: str, command: str, commit: str) -> Pin:
    def fault(problem: str) -> Refused:
        return Refused(f"The plugin {plugin_id} at {commit[:12]} {problem}.")

    def find(stem: str) -> str:
        for path in (stem + suffix for suffix in _LANGUAGES):
            if store.read(commit, path) is not None:
                return path
        raise fault(f"has no {stem}.py or {stem}.mjs")

    roots = store.git.run("rev-list", "--max-parents=0", commit, "--", bound=LISTING).decode().split()
    if len(roots) != 1:
        raise fault("must have a single root commit")
    prompt = (store.read(commit, "prompt.md") or b"").decode("utf-8-sig", "replace")
    if not prompt.strip() or len(prompt) > MAX_PROMPT:
        raise fault(f"needs a prompt.md with some text, and at most {MAX_PROMPT:,} characters")
    return Pin(find("runtime"), find(f"bin/{command}"), prompt, roots[0])
