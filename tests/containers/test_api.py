"""The JSON API and the Python API."""

import json
import socket
import subprocess
import sys
import textwrap

import pytest

from tests.dashboards import Dashboard
from tests.lab import ROOT, eventually
from tests.swarms import LiveSwarm, commits, definition, job, snapshot, trial


@pytest.fixture(scope="module")
def served(module_lab):
    run = module_lab.start(module_lab.task(grading={"direction": "minimize"}, agents={"count": 2}), "--view")
    attempts = [
        run.submit({"value.txt": value}, agent=agent)
        for value, agent in (("5", 1), ("7", 2), ("3", 2), ("4", 1))
    ]
    return run, Dashboard(run.process), attempts


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Bearer é"}, 401),
        ({"Cookie": "token=TOKEN"}, 401),
        ({"Authorization": "Bearer TOKEN", "Host": "rebound.example"}, 403),
        ({"Authorization": "Bearer TOKEN", "Origin": "http://127.0.0.1:1"}, 403),
        ({"Authorization": "Bearer TOKEN", "Origin": "null"}, 403),
        ({"Authorization": "Bearer TOKEN", "Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_a_request_without_the_token_or_from_elsewhere_is_refused(served, headers, status):
    run, dashboard, _ = served
    headers = {name: value.replace("TOKEN", dashboard.token) for name, value in headers.items()}
    for method, path in (
        ("GET", dashboard.run),
        ("GET", "/api/openapi.json"),
        ("POST", f"/api{dashboard.run}/stop"),
    ):
        response = dashboard.http.request(method, dashboard.origin + path, headers=headers)
        assert (
            response.status == status
            and "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        )
    assert run.status()["state"] == "running"


def test_it_reads_a_run(served):
    run, dashboard, attempts = served
    listed = dashboard.http.request(
        "GET", f"{dashboard.origin}/api/runs", headers={"Authorization": f"Bearer {dashboard.token}"}
    )
    assert listed.json()[dashboard.run.rpartition("/")[2]]["best"]["score"] == 3
    assert [each["score"] for each in dashboard.api("attempts", count=2, skip=1)] == [4, 5]
    assert "+3" in dashboard.api(f"attempts/{attempts[2]['commit_hash'][:9]}", diff=True)["diff"]
    history = dashboard.api("scores", by="agent")
    assert {
        name: [(p["number"], p["score"]) for p in points] for name, points in history["bests"].items()
    } == {"agent-1": [(1, 5), (4, 4)], "agent-2": [(2, 7), (3, 3)]}
    assert [point["score"] for point in dashboard.api("scores")["bests"]["run"]] == [5, 3] and len(
        history["sample"]
    ) == 4
    graded = run.events("attempt.graded")
    assert dashboard.api("events", type="attempt.graded", before=graded[2]["seq"]) == graded[1::-1]
    assert [
        e["data"]["agentId"] for e in dashboard.api("events", type="attempt.submitted", agent="agent-2")
    ] == ["agent-2"] * 2
    assert (
        dashboard.api(at=graded[1]["seq"])["best"]["score"]
        == 5
        == run.coral("status", "--at", graded[1]["seq"], "--json").json["best"]["score"]
    )
    assert dashboard.api("agents/agent-1/steps")["steps"][0]["kind"] == "prompt"
    assert 1e6 < eventually(lambda: dashboard.api("agents/agent-1/resources").get("memory")) < 2e8
    schema = dashboard.request("GET", "/api/openapi.json").json()
    documented = (ROOT / "docs/api.md").read_text()
    assert [
        path
        for path in schema["paths"]
        if f"{path.removeprefix('/api').removeprefix('/runs/{key}/')}`" not in documented
    ] == []


def test_a_bad_request_gets_its_cause(served):
    _, dashboard, attempts = served
    for path, query, status, words in (
        ("attempts/zz", {}, 404, "not a commit hash"),
        ("attempts", {"count": 0}, 422, "count"),
        ("agents/nobody/steps", {}, 404, "no agent"),
        ("agents/agent-1/steps", {"fork": "../.."}, 404, "no agent"),
        (
            f"attempts/{attempts[0]['commit_hash']}/logs/..%2F..%2F..%2Fledger.sqlite3",
            {},
            404,
            "no such file",
        ),
        ("diff", {"head": "--output=x"}, 404, "No one commit"),
        (f"events/{10**30}", {}, 404, "no event"),
        ("evolution", {}, 404, "Only a swarm"),
    ):
        assert words in dashboard.api(path, status=status, **query)["error"]
    assert "no agent 'x'" in dashboard.api("messages", {"to": ["x"], "text": "hello"}, 409)["error"]
    assert dashboard.request("POST", f"/api{dashboard.run}/messages", body=b" " * (2**20 + 1)).status == 413


def test_the_stream_resumes_after_an_event_and_follows(served):
    run, dashboard, _ = served
    last = run.events()[-1]
    stream = dashboard.request(
        "GET",
        f"/api{dashboard.run}/stream",
        headers={"Last-Event-ID": str(last["seq"] - 1)},
        preload_content=False,
    )
    sent = dashboard.api("messages", {"to": ["agent-2"], "text": "hello"})["event"]
    envelopes = (json.loads(line[6:]) for line in stream if line.startswith(b"data: "))
    assert [next(envelopes)["id"] for _ in range(2)] == [last["id"], sent]
    stream.close()


def test_a_swarm_serves_its_dashboard_by_default_and_takes_it_along(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in lab.refusal(
            "create", snapshot(lab.folder), lab.folder / "never", "--view-port", port
        )
    assert not (lab.folder / "never").exists()
    swarm = LiveSwarm(lab)
    assert "Dashboard" not in swarm.console
    swarm.stop()
    swarm.start()
    dashboard = Dashboard(swarm.process)
    fork = dashboard.api("forks", {"source": swarm.propose(definition(tests=[trial(script=commits("x"))]))})
    assert "+x" in dashboard.api(f"reviews/{fork['forkId']}")["workspaces"][0]["diff"]
    assert "frontier" in dashboard.api(f"forks/{fork['forkId']}/approve", {"frontier": 1}, 409)["error"]
    assert (
        dashboard.api(f"forks/{fork['forkId']}/approve", {"frontier": fork["frontier"]})["revisionId"]
        == dashboard.api("evolution")["active"]
    )
    assert (
        len(dashboard.api("thread", id=dashboard.api("threads")[0]["id"])) == 3
        and dashboard.api(at=1)["agents"] == []
    )
    swarm.kill()
    eventually(lambda: socket.socket().connect_ex(("127.0.0.1", int(dashboard.origin.rpartition(":")[2]))))
    url = lab.coral("start", swarm.path, "--detach", "--view-port", port, "--json").json["dashboard"]
    try:
        assert (
            url.startswith(f"http://127.0.0.1:{port}/") and dashboard.http.request("GET", url).status == 307
        )
    finally:
        swarm.coral("stop")


def python(lab, source):
    done = subprocess.run(
        [sys.executable, "-c", source],
        cwd=lab.folder,
        env=lab.env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_documented_python_runs_a_task_on_a_harness_of_its_own(lab):
    lab.coral("init", "my-task")
    example = (ROOT / "docs/api.md").read_text().split("```python\n")
    assert python(lab, example[1].partition("```")[0]).count("\n") == 4
    assert python(lab, example[2].partition("```")[0]).strip() == "From my own harness"
    assert "should be one of" in lab.refusal("resume", "--run", "second")


def test_python_evolves_a_swarm(lab):
    (lab.folder / "next.json").write_text(json.dumps(definition(routes=["ba"])))
    source = f"""
        from coral import api
        with api.start({str(snapshot(lab.folder))!r}, "run") as run:
            run.send(["a"], {job(commits("x"))!r})
            print(next(run.events(type="agent.workspace.committed", follow=True))["data"]["message"])
            fork = run.fork(run.propose("next.json"))
            run.approve(fork["forkId"], fork["frontier"], by="Operator")
        with api.open_run("run") as run:
            print(run.status()["state"], run.evolution()["revisions"][0]["author"], run.verify()["ok"])
        api.start("run")  # Which ends with the program.
    """
    assert python(lab, textwrap.dedent(source)) == "x\nstopped human/Operator True\n"
