"""Rule 8: whatever was acknowledged survives a kill or a stop. test_faults.py has the random faults."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from coral.engine.client import Engine, EngineError
from coral.engine.janitor import janitor
from tests.lab import containers, eventually

SLOW_GRADER = """
    def evaluate(self):
        value = float(subprocess.check_output(["cat", "value.txt"], cwd=self.codebase_path))
        while value == 666 and not Path(self.private_dir, "open").exists():
            __import__("re").match("(a+)+$", "a" * 60 + "b")  # Holds the interpreter, so it cannot exit.
        return value % 1000
"""


def kill_host(run):
    run_id = run.status()["id"]
    os.killpg(run.process.pid, signal.SIGKILL)
    run.process.wait()
    eventually(lambda: not containers(f"coral.run={run_id}"), 20)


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
        # A spare grader that is made but not yet started would never exit either.
        eventually(lambda: [c["State"] for c in run.containers("grader")] == ["running"])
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


def test_resume_removes_the_drafts_that_git_left(lab):
    run = lab.start(lab.task())
    run.sh("echo Learnt > $CORAL_PUBLIC/notes/a.md")
    run.submit({"value.txt": "2"})
    run.coral("stop")
    run.wait()
    names = ("objects/pack/tmp_pack_1", "refs/heads/seed.lock", "fast_import_crash_1")
    for draft in (drafts := [run.path / "history/main.git" / name for name in names]):
        draft.touch()
    run.resume()
    assert not any(draft.exists() for draft in drafts)
    run.sh("echo More > $CORAL_PUBLIC/notes/b.md")
    run.submit({"value.txt": "3"})
    assert len(run.coral("notes", "--history", "--json").json) == 2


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


def test_a_container_that_is_being_made_as_the_host_ends_is_not_left_behind(lab):
    def slowly(config):
        asked.set(), time.sleep(1)
        return create(config)

    run = lab.start(lab.task())
    config = {"Image": run.events("run.started")[0]["data"]["images"]["command"], "Cmd": ["true"]}
    with contextlib.closing(Engine()) as engine, ThreadPoolExecutor() as threads:
        create, asked = engine.api.create_container_from_config, threading.Event()
        engine.api.create_container_from_config = slowly
        config["Labels"] = {"coral.host": engine.host_id}
        with janitor(engine):
            made = threads.submit(engine.create_container, config)
            asked.wait()
        assert made.result()["Id"] and not containers(f"coral.host={engine.host_id}")
        with pytest.raises(EngineError, match="stopping"):
            engine.create_container(config)


def test_a_signal_that_the_kernel_gives_to_another_thread_stops_the_run_too(lab):
    run = lab.start(lab.task())
    run.sh("true")
    time.sleep(2)  # By now its passing threads have ended.
    threads = [int(id) for id in os.listdir(f"/proc/{run.process.pid}/task")]
    os.kill(threads[2], signal.SIGTERM)
    assert run.process.wait(30) == 0
