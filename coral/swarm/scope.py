"""Main or a Fork while it runs: its agents, their sandboxes, and the public folder that they share."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from coral.agents.team import Team
from coral.blueprint.swarm import MAX_TEST_DELIVERIES, Swarm
from coral.context import RunContext
from coral.engine.disk import DiskWatch
from coral.engine.spec import Image
from coral.gateway.server import Gateway
from coral.grading.grader import Grader
from coral.ledger.lineage import Lineage
from coral.ledger.schema import NEVER
from coral.plugins.roster import ImageFor, Roster
from coral.runs.pins import read_pin
from coral.swarm.member import Member

_LOOK_SECONDS = 0.1
_STANDING_STILL = ("held", "halted", "paused", "stopped")


@dataclass(frozen=True)
class Services:
    """What the host lends to every scope."""

    gateway: Gateway
    watch: DiskWatch
    images: Callable[[RunContext], Mapping[str, Image]]
    """Builds those of a scope's agents, and checks that the operator's keys are there for them."""
    grader: Callable[[RunContext], Grader]
    plugin_image: ImageFor
    main_plugins: Roster


def context_of(run: RunContext, fork_id: str, swarm: Swarm) -> RunContext:
    """A Fork's commits may hold its tests' inputs, so it has a store of its own."""
    context = run.within(fork_id, swarm)
    if fork_id:
        context.store = store = context.scopes.store("")
        needed = {
            commit for agent in context.state.agents() for commit in (agent.head, agent.composer) if commit
        }
        needed |= {plugin.commit for plugin in swarm.plugins}
        if missing := [commit for commit in needed if not store.find_commit(commit)]:
            run.store.copy_to(store, missing, known=[run.seed], scratch=run.folder.scratch)
    return context


class Scope:
    def __init__(self, run: RunContext, services: Services, fork_id: str = "") -> None:
        self.id = fork_id
        self.label = {"kind": "fork", "forkId": fork_id} if fork_id else {"kind": "active"}
        self.lineage = lineage = Lineage(run.state)
        if fork_id:
            created = lineage.data(lineage.fork(fork_id).seq)
            definition, source_id, self.frontier = (
                created["definition"],
                created["sourceId"],
                created["sourceFrontier"],
            )
        else:
            definition, source_id, self.frontier = lineage.active().definition, lineage.active().id, NEVER
        self.source = {"kind": source_id.partition("_")[0], "id": source_id}
        self.definition, self.swarm = definition, Swarm.model_validate(definition)
        self.context = context = context_of(run, fork_id, self.swarm)
        self.max_deliveries = MAX_TEST_DELIVERIES if fork_id else run.settings.max_deliveries
        self.paused = False
        self.changed = threading.Condition(run.state.lock)
        self.pins = {p.id: read_pin(context.store, p.id, p.command, p.commit) for p in self.swarm.plugins}
        self.plugins = (
            Roster(context, services.watch, services.plugin_image) if fork_id else services.main_plugins
        )
        if fork_id:
            self.plugins.set(self.swarm.plugins)
        self._members = {agent.id: Member(self, agent.id) for agent in self.swarm.agents}
        self._shown: dict[str, str] = {}
        self._showing = threading.Lock()
        context.folder.agent_logs.mkdir(exist_ok=True)
        public = context.folder.public
        for folder, present in ((public.heads, self._members), (public.pins, self.pins)):
            for former in (
                path for path in folder.iterdir() if path.name.removesuffix(".commit") not in present
            ):
                shutil.rmtree(former) if former.is_dir() else former.unlink()
        for plugin in self.swarm.plugins:
            context.store.show_head(public.pins / plugin.id, plugin.commit)
        self.images = services.images(context)
        self.team = Team(context, self.images, services.gateway, services.watch, self._members.__getitem__)

    def is_open(self) -> bool:
        return not self.id or not self.lineage.fork(self.id).decided

    def show_heads(self) -> None:
        """Called before each turn, so that a message never arrives ahead of its sender's commit."""
        context = self.context
        with self._showing:
            for agent_id, head in context.state.heads().items():
                if self._shown.get(agent_id) != head:
                    context.store.show_head(context.folder.public.heads / agent_id, head)
                    context.store.set_ref(f"heads/coral/{agent_id}", head)
                    self._shown[agent_id] = head

    def newest_thread(self, threads: Iterable[str]) -> str:
        """The one that a turn with inputs from these goes on with."""
        return max(set(threads), key=self.lineage.thread_start)

    def deliveries(self, thread: str) -> int:
        """With those that running turns have been promised."""
        running = (member.actions.intents for member in self._members.values())
        promised = (
            send for intents in running if intents and intents.thread == thread for send in intents.sends
        )
        return self.lineage.deliveries(thread) + sum(len(send.recipients) for send in promised)

    def running(self) -> dict[str, int]:
        """How many messages each turn that is under way has taken."""
        with self.changed:
            return {
                agent_id: len(member.inputs) for agent_id, member in self._members.items() if member.inputs
            }

    def is_drained(self) -> bool:
        waiting = self.context.state.mailbox_sizes()
        return not self.running() and all(
            self.team.agents[id].state in _STANDING_STILL for id in waiting.keys() & self.team.agents
        )

    def wait_until(self, is_done: Callable[[], object], gives_up: Callable[[], object]) -> bool:
        """`gives_up` is called with no lock held."""
        while not (self.context.ending.haste or gives_up()):
            with self.changed:
                if self.changed.wait_for(is_done, _LOOK_SECONDS):
                    return True
        return False

    def pause(self, paused: bool) -> None:
        """Running turns go on, and mail still arrives."""
        with self.changed:
            self.paused = paused
        for agent in self.team.agents.values():
            agent.wake()
