"""Regrading, invalidating, held-out gradings, repeats and exclusive CPUs."""

import json
import os
import statistics

import pytest

from coral.api import Run
from tests.lab import eventually, grader_source, write_files

VALUE = 'float(Path(self.codebase_path, "value.txt").read_text())'


def grader(expression, before=""):
    return f"def evaluate(self):\n    value = {VALUE}\n    {before}\n    return {expression}"


def scores(run):
    return [each["score"] for each in run.coral("log", "--json").json]


def published(run, attempt):
    return json.loads((run.path / f"public/attempts/{attempt['commit_hash']}.json").read_text())


def climb(run):
    with Run(run.path) as opened:
        return [point["score"] for point in opened.score_history()["bests"]["run"]]


def test_an_invalidated_attempt_leaves_the_ranking_and_agents_are_told(lab):
    run = lab.start(lab.task())
    first, cheat, third = (run.submit({"value.txt": value}) for value in ("2", "99", "3"))
    run.coral("invalidate", cheat["commit_hash"][:8], "--reason", "It read the answers")
    assert (
        scores(run) == [3, 2, None] and climb(run) == [2, 3] and run.status()["agents"][0]["best_score"] == 3
    )
    assert published(run, cheat)["status"] == "invalidated" and run.status()["real_attempts"] == 3
    assert (third["status"], published(run, third)["status"]) == ("regressed", "improved")
    run.hand("exit 0")
    eventually(lambda: "It read the answers" in "".join(run.prompts()))
    assert run.submit({"value.txt": "4"})["status"] == "improved"
    for hash, why in ((cheat["commit_hash"], "already"), (first["parent_hash"], "the seed")):
        assert why in lab.refusal("invalidate", hash, "--reason", "x", "--run", run.path)
    assert "coral stop" in lab.refusal("regrade", "--run", run.path)
    run.coral("stop")
    run.coral("invalidate", third["commit_hash"], "--reason", "This too")
    assert published(run, third)["score"] is None and "invalidated" in lab.refusal(
        "reproduce", run.path, third["commit_hash"]
    )
    run.coral("regrade")
    assert scores(run) == [4, 2, None, None]
    written = (untouched := run.path / f"public/attempts/{first['commit_hash']}.json").stat().st_mtime_ns
    run.coral("regrade", cheat["commit_hash"])
    assert untouched.stat().st_mtime_ns == written and published(run, cheat)["score"] == 99
    assert climb(run) == [2, 99] and [e["data"]["score"] for e in run.events("attempt.graded")] == [
        2,
        99,
        3,
        4,
    ]
    run.coral("verify")


def test_a_regrade_ranks_anew_keeps_history_and_survives_a_kill(lab):
    task = lab.task(grader("value * self.args['scale'] / (value != 3)"), grading={"args": {"scale": 1}})
    run = lab.start(task, "grader.args.scale=10")
    attempts = [run.submit({"value.txt": value}) for value in ("2", "3", "5")]
    run.submit({"value.txt": "7"}, "--tune")
    run.coral("stop")
    assert scores(run) == [50, 20]
    before = run.events()

    write_files(task, {"eval/grader.py": grader_source(grader("oops"))})
    assert "NameError" in lab.refusal("regrade", "--run", run.path) and scores(run) == [50, 20]

    write_files(
        task,
        {"eval/grader.py": grader_source(grader("abs(value - 3) * self.args['scale']", "time.sleep(0.5)"))},
    )
    regrading = lab.spawn("regrade", "--run", run.path, "--reason", "Aim for 3", "grader.direction=minimize")
    eventually(lambda: len(run.events("attempt.regraded")) >= 2)
    regrading.kill(), regrading.wait()
    assert run.status()["regrading"] and 50 not in scores(run)
    run.resume()
    assert scores(run) == [0, 10, 20] and climb(run) == [10, 0] and run.status()["seed"]["score"] == 20
    assert [(a.status, a.budget_class) for a in run.attempts()] == [
        *[("improved", "real")] * 2,
        ("regressed", "real"),
        ("regressed", "tune"),
    ]
    assert published(run, attempts[1])["score"] == 0 and run.status()["real_attempts"] == 3
    eventually(lambda: "Aim for 3" in "".join(run.prompts()))
    assert run.submit({"value.txt": "6"})["score"] == 30
    run.coral("stop")
    assert run.events()[: len(before)] == before and len(run.events("attempt.regraded")) == 5
    assert "value != 3" in next(run.path.glob("former/*/private/eval/grader.py")).read_text()
    found = run.coral("regrade", "grader.args.scale=1", "--json").json
    assert [each["input"] for each in found["differences"]] == ["definition.grader.args.scale"]
    assert (len(found["changed"]), scores(run)) == (5, [0, 1, 2, 3])
    run.coral("verify"), run.coral("reproduce", "--all")


