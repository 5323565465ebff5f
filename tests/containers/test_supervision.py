"""Stalls, crashes, pauses and steering one agent."""

import time
from datetime import datetime

from tests.lab import eventually


def test_a_silent_agent_gets_a_new_sandbox_and_a_talking_one_does_not(lab):
    agent = "cat >> ~/heard; while true; do [ $CORAL_AGENT_ID = agent-2 ] && echo alive; sleep 0.3; done"
    run = lab.start(lab.task(agent=agent, agents={"count": 2, "timeout": 2}))
    eventually(
        lambda: (run.home() / "heard").exists() and "silent for 2 s" in (run.home() / "heard").read_text()
    )
    assert {event["data"]["agentId"] for event in run.events("agent.sandbox.stopped")} == {"agent-1"}


def test_waiting_for_a_grade_excuses_silence_only_so_long(lab):
    grader = (
        "def evaluate(self):\n    time.sleep(99 * Path(self.codebase_path, 'slow').exists())\n    return 1"
    )
    agents = {"timeout": 1, "grader_pending_max_age": 4}
    run = lab.start(lab.task(grader, agent="touch slow; coral eval -m slow", agents=agents))
    stall = eventually(lambda: run.events("agent.sandbox.stopped"))[0]
    moments = [datetime.fromisoformat(e["recordedAt"]) for e in (stall, *run.events("attempt.submitted"))]
    assert (moments[0] - moments[1]).total_seconds() >= 4
    run.coral("stop", "--now")


def test_a_burst_of_crashes_pauses_an_agent_until_it_is_restarted(lab):
    run = lab.start(lab.task(agent="echo broken; exit 3", agents={"restart_burst_threshold": 3}))
    eventually(lambda: run.status()["agents"][0]["state"] == "paused")
    time.sleep(1.5)
    assert len(run.events("agent.turn.recorded")) == 3 and "is paused for 5m" in run.console
    assert run.status()["agents"][0]["last_problem"] == "exit code 3: broken"
    run.coral("restart", "agent-1")
    eventually(lambda: len(run.events("agent.paused")) == 2)
    assert len(run.events("agent.turn.recorded")) == 6


def test_agents_are_staggered_and_one_stays_stopped_across_a_resume(lab):
    run = lab.start(lab.task(agents={"count": 2, "stagger_seconds": 2}))
    eventually(lambda: run.prompts(2))
    began = [(run.home(number) / "prompts").stat().st_mtime for number in (1, 2)]
    assert began[1] - began[0] > 1
    run.coral("stop", "--agent", "agent-2")
    run.coral("stop")
    run.resume("agents.stagger_seconds=0")
    assert run.sh("echo on").text == "on\n"
    eventually(lambda: run.status()["agents"][1]["state"] == "held")
    assert len(run.prompts(2)) == 1
    run.coral("restart", "agent-2")
    assert eventually(lambda: run.prompts(2)[1:]) == run.prompts(2)[:1]
    assert "has no sessions" in lab.refusal("restart", "agent-2", "--fork", "--run", run.path)
    assert "Its agents: agent-1, agent-2" in lab.refusal("logs", "agent-3", "--run", run.path)


def test_logs_follow_a_live_agent_and_keep_its_output_inert(lab):
    agent = r"printf 'one\n\033[2Jtwo\n'; until [ -e ~/go ]; do sleep 0.05; done; echo three; sleep 99"
    run = lab.start(lab.task(agent=agent))
    follower = lab.spawn("logs", "agent-1", "-f", "--run", run.path)
    eventually(lambda: "two" in follower.console.read_text())
    (run.home() / "go").touch()
    eventually(lambda: "three" in follower.console.read_text())
    run.coral("stop")
    assert follower.wait(10) == 0
    lines = follower.console.read_text().splitlines()
    assert [line[10:] for line in lines[-4:-1]] == ["output  one", "        \\x1b[2Jtwo", "        three"]
    assert "cancelled after" in lines[-1]
