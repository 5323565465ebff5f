"""Benchmarks and their comparison."""

import csv
import io
import json

import pytest
import yaml

from coral.api import Run
from tests.lab import eventually
from tests.models import Calls, Fail, model_server

# It submits STEP, 2 x STEP and so on.
CLIMB = (
    "while :; do n=$(($(coral log --all --json | grep -c '\"title\"') + 1)); echo $((n * STEP)) > "
    "value.txt; coral eval -m Up; done"
)
PICKY = """
    def evaluate(self):
        value = float(Path(self.codebase_path, "value.txt").read_text())
        return self.fail("No") if value == 6 else value / (value != 14)
"""


def stepping(step):
    return {"agents.runtime_options.command": ["bash", "-c", CLIMB.replace("STEP", str(step))]}


def write_suite(lab, **suite):
    (lab.folder / "suite.yaml").write_text(yaml.safe_dump({"name": "Study", **suite}, sort_keys=False))


def reasons(lab):
    return {
        path.parent.name: Run(path.parent).status()["stop_reason"]
        for path in lab.folder.glob("results/study/*/ledger.sqlite3")
    }


def test_a_suite_is_run_resumed_after_a_kill_and_compared(lab):
    task = lab.task(PICKY, run={"stop": {"max_real_attempts": 3}}, at=lab.folder / "climb")
    suite = {"tasks": [{"path": "climb", "threshold": 7}], "repeats": 2, "concurrency": 2}
    configurations = {"slow": stepping(2), "=fast": stepping(7)}
    write_suite(lab, **suite, configurations=configurations)
    first = lab.spawn("bench", "suite.yaml")
    eventually(lambda: list(reasons(lab).values()).count(None) == 2 and len(reasons(lab)) > 2, 300)
    assert "Another coral" in lab.refusal("bench", "suite.yaml")
    first.kill(), first.wait()
    slow, fast = lab.coral("bench", "suite.yaml", "--json").json["results"]
    assert list(reasons(lab).values()) == ["max_real_attempts"] * 4
    assert slow["best"] == {"value": 4, "interval": [4, 4], "runs": 2} and fast["best"]["value"] == 28
    assert (slow["reached"], slow["to_threshold"]["attempts"], slow["agent_faults"]["no_score"]) == (
        0,
        None,
        2,
    )
    assert (
        fast["reached"],
        fast["to_threshold"]["attempts"]["value"],
        fast["infrastructure_faults"]["grader_error"],
    ) == (2, 1, 2)
    assert (
        "no_score" not in fast["agent_faults"]
        and 0 < fast["to_threshold"]["seconds"]["value"] < fast["spent"]["seconds"]["value"]
    )

    rows = list(csv.DictReader(io.StringIO(lab.coral("compare", "--csv", "--threshold", "4").text)))
    assert [(row["configuration"], row["attempts_to_threshold"]) for row in rows] == [
        ("slow", "2.0"),
        ("'=fast", "1.0"),
    ]
    assert "28 ±0" in lab.coral("compare", "results/study").text
    loose = lab.coral("compare", *sorted(lab.folder.glob("results/study/*--*")), "--json").json
    assert [(row["runs"], row["best"]["value"]) for row in loose] == [(2, 28), (2, 4)]

    write_suite(lab, **suite, configurations={**configurations, "slow": stepping(3)})
    assert "has changed since" in lab.refusal("bench", "suite.yaml")
    write_suite(
        lab,
        **suite,
        configurations={**configurations, "broken": {"agents.runtime_options.command": ["absent"]}},
    )
    (task / "seed/value.txt").write_text("0\n")
    broken = lab.coral("bench", "suite.yaml", "--json").json["results"][2]
    assert (broken["runs"], broken["best"]["value"], broken["agent_faults"]) == (2, 0, {"failed_turn": 2})
    assert "differs between runs" in broken["caveats"][0] and not broken["infrastructure_faults"]


def test_all_runs_share_one_budget_and_a_run_that_it_cut_gives_no_figure(lab):
    def answer(_seen):
        line = "date +%N > value.txt; coral eval -m Try"
        return Calls("", calls=[("shell", {"command": line})], tokens=(90, 0, 10))

    lab.task(
        agents={"runtime": "builtin", "model": "local"},
        run={"stop": {"max_real_attempts": 4}},
        at=lab.folder / "t",
    )
    with model_server(answer) as models:
        write_suite(lab, tasks=["t"], repeats=3, budget={"max_tokens": 700})
        for _ in range(2):
            (row,) = lab.coral("bench", "suite.yaml", "--json", env=models.env, code=1).json["results"]
            assert (row["runs"], row["unfinished"], len(models.seen)) == (1, 2, 7)
        assert sorted(reasons(lab).values()) == ["max_real_attempts", "shared_budget"]
        write_suite(lab, tasks=["t"], repeats=3, budget={"max_tokens": 5000})
        (row,) = lab.coral("bench", "suite.yaml", "--json", env=models.env).json["results"]
    assert (
        row["runs"] == 3
        and json.loads(lab.coral("events", "--type", "attempt.submitted").text.split("\n")[0])["data"][
            "harness"
        ]["model"]
        == "local"
    )


def test_a_model_server_that_is_down_is_not_the_agents_fault(lab):
    lab.task(
        agents={"runtime": "builtin", "model": "local"},
        run={"stop": {"max_seconds": 3}},
        at=lab.folder / "t",
    )
    write_suite(lab, tasks=["t"])
    with model_server(lambda _: Fail(500, headers={"x-should-retry": "false"})) as models:
        (row,) = lab.coral("bench", "suite.yaml", "--json", env=models.env).json["results"]
    assert not row["agent_faults"] and row["infrastructure_faults"]["model_server"] > 1


@pytest.mark.parametrize(
    ("suite", "why"),
    [
        ({"overrides": {"sandbox.allow_hosts": ["example.com"]}}, "host:example.com"),
        ({"overrides": {"workspace.data": ["/etc/hostname"]}}, "--grant path:/etc/hostname"),
        ({"budget": {"max_cost_usd": 21}}, "max_cost_usd=21"),
        ({"concurrency": 5}, "5 runs going at once"),
        ({"overrides": {"run.stop.max_seconds": None}}, "might never end"),
        ({"configurations": {"a": {}, "b": {"agents.cuont": 2}}}, "t, as b: The override agents.cuont=2"),
    ],
)
def test_a_suite_is_checked_whole_and_gets_nothing_by_its_overrides(lab, suite, why):
    lab.task(run={"stop": {"max_seconds": 1}}, at=lab.folder / "t")
    write_suite(lab, tasks=["t"], **suite)
    assert why in lab.refusal("bench", "suite.yaml") and not (lab.folder / "results").exists()
