"""The real Claude Code and Codex, in real sandboxes, against a scripted model."""

import contextlib
import json
import signal
import time

import pytest

from coral.harnesses.claude_code import MODEL_ALIASES
from tests.lab import DUMMY_KEY, eventually, git
from tests.models import Conversation, Fail, Run, Say, model_server

BOTH = pytest.mark.parametrize("runtime", ["claude", "codex"])
MODELS = {"claude": "claude-sonnet-4-5", "codex": "gpt-5.5"}
# In two halves, so that the search does not find its own command.
SEARCH = (
    f"k={DUMMY_KEY[:9]}; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline > /tmp/seen; env >> /tmp/seen; "
    f"echo hits=$(command grep -rlF ${{k}}{DUMMY_KEY[9:]} /tmp /home /workspace /coral /etc | wc -l) "
    "control=$(command grep -c coral-gateway /tmp/seen | sed 's/^[1-9].*/yes/')"
)


@contextlib.contextmanager
def talking(lab, runtime, *arguments, **task):
    agents = {"runtime": runtime, "model": MODELS[runtime], **task.pop("agents", {})}
    with model_server(talk := Conversation()) as server:
        yield lab.start(lab.task(agents=agents, **task), *arguments, env=server.env), talk, server
        lab.close()


def sessions(run):
    return [event["data"] for event in run.events("agent.session.started")]


@BOTH
def test_it_edits_gets_its_score_is_stopped_resumes_and_forks(lab, runtime):
    with talking(lab, runtime, agents={"effort": "high"}) as (run, talk, server):
        first = talk.hear()
        assert first.path == {"claude": "/v1/messages?beta=true", "codex": "/v1/responses"}[runtime]
        assert DUMMY_KEY in first.headers["x-api-key" if runtime == "claude" else "authorization"]
        assert first.body["model"] == MODELS[runtime] and "Raise the value." in first.text
        assert runtime == "claude" or first.body["reasoning"]["effort"] == "high"
        assert '"web_search' not in first.text and '"WebSearch"' not in first.text

        edit = Run("echo 41.5 > value.txt; coral eval -m 'first try'", tokens=(1000, 9000, 200))
        assert "Score:    41.5" in str(talk.ask(edit).history[-2:])
        assert "hits=0 control=yes" in str(talk.ask(Run(SEARCH)).history[-2:])
        (attempt,) = run.attempts()
        files = git(run.path / "public/repo.git", "ls-tree", "-r", "--name-only", attempt.commit_hash)
        assert files == b"value.txt\n"
        cost = {"claude": 3 * 1000 + 0.3 * 9000 + 15 * 200, "codex": 5 * 1000 + 0.5 * 9000 + 30 * 200}[
            runtime
        ]
        assert run.details(vars(attempt))["spent"]["cost_usd"] == pytest.approx(cost / 1e6)

        run.coral("stop")
        run.resume("-i", "AFTER-STOP", env=server.env)
        resumed = talk.hear()
        assert "first try" in resumed.text and "AFTER-STOP" in resumed.user_texts[-1]
        assert sum("Begin the task" in text for text in resumed.user_texts) == 1

        talk.tell(Run("echo BEFORE-KILL > ~/mark; sleep 60"))
        eventually((run.home() / "mark").exists)
        time.sleep(0.5)
        run.process.send_signal(signal.SIGKILL)
        run.process.wait()
        run.resume(env=server.env)
        assert "BEFORE-KILL" in talk.hear().text
        (original,) = sessions(run)

        run.coral("restart", "agent-1", "--fork")
        assert "first try" in talk.hear().text
        talk.ask(Run("echo IN-THE-FORK"))
        eventually(lambda: len(sessions(run)) == 2)
        assert sessions(run)[1]["forkedFrom"] == original["sessionId"] != sessions(run)[1]["sessionId"]
        (parent,) = run.home().rglob(f"*{original['sessionId']}.jsonl")
        assert "IN-THE-FORK" not in parent.read_text()

        run.coral("restart", "agent-1", "--fresh")
        fresh = talk.hear()
        assert "IN-THE-FORK" not in fresh.text and "Raise the value." in fresh.text
        run.coral("stop")
    trajectory = run.coral("logs", "agent-1").text
    assert "coral eval -m" in trajectory and "Score:    41.5" in trajectory
    assert run.status()["refused"] == [] and run.coral("verify")
    kept = [path for path in (*run.path.rglob("*"), *lab.folder.glob("*.log")) if path.is_file()]
    assert [path for path in kept if DUMMY_KEY.encode() in path.read_bytes()] == []


