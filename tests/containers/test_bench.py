"""Benchmarks and their comparison."""

import csv
import io
import json
import signal

import pytest
import yaml

from coral.api import Run
from tests.lab import eventually, write_files
from tests.models import Calls, Fail, Say, model_server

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


@pytest.mark.parametrize("status", [500, 403])
def test_a_model_server_that_is_down_or_denies_the_model_is_not_the_agents_fault(lab, status):
    lab.task(
        agents={"runtime": "builtin", "model": "local"},
        run={"stop": {"max_seconds": 120, "max_tokens": 1}},
        at=lab.folder / "t",
    )
    write_suite(lab, tasks=["t"])
    failures = [Fail(status, headers={"x-should-retry": "false"})] * 2
    with model_server(lambda _: failures.pop() if failures else Say()) as models:
        (row,) = lab.coral("bench", "suite.yaml", "--json", env=models.env, code=None).json["results"]
    assert not row["agent_faults"] and row["infrastructure_faults"]["model_server"] == 2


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


def test_a_wrong_key_gives_no_figure_and_its_run_is_taken_up_again(lab):
    stop = {"stop": {"max_real_attempts": 1}}
    lab.task(agents={"runtime": "builtin", "model": "local"}, run=stop, at=lab.folder / "t")
    write_suite(lab, tasks=["t"])
    attempt = Calls("", calls=[("shell", {"command": "echo 5 > value.txt; coral eval -m Try"})])
    for answer, code, scores in ((Fail(401), 1, []), (attempt, 0, [5])):
        with model_server(lambda _, answer=answer: answer) as models:
            (row,) = lab.coral("bench", "suite.yaml", "--json", env=models.env, code=code).json["results"]
        assert list(row["scores"].values()) == scores


SLOW = """
    def evaluate(self):
        time.sleep(self.args["wait"])
        return float(Path(self.codebase_path, "value.txt").read_text())
"""


def test_ctrl_c_waits_for_no_seed_and_costs_no_held_out_result(lab):
    lab.task(SLOW, run={"stop": {"max_real_attempts": 1}}, grading={"args": {"wait": 0}}, at=lab.folder / "t")
    for name, slow, event in (
        ("seed", {"grader.args.wait": 200}, "environment.locked"),
        ("final", {"grader.holdout.args.wait": 3}, "attempt.graded"),
    ):
        write_suite(lab, tasks=["t"], repeats=2, overrides={**stepping(2), **slow})
        bench, first = lab.spawn("bench", "suite.yaml", "--out", name), lab.folder / name / "t--default--1"
        eventually((first / "ledger.sqlite3").exists, 300)
        with Run(first) as run:
            eventually(lambda run=run, event=event: list(run.event_lines(event_type=event)), 300)
        bench.send_signal(signal.SIGINT)
        assert bench.wait(30) == 130
    write_suite(lab, tasks=["t"], repeats=1, overrides={**stepping(2), **slow})
    (row,) = lab.coral("bench", "suite.yaml", "--out", "final", "--json").json["results"]
    assert (row["runs"], row["unfinished"], row["held_out"]["value"]) == (1, 0, 2)


@pytest.mark.parametrize("name", ["", "bench.lock", "bench.json.new", "t--default--1"])
def test_a_link_in_the_results_that_came_with_a_suite_is_not_followed(lab, name):
    lab.task(run={"stop": {"max_seconds": 0.1}}, at=lab.folder / "t")
    write_suite(lab, tasks=["t"])
    write_files(lab.folder, {"results/study/bench.json": '{"name": "Study"}'} if name else {"results/x": ""})
    (lab.folder / "results/study" / name).symlink_to(lab.folder / "outside")
    lab.coral("bench", "suite.yaml", code=int(name != "bench.json.new"))
    assert not (lab.folder / "outside").exists()
