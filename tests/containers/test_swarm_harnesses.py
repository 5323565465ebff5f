"""Sessions across turns, Forks and Revisions, on the real CLIs against the scripted model."""

import json

import pytest

from tests.lab import ROOT, eventually
from tests.models import Fail, Run, Say, model_server
from tests.swarms import LiveSwarm, commits, definition, member, proposes, trial

MODELS = {"codex": "gpt-5.5", "claude-code": "claude-sonnet-4-6"}


def obeying(scripts):
    """A model that runs the script of the word in its turn's prompt, once."""

    def answer(seen):
        prompt = next((text for text in reversed(seen.user_texts) if "<coral-turn" in text), "")
        turn = prompt.partition("<coral-turn")[2][:50]
        word = next((word for word in scripts if word in prompt), None)
        if word is None or turn in done:
            return Say()
        done.add(turn)
        return Run(scripts[word])

    done = set()
    return answer


@pytest.mark.parametrize("harness", MODELS)
def test_a_whole_evolution_resumes_and_forks_sessions(lab, harness):
    agents = [member(id, harness=harness, model=MODELS[harness], effort="high") for id in "ab"]
    proposal = definition(agents, ["ab", "ba"], [trial(text="TRIAL", expect="agent.workspace.committed")])
    scripts = {"COMMIT": commits("memory"), "PROPOSE": proposes(proposal), "TRIAL": commits("tried")}
    scripts["AMEND"] = f"{commits('amended')}; git commit -q --amend -m x; git reset -q --hard HEAD~2"
    with model_server(obeying(scripts)) as server:
        swarm = LiveSwarm(lab, definition(agents), env=server.env)

        def say(word, agent="a"):
            """The turn's session, and the words that its history holds."""
            swarm.api.send([agent], f"Word:{word}.")
            swarm.settle()
            return swarm.turns(agent)[-1]["trajectory"]["sessionId"], history()

        def history():
            return [
                text.partition("Word:")[2].partition(".")[0] or "TRIAL"
                for text in server.seen[-1].user_texts
                if "<coral-turn" in text
            ]

        idle, _ = say("IDLE", "b")
        first, _ = say("ONE")
        assert say("COMMIT") == (first, ["ONE", "COMMIT"])
        body, turn = server.seen[-1].body, swarm.turns()[-1]
        assert (body["model"], (body.get("reasoning") or body["output_config"])["effort"]) == (
            MODELS[harness],
            "high",
        )
        assert turn["trajectory"] == {
            "harness": harness,
            "model": MODELS[harness],
            "effort": "high",
            "sessionId": first,
            "turnId": turn["turnId"],
        }
        say("AMEND")
        assert swarm.turns()[-1]["discarded"]
        second, words = say("PROPOSE")
        assert second != first and words == ["ONE", "COMMIT", "PROPOSE"]
        third, _ = say("LATER")
        assert third not in (first, second) and say("AGAIN")[0] == third

        forks, sessions = [], {first, second, third}
        for _ in range(2):
            forks.append(swarm.fork(swarm.data("swarm.revision.proposed")[0]["proposalId"]))
            sessions.add(swarm.turns("a", forks[-1]["forkId"])[0]["trajectory"]["sessionId"])
            assert (
                history() == ["ONE", "COMMIT", "PROPOSE", "TRIAL"]
                and forks[-1]["tests"][0]["status"] == "passed"
            )
        assert len(sessions) == 5 and forks[0]["spent"]["calls"] == 2

        swarm.approve(forks[0])
        swarm.stop()
        swarm.start()
        session, words = say("AFTER")
        assert session not in sessions and words == ["ONE", "COMMIT", "PROPOSE", "TRIAL", "AFTER"]
        session, words = say("AWAKE", "b")
        assert session != idle and words == ["IDLE", "AWAKE"]
    assert "$ " in swarm.coral("logs", "a", "--fork", forks[0]["forkId"]).text
    swarm.verify()


def test_a_failed_turn_keeps_its_session_and_an_unheard_message_waits(lab):
    answers = iter([Say(), Run("true"), Fail(400), Fail(400)])
    with model_server(lambda _: next(answers, Say())) as server:
        swarm = LiveSwarm(
            lab, definition([member("a", harness="codex", model="gpt-5.5")], []), env=server.env
        )
        for text in ("ONE", "TWO", "THREE"):
            swarm.api.send(["a"], text)
            swarm.settle()
    turns = swarm.turns()
    assert [(t["outcome"], t["consumed"]) for t in turns] == [
        ("completed", True),
        ("failed", True),
        ("failed", False),
        ("completed", True),
    ]
    assert turns[2]["inputEventIds"] == turns[3]["inputEventIds"]
    assert len({turns[n]["trajectory"]["sessionId"] for n in (0, 1, 3)}) == 1


def test_pi_runs_a_turn_with_its_model_and_effort_and_returns_its_session(lab):
    source = (ROOT / "tests/containers/stand_in_cli.py").read_text()
    pi = member(
        "a", harness="pi", model="openai/gpt-5", effort="low", options={"command": ["python", "cli.py", "pi"]}
    )
    source = source.replace("subprocess.getoutput(command)", "''")
    swarm = LiveSwarm(lab, definition([pi], []), {"agents/a/cli.py": source})
    swarm.tell("a")
    eventually((swarm.home("a") / "calls").exists)
    (swarm.home("a") / "draft").write_text("work")
    (swarm.home("a") / "draft").rename(swarm.home("a") / "plan")
    swarm.settle()
    assert " ".join(json.loads((swarm.home("a") / "calls").read_text())["argv"]).endswith(
        "coral/gpt-5 --thinking low"
    )
    assert swarm.turns()[0]["trajectory"]["sessionId"] == "first"


def test_continual_harness_shows_what_a_better_model_scores_and_costs(lab):
    answers = {"primes": "1,229", "Fridays": "36", "dominoes": "571"}

    def answer(seen):
        prompt = next((text for text in reversed(seen.user_texts) if "<coral-turn" in text), "")
        if (turn := prompt.partition("<coral-turn")[2][:50]) in done or not turn:
            return Say()
        done.add(turn)
        if "# Actor" in prompt:
            right = next(value for word, value in answers.items() if word in prompt)
            known = "opus" in seen.body["model"] or right == "571"
            return Run(f"coral send --to refiner --text 'ANSWER: {right if known else 7}'")
        better = "coral definition | sed '0,/sonnet/s//opus/' > /tmp/next.json"
        return Run(f"{better}; coral propose --file /tmp/next.json --reason 'It miscounts.' || true")

    done = set()
    with model_server(answer) as server:
        swarm = LiveSwarm(lab, folder="continual-harness", env=server.env)
        assert [each["agentId"] for each in swarm.data("agent.workspace.initialized")] == ["actor", "refiner"]
        swarm.api.send(["actor"], "Count the primes below 10,000.")
        swarm.settle()
        (proposal,) = swarm.coral("proposals", "--json").json
        assert proposal["changes"] == ["changes the agent actor: model sonnet to opus"]
        fork = swarm.fork(proposal["id"])
    tried, main = (fork["comparison"][side] for side in ("fork", "main"))
    assert (tried["score"], round(main["score"], 2), main["feedback"]) == (
        1,
        0.33,
        "Wrong: primes, weekdays.",
    )
    assert min(tried["spent"]["cost_usd"], main["spent"]["cost_usd"]) > 0 and fork["objection"] is None
    assert not any("composerFault" in event["data"] for event in swarm.events("agent.turn.recorded"))
