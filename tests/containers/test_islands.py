"""Rule 6 across islands, and migration."""

import collections
import signal

from tests.lab import eventually
from tests.models import Conversation, Run, model_server

GRADER = """
    def evaluate(self):
        (self.eval_logs_dir / "log").write_text(value := Path(self.codebase_path, "value.txt").read_text())
        return float(value)
"""


def islands(run):
    return [agent["island"] for agent in run.status()["agents"]]


def reaches(run, agent, commit):
    ways = (f"coral show {commit}", f"git cat-file -e {commit}", f"ls $CORAL_PUBLIC/attempts/{commit}.json")
    ways += (
        f"ls $CORAL_PUBLIC/eval_logs/{commit}/log",
        f"coral log --all --json | grep -q 'commit_hash.*{commit}'",
    )
    return [not run.sh(way, agent, code=None).code for way in ways]


def test_another_island_is_out_of_reach_and_a_migrant_takes_its_own_history(lab):
    migration = {"every": 5, "min_evals": 1}
    run = lab.start(lab.task(GRADER, agents={"count": 4}, islands={"count": 2, "migration": migration}))
    assert islands(run) == ["atlantis", "avalon"] * 2
    borrowed = run.submit({"value.txt": "3", "lent.txt": "lent"}, agent=3)["commit_hash"]
    unrelated = run.submit({"value.txt": "4"}, agent=3)["commit_hash"]
    run.sh("echo ATLANTIS-NOTE > $CORAL_PUBLIC/notes/a.md", 3)
    own = run.submit({"value.txt": "9"}, agent=1)["commit_hash"]
    assert all(reaches(run, 1, borrowed)) and not any(reaches(run, 2, borrowed))
    assert (
        "ATLANTIS"
        not in run.sh("coral notes; grep -r ATLANTIS $CORAL_PUBLIC; ls $CORAL_PUBLIC/heads; true", 2).text
    )

    run.sh(f"coral checkout {borrowed}; echo unsaved > draft.txt; echo 8 > value.txt; echo home > ~/kept")
    run.submit({"value.txt": "7"}, agent=2)
    run.submit({"value.txt": "2"}, agent=4)
    for agent in (1, 2):
        run.hand("exit 0", agent)
    eventually(lambda: islands(run) == ["avalon", "atlantis", "atlantis", "avalon"])
    eventually(lambda: "from the island atlantis to avalon" in run.prompts()[-1])

    assert (
        run.sh("cat draft.txt lent.txt ~/kept; git fsck --no-dangling 2>&1 | grep -c missing; true").text
        == "unsaved\nlenthome\n0\n"
    )
    assert all(reaches(run, 4, own)) and not any(reaches(run, 1, unrelated)) and not reaches(run, 3, own)[0]
    notes = run.sh("coral notes", 4).text
    assert "agent-1 has arrived from atlantis" in notes and "ATLANTIS" not in notes
    attempt = run.submit({})
    assert (
        attempt["score"] == 8
        and run.sh(f"coral checkout {attempt['commit_hash']} > /dev/null; cat lent.txt", 4).text == "lent"
    )
    run.coral("attest", "-o", "a.coral")
    for source in (run.path, "a.coral"):
        names = [note["name"] for note in lab.coral("notes", "--run", source, "--json").json]
        assert "atlantis/a.md" in names and "avalon/a.md" not in names
        assert "agent-1 has arrived" in lab.coral("notes", "--island", "avalon", "--run", source).text


def test_a_migrant_keeps_its_session_in_a_new_sandbox(lab):
    talker = {"command": ["bash", "-c", "[ -e ~/once ] && sleep 99; touch ~/once n; coral eval -m x"]}
    team = {"assignments": [{"runtime": "claude"}, {"runtime": "command", "runtime_options": talker}]}
    task = lab.task(agents=team, islands={"count": 2, "migration": {"every": 2, "min_evals": 1}})
    with model_server(talk := Conversation()) as server:
        run = lab.start(task, env=server.env)
        talk.hear()
        eventually(lambda: run.status()["real_attempts"])
        seen = talk.ask(Run("echo REMEMBER > /tmp/gone; echo 5 > value.txt; coral eval -m five"))
        assert "from the island atlantis to avalon" in seen.user_texts[-1] and "REMEMBER" in seen.text
        assert "No such file" in str(talk.ask(Run("cat /tmp/gone")).history[-1])
        assert len(run.events("agent.session.started")) == 1
        lab.close()


def test_eight_agents_on_two_islands_migrate_through_a_stop_and_a_kill_and_verify(lab):
    agent = """
        while true; do
            best=$(coral log -n 1 | awk 'NR == 2 {print $1}'); [ -z "$best" ] || coral checkout $best
            echo $(($(cat value.txt) + RANDOM % 5)) > value.txt
            date +%N | tee nonce > $CORAL_PUBLIC/notes/$CORAL_AGENT_ID.md
            coral eval -m step || sleep 0.2
            [ $CORAL_AGENT_ID '<' agent-5 ] && break
        done
    """
    migration = {"every": 8, "min_evals": 1, "remigration_cooldown": 10}
    task = lab.task(GRADER, agent=agent, agents={"count": 8}, islands={"count": 2, "migration": migration})
    run = lab.start(task, "run.stop.max_real_attempts=80")
    eventually(lambda: run.status()["real_attempts"] >= 24)
    run.coral("stop")
    run.resume()
    eventually(lambda: run.status()["real_attempts"] >= 48)
    run.process.send_signal(signal.SIGKILL)
    run.process.wait()
    run.resume()
    run.wait()
    status, attempts = run.status(), run.attempts()
    assert (
        run.coral("verify", "--json").json["ok"]
        and len(attempts) == 80
        and all(each.score for each in attempts)
    )
    assert len(run.events("agent.migrated")) >= 6 and not run.events("agent.sandbox.stopped")
    assert set(collections.Counter(a["destination"] or a["island"] for a in status["agents"]).values()) == {4}
    for agent in status["agents"]:
        for commit in (each.commit_hash for each in attempts if each.agent_id == agent["id"]):
            assert [
                path.parent.parent.name for path in run.path.glob(f"scopes/*/attempts/{commit}.json")
            ] == [agent["island"]]
