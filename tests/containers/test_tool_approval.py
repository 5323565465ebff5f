"""The host's decisions on the built-in harness's tool calls."""

import pytest

from coral import api
from tests.lab import eventually
from tests.rest import Server, reply
from tests.swarms import LiveSwarm, definition, member, trial


def write(path, id="c1"):
    return reply("write_file", id, path=path, content="\x1b[2J")


def decisions(run):
    return [(e["data"]["allowed"], e["data"]["by"], e["data"]["reason"]) for e in run.events("tool.decided")]


def test_the_operator_decides_in_the_cli_and_a_kill_allows_nothing(lab):
    script = [reply("git_log"), write("yes"), write("no"), write("killed"), "Done."]
    options = {"approval_mode": "interactive", "mock_replies": script}
    run = lab.start(lab.task(agents={"runtime": "builtin", "runtime_options": options}))

    def waiting():
        return eventually(lambda: run.status()["waiting_calls"])[0]

    assert waiting()["arguments"]["path"] == "yes" and "1 tool call, for your" in run.coral("status").text
    assert run.status()["agents"][0]["state"] == "awaiting approval"
    listed = run.coral("calls").text
    assert '"path": "yes"' in listed and "\x1b" not in listed and "asks to call write_file" in run.console
    run.coral("calls", "allow", "c1")
    second = waiting()["id"]
    assert "No such call" in lab.refusal("calls", "allow", "c1", "--run", run.path)
    run.coral("calls", "deny", second, "--reason", "Not there")
    waiting()
    run.process.kill()
    run.resume()
    eventually(lambda: "Done." in run.coral("logs", "agent-1").text)
    assert decisions(run) == [
        (True, "operator", ""),
        (False, "operator", "Not there"),
        (False, "withdrawn", "its host stopped."),
    ]
    assert "denied: Not there" in run.coral("logs", "agent-1").text
    assert {path.name for path in (run.path / "agents/agent-1/work").glob("[!.]*")} == {"value.txt", "yes"}
    run.coral("verify")


def test_modes_hold_in_a_swarm_for_helpers_too_and_in_its_forks(lab):
    script = [
        reply("subagents", tasks=["Write"]),
        write("helper"),
        "Helped.",
        write("own"),
        reply("git_log"),
        "Done.",
    ]
    common = {"mock_replies": script, "subagent_allow_writes": True}
    modes = {
        "a": {"approval_mode": "deny_risky"},
        "b": {"approval_mode": "Interactive", "approval_timeout": 0.2},
    }
    agents = [member(id, harness="builtin", options=common | mode) for id, mode in modes.items()]
    swarm = LiveSwarm(lab, definition(agents, [], [trial()]))
    swarm.fork(swarm.api.lineage().active().id)
    swarm.api.send("b", "Go")
    swarm.settle()
    asked = [event["data"] for event in swarm.events("tool.requested")]
    assert [(each["arguments"]["path"], bool(each["forkId"])) for each in asked] == [
        *(("helper", True), ("own", True), ("helper", False), ("own", False))
    ]
    assert [each[:2] for each in decisions(swarm)] == [(False, "mode")] * 2 + [(False, "timeout")] * 2
    results = [step for step in swarm.api.trajectory("b") if step["kind"] == "result"]
    assert ["failed" in step for step in results] == [False, True, False]
    swarm.verify()


def test_a_decision_over_rest_and_a_cancel_while_a_call_waits(lab):
    rest = Server(lab)
    one = rest.create(
        approval_mode="interactive", mock_replies=[write("a"), write("b", "c2"), write("c", "c3")]
    )
    rest(f"{one}/run", {"task": "Write", "async": True})
    assert rest.waiting(one)["id"] == "c1" and "write_file" in lab.coral("calls").text
    rest(f"{one}/approvals/c1", {"allow": "no"}, 400)
    rest(f"{one}/approvals/c1", {"allow": False, "reason": "No."})
    rest(f"{one}/approvals/{rest.waiting(one)['id']}", {"allow": True})
    rest(f"{one}/approvals/c1", {"allow": True}, 404)
    assert rest.waiting(one)["id"] == "c3" and rest(f"{one}/cancel", {})["cancelled"]
    eventually(lambda: not rest(one)["waiting_calls"])
    assert rest(f"{one}/tools/list_files", {})["result"] == "./b\n"


def test_a_callback_decides_in_a_run_and_only_for_a_harness_that_asks(lab, scrubbed):
    script = [reply("write_file", path="value.txt", content=text) for text in "79"]
    options = {"mock_replies": [*script, reply("shell", command="coral eval -m Try")]}
    task = lab.task(
        agents={"runtime": "builtin", "runtime_options": options}, run={"stop": {"max_real_attempts": 1}}
    )
    with api.start(task, lab.folder / "run", approval=lambda _, given: given.get("content") != "9") as run:
        run.wait()
        assert run.attempts()[0].score == 7
    with pytest.raises(api.CoralError, match="Only the built-in harness"):
        api.start(lab.task(), lab.folder / "other", approval=lambda *_: False)
