"""What coral itself tells a task's agents, and when. Every prompt is a message in a mailbox."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence

from coral.context import RunContext
from coral.errors import Refused
from coral.harnesses.base import Harness
from coral.ledger import events
from coral.research import prompts
from coral.research.heartbeats import Heartbeats
from coral.research.migration import Resident, plan_moves
from coral.types import Attempt

ACTOR = "research/runtime"
SENDER = "external/coral"
"""Its messages wait for the agent's next turn."""
URGENT_SENDER = "external/heartbeat"
"""Its messages end a turn or a rest, as the operator's do."""
_RANK_WINDOW = 20


class Agenda:
    """Its methods are called inside a transaction, so what they tell is as durable as its cause."""

    def __init__(self, context: RunContext, harnesses: Mapping[str, Harness]) -> None:
        self._context = context
        self._harnesses = harnesses
        self._heartbeats = Heartbeats(context)
        self._researched: set[str] = set()

    def tell(self, agent_ids: Sequence[str], text: str, *causes: str, sender: str = SENDER) -> None:
        self._context.ledger.append(events.MessageSent.of_text(sender, list(agent_ids), text), sender, causes)

    def correct(self, agent_ids: Sequence[str] | None, text: str) -> None:
        """Tells those agents, or all, that scores have changed."""
        self._heartbeats = Heartbeats(self._context)  # Its plateaus were counted on the old ones.
        self.tell(agent_ids or list(self._context.state.heads()), text, sender=URGENT_SENDER)

    def brief(self, agent_id: str) -> str:
        harness = self._harnesses[agent_id]
        return prompts.brief(self._context.definition, self.role(agent_id), harness.advice)

    def role(self, agent_id: str) -> str:
        source = agent_id in self._harnesses and self._harnesses[agent_id].setup.options.get("role_file")
        if not source:
            return ""
        with self._context.folder.extra(source).open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(prompts.MAX_ROLE)

    def enrol(self) -> None:
        """Deals new agents to the islands in turn, and gives each its first prompt."""
        context, islands = self._context, self._context.definition.islands.names
        known = {agent.id for agent in context.state.agents()}
        by_text: dict[str, list[str]] = {}
        for index, (agent_id, harness) in enumerate(self._harnesses.items()):
            if agent_id not in known:
                island = islands[index % len(islands)]
                event = events.WorkspaceInitialized(agent_id=agent_id, commit=context.seed, island=island)
                context.ledger.append(event, "workspace/runtime")
                parts = [] if harness.has_sessions else [self.brief(agent_id)]
                parts += [prompts.warm_start(context.definition)] if self._is_warming() else []
                by_text.setdefault("\n".join(parts) or prompts.BEGIN, []).append(agent_id)
        for text, agent_ids in by_text.items():
            self.tell(agent_ids, text)

    def check_may_submit(self) -> None:
        if self._is_warming():
            raise Refused(
                "This is the warm start: write your notes and end your turn. Coding begins after it."
            )

    def when_idle(self, agent_id: str) -> str | None:
        """Fills its empty mailbox, or else says what it is waiting for."""
        state = self._context.state
        if self._is_warming():
            self.excuse(agent_id)
            return "awaiting team" if self._is_warming() else None
        if self._harnesses[agent_id].has_sessions and any(a.agent_id == agent_id for a in state.pending()):
            return "awaiting result"
        latest = state.attempt(state.agent(agent_id).head)
        self.tell([agent_id], prompts.carry_on(latest if latest and latest.agent_id == agent_id else None))
        return None

    def excuse(self, agent_id: str) -> None:
        """The warm start need not wait for this agent any longer."""
        self._researched.add(agent_id)
        if self._is_warming() and self._researched >= self._harnesses.keys():
            self._context.ledger.append(events.WarmStartEnded(), ACTOR)
            self.tell(list(self._harnesses), f"The warm start is over. {prompts.BEGIN}", sender=URGENT_SENDER)

    def on_result(self, attempt: Attempt, cause: str) -> None:
        if attempt.budget_class != "real":
            return
        if due := list(self._heartbeats.due(attempt)):
            text = prompts.heartbeat(self._context.definition, attempt, due)
            self.tell([attempt.agent_id], text, cause, sender=URGENT_SENDER)
        islands = self._context.definition.islands
        if islands.count > 1 and islands.migration.enabled:
            graded = self._context.state.total("real")
            if graded % islands.migration.every == 0:
                self._plan_migration(graded, cause)

    def _is_warming(self) -> bool:
        return self._context.definition.agents.warmstart.enabled and not self._context.state.run().warmed

    def _plan_migration(self, graded: int, cause: str) -> None:
        state, islands = self._context.state, self._context.definition.islands
        rules, residents = islands.migration, []
        for agent in state.agents():
            if agent.id in self._harnesses:
                recent = state.merits(agent.id, rules.rank_window or min(_RANK_WINDOW, rules.every))
                rested = agent.migrated_at is None or graded - agent.migrated_at >= rules.remigration_cooldown
                free = rested and not agent.destination and not agent.held
                best = max((merit for merit in recent if merit is not None), default=None)
                eligible = free and agent.real_attempts >= rules.min_evals
                residents.append(Resident(agent.id, agent.destination or agent.island, best, eligible))
        chance = random.Random(f"{self._context.run_id}:{graded}")
        for agent_id, island in plan_moves(
            residents, islands.names, rules, graded // rules.every, chance
        ).items():
            self._context.ledger.append(
                events.MigrationPlanned(agent_id=agent_id, island=island), ACTOR, [cause]
            )
