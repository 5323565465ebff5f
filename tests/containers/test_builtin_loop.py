"""The built-in harness's loop, adapters and sessions, against the scripted model."""

import json

import pytest

from tests.lab import eventually
from tests.models import Calls, Conversation, Fail, Say, model_server
from tests.swarms import LiveSwarm, commits, definition, member, trial

MODELS = {"chat": "Qwen/local-model", "messages": "claude-sonnet-4-6"}


def shell(*lines, **more):
    return Calls("", calls=[("shell", {"command": line}) for line in lines], **more)


@pytest.fixture(scope="module")
def shared(module_lab):
    agents = [
        member(
            id,
            harness="builtin",
            model=model,
            effort="low",
            options={"context_tokens": 20_000, "max_steps": 6},
        )
        for id, model in MODELS.items()
    ]
    with model_server(talk := Conversation()) as server:
        yield (
            LiveSwarm(module_lab, definition(agents, [], [trial(to="chat", text="TRIAL")]), env=server.env),
            talk,
        )


@pytest.fixture(params=MODELS)
def agent(request, shared):
    """An agent in a new session, whose model has just been told to begin."""
    swarm, talk = shared
    swarm.api.restart_agent(request.param, "new")
    swarm.api.send([request.param], "BEGIN")
    talk.id, talk.first, talk.swarm = request.param, talk.hear(), swarm
    yield talk
    swarm.settle()
    swarm.verify()


def finish(agent):
    agent.tell(Say())
    agent.swarm.settle()
    return agent.swarm.turns(agent.id)[-1]


def results(seen):
    if seen.path.endswith("completions"):
        return [each["content"] for each in seen.history if each["role"] == "tool"]
    return [block["content"] for each in seen.history for block in each["content"] if "tool_use_id" in block]


def test_parallel_and_malformed_calls_each_get_their_result_in_order(agent):
    calls = [
        ("shell", {"command": "echo", "args": ["$HOME", "é"]}),
        ("shell", '{"command": "ech'),
        ("no such.tool", {}),
        ("read_file", {"path": 7, "lines": 1}),
        ("git_status", ""),
    ]
    seen = agent.ask(Calls("Looking.", calls=calls))
    echoed, cut, unknown, mistyped, status = results(seen)
    assert echoed == "$HOME é\n" and status.startswith("## ")
    assert "not valid JSON" in cut and "no tool no_such_tool" in unknown and "path, lines" in mistyped
    body = seen.body
    assert (body["model"], body["stream"]) == (MODELS[agent.id], True)
    if agent.id == "messages":
        assert body["output_config"] == {"effort": "low"} and seen.text.count("cache_control") == 2
        assert "cache_control" in body["system"][0] and "cache_control" in seen.history[-1]["content"][-1]
        assert [block["is_error"] for block in seen.history[-1]["content"]] == [
            False,
            True,
            True,
            True,
            False,
        ]
    else:
        assert body["reasoning_effort"] == "low"
        assert json.loads(seen.history[2]["tool_calls"][1]["function"]["arguments"]) == {}
    assert finish(agent)["outcome"] == "completed"
    assert "$ echo '$HOME'" in agent.swarm.coral("logs", agent.id).text


def test_a_busy_upstream_and_a_broken_stream_are_tried_again(agent):
    def break_off(_seen):
        raise ConnectionError

    again = agent.ask(Fail(500, headers={"retry-after": "0"}))
    assert agent.ask(shell("touch ~/half-heard", midway=break_off)).body == again.body == agent.first.body
    assert finish(agent)["outcome"] == "completed"
    assert not (agent.swarm.home(agent.id) / "half-heard").exists()


def test_a_conversation_is_compacted_before_it_overflows_or_when_the_server_says_so(agent):
    agent.ask(shell("seq 4000; echo EARLY$((1+1))"))
    summing = agent.ask(shell("echo LATE$((1+1))", tokens=(13_000, 0, 10)))
    assert "tools" not in summing.body and "EARLY2" in summing.text
    seen = agent.ask(Say("NOTES"))
    assert results(seen) == ["LATE2\n"]
    assert "NOTES" in seen.user_texts[0] and "BEGIN" in seen.user_texts[0] and "EARLY" not in seen.text

    summing = agent.ask(Fail(400, {"error": {"message": "prompt is too long: 9000 tokens > 8000 maximum"}}))
    assert "NOTES" in summing.text
    seen = agent.ask(Say("SHORTER"))
    assert "SHORTER" in seen.text and "BEGIN" in seen.text and "NOTES" not in seen.text
    assert finish(agent)["outcome"] == "completed"


