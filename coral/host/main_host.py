"""Keeps a swarm going: Main, its plugins, and Forks that have work."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from coral import faults
from coral.agents.team import Team
from coral.blueprint.definition import Definition
from coral.blueprint.grants import Consent
from coral.blueprint.swarm import Plugin
from coral.context import RunContext
from coral.engine.spec import Image
from coral.errors import CoralError, Refused
from coral.grading.grader import Grader
from coral.host.host import Host
from coral.host.images import Images, plugin_image
from coral.host.readiness import check_environment, describe_budget, describe_dormant
from coral.ledger.chain import Envelope
from coral.ledger.lineage import Fork, Lineage
from coral.plugins.roster import Roster, each_at_once
from coral.plugins.runtime import MAX_LINE
from coral.progress import Progress
from coral.runs.pins import Pin
from coral.sandbox.wire import Wire
from coral.swarm.forking import Forks
from coral.swarm.scope import Scope, Services

_VIEW_EVENTS = 100
_RESTART_SECONDS = 15


class MainHost(Host):
    def __init__(self, context: RunContext, progress: Progress, *, standby: bool = False) -> None:
        """On `standby` it serves the operator, but Main takes no turns."""
        super().__init__(context, progress)
        self._standby = standby
        self._lineage = Lineage(context.state)
        self._building = progress
        self._plugins = Roster(context, self._watch, self._plugin_image)
        self._services = Services(
            self._gateway, self._watch, self._images_for, self._grader_for, self._plugin_image, self._plugins
        )
        self._forks = Forks(context, self._services)
        self._main = self._open_main()
        self._deciding = threading.Lock()
        self._closing = False
        self._handlers["plugin"] = self._handle_plugin

    @property
    def team(self) -> Team:
        return self._main.team

    def prepare(self, consent: Consent) -> None:
        if not self._standby:
            self._main.show_heads()
            self.team.prepare()
            self._start_plugins()
            self._building = Progress()  # From here on, the terminal shows the run.
            for line in describe_dormant(self.context):
                self._progress.note(line)
            for line in describe_budget(self.context):
                self._progress.note(line)

    def send(self, agent_ids: Sequence[str], text: str) -> Envelope:
        with self.context.state.lock:
            self._require_ingress()
            if self._standby:
                raise Refused("The run is not running. `coral resume -i TEXT` starts it with a message.")
            self._record_start()
            return super().send(agent_ids or list(self.context.state.heads()), text)

    def stop(self, *, now: bool = False) -> None:
        """Closes ingress, and lets Main work off its mail first."""
        closing, self._closing = self._closing, True
        if now:
            super().stop(now=True)
        elif not closing:
            self.context.spawn(self._drain)

    def _begin_work(self) -> None:
        """An opening in which nothing happens leaves no event."""
        if self._standby:
            return
        context, unfinished = self.context, self._forks.unfinished()
        if unfinished or context.state.mailbox_sizes() or not context.state.run().stop_reason:
            self._record_start()
        self._check_conditions()
        if not context.ending.haste:
            self.team.begin()
            for fork in unfinished:
                context.spawn(self._finish, fork)

    def _check_conditions(self) -> None:
        if not self._standby or self._forks.live:  # A decision spends nothing, so it needs no budget.
            super()._check_conditions()

    def _finish(self, fork: Fork) -> None:
        try:
            self._forks.test(fork.id) if fork.runs_tests and not fork.tested else self._forks.deliver(fork.id)
        except Refused as refusal:
            self._progress.note(str(refusal))

    def _drain(self) -> None:
        context, said = self.context, ""
        deadline = time.monotonic() + context.settings.drain_seconds

        def gives_up() -> bool:
            nonlocal said
            running, sizes = self._main.running(), context.state.mailbox_sizes()
            mail = (
                f"{id} {n - running.get(id, 0)} pending{', running' * (id in running)}"
                for id, n in sizes.items()
            )
            if sizes and (line := f"Draining: {'; '.join(mail)}.") != said:
                self._progress.note(said := line)
            return time.monotonic() >= deadline

        context.spawn(self._forks.close)
        if not self._standby:
            with self._deciding:
                self._plugins.stop_runtimes()
                self._main.wait_until(self._main.is_drained, gives_up)
        super().stop()

    def _wind_down(self) -> None:
        with self._deciding:
            self._plugins.stop_runtimes()
            self._dismiss_team()

    def _end_work(self) -> None:
        self.stop(now=True)
        with self._deciding:
            self.team.close()
            self._plugins.close()
        self._forks.close()
        self._gateway.close()

    def _activity(self) -> dict[str, Any]:
        with self.context.state.lock:
            forks = {
                fork_id: {agent.id: agent.state for agent in scope.team.agents.values()}
                for fork_id, scope in list(self._forks.live.items())
            }
            plugins = {
                id: {"state": each.state, "title": each.title, "problem": each.problem}
                for id, each in self._plugins.instances.items()
            }
            activity = super()._activity()
            if self._standby:
                activity["agents"] = dict.fromkeys(activity["agents"], "stopped")
            return {
                **activity,
                "running": self._main.running(),
                "forks": forks,
                "testing": sorted(self._forks.testing),
                "standby": self._standby,
                "plugins": plugins,
                "draining": self._closing,
            }

    def _open_main(self) -> Scope:
        standing_by = replace(self._services, images=lambda _: {})
        main = Scope(self.context, standing_by if self._standby else self._services)
        self.context.definition, self._images = main.context.definition, main.images
        return main

    def _start_plugins(self) -> None:
        each_at_once(self._plugins.set(self._main.swarm.plugins), lambda each: each.start(self._admit))

    def _admit(self) -> None:
        self._require_ingress()
        self._record_start()

    def _plugin_image(self, context: RunContext, plugin: Plugin, pin: Pin) -> Image:
        with as_refusal():
            return plugin_image(context, plugin, pin, self._building)

    def _handle_plugin(self, wire: Wire, request: dict[str, Any]) -> None:
        """For its page, and for input from outside. The details follow, since they can be large."""
        given, plugin_id, action = wire.receive(MAX_LINE), request["plugin"], request["action"]
        if action == "read":
            recent = self.context.state.events_about(
                f"plugin/{plugin_id}", "", count=_VIEW_EVENTS, newest=True
            )
            given["events"] = [event for event in recent if event["actor"] == f"plugin/{plugin_id}"]
        # One that is being replaced or restarted will be back in a moment.
        deadline = time.monotonic() + _RESTART_SECONDS * (not self._standby)
        while not self._plugins.is_running(plugin_id) and not self._closing and time.monotonic() < deadline:
            time.sleep(0.05)
        wire.send(answer=self._plugins.require(plugin_id).ask(action, **given))

    def _images_for(self, context: RunContext) -> Mapping[str, Image]:
        with as_refusal():
            check_environment(context.definition)
            return Images(context, self._building).for_agents()

    def _grader_for(self, context: RunContext) -> Grader:
        """Packages that a Proposal added never enter the grader's image, so that is made as at deployment."""
        deployed = Definition.model_validate(context.state.run().definition).sandbox
        own = replace(context, definition=context.definition.model_copy(update={"sandbox": deployed}))
        with as_refusal():
            return Images(context, self._building).make_grader(
                self._gateway, Images(own, self._building).grader
            )

    def _require_agent(self, agent_id: str) -> None:
        """By the ledger, since Main's team is replaced a moment after its Revision."""
        if self.context.state.agent(agent_id).removed:
            raise Refused(f"The agent {agent_id} has been removed from the swarm.")

    def _require_ingress(self) -> None:
        if self._closing or self.context.ending.haste:
            raise Refused("The run is stopping, and takes no more input. Try again after `coral start`.")


@contextlib.contextmanager
def as_refusal() -> Iterator[None]:
    """For a fault that is the request's, and no reason to end the run."""
    try:
        yield
    except (CoralError, FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise Refused(faults.explain(error)) from error
