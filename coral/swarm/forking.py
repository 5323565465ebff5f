"""Makes Forks, and runs their tests beside Main."""

from __future__ import annotations

import contextlib
import json
import shutil
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from coral.blueprint.grants import How
from coral.blueprint.swarm import Swarm, Test
from coral.context import RunContext
from coral.errors import Refused
from coral.grading.grader import Grader
from coral.grading.runner import Cancelled
from coral.ledger import events, swarm_events
from coral.ledger.lineage import Fork, Lineage, Source
from coral.ledger.reducer import SEED
from coral.runs.folder import RunFolder
from coral.runs.trials import thread_of_test
from coral.store import chains
from coral.swarm.asking import is_plugin_key, new_requests, still_to_grant
from coral.swarm.proposing import record_id
from coral.swarm.scope import Scope, Services
from coral.types import Attempt

ACTOR = "swarm/runtime"


class Interrupted(Refused):
    pass


class Forks:
    def __init__(self, context: RunContext, services: Services) -> None:
        self.live: dict[str, Scope] = {}
        self.testing: set[str] = set()
        self._closing = False
        self._context = context
        self._services = services
        self._lineage = Lineage(context.state)
        self._graders: set[Grader] = set()
        self._locks: dict[str, threading.Lock] = {}

    def requests(self, source: Source) -> dict[str, str]:
        return still_to_grant(self._lineage, source, self._context.settings)

    def create(self, source: Source, human: str, grants: Mapping[str, How], *, runs_tests: bool) -> str:
        context, lineage = self._context, self._lineage
        requests = self.requests(source)
        if missing := [name for name in requests if name not in grants and not is_plugin_key(name)]:
            raise Refused(f"{source.id} asks for what was not granted: {', '.join(sorted(missing))}.")
        with context.ledger.transaction():
            for request in requests.keys() & grants.keys():
                held_for = source.id if is_plugin_key(request) else None
                context.ledger.append(
                    events.Granted(request=request, how=grants[request], source=held_for), human
                )
            active = lineage.active()
            common = {"base_revision": active.id, "runs_tests": runs_tests}
            fork_id = self._record(
                source,
                human,
                **common,
                source_kind=source.kind,
                requests=new_requests(lineage, source.definition, context.settings),
            )
            if "grader" in active.definition:
                heads = {agent_id: {"head": head} for agent_id, head in context.state.heads().items()}
                main = replace(active, agents=heads, frontier=context.state.last_seq())
                self._record(main, human, **common, source_kind="main", requests={}, baseline_of=fork_id)
        return fork_id

    def unfinished(self) -> list[Fork]:
        """Those that a stop or a kill left with tests to run, or with mail."""
        return [
            fork
            for fork in self._lineage.forks()
            if not fork.decided
            and ((fork.runs_tests and not fork.tested) or self._context.state.within(fork.id).mailbox_sizes())
        ]

    def test(self, fork_id: str) -> None:
        """Whatever has run already is not run again."""
        with (
            self._locks.setdefault(fork_id, threading.Lock()),
            self._testing(fork_id),
            ThreadPoolExecutor(1) as beside,
        ):
            if self._lineage.fork(fork_id).tested:
                return
            baseline = self._lineage.baseline(fork_id)
            compared = beside.submit(self._run_tests, baseline, fork_id) if baseline else None
            self._run_tests(self._lineage.fork(fork_id), fork_id)
            if baseline and compared:
                compared.result()
                shutil.rmtree(RunFolder(self._context.folder.path, baseline.id).agents, ignore_errors=True)
            with self._context.ledger.transaction():
                self._require_going(fork_id)
                self._context.ledger.within(fork_id).append(swarm_events.ForkTested(fork_id=fork_id), ACTOR)

    def deliver(self, fork_id: str, message: events.MessageSent | None = None) -> str | None:
        """Runs a Fork until its mailboxes are empty. Returns the message's event."""
        with self._locks.setdefault(fork_id, threading.Lock()), self._running(fork_id) as scope:
            with scope.context.ledger.transaction():
                self._require_going(fork_id)
                for agent_id in message.recipients if message else ():
                    scope.team.require(agent_id)
                sent = scope.context.ledger.append(message, message.sender)["id"] if message else None
            self._drain(scope, fork_id)
        return sent

    def close(self) -> None:
        """Interrupts every Fork, and returns once their sandboxes are gone."""
        self._closing = True
        for grader in list(self._graders):
            grader.close()
        for lock in list(self._locks.values()):
            with lock:
                pass

    def _record(self, source: Source, human: str, **facts: Any) -> str:
        fork_id = record_id("fork", [source.id, source.heads, human, self._context.state.last_seq()])
        created = swarm_events.ForkCreated(
            fork_id=fork_id,
            source_id=source.id,
            source_frontier=source.frontier,
            definition=source.definition,
            agent_heads=source.heads,
            **facts,
        )
        cause = self._context.state.event(source.seq)
        assert cause
        self._context.ledger.within(fork_id).append(created, human, [cause["id"]])
        return fork_id

    @contextlib.contextmanager
    def _testing(self, fork_id: str) -> Iterator[None]:
        self.testing.add(fork_id)
        try:
            yield
        finally:
            self.testing.remove(fork_id)

    @contextlib.contextmanager
    def _running(self, fork_id: str) -> Iterator[Scope]:
        scope = Scope(self._context, self._services, fork_id)
        with contextlib.closing(scope.plugins), contextlib.closing(scope.team):
            self.live[fork_id] = scope
            try:
                scope.team.prepare()
                scope.team.begin()
                yield scope
            finally:
                del self.live[fork_id]

    def _require_going(self, fork_id: str) -> None:
        if verdict := self._lineage.fork(fork_id).verdict:
            raise Interrupted(f"{fork_id} has been {verdict}, so it runs no more.")
        if self._closing or self._context.ending.haste:
            why = self._context.ending.detail or "the operator stopped it"
            raise Interrupted(f"The run is stopping, because {why}. {fork_id} goes on at its next start.")

    def _drain(self, scope: Scope, owner: str) -> None:
        def is_drained() -> bool:
            return not scope.running() and not scope.context.state.mailbox_sizes()

        def require_going() -> None:
            self._require_going(owner)
            if scope.team.fault:
                raise Refused(f"{scope.id} cannot run. {scope.team.fault}")

        while not scope.wait_until(is_drained, require_going):
            require_going()

    def _run_tests(self, fork: Fork, owner: str) -> None:
        """The graded ones come first, so that a Proposal's own tests cannot coach its agents for them."""
        judge = self._lineage.source(fork.base)
        self._require_going(owner)
        with self._running(fork.id) as scope:
            if "grader" in judge.definition and not fork.graded:
                for test in Swarm.model_validate(judge.definition).tests:
                    self._run_test(scope, owner, test)
                self._grade(scope, judge, owner)
            for test in scope.swarm.tests:
                self._run_test(scope, owner, test)

    def _run_test(self, scope: Scope, owner: str, test: Test) -> None:
        ledger = scope.context.ledger
        thread = thread_of_test(scope.id, test.model_dump(exclude_defaults=True), scope.swarm.stored())
        members = {f"agent/{agent.id}" for agent in scope.swarm.agents}
        self._drain(scope, owner)
        with ledger.transaction():
            self._require_going(owner)
            for given in () if self._lineage.thread_start(thread) else test.input_events:
                # The active Revision's tests may name an agent that this Fork has removed.
                to = [name for name in given.data.to if name in members or not name.startswith("agent/")]
                data = {**given.data.model_dump(), "from": given.data.sender or f"test/{test.id}", "to": to}
                message = events.MessageSent.model_validate(data)
                ledger.append(message, f"test/{test.id}", correlation=thread, schema=given.schema_name)
        self._drain(scope, owner)

    def _grade(self, scope: Scope, judge: Source, owner: str) -> None:
        context, store = scope.context, scope.context.store
        happened = context.state.events_about("*", scope.id)
        files = {
            name: json.dumps([event for event in happened if event["type"] == kind.TYPE], indent=2).encode()
            for name, kind in (("messages.json", events.MessageSent), ("turns.json", events.TurnRecorded))
        }
        commit = chains.assemble(store, "agents", context.state.heads(), files, context.folder.scratch)
        grading = replace(
            context,
            definition=context.definition.with_swarm(Swarm.model_validate(judge.definition)),
        )
        self._graders.add(grader := self._services.grader(grading))
        try:
            self._require_going(owner)
            result = grader.grade(Attempt(commit, SEED, scope.id)).result
        except Cancelled:
            raise Interrupted(
                f"The grading of {scope.id} was cut short. It goes on at the next start."
            ) from None
        finally:
            self._graders.discard(grader)
            grader.close()
        spent = vars(context.state.spending(scope.id))
        with context.ledger.transaction():
            self._require_going(owner)
            context.ledger.append(
                swarm_events.ForkGraded(graded_by=judge.id, result=result, spent=spent), "grader/runtime"
            )