def test_a_stop_ends_a_long_command_and_the_session_goes_on(lab):
    with model_server(talk := Conversation()) as server:
        run = lab.start(lab.task(agents={"runtime": "builtin", "model": "local"}), env=server.env)
        first = talk.hear()
        talk.tell(shell("sleep 600 & touch ~/asleep; wait", "touch ~/never"))
        eventually((run.home() / "asleep").exists)
        run.coral("stop", "--agent", "agent-1")
        run.coral("restart", "agent-1")
        seen = talk.hear()
    assert ["interrupted" in each for each in results(seen)] == [True, True]
    assert seen.history[:2] == first.history
    assert not (run.home() / "never").exists()


def test_a_turn_ends_at_max_steps(agent):
    for _ in range(5):
        agent.ask(shell("true"))
    agent.tell(shell("true"))
    agent.swarm.settle()
    assert "It stopped after 6 steps" in agent.swarm.coral("logs", agent.id).text


def test_an_answer_that_was_cut_off_is_not_taken_for_a_whole_one(agent):
    agent.tell(Say("Half a sent", is_cut=True))
    agent.swarm.settle()
    steps = agent.swarm.api.trajectory(agent.id, agent.swarm.turns(agent.id)[-1]["turnId"])
    assert ["cut off" in step["text"] for step in steps if step.get("failed")] == [True]


def test_sessions_resume_and_fork(lab):
    def answer(seen):
        asked.append([text.partition("Word:")[2][:4] for text in seen.user_texts])
        return shell(commits("kept")) if asked[-1][-1] == "KEEP" and not results(seen) else Say()

    asked, agents = [], [member("a", harness="builtin", model="local")]
    with model_server(answer) as server:
        swarm = LiveSwarm(lab, definition(agents, [], [trial(text="Word:TEST")]), env=server.env)
        for word in ("IDLE", "KEEP", "NEXT"):
            swarm.api.send(["a"], f"Word:{word}")
            swarm.settle()
            if word == "KEEP":
                proposal = lab.folder / "next.json"
                proposal.write_text(json.dumps({"definition": swarm.api.lineage().active().definition}))
                proposal = swarm.api.propose(proposal)
        assert asked[-1] == ["IDLE", "KEEP", "NEXT"]
        fork = swarm.fork(proposal)
    assert asked[-1] == ["IDLE", "KEEP", "TEST"] and fork["tests"][0]["status"] == "passed"
    first, second, third = (turn["trajectory"]["sessionId"] for turn in swarm.turns())
    assert first == second != third
    assert swarm.turns("a", fork["forkId"])[0]["trajectory"]["sessionId"] not in (first, third)


def test_it_works_on_a_graded_task(lab):
    edit = Calls("", calls=[("write_file", {"path": "value.txt", "content": "5\n"})])
    answers = iter([edit, shell("coral eval -m Five")])
    task = lab.task(agents={"runtime": "builtin", "model": "local"}, run={"stop": {"score_threshold": 5}})
    with model_server(lambda _: next(answers, Say())) as server:
        run = lab.start(task, env=server.env)
        run.wait()
    assert [(each.title, each.score) for each in run.attempts()][-1] == ("Five", 5)
    assert "Raise the value." in server.seen[0].history[0]["content"]
    assert run.status()["spent"]["calls"] >= 2


@pytest.mark.parametrize(
    ("agents", "why"),
    [
        ({}, "full name"),
        ({"runtime_options": {"adapter": "http"}}, "go together"),
        ({"model": "m", "runtime_options": {"allowed_tools": ["bash"]}}, "should be one of read_file"),
        ({"runtime": "codex", "runtime_options": {"allow_shell": False}}, "has no option allow_shell"),
    ],
)
def test_what_it_cannot_work_with_is_refused_at_the_start(lab, agents, why):
    assert why in lab.refusal("start", lab.task(agents={"runtime": "builtin", **agents}))
