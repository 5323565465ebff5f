"""Provenance, archives and reproduction, on real runs."""

import contextlib
import json
import os
import shutil
import subprocess
import zipfile

import pytest

from coral.api import Run
from coral.ledger import events
from coral.ledger.writer import Ledger
from tests.lab import eventually, write_files
from tests.swarms import LiveSwarm, commits, definition, job, member, trial

NOISY = """
    def evaluate(self):
        import random
        print("The key is", self.read_eval("key"))
        scale = float(Path(self.data_dir, "scale").read_text())
        return self.submission.call("s.py", "solve") * scale + random.random() + self.random_seed / 2**40
"""


@pytest.fixture(scope="module")
def made(module_lab):
    files = {"seed/s.py": "def solve(): return 0", "eval/key": "open-sesame", "scale": "10"}
    task = module_lab.task(
        NOISY, files, workspace={"data": ["scale"]}, sandbox={"packages": {"pip": ["idna"]}}
    )
    run = module_lab.start(task)
    run.sh("coral add six")
    best = run.submit({"s.py": "import six\ndef solve(): return six.PY3 * 2"})
    run.submit({"s.py": "def solve(): raise ValueError"})
    run.coral("send", "--to", "agent-1", "--text", "between-us")
    run.coral("attest", "-o", module_lab.folder / "live.coral")
    run.coral("stop")
    run.task, run.best, run.archive = task, best, module_lab.folder / "my run.coral"
    run.manifest = run.coral("attest", "-o", run.archive, "--json").json
    return run


@pytest.fixture
def elsewhere(lab, made):
    """Another user, who has the archive alone."""
    shutil.copy(made.archive, lab.folder / "theirs.coral")
    return lab


def test_a_result_has_its_provenance_and_agents_do_not(made):
    shown = made.details(made.best)
    lock = shown["lock"]
    assert lock["files"].keys() == {"private/eval", "data/scale"} and lock["limits"]["memory"] == 4 * 1024**3
    assert lock["images"].items() <= made.events("run.started")[0]["data"]["images"].items()
    assert {"python", "pip:idna", "apt:git"} <= lock["packages"]["submission"].keys()
    assert (
        shown["harness"] == {"name": "command"}
        and shown["sealed"]
        and shown["installed"][0].startswith("six==")
    )
    assert shown["used"]["cpu_seconds"] > 0 and shown["used"]["peak_memory"] > 10**6 and shown["seconds"] > 0
    (seed,) = shown["random_seeds"]
    assert str(seed) in made.coral("show", made.best["commit_hash"]).text and str(seed) not in json.dumps(
        made.best
    )


def test_an_archive_is_checked_and_read_elsewhere(elsewhere, made, module_lab):
    key, head = module_lab.coral("key").text.strip(), made.coral("verify", "--json").json["head"]
    assert "Anyone can sign" in elsewhere.coral("verify", "theirs.coral").text
    elsewhere.coral("verify", "theirs.coral", "--key", key, "--head", head)
    elsewhere.coral("verify", module_lab.folder / "live.coral", "--key", key)
    other = elsewhere.coral("key").text.strip()
    assert "not by the key" in elsewhere.coral("verify", "theirs.coral", "--key", other, code=1).text
    assert elsewhere.coral("log", "--run", "theirs.coral", "--json").json == made.coral("log", "--json").json
    with zipfile.ZipFile(made.archive) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"open-sesame" not in content and b"between-us" not in content
    assert "open-sesame" in json.dumps(made.events()) and "no archive" in module_lab.refusal(
        "attest", "--run", made.path, "-o", made.task / "scale"
    )


def test_an_archive_gives_its_code_as_a_bundle_and_says_what_it_lacks(elsewhere, made):
    export = ("export", made.best["commit_hash"], "-b", "the/best", "--run", "theirs.coral")
    clone = elsewhere.coral(*export).text.partition("Get it with: ")[2]
    subprocess.run(clone, shell=True, cwd=elsewhere.folder, check=True, capture_output=True)
    assert "six.PY3" in (elsewhere.folder / "the/best/s.py").read_text()
    assert "the-best.bundle is there already" in elsewhere.refusal(*export)
    elsewhere.coral(*export, "--force")
    status = elsewhere.coral("status", "--run", "theirs.coral", "--json").json
    assert (status["state"], status["run"]) == ("archived", str(elsewhere.folder / "theirs.coral"))
    assert "holds no trajectories" in elsewhere.refusal("logs", "agent-1", "--run", "theirs.coral")
    assert elsewhere.coral("notes", "--audit", "--run", "theirs.coral").text == "No notes match.\n"


