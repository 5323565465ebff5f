"""Rules 1 and 9: a blueprint runs nothing on the host, and gets only what the operator grants."""

import contextlib
import json
import os
import shutil
import time

import docker

from tests.lab import eventually, git, write_files
from tests.servers import hello, web_server


def test_a_secret_must_be_named_and_reaches_only_agents(lab):
    grader = "def evaluate(self):\n"
    grader += "    return self.score(1, feedback=repr(os.environ) + subprocess.getoutput('env'))"
    task, env = lab.task(grader, sandbox={"secrets": ["MY_TOKEN"]}), {"MY_TOKEN": "hunter2"}
    assert "--grant secret:MY_TOKEN" in lab.refusal("start", task, "--yes", env=env)
    assert "MY_TOKEN, which is not set" in lab.refusal("start", task, "--grant", "MY_TOKEN")
    run = lab.start(task, "--grant", "secret:MY_TOKEN", env=env)
    assert run.sh("echo $MY_TOKEN").text == "hunter2\n"
    assert [event["data"] for event in run.events("grant.recorded")] == [
        {"request": "secret:MY_TOKEN", "how": "named"}
    ]
    with contextlib.closing(docker.from_env()) as client:
        recorded = [client.api.inspect_container(container["Id"]) for container in run.containers("agent")]
    assert "hunter2" not in json.dumps([recorded, run.events(), (run.path / "coral.log").read_text()])
    run.coral("stop")
    run.resume(env=env)


def test_only_granted_hosts_can_be_reached_and_private_ones_only_by_name(lab):
    with web_server(hello) as named, web_server(hello) as unnamed, web_server(hello) as other:
        named_host, unnamed_host, other_host = (
            f"127.0.0.1:{server.port}" for server in (named, unnamed, other)
        )
        task = lab.task(sandbox={"allow_hosts": [named_host, unnamed_host]})
        assert f"host:{named_host}" in lab.refusal("start", task)
        run = lab.start(task, "--yes", "--grant", f"host:{named_host}")
        fetch = "curl -s --noproxy '' http://{}/".format
        assert run.sh(fetch(named_host)).text == "hello"
        assert "private address" in run.sh(fetch(unnamed_host)).text
        assert "not in sandbox.allow_hosts" in run.sh(fetch(other_host)).text
        run.sh(f"curl -s --noproxy '*' http://{named_host}/", code=7)
        assert (len(named.seen), unnamed.seen, other.seen) == (1, [], [])
    assert other_host in run.coral("status").text


def test_a_host_path_needs_its_own_grant(lab):
    outside = lab.folder / "outside"
    write_files(outside, {"key.txt": "3"})
    grader = "def evaluate(self):\n    return float(Path(self.private_dir, 'key.txt').read_text())"
    task = lab.task(grader, grading={"private": [str(outside / "key.txt")]})
    for flags in (["--yes"], ["--grant", outside / "other.txt"]):
        assert f"--grant path:{outside}/key.txt" in lab.refusal("validate", task, *flags)
    assert lab.validate(task, "--grant", "outside/key.txt")["score"] == 3
    assert lab.validate(lab.task(grader), f"grader.private=[{outside}/key.txt]")["score"] == 3


def test_links_in_a_blueprint_bring_in_no_host_file(lab):
    write_files(lab.folder, {"host-file": "HOST-SECRET"})
    task = lab.task(
        "def evaluate(self):\n    return self.score(1, feedback=subprocess.getoutput('cat /workspace/link'))"
    )
    (task / "seed/link").symlink_to(lab.folder / "host-file")
    assert "No such file" in lab.validate(task)["feedback"]
    (task / "eval/link").symlink_to(lab.folder / "host-file")
    assert "link that leaves its folder" in lab.refusal("validate", task, "--yes")


def test_nothing_in_a_blueprint_runs_on_the_host(lab):
    marker = lab.folder / "ran-on-the-host"
    code = f"import contextlib\nwith contextlib.suppress(OSError): open({str(marker)!r}, 'w')\n"
    modules = ("coral/__init__.py", "sitecustomize.py", "json.py", "pip/__init__.py", "docker.py")
    shadowing = dict.fromkeys(modules, code)
    settings = {".env": "CORAL_MEMORY=64G\nDOCKER_HOST=unix:///nowhere", "settings.toml": "memory = '64G'"}
    task = lab.task(
        files={**shadowing, **settings, "repo/.gitattributes": "* filter=x", "repo/file": "x"},
        workspace={"repo_path": "repo"},
    )
    (task / "eval/grader.py").write_text(code + (task / "eval/grader.py").read_text())
    git(task / "repo", "init"), git(task / "repo", "add", "."), git(task / "repo", "commit", "-m", "x")
    for key in (
        "core.fsmonitor",
        "filter.x.smudge",
        "filter.x.clean",
        "uploadpack.packObjectsHook",
        "core.alternateRefsCommand",
    ):
        git(task / "repo", "config", key, f"touch {marker}")
    started = lab.coral("start", "--detach", "--json", cwd=task).json
    try:
        assert eventually(
            lambda: lab.coral("status", "--json", cwd=task).json["agents"][0]["state"] == "working"
        )
    finally:
        lab.coral("stop", cwd=task)
    assert not marker.exists() and os.path.dirname(started["run"]) == str(task / "results/trial")
    write_files(task, {"task.yaml": (task / "task.yaml").read_text() + "sandbox: {memory: 32G}\n"})
    assert "limit:memory=32G" in lab.refusal("start", cwd=task)


def test_a_run_that_came_with_a_task_is_not_trusted(lab):
    env = {"TOKEN": "dummy-token"}
    task = lab.task(agent="date +%N > value.txt; coral eval -m x", run={"stop": {"max_real_attempts": 1}})
    made = lab.coral("start", task, "sandbox.secrets=[TOKEN]", "--json", env=env).json
    planted = task / "results/trial/9999-01-01_000000"
    shutil.copytree(made["run"], planted, symlinks=True)
    time.sleep(1)
    own = lab.coral("start", ".", "--json", cwd=task).json
    assert lab.coral("status", "--json", cwd=task).json["id"] == own["id"]

    resume = ("resume", "--run", planted)
    (planted / "logs/link").symlink_to(lab.folder)
    assert "logs/link is a link" in lab.refusal(*resume, env=env)
    (planted / "logs/link").unlink()
    assert "--grant secret:TOKEN" in lab.refusal(*resume, env=env)
    lab.coral(*resume, "--grant", "secret:TOKEN", env=env)
    lab.coral(*resume, env=env)

    (planted / "public/repo.git/config").write_text("[core]\n\tbare = true\n")
    export = ("export", made["best"]["commit_hash"], "-b", "best", "--run", planted)
    assert "is not the one that coral wrote" in lab.refusal(*export)


def test_keys_that_have_no_effect_are_named(lab):
    task = lab.task(agents={"isolate_user": "bob"})
    said = lab.coral("validate", task, "--quick", "run.session=local").errors
    assert "no effect here: run.session, agents.isolate_user." in said
