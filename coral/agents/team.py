"""The agents of a run or a Fork: starting them, waking them for their mail, and stopping them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping

from coral.agents.agent import Agent
from coral.agents.approvals import Approver
from coral.agents.duty import Duty
from coral.agents.quarters import Quarters, make_writable_folder
from coral.agents.refusals import Refusals
from coral.blueprint.team import harnesses_of, hosts_of
from coral.context import RunContext
from coral.engine import disk
from coral.engine.client import EngineError
from coral.engine.spec import Image
from coral.errors import Halted, Refused
from coral.gateway.caller import Caller
from coral.gateway.server import Gateway
from coral.ledger import events
from coral.ledger.chain import Envelope
from coral.network.policy import Policy, granted_routes
from coral.research.agenda import SENDER
from coral.text import one_line


class Team:
    def __init__(
        self,
        context: RunContext,
        images: Mapping[str, Image],
        gateway: Gateway,
        watch: disk.DiskWatch,
        duty_of: Callable[[str], Duty],
    ) -> None:
        """`images` are by runtime."""
        self._context = context
        self._may_begin = threading.Event()
        self._threads: list[threading.Thread] = []
        self.agents: dict[str, Agent] = {}
        self.fault: EngineError | None = None
        """A Fork may ask for what the engine cannot give, and that must not end the run."""
        publics = map(context.folder.scope, context.definition.islands.names)
        self._shared = [folder for public in publics for folder in (public.notes, public.skills)]
        for folder in self._shared:
            make_writable_folder(folder)
        for agent_id, harness in harnesses_of(context.definition).items():
            duty, refusals = duty_of(agent_id), Refusals(context, agent_id)
            name = f"{context.state.scope}/agent/{agent_id}".lstrip("/")
            caller = Caller(name, harness.models, harness.setup.research, refusals.record)
            handlers = duty.handlers()
            if not harness.setup.own_login:
                handlers["gateway"] = gateway.handler(caller)
            if (approver := Approver(context, agent_id, harness, caller)).is_needed:
                handlers["approval"] = context.guarded(approver)
            if hosts := hosts_of(context.definition, harness):
                from coral.network.proxy import Proxy

                policy = Policy(granted_routes(hosts, context.state.grants()))
                handlers["proxy"] = context.guarded(Proxy(policy, refusals.record))
            quarters = Quarters(context, images, watch, agent_id, harness, handlers)
            self.agents[agent_id] = Agent(context, agent_id, harness, quarters, caller, duty)
        self._stop_listening = context.ledger.listen(self._on_event)

    def prepare(self) -> None:
        """Starts every sandbox, in the background. No turn runs before `begin`."""
        gap = self._context.definition.agents.stagger_seconds
        self._threads = [
            self._context.spawn(self._run, agent, index * gap)
            for index, agent in enumerate(self.agents.values())
        ]

    def _run(self, agent: Agent, delay: float) -> None:
        try:
            agent.run(self._may_begin, delay, self._on_halt)
        except EngineError as error:
            if not self._context.state.scope:
                raise
            self.fault = error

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
        self._stop_listening()
        disk.make_removable([self._context.folder.agents, *self._shared])

    def _on_halt(self, agent: Agent) -> None:
        if all(each.halted for each in self.agents.values()):
            raise Halted(f"No agent can go on. {agent.id}: {str(agent.halted).removesuffix('.')}.")

    def _on_event(self, event: events.Event, envelope: Envelope) -> None:
        # What coral tells an agent after its turn is read by that agent's own loop, at its own pace.
        if isinstance(event, events.MessageSent) and (
            envelope["actor"] != SENDER or self._context.definition.swarm
        ):
            for recipient in event.recipients:
                if agent := self.agents.get(recipient):
                    agent.wake()
        elif isinstance(event, events.MigrationPlanned):
            self.agents[event.agent_id].wake()
        elif isinstance(event, events.AgentSteered):
            self.agents[event.agent_id].steer()
        elif isinstance(event, events.AttemptGraded) and (
            agent := self.agents.get(self._context.state.find_attempt(event.commit_hash).agent_id)
        ):
            agent.on_graded()
