"""Any history of a swarm, through the real code that proposes, forks and decides, against a model in sets.

Turns are appended as an agent's would be, so no container runs. A workspace is the names of its files.
"""

import contextlib
import copy
import hashlib
import itertools
import json
import shutil
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from coral.blueprint.snapshot import load_snapshot
from coral.context import RunContext
from coral.errors import Refused
from coral.host import creation
from coral.ledger import events, swarm_events
from coral.ledger.lineage import Lineage
from coral.ledger.reducer import Inconsistent
from coral.ledger.replay import replay
from coral.ledger.writer import Ledger
from coral.runs.decisions import Decision
from coral.runs.folder import RunFolder
from coral.runs.stores import store_of
from coral.settings import Settings
from coral.swarm import deciding, proposing
from coral.swarm.forking import Forks
from tests.lab import write_files
from tests.swarms import definition, snapshot
from tests.unit.test_task_model import PICKS, pick

HUMAN = "human/me"
TEAMS = ("ab", "a", "ac")
# Mostly the newest, since only a Fork on the active Revision can be approved.
RECENT = st.sampled_from([-1, -1, -1, -2, 0, 1, 2])


@dataclass
class Source:
    id: str
    base: str | None
    """Set for a Proposal."""
    files: dict[str, set[str]]


@dataclass
class Scope:
    id: str
    files: dict[str, set[str]]
    source: Source | None = None
    base: str = ""
    mail: dict[str, list[dict]] = field(default_factory=dict)
    frontier: int = 0
    passed: bool | None = None
    verdict: str | None = None


def seed_in(files):
    return {name for name in files if name.startswith("seed")}


def write_object(store, kind, content):
    """Without Git, whose start would take most of the test's time."""
    name = hashlib.sha1(data := b"%s %d\0%s" % (kind, len(content), content)).hexdigest()
    if not (store.path / (path := f"objects/{name[:2]}/{name[2:]}")).exists():
        write_files(store.path, {path: zlib.compress(data)})
    return name