@BOTH
def test_a_message_and_max_turns_end_a_turn_between_tools_with_nothing_lost(lab, runtime):
    with talking(lab, runtime, agents={"max_turns": 3}) as (run, talk, _):
        talk.hear()
        talk.tell(Run("touch ~/began; sleep 2; echo WORK-$((6 * 7))"))
        eventually((run.home() / "began").exists)
        run.coral("send", "--to", "agent-1", "--text", "NEWS")
        told = talk.hear()
        assert "WORK-42" in told.text and "NEWS" in told.user_texts[-1]
        later = [talk.ask(Run("true")) for _ in range(3)]
        assert ["Carry on" in seen.user_texts[-1] for seen in later] == [False, False, True]
        assert sum("NEWS" in text for text in later[-1].user_texts) == 1
        assert [event["data"]["outcome"] for event in run.events("agent.turn.recorded")] == ["completed"] * 2


@BOTH
def test_a_slow_grading_reaches_the_model_and_is_no_stall(lab, runtime, seconds=14):
    grader = f"""
        def evaluate(self):
            value = float(Path(self.codebase_path, "value.txt").read_text())
            time.sleep({seconds} * (value > 1))
            return value
    """
    task = {"grader": grader, "grading": {"timeout": seconds + 100}, "agents": {"timeout": 6}}
    with talking(lab, runtime, **task) as (run, talk, _):
        talk.hear()
        seen = talk.ask(Run("echo 77.25 > value.txt; coral eval -m slow"), seconds + 60)
        if runtime == "codex":  # Its shell gives up after 10 s, and this model does not poll.
            assert "Score:" not in seen.text
            seen = talk.ask(Say(), seconds + 60)
        assert "Score:    77.25" in seen.text and not run.events("agent.sandbox.stopped")


@BOTH
def test_a_lost_session_is_replaced_and_a_failure_is_read_from_the_stream(lab, runtime):
    with talking(lab, runtime) as (run, talk, server):
        talk.hear()
        talk.ask(Run("echo OLD-SESSION"))
        run.coral("stop", "--agent", "agent-1")
        assert run.status()["agents"][0]["state"] == "held" and not run.containers("agent")
        for path in run.home().rglob("*.jsonl"):
            path.unlink()
        run.coral("restart", "agent-1")
        assert "OLD-SESSION" not in talk.hear().text

        error = {"type": "error", "error": {"type": "invalid_request_error", "message": "NO-GOOD"}}
        server.script = lambda seen: Fail(400, error)
        talk.tell(Fail(400, error))
        failed = eventually(lambda: [e for e in run.events("agent.turn.recorded") if e["data"]["failure"]])
        assert "NO-GOOD" in failed[0]["data"]["failure"] and not failed[0]["data"]["consumed"]


@BOTH
def test_the_cap_stops_it_cleanly_and_resume_raises_it(lab, runtime):
    with model_server(lambda seen: Run("true", tokens=(150_000, 0, 10))) as server:
        task = lab.task(agents={"runtime": runtime, "model": MODELS[runtime]})
        run = lab.start(task, "run.stop.max_cost_usd=0.4", env=server.env)
        run.wait()
        assert "The spending cap is $0.40" in run.console and "run.stop.max_cost_usd=VALUE" in run.console
        assert (run.status()["stop_reason"], len(server.seen)) == ("max_cost_usd", 1)
        run.coral("resume", "run.stop.max_cost_usd=0.8", env=server.env)
        assert len(server.seen) == 2 and "Begin the task" in server.seen[1].text
    assert not [event for event in run.events("agent.turn.recorded") if event["data"]["outcome"] == "failed"]