def test_a_run_reproduces_to_the_last_digit_with_its_seeds_and_added_packages(elsewhere, made):
    before = made.events()
    found = made.coral("reproduce", "--all", "--json").json
    assert [(each["same"], each["now"]["failure"]) for each in found["results"]] == [(True, None)] * 2 + [
        (True, "submission_error")
    ]
    assert found["differences"] == [] and made.events() == before
    assert "--task PATH" in elsewhere.refusal("reproduce", "theirs.coral")
    said = elsewhere.coral("reproduce", "theirs.coral", "--task", made.task).text
    assert said.count(repr(made.best["score"])) == 2 and "No input differs" in said
    made.coral("attest", "-o", elsewhere.folder / "whole", "--include", "private")
    elsewhere.coral("reproduce", "whole", made.best["commit_hash"][:8])


def test_a_changed_input_is_named_and_a_different_score_exits_1(elsewhere, made):
    shutil.copytree(made.task, changed := elsewhere.folder / "changed")
    write_files(changed, {"scale": "10.001"})
    found = elsewhere.coral("reproduce", "theirs.coral", "--task", changed, "--json", code=1).json
    assert [each["input"] for each in found["differences"]] == ["files.data/scale"] and not found["ok"]
    elsewhere.coral("reproduce", "theirs.coral", "--task", changed, "--tolerance", "1e-3")


def test_the_environment_is_brought_back_to_its_locked_versions(lab):
    """The lock is as if the run had been made when an older version was the newest."""
    grader = "def evaluate(self):\n    return self.submission.call('s.py', 'solve') == 'v3.6'"
    solution = "import idna\ndef solve(): return 'v' + idna.__version__"
    task = lab.task(
        grader,
        {"seed/s.py": solution},
        sandbox={"packages": {"pip": ["idna==3.6"]}},
        run={"stop": {"max_seconds": 0.1}},
    )
    (run := lab.start(task)).wait()
    lock = events.EnvironmentLocked.model_validate(run.events("environment.locked")[0]["data"])
    lock.definition["sandbox"]["packages"]["pip"] = ["idna"]
    result = {**run.events("seed.graded")[0]["data"], "environment": lock.digest}
    with contextlib.closing(Ledger(run.path / "ledger.sqlite3")) as ledger:
        for event in (
            lock,
            events.RegradeOrdered(reason="r"),
            events.AttemptRegraded(**result),
            events.RegradeFinished(),
        ):
            ledger.append(event, "host")
    found = run.coral("reproduce", "--all", "--json").json
    assert found["results"][0]["now"]["score"] == 1
    assert {each["input"] for each in found["differences"]} == {"images.grader", "images.submission"}


def test_an_archive_gets_no_grant_that_its_reader_does_not_give(lab):
    run = lab.start(
        lab.task(grading={"trust_submission": True}, sandbox={"secrets": ["TOKEN"]}),
        "--yes",
        "--grant",
        "secret:TOKEN",
        env=(env := {"TOKEN": '{"access": "dummy-token-of-some-length"}'}),
    )
    run.submit({"value.txt": "2"})
    assert "given TOKEN" in lab.refusal("attest", "--run", run.path, "-o", "a")
    run.coral("attest", "-o", "a", "--include", "private", "--include", "secrets")
    assert "grading:unsealed" in lab.refusal("reproduce", "a")
    assert "(unsealed)" in lab.coral("reproduce", "a", "--yes").text
    run.coral("attest", "-o", "b", env=env)
    run.submit({"value.txt": "3"}, before="echo $TOKEN | tr -d ' ' > leak")
    assert "TOKEN is in a commit" in lab.refusal("attest", "--run", run.path, "-o", "c", env=env)
    assert not list(lab.folder.glob("c")) and not list(lab.folder.glob("tmp*"))


