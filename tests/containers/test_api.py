"""The JSON API and the Python API."""

import contextlib
import html
import json
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from coral.runs.folder import LEDGER
from tests.dashboards import Dashboard
from tests.lab import ROOT, eventually
from tests.swarms import BLOCK, LiveSwarm, commits, definition, job, snapshot, trial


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


def test_python_takes_plain_arguments_and_explains_its_refusals(lab):
    source = f"""
        from pathlib import Path
        import pytest
        from coral import api
        swarm = {str(snapshot(lab.folder, definition(["a", "b", "ab"])))!r}
        with api.start(swarm, overrides={{"workspace.run_dir": Path("run").absolute()}}) as run:
            run.send("ab", "hello")
            run.send_to_fork(run.fork(run.evolution()["active"], tests=False)["forkId"], "ab", "hello")
            print(*(event["data"]["to"] for event in run.events(type="communication.sent")))
        for call in (run.status, lambda: api.Run("run").score_history("agents"), lambda: api.Run("none")):
            pytest.raises(api.CoralError, call)
    """
    assert python(lab, textwrap.dedent(source)) == "['agent/ab'] ['agent/ab']\n"


def test_a_run_that_ends_with_its_script_records_no_error(lab):
    python(lab, f"import time; from coral import api; api.start({str(lab.task())!r}, 'run'); time.sleep(1.5)")
    assert lab.coral("status", "--run", "run", "--json").json["stop_reason"] == "operator"


def text_of(dashboard, path=""):
    response = dashboard.request("GET", path)
    assert response.status == 200
    return response.data.decode()


def test_only_what_beats_the_seed_is_an_improvement_and_links_lead_to_the_rest(lab):
    grader = """
        def evaluate(self):
            value = float(Path(self.codebase_path, "value.txt").read_text())
            return ScoreBundle({}, value, feedback="x" * 8100)
    """
    run = lab.start(lab.task(grader, {"seed/value.txt": "10"}, grading={"direction": "minimize"}), "--view")
    dashboard = Dashboard(run.process)
    attempts = [run.submit({"value.txt": value}) for value in ("20", "15", "5", "4")]
    overview = text_of(dashboard)
    improved = overview.partition("What improved")[2].partition("</section>")[0]
    assert re.findall(r'"(?:good|bad)">(.*?)<', improved) == ["-1", "-5"] and "seed-level" in overview

    def follow(path, label):
        (link,) = re.findall(f'href="([^"]*)">{label}<', text_of(dashboard, path))
        return dashboard.http.request("GET", dashboard.origin + html.unescape(link)).data.decode()

    assert "x" * 8100 in follow(f"attempts/{attempts[0]['commit_hash']}", "See all of it as JSON")
    run.sh(r"printf '# Odd\n\nIts body' > $CORAL_PUBLIC/notes/$'b\xff.md'")
    assert "Its body" in follow("library/notes", "Odd")


def test_all_that_waits_is_listed_or_counted_and_so_are_routes(lab):
    ids = [f"a{n}" for n in range(21)]
    swarm = LiveSwarm(lab, None, None, "--view")
    dashboard = Dashboard(swarm.process)

    def propose(proposal):
        (lab.folder / "next.json").write_text(json.dumps(proposal))
        return swarm.api.propose(lab.folder / "next.json")

    proposals = [propose(definition(tests=[trial(f"t{n}")])) for n in range(22)]
    forks = [swarm.api.fork(proposal, tests=False) for proposal in proposals]
    before, overview = swarm.api.state.last_seq(), text_of(dashboard)
    assert "And 2 older Forks" in overview and "And 2 older Proposals" in overview
    for fork in forks[1:]:
        swarm.api.deny(fork["forkId"], fork["frontier"])
    waiting = swarm.api.status()["swarm"]
    assert [each["id"] for each in waiting["proposals"]] == proposals[:1]
    assert [each["forkId"] for each in waiting["forks"]] == [forks[0]["forkId"]]
    assert swarm.api.status(before)["swarm"]["moreProposals"] == 2

    routes = [(sender, to) for sender in ids for to in ids if sender != to]
    crowd = LiveSwarm(lab, definition(ids, routes, [trial(to="a0")]), None, "--view", "--yes")
    assert "20 more routes not drawn" in text_of(Dashboard(crowd.process))


def test_a_damaged_run_is_listed_as_unreadable(served, lab):
    for name in ("junk", "invalid"):
        (lab.folder / "results/task" / name).mkdir(parents=True)
    ledger = served[0].path / LEDGER
    (lab.folder / "results/task/junk" / LEDGER).write_text("junk" * 100)
    with (
        contextlib.closing(sqlite3.connect(f"file:{ledger}?mode=ro", uri=True)) as sound,
        contextlib.closing(sqlite3.connect(lab.folder / "results/task/invalid" / LEDGER)) as copy,
    ):
        sound.backup(copy)
        copy.executescript("UPDATE run SET definition = '{'")
    listed = text_of(Dashboard(lab.spawn("ui", "--run", served[0].path)), "/runs")
    assert listed.count(">unreadable<") == 2 and "Trial" in listed


@pytest.mark.parametrize("wait", [True, False])
def test_a_stopped_swarm_is_on_standby_for_a_fork_until_ctrl_c(lab, wait):
    swarm = LiveSwarm(lab)
    proposal = swarm.propose(definition(tests=[trial(script=BLOCK)]))
    swarm.stop()
    dashboard = Dashboard(ui := lab.spawn("ui", "--run", swarm.path))
    with ThreadPoolExecutor() as beside:
        answer = beside.submit(
            dashboard.api, "forks", {"source": proposal, "wait": wait}, 409 if wait else 200
        )
        eventually(lambda: list(swarm.path.glob("forks/*/agents/a/home/blocked")))
        assert dashboard.api()["state"] == "standby" and 'id="compose"' not in text_of(dashboard)
        assert "on standby" in swarm.coral("status").text
        ui.send_signal(signal.SIGINT)
        ui.wait(30)
        answer.result()
    assert "Traceback" not in ui.console.read_text() and not swarm.containers()
    assert swarm.status()["stop_reason"] == "operator"
