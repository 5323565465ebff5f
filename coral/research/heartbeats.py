"""Which heartbeats an agent has, and which of them a result brings due."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from coral.blueprint.agents import AgentsSection, Heartbeat
from coral.blueprint.heartbeats import PERMANENT, Action, actions_of
from coral.context import RunContext
from coral.errors import Refused
from coral.ledger import events
from coral.ledger.state import State
from coral.runs.report import as_json
from coral.text import one_line, problem_text, table
from coral.types import Attempt

MAX_ACTIONS = 40


def actions_for(agents: AgentsSection, state: State, agent_id: str | None) -> dict[str, Action]:
    """The task's, under the operator's changes, its island's and its own."""
    actions = actions_of(agents)
    own = [f"island/{state.agent(agent_id).island}", f"agent/{agent_id}"] if agent_id else []
    for owner in ("*", *own):
        for name, action in state.heartbeats(owner).items():
            if action:
                actions[name] = Action(**action)
            else:
                actions.pop(name, None)
    return actions


def describe(actions: dict[str, Action], json: bool) -> str:
    if json:
        return as_json(list(actions.values()))
    rows = (
        (
            action.name,
            str(action.every),
            action.trigger + (f" (epsilon {action.epsilon:g})" if action.epsilon else ""),
            "the run's" if action.is_global else "its own",
            one_line(action.prompt, 60),
        )
        for action in actions.values()
    )
    return table(("NAME", "EVERY", "TRIGGER", "COUNTS", "PROMPT"), rows)


def change(context: RunContext, actor: str, agent_id: str | None, verb: str, given: dict[str, Any]) -> None:
    """`set`, `remove` or `reset`, for one agent or for all. An agent's global action is its island's."""
    with context.ledger.transaction():
        actions = actions_for(context.definition.agents, context.state, agent_id)
        owner, name = f"agent/{agent_id}" if agent_id else "*", given.get("name")
        event = events.HeartbeatSet(owner=owner)
        if agent_id and verb != "set":
            _withdraw(context, actor, agent_id, name if verb == "remove" else None)
        if verb == "remove":
            if name in PERMANENT or name not in actions:
                reason = "cannot be removed; raise its --every" if name in PERMANENT else "does not exist"
                raise Refused(f"The heartbeat {one_line(str(name))} {reason}.")
            event = events.HeartbeatSet(owner=owner, name=name)
        elif verb == "set":
            action = _changed(actions, given)
            if agent_id and actor == owner and given.get("global"):
                context.ledger.append(
                    events.HeartbeatSet(owner=owner, name=action.name, withdrawn=True), actor
                )
                owner = f"island/{context.state.agent(agent_id).island}"
                action = replace(action, author=agent_id)
            if len({action.name, *context.state.heartbeats(owner)}) > MAX_ACTIONS:
                raise Refused(
                    f"At most {MAX_ACTIONS} heartbeats can be set. Start over with `coral heartbeat reset`."
                )
            event = events.HeartbeatSet(owner=owner, name=action.name, action=vars(action))
        context.ledger.append(event, actor)


def _withdraw(context: RunContext, actor: str, author: str, name: str | None) -> None:
    """Takes back what an agent set for its island: one heartbeat, or all."""
    island = f"island/{context.state.agent(author).island}"
    for each, action in context.state.heartbeats(island).items():
        if action and action["author"] == author and name in (None, each):
            context.ledger.append(events.HeartbeatSet(owner=island, name=each, withdrawn=True), actor)


def _changed(actions: dict[str, Action], given: dict[str, Any]) -> Action:
    try:
        wanted = Heartbeat.model_validate(given)
    except ValidationError as error:
        raise Refused(problem_text(error)) from error
    action = actions.get(wanted.name, Action(wanted.name)).changed_by(wanted)
    if action.problem():
        raise Refused("A new heartbeat needs --every and --prompt.")
    return action


@dataclass
class _Plateau:
    epsilon: float
    best: float | None = None
    length: int = 0
    counted: int = 0

    def add(self, merit: float | None) -> None:
        self.counted += 1
        # The best moves only with a gain that counts, so small ones can add up to one.
        gained = merit is not None and (
            self.best is None or (merit > self.best and merit - self.best >= self.epsilon * (1 - 1e-9))
        )
        self.best, self.length = (merit, 0) if gained else (self.best, self.length + 1)


class Heartbeats:
    """All counts come from the ledger, so they hold across resumes."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._plateaus: dict[tuple[str | None, str], _Plateau] = {}

    def due(self, attempt: Attempt) -> Iterator[Action]:
        """Call it once for each real attempt, as its result is recorded."""
        state = self._context.state
        own = state.agent(attempt.agent_id).real_attempts
        for action in actions_for(self._context.definition.agents, state, attempt.agent_id).values():
            count = state.total("real") if action.is_global else own
            if action.trigger == "plateau":
                count = self._plateau(attempt, action, count)
            if count and count % action.every == 0:
                yield action

    def _plateau(self, attempt: Attempt, action: Action, graded: int) -> int:
        whose = None if action.is_global else attempt.agent_id
        state, key = self._context.state, (whose, action.name)
        plateau = self._plateaus.get(key)
        if plateau and (plateau.epsilon, plateau.counted + 1) == (action.epsilon, graded):
            plateau.add(attempt.score and attempt.score * self._context.definition.grader.sign)
        else:
            plateau = self._plateaus[key] = _Plateau(action.epsilon)
            for merit in state.merits(whose):
                plateau.add(merit)
        return plateau.length
