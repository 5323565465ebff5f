"""Rule 8: whatever was acknowledged survives a kill, a stop or a full disk."""

import collections
import os
import random
import signal
import subprocess
import time

import pytest

from tests.lab import containers, eventually

SLOW_GRADER = """
    def evaluate(self):
        value = float(subprocess.check_output(["cat", "value.txt"], cwd=self.codebase_path))
        while value == 666 and not Path(self.private_dir, "open").exists():
            __import__("re").match("(a+)+$", "a" * 60 + "b")  # Holds the interpreter, so it cannot exit.
        return value % 1000
"""
BUSY_AGENT = """
    cat >> ~/heard
    date +%s%N | cut -c8-16 > value.txt
    coral eval -m work --no-wait --json > ~/reply &&
        grep -o '"commit_hash": "[0-9a-f]*' ~/reply | cut -c17- >> ~/acknowledged
    coral wait $(git rev-parse HEAD); true
"""


def kill_host(run):
    run_id = run.status()["id"]
    os.killpg(run.process.pid, signal.SIGKILL)
    run.process.wait()
    eventually(lambda: not containers(f"coral.run={run_id}"), 20)


def test_a_host_killed_at_random_points_loses_and_doubles_nothing(lab):
    chance = random.Random(7)
    run = lab.start(lab.task(SLOW_GRADER, agent=BUSY_AGENT, agents={"count": 2}), "--yes")
    sent = []
    for round in range(10):
        wanted = len(run.attempts()) + chance.randrange(4)
        eventually(lambda wanted=wanted: len(run.attempts()) >= wanted)
        time.sleep(chance.uniform(0, 0.5))
        sent.append(f"message-{round}.")
        run.coral("send", "--to", "agent-1", "--text", sent[-1])
        time.sleep(chance.choice([0, 0.05, 0.3]))
        kill_host(run)
        assert run.status()["state"] == "interrupted"
        if round % 3 == 0:  # Also while it recovers.
            run.process = lab.spawn("resume", "--run", run.path)
            time.sleep(chance.uniform(0.4, 1.2))
            kill_host(run)
        run.resume()
    eventually(lambda: all(text in (run.home() / "heard").read_text() for text in sent))
    run.coral("stop")
    run.coral("resume", "run.stop.max_real_attempts=1")  # Already met, so it only grades what waits.

    submitted = [event["data"]["commitHash"] for event in run.events("attempt.submitted")]
    graded = collections.Counter(event["data"]["commitHash"] for event in run.events("attempt.graded"))
    acknowledged = {
        commit for agent in (1, 2) for commit in (run.home(agent) / "acknowledged").read_text().split()
    }
    assert len(acknowledged) > 10 and acknowledged <= set(submitted)
    assert graded == collections.Counter(set(submitted))
    assert all(attempt.score is not None for attempt in run.attempts())
    assert all(
        '"pending"' not in (run.path / f"public/attempts/{commit}.json").read_text() for commit in submitted
    )
    assert not run.events("agent.sandbox.stopped")
    assert run.coral("verify", "--json").json["ok"] and not run.containers()


def test_containers_that_would_not_exit_are_removed_after_a_kill(lab):
    run = lab.start(lab.task(SLOW_GRADER), "--yes")
    run.submit({"value.txt": "666"}, "--no-wait")
    # Holding the supervisor's input open keeps it from ever seeing the end.
    run.sh("exec 9> /proc/1/fd/3; setsid sleep 999 &")
    eventually(lambda: run.status()["queue"][0]["grading"])
    time.sleep(1)
    kill_host(run)
    (run.path / "private/open").touch()
    run.resume()
    eventually(lambda: run.attempts()[0].score == 666)


def test_resume_and_prune_sweep_up_when_the_janitor_was_killed_too(lab):
    run, bystander = lab.start(lab.task()), lab.start(lab.task())
    for sweep in ("resume", "prune"):
        run.sh("exec 9> /proc/1/fd/3; setsid sleep 999 &")
        (stubborn,) = (container["Id"] for container in run.containers("agent"))
        subprocess.run(["pkill", "-KILL", "-P", str(run.process.pid), "-f", "coral-janitor"], check=True)
        run.process.kill(), run.process.wait()
        eventually(lambda stubborn=stubborn: [c["Id"] for c in run.containers()] == [stubborn])
        if sweep == "resume":
            run.resume()
        else:
            assert stubborn[:12] in lab.coral("prune", "--dry-run").text and run.containers()
            lab.coral("prune")
        assert stubborn not in [container["Id"] for container in run.containers()]
    assert bystander.submit({"value.txt": "2"})["score"] == 2


