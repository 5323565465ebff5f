"""An agent's sandbox that goes over a limit is stopped with that reason, and the run goes on."""

import contextlib

import docker
import pytest

from tests.lab import eventually


@pytest.fixture
def run(lab):
    return lab.start(lab.task(agents={"count": 2}, sandbox={"memory": "128M", "pids": 64, "disk": "48M"}))


def provoke(run, script):
    turns = len(eventually(run.prompts))
    run.hand(script)
    eventually(lambda: len(run.prompts()) > turns)
    return run.events("agent.sandbox.stopped")[-1]["data"]


@pytest.mark.parametrize(
    ("reason", "script"),
    [
        ("memory", "python -c 'b\"x\" * 2**28'; sleep 60"),
        ("pids", "bomb() { bomb | bomb & }; bomb; sleep 60"),
        ("disk", "for n in $(seq 8); do head -c 8M /dev/zero > ~/big$n; done; sleep 60"),
        ("disk", "head -c 1G /dev/zero > ~/big; sleep 60"),
        ("disk", "for n in 1 2; do head -c 30M /dev/zero > /tmp/$n; done; sleep 60"),
        ("disk", "mkdir ~/big; cd ~/big; seq 20000 | xargs touch; sleep 60"),
    ],
    ids=["memory", "fork bomb", "many files", "one file", "tmp", "empty files"],
)
def test_over_a_limit(run, reason, script):
    run.sh("echo kept > work.txt")
    stopped = provoke(run, script)
    assert (stopped["agentId"], stopped["reason"]) == ("agent-1", reason)
    assert f"sandbox.{reason}" in run.prompts()[-1]
    assert f"sandbox.{reason}" in run.coral("status").text
    assert run.sh("rm -rf ~/big*; cat work.txt").text == "kept\n"
    assert run.submit({"value.txt": "2"})["score"] == 2
    assert len(run.prompts(2)) == 1


def test_an_agent_that_keeps_writing_over_its_disk_limit_is_halted(run):
    fill = "for n in $(seq 8); do head -c 8M /dev/zero > ~/$RANDOM$n; done; sleep 60"
    provoke(run, fill)
    run.hand(fill)
    eventually(lambda: run.status()["agents"][0]["state"] == "halted")
    assert run.submit({"value.txt": "2"}, agent=2)["score"] == 2


def test_full_notes_turn_read_only(run):
    stopped = provoke(
        run, "for n in $(seq 8); do head -c 8M /dev/zero > $CORAL_PUBLIC/notes/$n; done; sleep 60"
    )
    assert "notes/" in stopped["detail"]
    assert "Read-only" in run.sh("touch $CORAL_PUBLIC/notes/more", code=1).text


def test_a_killed_container_is_replaced_and_a_wrecked_clone_is_mended(run):
    attempt = run.submit({"value.txt": "5"})
    run.sh("rm -rf .git; echo 6 > value.txt")
    with contextlib.closing(docker.from_env()) as client:
        for container in run.containers():
            with contextlib.suppress(docker.errors.APIError):  # A used one may be going already.
                client.api.kill(container["Id"])
    eventually(lambda: len(run.prompts()) == 2)
    mended = run.sh("coral eval -m mended --json").json
    assert (mended["score"], mended["parent_hash"]) == (6, attempt["commit_hash"])


def test_an_agent_that_floods_its_output_fills_no_disk(lab):
    run = lab.start(
        lab.task(agent="yes | head -c 150M; echo 2 > value.txt; coral eval -m done"),
        "run.stop.max_real_attempts=1",
    )
    run.wait()
    assert sum(path.stat().st_size for path in (run.path / "logs").iterdir()) <= 64 << 20


def test_doctor_names_the_endpoint_and_probes_the_limits(lab):
    checks = {check["name"]: check for check in lab.coral("doctor", "--json").json["checks"]}
    assert "://" in checks["engine"]["detail"]
    assert all(checks[f"{limit} limit"]["ok"] for limit in ("cpu", "memory", "pids", "disk"))


def test_a_shells_low_limit_on_open_files_does_not_hold_a_team_back(lab):
    lab.command = ["sh", "-c", 'ulimit -Sn 24; exec "$@"', "sh", *lab.command]
    task = lab.task(agent="echo $RANDOM > value.txt; coral eval -m One", agents={"count": 4})
    assert lab.coral("start", task, "run.stop.max_real_attempts=4", "--json").json["real_attempts"] == 4