def test_a_mixed_team_with_research_and_the_meaning_of_claudes_aliases(lab):
    own = " ".join(f"-u ANTHROPIC_DEFAULT_{alias.upper()}_MODEL" for alias in MODEL_ALIASES)
    ask = f"env {own} timeout 5 /opt/harness/run -p --output-format stream-json --verbose --model $a"
    probe = (
        f"for a in {' '.join(MODEL_ALIASES)}; do ANTHROPIC_BASE_URL=http://127.0.0.1:9 {ask} x < /dev/null"
    )
    probe += " | head -n 1 > ~/$a.json & done; wait; touch ~/done"

    def script(seen):
        first = sum(each.path == seen.path for each in server.seen) == 1
        return Run(probe) if first and "messages" in seen.path else Conversation()(seen)

    codex = {"runtime": "openai-codex", "model": "gpt-6.2-sol", "runtime_options": {"fast_mode": True}}
    team = {"research": True, "assignments": [{"runtime": "claude-code", "effort": "low"}, codex]}
    with model_server(script) as server:
        task = lab.task(agents=team)
        assert "research:web" in lab.refusal("start", task, env=server.env)
        run = lab.start(task, "--yes", env=server.env)
        eventually((run.home() / "done").exists)
        by_model = {seen.body["model"]: seen for seen in server.seen}
        claude, codex = by_model[MODEL_ALIASES["sonnet"]], by_model["gpt-6.2-sol"]
        assert "WebSearch" in claude.text and claude.body["output_config"]["effort"] == "low"
        assert codex.body["service_tier"] == "priority" and run.status()["refused"] == []
        meant = {
            alias: json.loads((run.home() / f"{alias}.json").read_text())["model"] for alias in MODEL_ALIASES
        }
        assert meant == MODEL_ALIASES
        lab.close()


def test_a_model_that_never_answers_ends_the_run_with_the_reason(lab):
    error = {"type": "error", "error": {"type": "not_found_error", "message": "model: claude-typo"}}
    with model_server(lambda seen: Fail(404, error)) as server:
        refusal = lab.refusal(
            "start", lab.task(), "--runtime", "claude", "--model", "claude-typo", env=server.env
        )
    assert "No agent can go on" in refusal and "claude-typo" in refusal


@BOTH
def test_a_message_is_in_the_session_once_whatever_interrupts_its_turn(lab, runtime):
    with talking(lab, runtime) as (run, talk, server):
        talk.hear()
        run.coral("send", "--to", "agent-1", "--text", "NEWS")
        assert "NEWS" in talk.ask(Run("true")).user_texts[-1]
        run.coral("restart", "agent-1")
        talk.hear()
        talk.ask(Run("sleep 0.5"))
        run.process.send_signal(signal.SIGKILL)
        run.process.wait()
        run.resume(env=server.env)
        assert sum("NEWS" in text for text in talk.hear().user_texts) == 1


def test_a_session_is_replaced_only_if_a_new_one_gets_an_answer(lab):
    rejected = Fail(400, {"error": {"type": "invalid_request_error", "message": "rejected"}})
    with talking(lab, "codex") as (run, talk, server):
        talk.hear()
        talk.ask(Run("echo POISON"))
        run.coral("stop")
        server.script = lambda seen: rejected
        run.resume("-i", "x" * 90_000, env=server.env)
        eventually(lambda: any("POISON" not in seen.text for seen in server.seen[2:]))
        assert len(sessions(run)) == 1
        server.script = lambda seen: rejected if "POISON" in seen.text else Say()
        run.coral("restart", "agent-1")
        eventually(lambda: len(sessions(run)) == 2)
        assert any("x" * 90_000 in path.read_text() for path in (run.home() / "messages").iterdir())


def test_a_command_that_codex_left_running_delays_a_message_only_so_long(lab):
    with talking(lab, "codex") as (run, talk, _):
        talk.hear()
        talk.ask(Run("sleep 999"))
        run.coral("send", "--to", "agent-1", "--text", "NEWS")
        assert ["NEWS" in talk.ask(Run("true")).text for _ in range(11)] == [False] * 10 + [True]