def test_a_second_host_is_refused(lab):
    run = lab.start(lab.task())
    assert "already running" in lab.refusal("resume", "--run", run.path)
    assert "not empty" in lab.refusal("start", lab.task(), "--run", run.path)
    assert run.submit({"value.txt": "2"})["score"] == 2
    run.coral("stop")
    rivals = [lab.spawn("resume", "--run", run.path) for _ in range(3)]
    eventually(lambda: sorted(str(rival.poll()) for rival in rivals) == ["1", "1", "None"])
    assert run.coral("verify", "--json").json["ok"]


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_stops_an_agent_that_ignores_it_and_keeps_the_queue_and_the_mail(lab, presses):
    agent = "trap '' TERM; cat >> ~/heard; echo 666 > value.txt; coral eval -m slow; "
    agent += "echo draft > notes.txt; sleep 999"
    run = lab.start(lab.task(SLOW_GRADER, agent=agent), "--yes")
    eventually(lambda: any(item["grading"] for item in run.status()["queue"]))
    run.coral("send", "--to", "agent-1", "--text", "remember me")
    os.killpg(run.process.pid, signal.SIGINT)
    if presses == 2:
        eventually(lambda: "Stopping" in run.console)
        os.killpg(run.process.pid, signal.SIGINT)
    run.wait()
    assert not run.containers() and "Traceback" not in run.console
    assert (run.status()["stop_reason"], len(run.status()["queue"])) == ("operator", 1)
    assert [event["data"]["outcome"] for event in run.events("agent.turn.recorded")] == ["cancelled"]
    (run.path / "private/open").touch()
    run.resume()
    eventually(lambda: run.attempts()[0].score == 666 and "remember me" in (run.home() / "heard").read_text())


COUNTING_AGENT = "echo $(( $(cat value.txt) + 1 )) > value.txt; coral eval -m more"


def test_the_attempt_limit_is_exact_and_survives_resume(lab):
    run = lab.start(
        lab.task(agent=COUNTING_AGENT, agents={"count": 4}, run={"stop": {"max_real_attempts": 6}})
    )
    run.wait()
    assert (len(run.attempts()), run.status()["stop_reason"]) == (6, "max_real_attempts")
    assert run.coral("resume", "--json").json["attempts"] == 6
    assert (
        run.coral("resume", "run.stop.max_real_attempts=9", "agents.count=5", "--json").json["attempts"] == 9
    )
    assert run.coral("resume", "--json").json["attempts"] == 9
    assert "cannot change" in lab.refusal("resume", "--run", run.path, "grader.direction=minimize")


@pytest.mark.parametrize(("direction", "threshold", "attempts"), [("maximize", 4, 3), ("minimize", 2, 1)])
def test_the_threshold_is_inclusive_follows_the_direction_and_ignores_the_seed(
    lab, direction, threshold, attempts
):
    run = lab.start(
        lab.task(agent=COUNTING_AGENT, grading={"direction": direction}),
        f"run.stop.score_threshold={threshold}",
    )
    run.wait()
    assert (len(run.attempts()), run.status()["stop_reason"]) == (attempts, "score_threshold")


def test_time_counts_across_a_kill(lab):
    run = lab.start(lab.task(), "run.stop.max_seconds=600")
    eventually(lambda: run.status()["seconds"] > 3)
    kill_host(run)
    turns = len(run.prompts())
    assert run.coral("resume", "run.stop.max_seconds=2", "--json").json["stop_reason"] == "max_seconds"
    assert len(run.prompts()) == turns


@pytest.fixture
def small_disk(lab):
    folder = lab.folder / "small"
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24M", "tmpfs", folder], check=True)
    yield folder
    lab.close()
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can mount a small disk to fill")
def test_a_full_disk_stops_the_run_with_one_message_and_loses_nothing(lab, small_disk):
    assert "min_free_disk" in lab.refusal("start", lab.task(), "--run", small_disk / "refused")
    lab.env["CORAL_MIN_FREE_DISK"] = "1M"
    run = lab.start(lab.task(agent=BUSY_AGENT, agents={"count": 2}), path=small_disk / "run")
    for _ in range(3):
        wanted = len(run.attempts()) + 3
        eventually(lambda wanted=wanted: len(run.attempts()) >= wanted)
        subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/filler", "bs=64k"], capture_output=True)
        run.wait(code=1)
        assert "is full" in run.console.splitlines()[-1] and "Traceback" not in run.console
        assert "Traceback" not in run.coral("status", code=None).errors
        (small_disk / "filler").unlink()
        run.resume()
    run.coral("stop")
    run.coral("resume", "run.stop.max_real_attempts=1")
    assert set((run.home() / "acknowledged").read_text().split()) <= {a.commit_hash for a in run.attempts()}
    assert all(attempt.status != "pending" for attempt in run.attempts())
    assert run.coral("verify", "--json").json["ok"]


def test_mail_outlives_a_turn_that_could_not_start(lab):
    task, path = lab.task(), lab.folder / "run"
    lab.refusal("start", task, "--run", path, "agents.runtime_options.command=[no-such-program]")
    lab.refusal("resume", "--run", path, "-i", "IMPORTANT")
    mended = "agents.runtime_options.command=sh -c 'cat > ~/heard; date > n; coral eval -m x'"
    lab.coral("resume", "--run", path, mended, "run.stop.max_real_attempts=1")
    heard = (path / "agents/agent-1/home/heard").read_text()
    assert "Raise the value." in heard and "IMPORTANT" in heard


def test_a_run_can_be_stopped_while_its_seed_is_graded(lab):
    path = lab.folder / "run"
    process = lab.spawn("start", lab.task("def evaluate(self):\n    time.sleep(200)"), "--run", path)
    eventually((path / "control.sock").exists, 800)
    lab.coral("stop", "--run", path)
    assert process.wait(30) == 1 and "stopped while its seed" in process.console.read_text()
