"""A short, seeded session of scripts/faults, and the faults that must strike at one exact moment."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import docker

from tests.faults.scenarios import small_disk
from tests.lab import ROOT, eventually
from tests.swarms import LiveSwarm, commits, writes

HELD_GRADER = """
    def evaluate(self):
        value = float(Path(self.codebase_path, "value.txt").read_text())
        with __import__("contextlib").suppress(Exception):
            subprocess.run(["sleep", str(99 * (value > 1 and not Path(self.private_dir, "open").exists()))])
            return value
        return 0
"""


def faults(lab, scenario):
    command = [sys.executable, "-m", "tests.faults", "--seed=7", "--kills=4", scenario]
    command += ["--cache", lab.env["XDG_CACHE_HOME"]]
    done = subprocess.run(command, cwd=ROOT, env=lab.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.partition(f"\n{scenario}: ")[2])


def test_a_host_killed_at_random_points_loses_and_doubles_nothing(lab):
    figures = faults(lab, "host")
    assert (figures["kills while creating"], figures["kills while working"]) == (2, 2)


def test_killed_containers_cost_no_score_attempt_or_message(lab):
    figures = faults(lab, "containers")
    assert [figures[f"killed {role}s"] for role in ("agent", "grader", "submission", "plugin")] == [
        2,
        1,
        1,
        1,
    ]


def test_a_run_outlasts_a_short_loss_of_the_engine(lab):
    assert faults(lab, "engine")["short outages"] == 4


def test_a_full_disk_stops_the_run_with_one_message_and_loses_nothing(lab):
    assert faults(lab, "disk")["full disks"] == 2
    assert "min_free_disk" in lab.refusal("start", lab.task(), env={"CORAL_MIN_FREE_DISK": "999999G"})


def test_a_turns_commit_is_kept_when_git_cannot_write_its_index(lab):
    swarm = LiveSwarm(lab)
    # The older time makes Git want to write the index, and the limit stands for a disk with no room.
    swarm.do("a", f"{commits('kept')}; touch -d yesterday kept; prlimit --pid 1 --fsize=0:")
    assert [each["message"] for each in swarm.data("agent.workspace.committed")] == ["kept"]


def test_a_turn_that_left_work_uncommitted_on_a_full_disk_is_taken_again(lab, monkeypatch):
    with small_disk(lab) as (disk, _):
        monkeypatch.setattr(lab, "folder", disk)
        swarm = LiveSwarm(
            lab, env={"CORAL_MIN_FREE_DISK": f"{shutil.disk_usage(disk).free // 1024 - 20_000}K"}
        )
        swarm.tell("a", f"{writes('loose', 'LOOSE')}; fallocate -l 24M ~/filler")
        swarm.wait(1)
        assert "is full" in swarm.console and swarm.api.state.mailbox_sizes() == {"a": 1}


def test_a_run_outlasts_a_model_that_stalls_cuts_streams_or_sends_garbage(lab):
    assert faults(lab, "model")["model faults"] == 3


def test_a_killed_grading_is_done_again_only_if_the_engine_saw_the_kill(lab):
    run = lab.start(lab.task(HELD_GRADER), "--yes")

    def sleeper():
        for id in (each["Id"] for each in run.containers("submission") if each["State"] == "running"):
            with contextlib.suppress(docker.errors.APIError):
                if "sleep 99" in str(engine.top(id)):
                    return id
        return None

    def result():
        attempt = eventually(lambda: run.attempts()[-1].status != "pending" and run.attempts()[-1])
        return attempt.score, attempt.budget_class

    with contextlib.closing(docker.from_env()) as client:
        engine = client.api
        run.submit({"value.txt": "2"}, "--no-wait")
        pid = engine.inspect_container(victim := eventually(sleeper))["State"]["Pid"]
        assert victim in Path(f"/proc/{pid}/cgroup").read_text(), "the engine numbers processes otherwise"
        os.kill(pid, signal.SIGKILL)
        assert result() == (None, "grader_error")
        run.submit({"value.txt": "3"}, "--no-wait")
        victim = eventually(sleeper)
        (run.path / "private/open").touch()
        engine.kill(victim)
        assert result() == (3, "real")


def test_only_a_folder_that_a_kill_left_half_made_is_used_again(lab):
    task, path = lab.task(), lab.folder / "run"
    (path / "private").mkdir(parents=True)
    for name in ("coral.lock", "private/old", "ledger.draft", "mine.txt"):
        (path / name).touch()
    assert "not empty" in lab.refusal("start", task, "--run", path) and (path / "private/old").exists()
    (path / "mine.txt").unlink()
    assert lab.start(task, path=path).status()["seed"]["score"] == 1 and not (path / "private/old").exists()
