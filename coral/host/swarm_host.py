"""The host of a swarm: it runs Main, and carries out the operator's Forks and decisions."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from coral import faults, json_text
from coral.agents.team import Team
from coral.blueprint.definition import Definition
from coral.blueprint.grants import Consent
from coral.blueprint.swarm import Plugin, Swarm
from coral.context import Haste, RunContext
from coral.engine.sandbox import Sandbox
from coral.engine.spec import Image, Spec
from coral.errors import CoralError, Refused
from coral.grading.grader import Grader
from coral.host.conditions import met_condition
from coral.host.creation import operator
from coral.host.host import Host
from coral.host.images import Images, plugin_image
from coral.host.readiness import check_environment, describe_budget, describe_dormant
from coral.ledger.chain import Envelope
from coral.ledger.lineage import Fork, Lineage
from coral.plugins.roster import Roster, each_at_once
from coral.plugins.runtime import MAX_LINE
from coral.progress import Progress
from coral.runs.decisions import Decision, check_approval
from coral.runs.pins import Pin
from coral.sandbox import paths
from coral.sandbox.wire import Wire
from coral.swarm import deciding, proposing
from coral.swarm.forking import Forks
from coral.swarm.scope import Scope, Services, context_of
from coral.text import count

_VIEW_EVENTS = 100
_Operation = Callable[[dict[str, Any], Callable[[str], None]], dict[str, Any]]
"""Takes the request, and a way to tell its client of progress that raises if the client has gone."""


class SwarmHost(Host):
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
        self._operations = 0
        operations: dict[str, _Operation] = {
            "propose": self._propose,
            "fork": self._fork,
            "test": self._test,
            "deliver": self._deliver,
            "approve": self._approve,
            "deny": self._deny,
        }
        self._handlers |= {op: functools.partial(self._operate, each) for op, each in operations.items()}
        self._handlers["requests"] = self._handle_requests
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

    def release(self) -> None:
        """Stops a host on standby, once it has done what other commands have asked of it meanwhile."""
        said = False
        while not self._closing and not self.context.ending.haste:
            with self.context.state.lock:
                if not self._operations:
                    return self.stop()
            if not said:
                self._progress.note("Waiting for the work of another command, which this one is hosting.")
            said = not self.context.ending.wait(Haste.DRAIN, 0.05)
        return None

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
        with _as_refusal():
            return plugin_image(context, plugin, pin, self._building)

    def _handle_plugin(self, wire: Wire, request: dict[str, Any]) -> None:
        """For its page, and for input from outside. The details follow, since they can be large."""
        given, plugin_id, action = wire.receive(MAX_LINE), request["plugin"], request["action"]
        if action == "read":
            recent = self.context.state.events_about(
                f"plugin/{plugin_id}", "", count=_VIEW_EVENTS, newest=True
            )
            given["events"] = [event for event in recent if event["actor"] == f"plugin/{plugin_id}"]
        wire.send(answer=self._plugins.require(plugin_id).ask(action, **given))

    def _images_for(self, context: RunContext) -> Mapping[str, Image]:
        with _as_refusal():
            check_environment(context.definition)
            return Images(context, self._building).for_agents()

    def _grader_for(self, context: RunContext) -> Grader:
        """Packages that a Proposal added never enter the grader's image, so that is made as at deployment."""
        deployed = Definition.model_validate(context.state.run().definition).sandbox
        own = replace(context, definition=context.definition.model_copy(update={"sandbox": deployed}))
        with _as_refusal():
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

    def _operate(self, operation: _Operation, wire: Wire, request: dict[str, Any]) -> None:
        with self.context.state.lock:
            self._require_ingress()
            self._operations += 1
        try:
            wire.send(**operation(request, lambda text: wire.send(progress=text)))
        finally:
            with self.context.state.lock:
                self._operations -= 1

    def _handle_requests(self, wire: Wire, request: dict[str, Any]) -> None:
        wire.send(requests=self._forks.requests(self._lineage.source(request["source"])))

    def _propose(self, request: dict[str, Any], _tell: object) -> dict[str, Any]:
        file = Path(request["file"])

        def find_seed(written: str, _scratch: Path) -> Path:
            if not (folder := file.parent / written).is_dir():
                raise Refused(f"There is no folder {folder}.")
            return folder

        with _as_refusal(), file.open("rb") as opened:
            text = opened.read(json_text.MAX_BYTES + 1)
        with self._deciding:
            draft = proposing.draft(self.context, text, str(file), request["reason"], find_seed)
            return {"id": proposing.record(self.context, draft, operator())["data"]["proposalId"]}

    def _fork(self, request: dict[str, Any], _tell: object) -> dict[str, Any]:
        found, runs_tests = request["source"], request["tests"]
        if runs_tests:
            self._require_budget()
        if not found.startswith("fork_"):
            source = self._lineage.source(found)
            active = self._lineage.active()
            with _as_refusal():
                for each in [source, *[active] * ("grader" in active.definition)] * runs_tests:
                    check_environment(
                        self.context.definition.with_swarm(Swarm.model_validate(each.definition))
                    )
            found = self._forks.create(source, operator(), request["grants"], runs_tests=runs_tests)
        elif self._lineage.fork(found).baseline_of:
            raise Refused(f"{found} is a throwaway Fork of Main. Name the Fork that it is compared with.")
        return {"id": found}

    def _test(self, request: dict[str, Any], _tell: object) -> dict[str, Any]:
        self._record_start()
        self._forks.test(request["fork"])
        return {}

    def _deliver(self, request: dict[str, Any], _tell: object) -> dict[str, Any]:
        self._require_budget()
        self._record_start()
        return {"event": self._forks.deliver(request["fork"], self._message(request["to"], request["text"]))}

    def _require_budget(self) -> None:
        if met := met_condition(self.context, self._seconds()):
            raise Refused(f"No Fork can run, because {met[1]}. Raise run.stop.{met[0]} with `coral start`.")

    def _deny(self, request: dict[str, Any], _tell: object) -> dict[str, Any]:
        deciding.deny(self.context, _decision(request))
        return {}

    def _approve(self, request: dict[str, Any], tell: Callable[[str], None]) -> dict[str, Any]:
        context, decision = self.context, _decision(request)
        with self._deciding:
            main = self._main
            check_approval(self._lineage, decision, main.running())
            self._check_it_can_start(self._lineage.fork(decision.fork_id))

            def gives_up() -> bool:
                if running := main.running():
                    tell(f"Waiting for {count(len(running), 'turn')} to end: {', '.join(running)}")
                return self._closing

            main.pause(True)
            try:
                if not main.wait_until(lambda: not main.running(), gives_up):
                    raise Refused(
                        "The run is stopping, so nothing was approved. Approve it after `coral start`."
                    )
                revision_id = deciding.approve(context, decision)
            except BaseException:
                main.pause(False)
                raise
            self._replace_main()
        return {"revisionId": revision_id}

    def _check_it_can_start(self, fork: Fork) -> None:
        """A Revision whose sandboxes cannot start would stop the run at every start."""
        context = context_of(
            self.context, fork.id, Swarm.model_validate(self._lineage.source(fork.source_id).definition)
        )
        with _as_refusal():
            if not self._standby:
                check_environment(context.definition)
            if not fork.tested:
                image = next(iter(Images(context, self._building).for_agents().values()))
                command = paths.python_command("supervisor", "agent")
                spec = Spec(
                    "agent", image, command, context.limits, run_id=context.run_id, scratch=[paths.TEMP]
                )
                Sandbox(context.engine, spec).close()

    def _replace_main(self) -> None:
        try:
            self.team.close()
            self._main = self._open_main()
            self._main.show_heads()
            if not self._standby:
                self.team.prepare()
                self._start_plugins()
                self.team.begin()
        except Exception as error:
            self.context.fail(error)
            raise Refused(
                f"The Revision is active, but the run has stopped. {error}\nEach start tries it again. To "
                f"go back, "
                "fork and approve the Revision before it."
            ) from error


def _decision(request: dict[str, Any]) -> Decision:
    name = request.pop("by")
    return Decision(human=operator() if name is None else f"human/{name}", **request)


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    """For a fault that is the request's, and no reason to end the run."""
    try:
        yield
    except (CoralError, FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise Refused(faults.explain(error)) from error