HELD_OUT = """
    def evaluate(self):
        root = Path(self.private_dir)
        files = {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.txt")}
        (self.eval_logs_dir / "log").write_text(repr(files))
        value = float(Path(self.codebase_path, "value.txt").read_text())
        return self.score(value * self.args["scale"] + self.args["shift"], feedback=json.dumps(files))
"""


def test_the_held_out_grading_is_last_and_nothing_of_it_reaches_agents(lab):
    files = {
        "set.txt": "usual",
        "final/set.txt": "FINAL",
        "eval/more.txt": "FINAL too",
        "seed/oops.txt": "FINAL three",
    }
    holdout = {"args": {"scale": -1}, "private": ["final/set.txt", "eval/more.txt", "seed/oops.txt"]}
    grading = {"args": {"scale": 1, "shift": 0.125}, "private": ["set.txt"], "holdout": holdout}
    task = lab.task(HELD_OUT, files, grading=grading, run={"stop": {"max_real_attempts": 2}})
    assert lab.validate(task, quick=False)["checks"]["holdout"]["score"] == -0.875
    run = lab.start(task)
    best = run.submit({"value.txt": "8"})
    assert json.loads(best["feedback"]) == {"set.txt": "usual"} and not run.events("holdout.graded")
    run.hand("echo 3 > value.txt; coral eval -m Last")
    run.wait()
    final = run.status()["holdout"]
    assert (final["commitHash"], final["score"], len(json.loads(final["feedback"]))) == (
        best["commit_hash"],
        -7.875,
        3,
    )
    assert "-7.875" in run.coral("status").text and scores(run) == [8.125, 3.125]
    run.coral("resume")
    assert len(run.events("holdout.graded")) == 1
    run.resume("run.stop.max_real_attempts=9")
    found = run.sh(
        f"coral show {best['commit_hash']} --json; grep -r -e FINAL -e 7.875 /coral ~ /workspace; git "
        "ls-files",
        code=None,
    )
    assert "FINAL" not in found.text and "7.875" not in found.text and "oops" not in found.text
    run.coral("stop")
    assert run.coral("holdout", run.attempts()[-1].commit_hash, "--json").json[0]["score"] == -2.875
    run.coral("attest", "-o", "a")
    archived = lab.coral("events", "--run", "a").text
    assert "FINAL" not in archived and archived.count('"type":"holdout.graded"') == 2
    again = lab.coral("reproduce", "a", "--task", task, "--json").json
    assert [(each["held_out"], each["now"]["score"]) for each in again["results"]] == [
        (False, 8.125),
        (True, -7.875),
    ]
    assert again["differences"] == []


def test_repeats_give_a_mean_and_an_interval_and_a_new_best_is_confirmed(lab):
    noisy = grader("value + random.random()", "import random; assert value != 13")
    run = lab.start(lab.task(noisy, grading={"repeats": 3}))
    leader, other, broken = (run.details(run.submit({"value.txt": value})) for value in ("10", "5", "13"))
    for each in (leader, other):
        reach = 4.302653 * statistics.stdev(each["samples"]) / 3**0.5
        assert each["score"] == statistics.mean(each["samples"]) and len(set(each["random_seeds"])) == 3
        assert each["interval"] == pytest.approx([each["score"] - reach, each["score"] + reach])
    assert 10 < leader["unconfirmed_score"] != leader["score"] and other["unconfirmed_score"] is None
    assert (broken["score"], broken["samples"], len(broken["random_seeds"])) == (None, [], 1)
    assert "±" in run.sh("coral log").text
    run.coral("reproduce")


def test_a_timed_grader_has_cpus_that_no_other_sandbox_uses(lab):
    where = "import os; print(sorted(os.sched_getaffinity(0)))"
    task = lab.task(
        grader(
            "self.score(value, feedback=own + self.run_script(where).stdout)",
            f"where = {where!r}; own = str(sorted(os.sched_getaffinity(0)))",
        ),
        grading={"exclusive_cpus": 1},
    )
    *others, last = sorted(os.sched_getaffinity(0))
    run = lab.start(task)
    assert run.submit({"value.txt": "2"})["feedback"].strip() == f"[{last}][{last}]"
    assert run.python(f"import os; os.sched_setaffinity(0, range({last + 1}))\n{where}").json == others
    assert [each["Labels"]["coral.role"] for each in run.containers()] == ["agent"]
    assert "would leave agents none" in lab.refusal("start", task, f"grader.exclusive_cpus={last + 1}")