def test_a_swarm_is_attested_with_its_forks_and_without_its_chat(lab):
    swarm = LiveSwarm(lab, definition([member("a")], [], [trial(text=job(commits("tried")))]))
    swarm.api.send("a", job(commits("kept")) + "\n# between-us")
    swarm.settle()
    fork = swarm.fork(swarm.api.lineage().active().id)
    swarm.coral("attest", "-o", "swarm.coral")
    assert (
        lab.coral("verify", "swarm.coral", "--json").json["commits"]
        == swarm.coral("verify", "--json").json["commits"]
    )
    assert "between-us" not in lab.coral("events", "--run", "swarm.coral").text
    review = lab.coral("proposals", fork["forkId"], "--run", "swarm.coral", "--json").json
    assert review["fork"]["tests"] == fork["tests"] and "tried" in json.dumps(review["workspaces"])
    assert "can only be read" in lab.refusal(
        "approve", fork["forkId"], "--frontier", fork["frontier"], "--run", "swarm.coral"
    )
    assert "can only be read" in lab.refusal("send", "--to", "a", "--text", "Hi", "--run", "swarm.coral")
    assert "is an archive" in lab.refusal("inspect", "swarm.coral")
    assert "No tool call" in lab.coral("calls", "--run", "swarm.coral").text
    assert "not a task's run" in lab.refusal("heartbeat", "--run", swarm.path)
    swarm.coral("backup", copy := lab.folder / "copy")
    swarm.coral("stop")
    swarm.path, swarm.api = copy, Run(copy)
    swarm.start()
    assert "kept" in swarm.do("a", "git log")
    swarm.coral("approve", fork["forkId"], "--frontier", fork["frontier"])
    swarm.coral("verify")


def test_a_graded_swarm_is_exported_only_from_an_archive_that_has_its_grader(lab):
    files = {"eval/grader.py": "from coral.grader import TaskGrader\nclass Grader(TaskGrader): pass"}
    swarm = LiveSwarm(lab, definition(grader={"timeout": 9}), files)
    swarm.coral("attest", "-o", "a.coral")
    assert "leaves out the swarm's grader" in lab.refusal("snapshot", "out", "--run", "a.coral")
    swarm.coral("attest", "-o", "a.coral", "--include", "private")
    lab.coral("snapshot", "out", "--run", "a.coral")
    lab.coral("inspect", "out")


def test_a_run_is_moved_or_backed_up_while_live_and_resumed(lab):
    busy = (
        "while :; do echo $((++n))$RANDOM > value.txt; echo $n > $CORAL_PUBLIC/notes/$CORAL_AGENT_ID.md; "
        "coral eval -m $n; done"
    )
    run = lab.start(lab.task(agent=f"ln -sf /etc/passwd ~/link; mkfifo ~/pipe; {busy}", agents={"count": 2}))
    for number in range(3):
        eventually(lambda number=number: len(run.attempts()) > 3 * (number + 1))
        run.coral("backup", lab.folder / f"copy-{number}")
    run.coral("stop")
    os.rename(run.path, lab.folder / "moved é")
    shutil.rmtree(next(lab.folder.glob("task-*")))
    for name in ("moved é", "copy-0", "copy-1", "copy-2"):
        run.path = lab.folder / name
        assert {path.stem for path in run.path.glob("public/attempts/*")} <= {
            a.commit_hash for a in run.attempts()
        }
        wanted = len(run.attempts()) + 4
        run.coral("resume", f"run.stop.max_real_attempts={wanted}")
        assert sum(each.score is not None for each in run.attempts()) == wanted
        assert (run.home() / "link").is_symlink() and bool(run.events("run.adopted")) == (name != "moved é")
        run.coral("verify", "--key", lab.coral("key").text)


def test_a_reproducing_grader_finds_the_attempts_that_the_first_one_did(lab):
    run = lab.start(lab.task("def evaluate(self): return sum(a.score or 1 for a in self.earlier_attempts())"))
    assert [run.submit({})["score"] for _ in range(3)] == [2, 4, 8]
    run.coral("stop")
    again = lab.coral("reproduce", run.path, "--all", "--json").json
    assert [each["now"]["score"] for each in again["results"]] == [0, 2, 4, 8]


def test_an_unpacked_archive_does_not_outlive_a_kill(elsewhere):
    (temp := elsewhere.folder / "temp").mkdir()
    viewer = elsewhere.spawn("ui", "theirs.coral", env={"TMPDIR": str(temp)})
    eventually(lambda: "Dashboard" in viewer.console.read_text())
    assert any(temp.iterdir())
    viewer.kill()
    eventually(lambda: not any(temp.iterdir()))
