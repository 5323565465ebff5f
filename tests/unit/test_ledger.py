import contextlib
import json
import sqlite3

import pytest

from coral.errors import CoralError, Refused
from coral.ledger import events
from coral.ledger.chain import canonical, with_identity
from coral.ledger.reducer import Inconsistent, reduce
from coral.ledger.replay import replay
from coral.ledger.writer import Ledger

SEED = "0" * 40


def open_new(path, direction="maximize"):
    created = events.RunCreated(
        run_id="r",
        coral_version="1",
        blueprint="b",
        seed=SEED,
        stamp="s",
        definition={"grader": {"direction": direction}},
    )
    with Ledger.create(path) as first:
        for event in (created, events.WorkspaceInitialized(agent_id="a", commit=SEED)):
            first.append(event, "host")
    return contextlib.closing(Ledger(path))


def attempt(ledger, commit, **result):
    commit = commit.ljust(40, "0")
    ledger.append(
        events.AttemptSubmitted(commit_hash=commit, agent_id="a", title="t", parent_hash=SEED), "agent/a"
    )
    ledger.append(events.AttemptGraded(commit_hash=commit, **result), "grader")


@pytest.fixture
def path(tmp_path):
    with open_new(tmp_path / "ledger") as ledger:
        for commit, score in (("aa1", 1), ("aa2", 3), ("bb1", None), ("bb2", -2)):
            attempt(ledger, commit, score=score)
    return tmp_path / "ledger"


@pytest.mark.parametrize(
    ("direction", "order"), [("maximize", [3, 1, -2, None]), ("minimize", [-2, 1, 3, None])]
)
def test_ranking_follows_the_direction_with_failures_last(tmp_path, direction, order):
    with open_new(tmp_path / "ledger", direction) as ledger:
        for index, score in enumerate((1, None, 3, -2)):
            attempt(ledger, f"c{index}", score=score)
        assert [found.score for found in ledger.state.attempts()] == order
        assert ledger.state.agents()[0].best_score == order[0]


def test_a_reopened_ledger_continues_its_chain(path):
    with contextlib.closing(Ledger(path)) as ledger:
        attempt(ledger, "cc", score=0)
        with pytest.raises(Refused, match="More than one"):
            ledger.state.find_attempt("AA")
    result = replay(path)
    assert (result.events, result.faults) == (12, [])
    assert {commit.rstrip("0") for commit in result.commits[""]} == {"", "aa1", "aa2", "bb1", "bb2", "cc"}


def test_a_failed_transaction_leaves_nothing_and_tells_nobody(path):
    with contextlib.closing(Ledger(path)) as ledger:
        heard = []
        ledger.listen(lambda event, _: heard.append(event))
        with pytest.raises(Inconsistent), ledger.transaction():
            attempt(ledger, "cc", score=9)
            ledger.append(events.AttemptGraded(commit_hash="cc".ljust(40, "0"), score=10), "a second result")
        assert not heard and ledger.state.attempt("cc") is None
        attempt(ledger, "dd", score=0)
    assert replay(path).faults == []


def test_mail_stays_until_a_turn_consumes_it(path):
    with contextlib.closing(Ledger(path)) as ledger:
        first, second = (ledger.append(events.MessageSent.of_text("me", ["a"], text), "me") for text in "12")
        for consumed, left in ((False, [first, second]), (True, [second])):
            turn = events.TurnRecorded(
                turn_id="t",
                agent_id="a",
                input_event_ids=[first["id"]],
                outcome="failed",
                consumed=consumed,
                seconds=0,
            )
            ledger.append(turn, "host")
            assert ledger.state.mailbox("a") == left


def tamper(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.create_function("rehash", 1, lambda line: canonical(with_identity(json.loads(line))))
        database.executescript(f"DROP TRIGGER events_stay; DROP TRIGGER events_hold; {statement}")


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        (
            "UPDATE events SET envelope = replace(envelope, '3.0', '9.0') WHERE seq = 6",
            "event 6: its content",
        ),
        (
            "UPDATE events SET envelope = rehash(replace(envelope, '3.0', '9.0')) WHERE seq = 6",
            "event 7: it does not follow",
        ),
        ("UPDATE events SET envelope = 'junk' WHERE seq = 4", "event 4: it cannot be replayed"),
        ("DELETE FROM events WHERE seq = 5", "event 5: it is missing"),
        ("DELETE FROM events WHERE seq = 10", "table "),
        ("UPDATE attempts SET merit = 99 WHERE seq = 3", "table attempts: the row (3, aa1"),
        ("INSERT INTO grants VALUES ('secret:KEY', 'named')", "table grants"),
    ],
)
def test_replay_says_where_a_ledger_was_altered(path, statement, fault):
    tamper(path, statement)
    assert replay(path).faults[0].startswith(fault)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 99", "format version 99"),
        ("UPDATE events SET envelope = replace(envelope, '-2.0', '2.0')", "altered"),
    ],
)
def test_a_ledger_from_a_later_version_or_with_an_altered_end_does_not_open(path, statement, message):
    tamper(path, statement)
    with pytest.raises(CoralError, match=message):
        Ledger(path)


def test_every_event_has_a_reducer_and_fields_are_withheld_by_default():
    assert all(kind in reduce.registry for kind in events.EVENT_TYPES.values())
    shown, withheld = events.AttemptGraded(commit_hash=SEED).split()
    assert {"score", "feedback"} <= shown.keys() and withheld.keys() >= {
        "hidden",
        "diagnostics",
        "random_seeds",
    }
    assert events.RunConfigured(definition={}).split()[0] == {}
