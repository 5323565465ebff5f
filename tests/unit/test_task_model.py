"""Any history of a task gives the ranking and the mailboxes that a few lists do, and replays to the same."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from coral.ledger import events
from coral.ledger.reducer import Inconsistent
from coral.ledger.replay import replay, state_at
from tests.unit.test_ledger import SEED, open_new

AGENTS = st.sampled_from("ab")
PICKS = st.integers(0, 99)
# A score, or a failure: the first is the submission's, and the others are the grader's.
OUTCOMES = st.sampled_from([-1.5, 0.0, 1.0, 2.0, 1e300, "submission_error", "timeout", "grader_error"])


def pick(choices, number):
    return list(choices)[number % len(choices)]


@dataclass
class Try:
    commit: str
    agent: str
    tune: bool
    state: str = "pending"
    score: float | None = None
    faulted: bool = False

    @property
    def kind(self):
        return "grader_error" if self.faulted else "tune" if self.tune else "real"

    def take(self, outcome):
        """Returns its result's fields."""
        self.state, self.faulted = "graded", outcome in ("timeout", "grader_error")
        self.score, failure = (None, outcome) if isinstance(outcome, str) else (outcome, None)
        return {"commit_hash": self.commit, "score": self.score, "failure": failure}


class Task(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.path = contextlib.ExitStack(), None
        self.tries, self.graded, self.regrading = [], [], False
        self.mail, self.past = {"a": [], "b": []}, {}

    @initialize(sign=st.sampled_from([1, -1]), scores=st.permutations([-1.5, 0.0, 1.0, 2.0]))
    def create(self, sign, scores):
        self.path = Path(self.stack.enter_context(tempfile.TemporaryDirectory()), "ledger")
        self.ledger = self.stack.enter_context(open_new(self.path, "maximize" if sign > 0 else "minimize"))
        self.state, self.sign = self.ledger.state, sign
        self.state.rows("PRAGMA synchronous = OFF")
        self.append(events.WorkspaceInitialized(agent_id="b", commit=SEED))
        for score in scores:
            self.submit("a", False, score)

    def append(self, event):
        return self.ledger.append(event, "host")

    def those(self, *states):
        return [each for each in self.tries if each.state in states]

    def best_of(self, agent):
        real = [each.score for each in self.graded if (each.agent, each.kind) == (agent, "real")]
        return max((score for score in real if score is not None), key=self.merit, default=None)

    def merit(self, score):
        return float("-inf") if score is None else self.sign * score

    @rule(agent=AGENTS, tune=st.sampled_from([False, False, True]), outcome=st.none() | OUTCOMES)
    def submit(self, agent, tune, outcome):
        self.tries.append(new := Try(f"{len(self.tries) + 1:040x}", agent, tune))
        facts = {"commit_hash": new.commit, "agent_id": agent, "parent_hash": SEED, "tune": tune}
        self.append(events.AttemptSubmitted(title="t", **facts))
        if outcome is not None:
            self.grade(-1, outcome)

    @precondition(lambda self: self.those("pending"))
    @rule(number=PICKS, outcome=OUTCOMES)
    def grade(self, number, outcome):
        chosen = pick(self.those("pending"), number)
        self.append(events.AttemptGraded(**chosen.take(outcome)))
        self.graded.append(chosen)

    @precondition(lambda self: self.graded)
    @rule(number=PICKS)
    def invalidate(self, number):
        chosen = pick(self.graded, number)
        chosen.state, chosen.score = "invalidated", None
        self.append(events.AttemptInvalidated(commit_hash=chosen.commit, reason="r"))

    @precondition(lambda self: self.graded)
    @rule(number=st.none() | PICKS)
    def order_regrade(self, number):
        """Only one that is named comes back from being invalidated."""
        chosen = self.those("graded", "regrading") if number is None else [pick(self.graded, number)]
        for each in chosen:
            each.state, each.score = "regrading", None
        self.append(events.RegradeOrdered(reason="r", commits=None if number is None else [chosen[0].commit]))
        self.regrading = True

    @precondition(lambda self: self.regrading)
    @rule(outcomes=st.lists(OUTCOMES, min_size=1, max_size=4))
    def regrade(self, outcomes):
        for each, outcome in zip(self.those("regrading"), outcomes, strict=False):
            self.append(events.AttemptRegraded(**each.take(outcome)))
        if not self.those("regrading"):
            self.append(events.RegradeFinished())
            self.regrading = False

    @precondition(lambda self: self.tries)
    @rule(number=PICKS)
    def what_cannot_follow_changes_nothing(self, number):
        chosen, head = pick(self.tries, number), self.ledger.head
        named = {"commit_hash": chosen.commit}
        for event, is_possible in (
            (events.AttemptGraded(**named, score=9), chosen.state == "pending"),
            (events.AttemptRegraded(**named, score=9), chosen.state == "regrading"),
            (events.AttemptInvalidated(**named, reason="r"), chosen.state != "pending"),
            (events.RegradeOrdered(reason="r", commits=[chosen.commit]), chosen.state != "pending"),
            (events.RegradeFinished(), not self.those("regrading")),
        ):
            if not is_possible:
                with pytest.raises(Inconsistent):
                    self.append(event)
        assert self.ledger.head == head

    @rule(to=st.lists(AGENTS, min_size=1, max_size=3))
    def send(self, to):
        sent = self.append(events.MessageSent.of_text("human/me", to, "Hello"))
        for agent in set(to):
            self.mail[agent].append(sent["id"])

    @rule(agent=AGENTS, count=st.integers(0, 2), consumed=st.booleans())
    def take_turn(self, agent, count, consumed):
        facts = {"agent_id": agent, "input_event_ids": self.mail[agent][:count], "consumed": consumed}
        self.append(events.TurnRecorded(turn_id="t", outcome="failed", seconds=0, **facts))
        del self.mail[agent][: count * consumed]

    def ranking(self, kind):
        found = sorted((each for each in self.tries if each.kind == kind), key=lambda e: -self.merit(e.score))
        return [(each.commit, each.score) for each in found]

    @invariant()
    def the_ranking_and_the_mailboxes_are_the_models(self):
        for kind in ("real", "tune", "grader_error"):
            assert ranking_in(self.state, kind) == self.ranking(kind)
        for each in self.those("pending", "invalidated", "regrading"):
            assert self.state.attempt(each.commit).status == each.state
        assert [a.commit_hash for a in self.state.pending()] == [e.commit for e in self.those("pending")]
        assert {agent: [sent["id"] for sent in self.state.mailbox(agent)] for agent in "ab"} == self.mail
        sizes = {agent: len(waiting) for agent, waiting in self.mail.items() if waiting}
        self.past[self.state.last_seq()] = sizes, self.ranking("real")

    @precondition(lambda self: not self.regrading)
    @invariant()
    def the_counts_and_the_bests_are_the_models(self):
        for row in self.state.agents():
            kinds = [each.kind for each in self.graded if each.agent == row.id]
            counts = kinds.count("real"), kinds.count("grader_error"), self.best_of(row.id)
            assert (row.real_attempts, row.faulted_attempts, row.best_score) == counts
        bests = dict.fromkeys("ab", self.merit(None))
        for each in (each for each in self.graded if each.score is not None):
            own, best = self.merit(each.score), bests[each.agent]
            status = "improved" if own > best else "baseline" if own == best else "regressed"
            assert self.state.attempt(each.commit).status == status
            bests[each.agent] = max(own, best) if each.kind == "real" else best
        merits = [self.merit(each.score) for each in self.graded if each.kind == "real"]
        records = [(n + 1, m) for n, m in enumerate(merits) if m > max(merits[:n], default=self.merit(None))]
        assert (
            self.state.rows("SELECT number, merit FROM bests WHERE subject = 'run' ORDER BY rank") == records
        )

    def teardown(self):
        with self.stack:
            if self.past:
                assert replay(self.path).faults == []
                assert all(self.state.mailbox_sizes(seq) == then[0] for seq, then in self.past.items())
                seq = pick(self.past, len(self.past) // 2)
                with contextlib.closing(state_at(self.path, seq)) as state:
                    assert ranking_in(state, "real") == self.past[seq][1]


def ranking_in(state, kind):
    return [(each.commit_hash, each.score) for each in state.attempts(count=1000, budget_class=kind)]


TestTask = Task.TestCase
TestTask.settings = settings(max_examples=30, stateful_step_count=30)