class Swarm(RuleBasedStateMachine):
    def __init__(self, template, swarm):
        super().__init__()
        self.stack, self.numbers = contextlib.ExitStack(), itertools.count()
        scratch = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.folder = folder = RunFolder(shutil.copytree(template, Path(scratch, "run")))
        ledger = self.stack.enter_context(contextlib.closing(Ledger(folder.ledger)))
        ledger.state.rows("PRAGMA synchronous = OFF")
        own = Settings.model_construct()
        self.context = RunContext(folder, ledger, store_of(folder), None, swarm, own, "r", "", None)
        self.lineage, self.state = Lineage(ledger.state), ledger.state
        self.main = Scope("", {agent: {f"seed-{agent}"} for agent in "ab"})
        self.active = Source(self.lineage.active().id, None, copy.deepcopy(self.main.files))
        self.sources, self.forks, self.retired, self.past = [self.active], [], {}, {}

    def append(self, scope, event, actor="swarm/runtime", *causes, **more):
        envelope = self.context.ledger.within(scope.id).append(event, actor, *causes, **more)
        scope.frontier = envelope["seq"]
        return envelope

    def open_forks(self):
        return [fork for fork in self.forks if not fork.verdict]

    def somewhere(self, number):
        scope = pick([self.main, *self.open_forks()[-1:]], number)
        return scope, pick(scope.files, number // 2)

    @rule(number=PICKS)
    def commit(self, number):
        scope, agent = self.somewhere(number)
        scope.files[agent].add(name := f"file-{next(self.numbers)}")
        store, parent = store_of(self.folder, scope.id), self.state.within(scope.id).heads()[agent]
        empty = bytes.fromhex(write_object(store, b"blob", b""))
        entries = (b"100644 %s\0%s" % (each.encode(), empty) for each in sorted(scope.files[agent]))
        tree, who = write_object(store, b"tree", b"".join(entries)), "a <a@b> 0 +0000"
        text = f"tree {tree}\nparent {parent}\nauthor {who}\ncommitter {who}\n\n{name}\n"
        made = {"commit": write_object(store, b"commit", text.encode()), "tree": tree, "message": name}
        event = swarm_events.WorkspaceCommitted(agent_id=agent, parent_commit=parent, turn_id="t", **made)
        self.append(scope, event)
        with pytest.raises(Inconsistent):
            self.append(scope, event)

    @rule(number=PICKS)
    def send_or_take_a_turn(self, number):
        scope, agent = self.somewhere(number)
        if waiting := scope.mail.setdefault(agent, []):
            self.take_turn(scope, agent, waiting.pop(), "completed")
        else:
            waiting.append(self.append(scope, events.MessageSent.of_text(HUMAN, [agent], "Hello"), HUMAN))

    def take_turn(self, scope, agent, sent, outcome):
        facts = {"turn_id": str(sent["seq"]), "agent_id": agent, "input_event_ids": [sent["id"]]}
        head = self.state.within(scope.id).heads()[agent]
        turn = events.TurnRecorded(outcome=outcome, seconds=0, workspace_commit=head, **facts)
        self.append(
            scope, turn, "agent/runtime", [sent["id"]], correlation=sent.get("correlation", sent["id"])
        )

    @rule(agents=st.sampled_from(TEAMS), passes=st.sampled_from([True, True, False, None]))
    def propose_and_fork(self, agents, passes):
        added = {agent: f"seed-{next(self.numbers)}" for agent in agents if agent not in self.main.files}
        text = json.dumps({"definition": definition(agents, []), "addedAgents": added}).encode()
        draft = proposing.draft(
            self.context,
            text,
            "next.json",
            None,
            lambda name, folder: write_files(folder, {name: ""}) or folder,
        )
        made = proposing.record(self.context, draft, HUMAN)["data"]["proposalId"]
        files = {agent: {added[agent]} if agent in added else set(self.main.files[agent]) for agent in agents}
        self.sources.append(Source(made, self.active.id, files))
        assert self.lineage.open_proposals(self.lineage.active())[0] == made
        self.fork(-1, passes)

    @rule(number=RECENT | PICKS, passes=st.sampled_from([True, True, False, None]))
    def fork(self, number, passes):
        source = pick(self.sources, number)
        made = Forks(self.context, None).create(self.lineage.source(source.id), HUMAN, {}, runs_tests=True)
        shutil.copytree(self.folder.public.store, RunFolder(self.folder.path, made).public.store)
        fork = Scope(
            made, copy.deepcopy(source.files), source, self.active.id, frontier=self.state.last_seq()
        )
        self.forks.append(fork)
        if passes is not None:
            message = events.MessageSent.of_text("test/works", ["a"], "Try")
            sent = self.append(fork, message, "test/works", correlation=f"{made}/works")
            self.take_turn(fork, "a", sent, "completed" if passes else "failed")
            self.append(fork, swarm_events.ForkTested(fork_id=made))
        fork.passed = passes

    def objections(self, fork, override, restore):
        """The words of each refusal that an approval deserves."""
        dropped = self.main.files.keys() - fork.files.keys()
        reasons = {
            "already": fork.verdict,
            "is active now": (fork.source.base or fork.base) != self.active.id,
            "can be restored only": restore and fork.source.base,
            "queued": any(self.main.mail.get(agent) for agent in dropped),
            "--override": not override and (not fork.passed or any(fork.mail.values())),
        }
        return [words for words, holds in reasons.items() if holds]

    def refused(self, decide, decision, words):
        head = self.context.ledger.head
        with pytest.raises(Refused, match=words):
            decide(self.context, decision)
        assert self.context.ledger.head == head

    @precondition(lambda self: self.forks)
    @rule(number=RECENT, override=st.booleans(), restore=st.sampled_from([False, False, False, True]))
    def approve(self, number, override, restore):
        fork = pick(self.forks, number)
        decision = Decision(fork.id, fork.frontier, HUMAN, "", override, restore)
        if objections := self.objections(fork, override, restore):
            return self.refused(deciding.approve, decision, "|".join(objections))
        fork.verdict, made = "approved", deciding.approve(self.context, decision)
        # Main's later work survives in an agent that has the same seed, even one that a rollback brings back.
        self.retired |= self.main.files
        self.main.files = copy.deepcopy(fork.files)
        for agent, files in self.main.files.items():
            if not restore and seed_in(self.retired.get(agent, ())) == seed_in(files):
                files |= self.retired[agent]
            listing = self.context.store.git.run("ls-tree", "--name-only", self.state.heads()[agent])
            assert set(listing.decode().split()) == files
        self.active = Source(made, None, copy.deepcopy(fork.files))
        self.sources.append(self.active)
        return None

    @rule(rng=st.randoms(use_true_random=True))
    def evolve(self, rng):
        """A whole round, with work on both sides, which single steps would seldom add up to."""
        revisions = [number for number, source in enumerate(self.sources) if not source.base]
        if rolls_back := rng.random() < 0.4:
            self.fork(rng.choice(revisions), True)
        else:
            self.propose_and_fork(rng.choice(TEAMS), True)
        for step in rng.choices([self.commit, self.commit, self.send_or_take_a_turn], k=4):
            step(rng.randrange(4))
        self.approve(-1, rng.random() < 0.5, rolls_back and rng.random() < 0.5)

    @precondition(lambda self: self.forks)
    @rule(number=PICKS)
    def deny(self, number):
        fork = pick(self.forks, number)
        decision = Decision(fork.id, fork.frontier, HUMAN)
        if fork.verdict:
            self.refused(deciding.deny, decision, f"{fork.verdict} already")
        else:
            deciding.deny(self.context, decision)
            fork.verdict = "denied"

    @precondition(lambda self: self.forks)
    @invariant()
    def only_a_human_decides_and_only_at_the_frontier(self):
        fork = pick(self.forks, self.state.last_seq())
        for decide in (deciding.approve, deciding.deny):
            self.refused(decide, Decision(fork.id, fork.frontier - 1, HUMAN, "", True), "frontier|already")
            self.refused(decide, Decision(fork.id, fork.frontier, "agent/a", "", True), "Only a human")
        for actor, frontier in (("agent/a", fork.frontier), (HUMAN, fork.frontier - (not fork.verdict))):
            event = swarm_events.DecisionRecorded(verdict="approved", fork_id=fork.id, fork_frontier=frontier)
            with pytest.raises(Inconsistent):
                self.append(self.main, event, actor)
        if fork.verdict:
            with pytest.raises(Inconsistent):
                self.append(fork, events.MessageSent.of_text(HUMAN, ["a"], "Too late"))

    @invariant()
    def the_tables_are_the_models(self):
        waiting = {fork.source.id for fork in self.open_forks() if fork.source.base == self.active.id}
        scopes = [self.main, *self.forks]
        self.past[self.state.last_seq()] = expected = {
            "active": self.active.id,
            "proposals": [source.id for source in reversed(self.sources) if source.id in waiting],
            "open": [fork.id for fork in reversed(self.open_forks())],
            "forks": [(fork.id, fork.frontier, fork.verdict) for fork in reversed(self.forks)],
            "mail": {each.id: {id: len(mail) for id, mail in each.mail.items() if mail} for each in scopes},
        }
        assert self.facts(self.lineage) == expected
        for scope in scopes:
            assert self.state.within(scope.id).heads().keys() == scope.files.keys()

    def facts(self, lineage):
        scopes = ["", *(fork.id for fork in lineage.forks())]
        return {
            "active": lineage.active().id,
            "proposals": lineage.open_proposals(lineage.active()),
            "open": lineage.open_forks(),
            "forks": [(fork.id, fork.frontier, fork.verdict) for fork in lineage.forks()],
            "mail": {scope: self.state.within(scope).mailbox_sizes(lineage.at) for scope in scopes},
        }

    def teardown(self):
        with self.stack:
            assert replay(self.folder.ledger).faults == []
            for seq, expected in self.past.items():
                assert self.facts(Lineage(self.state, seq)) == expected


def test_any_history_of_a_swarm_follows_the_model(tmp_path):
    seeds = {f"agents/{agent}/{name}": None for agent in "ab" for name in ("AGENTS.md", "context.py")}
    loaded = load_snapshot(snapshot(tmp_path, files={**seeds, "agents/a/seed-a": "", "agents/b/seed-b": ""}))
    (folder := RunFolder(tmp_path / "run")).scratch.mkdir(parents=True)
    creation.deploy(folder, loaded, {})
    run_state_machine_as_test(
        lambda: Swarm(folder.path, loaded.blueprint.definition),
        settings=settings(max_examples=12, stateful_step_count=20),
    )
