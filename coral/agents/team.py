"""All the agents of a run: enrolling them, waking them for their mail, and stopping them."""

from __future__ import annotations

import threading

from coral.agents import prompts
from coral.agents.agent import Agent
from coral.agents.harness import CommandHarness
from coral.agents.quarters import Quarters, make_writable_folder
from coral.agents.requests import AgentRequests
from coral.context import RunContext
from coral.engine import disk
from coral.engine.spec import Image
from coral.errors import CoralError, Refused
from coral.grading.queue import GradingQueue
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.text import one_line


class Team:
    def __init__(self, context: RunContext, image: Image, queue: GradingQueue, watch: disk.DiskWatch) -> None:
        self._context = context
        self._may_begin = threading.Event()
        self._threads: list[threading.Thread] = []
        self.agents: dict[str, Agent] = {}
        for folder in context.folder.shared:
            make_writable_folder(folder)
        for agent_id in context.definition.agents.ids:
            requests = AgentRequests(context, queue, agent_id)
            quarters = Quarters(context, image, watch, agent_id, requests.handlers())
            harness = CommandHarness(context.definition.agents.runtime_options.command)
            self.agents[agent_id] = Agent(context, agent_id, harness, quarters, requests)
        self._enrol()
        context.ledger.listen(self._on_event)

    def prepare(self) -> None:
        """Starts every sandbox, in the background. No turn runs before `begin`."""
        self._threads = [self._context.spawn(self._run, agent) for agent in self.agents.values()]

    def require(self, agent_id: str) -> Agent:
        if agent_id not in self.agents:
            raise Refused(
                f"This run has no agent '{one_line(agent_id)}'. Its agents: {', '.join(self.agents)}."
            )
        return self.agents[agent_id]

    def begin(self) -> None:
        self._may_begin.set()

    def await_sandboxes(self) -> None:
        for agent in self.agents.values():
            agent.prepared.wait()

    def retire(self) -> None:
        for agent in self.agents.values():
            agent.retire()
        self._may_begin.set()

    def interrupt(self) -> None:
        for agent in self.agents.values():
            agent.interrupt()

    def is_finished(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def close(self) -> None:
        while not self.is_finished():
            # Repeated, since a sandbox that was still starting cannot be stopped yet.
            for agent in self.agents.values():
                agent.kill()
            self._may_begin.set()
            next((thread for thread in self._threads if thread.is_alive()), self._threads[0]).join(0.1)
        disk.make_removable([self._context.folder.agents, *self._context.folder.shared])

    def _run(self, agent: Agent) -> None:
        agent.run(self._may_begin)
        if all(each.halted for each in self.agents.values()):
            raise CoralError(f"No agent can go on. {agent.id}: {agent.halted}.")

    def _enrol(self) -> None:
        context, ledger = self._context, self._context.ledger
        with ledger.transaction():
            known = {agent.id for agent in context.state.agents()}
            if new := [agent_id for agent_id in self.agents if agent_id not in known]:
                for agent_id in new:
                    ledger.append(
                        events.WorkspaceInitialized(agent_id=agent_id, commit=context.seed),
                        "workspace/runtime",
                    )
                kick_off = events.MessageSent.of_text(prompts.SENDER, new, prompts.brief(context.definition))
                ledger.append(kick_off, prompts.SENDER)

    def _on_event(self, event: events.Event, _envelope: Envelope) -> None:
        # What coral tells an agent after its turn is read by that agent's own loop, at its own pace.
        if isinstance(event, events.MessageSent) and event.sender != prompts.SENDER:
            for recipient in event.to:
                if agent := self.agents.get(recipient.removeprefix("agent/")):
                    agent.wake()
