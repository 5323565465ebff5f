import csv
import io

import pytest

from coral import intervals
from coral.blueprint.suite import load_suite
from coral.errors import CoralError
from coral.runs import comparison_text
from coral.runs.comparing import _Group, _summary


@pytest.mark.parametrize(
    ("size", "t"), [(2, 12.7062), (3, 4.3027), (4, 3.1824), (5, 2.7764), (31, 2.0423), (121, 1.9799)]
)
def test_the_interval_of_a_mean_is_students(size, t):
    low, high = intervals.of_mean([size] + [0] * (size - 1))  # Its mean and its standard error are 1.
    assert (low, high) == pytest.approx((1 - t, 1 + t), abs=1e-4)


def test_other_intervals():
    assert intervals.of_mean([1.0]) is None and intervals.of_mean([0.1] * 3) == [0.1, 0.1]
    assert intervals.of_share(4, 5) == pytest.approx([0.3755, 0.9638], abs=1e-4)
    assert intervals.of_share(0, 5) == pytest.approx([0, 0.4345], abs=1e-4)
    assert intervals.of_effort([(2, True)] * 3) == [2, 2]
    assert intervals.of_effort([(2, True), (9, False)]) == [2, None]


def test_text_stays_text_in_a_csv():
    names = ["=1+1", " +1", "-1", "@x", "\t=x", "a;=b", 'a,"b\n=c', "plain"]
    rows = [_summary(_Group(name, "c", -1.5), -1.5, [], False) for name in names]
    read = list(csv.DictReader(io.StringIO(comparison_text.as_csv(rows))))
    assert [row["task"] for row in read] == ["'=1+1", "'+1", "'-1", "'@x", "'=x", "a;'=b", 'a,"b =c', "plain"]
    assert read[0]["threshold"] == "-1.5"


SUITE = (
    "tasks: [{path: é task, threshold: 1e-6}]\nconfigurations:\n  1:\n  two: {sandbox.memory: "
    "2g}\nrepeats: 2\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_suite_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (file := tmp_path / "suite.yaml").write_text(SUITE, encoding, newline="\r\n")
    assert [(cell.key, cell.threshold, cell.overrides) for cell in load_suite(file)[1]] == [
        ("é-task--1", 1e-6, []),
        ("é-task--two", 1e-6, ['sandbox.memory="2g"']),
    ]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (SUITE + "repeat: 3", "suite.yaml:6: there is no key repeat"),
        (SUITE.replace("repeats: 2", "repeats: 9999"), "more than 10,000 runs"),
        (SUITE.replace("two", '"1!"'), "would share the folder"),
        ("tasks: a", "should be a list"),
        ("", "should hold keys"),
    ],
)
def test_a_suite_that_is_wrong_says_why(tmp_path, text, why):
    (file := tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(CoralError, match=why):
        load_suite(file)
