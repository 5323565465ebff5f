from __future__ import annotations

from coral.harnesses.base import Harness, Launch, Session


class Command(Harness):
    """Any program as an agent. It runs once a turn in the worktree, with the prompt on its input."""

    name = "command"
    has_sessions = can_fork = False

    def launch(self, prompt: str, session: Session) -> Launch:
        chosen = {"CORAL_MODEL": self.setup.model, "CORAL_EFFORT": self.setup.effort}
        return Launch(self.program, prompt, {name: value for name, value in chosen.items() if value})
