"""Heartbeats: prompts that come due as an agent's attempts are graded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from coral.blueprint.agents import AgentsSection, Heartbeat
from coral.yaml_text import Key

PERMANENT = ("reflect", "consolidate")


@dataclass(frozen=True)
class Action:
    name: str
    every: int = 0
    prompt: str = ""
    trigger: str = "interval"
    is_global: bool = False
    """It counts the whole run's attempts, and reaches whoever made the one that is due."""
    epsilon: float = 0
    author: str = ""
    """The agent that wrote it for others, if one did."""

    def changed_by(self, given: Heartbeat) -> Action:
        return replace(
            self,
            every=given.every or self.every,
            prompt=given.prompt or self.prompt,
            trigger=given.trigger or self.trigger,
            is_global=self.is_global if given.is_global is None else given.is_global,
            epsilon=self.epsilon if given.options.epsilon is None else given.options.epsilon,
        )

    def problem(self) -> str | None:
        if not self.every or not self.prompt.strip():
            return f"the heartbeat {self.name} needs `every` and a prompt."
        return None


DEFAULTS = (
    Action(
        "reflect",
        1,
        "Reflect on this result. Was it what you expected, and why? If it taught you something, put that "
        "in a short note in {shared_dir}/notes/, with the attempt's hash. Then go on to your next attempt.",
    ),
    Action(
        "consolidate",
        10,
        "Read the recent notes in {shared_dir}/notes/ beside `coral log`. Write or update one summary there: "
        "what works, what does not, and what is still open. Then go on.",
        is_global=True,
    ),
    Action(
        "lint_wiki",
        10,
        "Tidy {shared_dir}/notes/: merge duplicates, and correct what later results contradict. "
        "`coral notes --audit` lists claims that lack evidence. Then go on.",
        is_global=True,
    ),
    Action(
        "pivot",
        5,
        "Your recent attempts have not beaten your best, so stop refining this approach. See what nobody has "
        "tried, in `coral log` and the notes, choose something different in kind, and give it a few "
        "attempts.",
        trigger="plateau",
    ),
)


def actions_of(agents: AgentsSection) -> dict[str, Action]:
    actions = {action.name: action for action in DEFAULTS}
    for name, every in (("reflect", agents.reflect_every), ("consolidate", agents.heartbeat_every)):
        actions[name] = replace(actions[name], every=every or actions[name].every)
    for given in agents.heartbeat:
        actions[given.name] = actions.get(given.name, Action(given.name)).changed_by(given)
    return actions


def problems_of(agents: AgentsSection) -> Iterator[tuple[Key, str]]:
    actions = actions_of(agents)
    for index, given in enumerate(agents.heartbeat):
        if problem := actions[given.name].problem():
            yield ("heartbeat", index), problem
