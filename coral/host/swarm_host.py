"""The host of a swarm: beside running Main, it carries out the operator's Proposals, Forks and decisions."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from coral import json_text
from coral.blueprint.swarm import Swarm
from coral.context import Haste, RunContext
from coral.engine.sandbox import Sandbox
from coral.engine.spec import Spec
from coral.errors import Refused
from coral.host.conditions import met_condition
from coral.host.images import Images
from coral.host.main_host import MainHost, as_refusal
from coral.host.operator import operator
from coral.host.readiness import check_environment
from coral.ledger.lineage import Fork
from coral.progress import Progress
from coral.runs.decisions import Decision, check_approval
from coral.sandbox import paths
from coral.sandbox.wire import Wire
from coral.swarm import deciding, proposing
from coral.swarm.scope import context_of
from coral.text import count

_Operation = Callable[[dict[str, Any], Callable[[str], None]], dict[str, Any]]
"""Takes the request, and a way to tell its client of progress that raises if the client has gone."""


class SwarmHost(MainHost):
    def __init__(self, context: RunContext, progress: Progress, *, standby: bool = False) -> None:
        super().__init__(context, progress, standby=standby)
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

    def release(self) -> None:
        """Stops a host on standby, once it has done what other commands have asked of it meanwhile."""
        say_at = time.monotonic() + 0.5  # Its own request is counted for a moment after the answer.
        while not self._closing and not self.context.ending.haste:
            with self.context.state.lock:
                if not self._operations:
                    return self.stop()
            if time.monotonic() > say_at:
                self._progress.note("Waiting for the work of another command, which this one is hosting.")
                say_at = math.inf
            self.context.ending.wait(Haste.DRAIN, 0.05)
        return None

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

        with as_refusal(), file.open("rb") as opened:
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
            with as_refusal():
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
        with as_refusal():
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
                f"go back, fork and approve the Revision before it."
            ) from error


def _decision(request: dict[str, Any]) -> Decision:
    name = request.pop("by")
    return Decision(human=operator() if name is None else f"human/{name}", **request)
