"""Heartbeats, notes, skills, roles, added packages, warm start and going back."""

import json
import signal

import pytest

from tests.lab import eventually, write_files
from tests.models import Conversation, Run, model_server

SKILL = {"tools/sharpen/SKILL.md": "---\nname: sharpen\ndescription: PRELOADED-SKILL\n---\nHow to.\n"}


def heartbeats(run, agent=1):
    """For each message that reached its mailbox, the names of the heartbeats in it."""
    sent = [e["data"] for e in run.events("communication.sent") if e["actor"] == "external/heartbeat"]
    texts = [data["content"][0]["text"] for data in sent if data["to"] == [f"agent/agent-{agent}"]]
    return [[part.split(")")[0] for part in text.split("Heartbeat (")[1:]] for text in texts]


@pytest.mark.parametrize("runtime", ["claude", "codex"])
def test_15_quick_evals_give_15_reflect_prompts_and_skills_are_found_natively(lab, runtime):
    agents = {"runtime": runtime, "skills": ["tools/sharpen"], "runtime_options": {"role_file": "role.md"}}
    task = lab.task(files={**SKILL, "role.md": "\ufeffBe the SCEPTIC."}, agents=agents)
    with model_server(talk := Conversation()) as server:
        run = lab.start(task, env=server.env)
        first = talk.hear().text
        assert first.count("PRELOADED-SKILL") == 1 and "Be the SCEPTIC." in first
        for value in range(2, 7):
            seen = talk.ask(Run(f"echo {value} > value.txt; coral eval -m one; echo KEPT-$(({value} * 100))"))
            assert "Heartbeat (reflect)" in seen.user_texts[-1] and f"KEPT-{value}00" in seen.text
        run.coral("stop")
        run.resume(env=server.env)
        talk.hear()
        seen = talk.ask(
            Run("for n in $(seq 11 20); do echo $n > value.txt; coral eval -m many > /dev/null; done")
        )
        if len(run.attempts()) < 15:  # Codex's shell came back first.
            seen = talk.ask(Run("while pgrep -f 'seq [1]1 20'; do sleep 0.2; done; sleep 1"))
        said = "".join(seen.user_texts)
        assert [said.count(f"Heartbeat ({name})") for name in ("reflect", "consolidate", "pivot")] == [
            15,
            1,
            0,
        ]
        assert len(run.attempts()) == 15
        lab.close()


def test_plateaus_count_real_attempts_with_epsilon_across_a_kill(lab):
    actions = [
        {"name": "reflect", "every": 1000},
        {"name": "pivot", "every": 2, "options": {"epsilon": 0.5}},
        {"name": "all", "every": 4, "global": True, "prompt": "{agent_id} reads {shared_dir}"},
    ]
    task = lab.task(agents={"count": 2, "heartbeat": actions}, grading={"direction": "minimize"})
    run = lab.start(task)
    run.submit({"value.txt": "10"})
    run.submit({"value.txt": "9.8"})
    run.submit({"value.txt": "0"}, "--tune")
    run.submit({"value.txt": "not a number"})
    assert heartbeats(run) == []
    run.process.send_signal(signal.SIGKILL)
    run.process.wait()
    run.resume()
    run.submit({"value.txt": "9.6"})
    run.submit({"value.txt": "5"}, agent=2)
    assert (heartbeats(run), heartbeats(run, 2)) == ([["pivot"]], [["all"]])
    for value in ("9.5", "11"):
        run.submit({"value.txt": value})
    assert heartbeats(run) == [["pivot"]]
    run.hand("exit 0", agent=2)
    assert "agent-2 reads /coral/public" in eventually(lambda: [p for p in run.prompts(2) if "(all)" in p])[0]


def test_agents_and_the_operator_change_heartbeats(lab):
    run = lab.start(lab.task(agents={"count": 2}))

    def names(agent):
        return {action["name"]: action["every"] for action in run.sh("coral heartbeat --json", agent).json}

    run.sh("coral heartbeat set mine --every 2 --prompt Think; coral heartbeat remove pivot")
    run.sh("coral heartbeat set ours --every 1 --prompt Look --global")
    assert names(1) == {"reflect": 1, "consolidate": 10, "lint_wiki": 10, "mine": 2, "ours": 1}
    assert names(2).keys() == {"reflect", "consolidate", "lint_wiki", "pivot", "ours"}
    run.submit({}, agent=2)
    assert heartbeats(run, 2) == [["reflect", "ours, set by agent-1"]]
    for words, problem in (
        ("remove reflect", "cannot be removed"),
        ("set new --every 1", "--prompt"),
        ("set x --every 0", "every"),
    ):
        assert problem in run.sh(f"coral heartbeat {words}", code=1).text
    run.coral("heartbeat", "set", "reflect", "--every", "7")
    run.sh("coral heartbeat reset")
    assert names(1) == names(2) and names(1)["reflect"] == 7 and "ours" not in names(2)
    run.sh("coral heartbeat remove pivot; coral heartbeat set pivot --every 2 --prompt Turn --global")
    assert names(1)["pivot"] == 2
    run.coral("stop")
    assert "Turn" in run.coral("heartbeat", "--agent", "agent-1").text and run.coral("verify")


def test_notes_are_searched_checkpointed_and_shown_with_true_scores(lab):
    run = lab.start(lab.task(agents={"count": 2}))
    first = run.submit({"value.txt": "3"})
    note = (
        "---\ncreator: agent-1\nstatus: confirmed\nevidence: "
        f"{{attempt: {first['commit_hash'][:10]}, score_delta: 98}}\n---\n# Scored 99\n"
    )
    run.sh(
        f"cd $CORAL_PUBLIC/notes; mkdir sub; printf -- {json.dumps(note)} > sub/boast.md; sleep 0.1; printf "
        "'Idea\\033[2J' > idea.md"
    )
    second = run.submit({})
    run.sh("sleep 1; cd $CORAL_PUBLIC/notes; echo MORE >> idea.md; mkfifo pipe.md; ln -s /etc/passwd link.md")
    third, fourth = run.submit({}), run.submit({})
    hashes = [attempt["shared_state_hash"] for attempt in (first, second, third, fourth)]
    assert (
        hashes[0] is None
        and hashes[1] != hashes[2] == hashes[3]
        and third["parent_shared_state_hash"] == hashes[1]
    )

    run.coral("attest", "-o", "a.coral")
    archived = ("--run", "a.coral")
    assert "the true one is 2" in lab.coral("notes", "--audit", *archived).text
    for words in (["--history"], ["--diff", hashes[2]], ["-r", "idea"], ["-r", "boast"], ["-n", "1"]):
        assert lab.coral("notes", *words, *archived).text == run.coral("notes", *words).text
    for ask in (
        lambda words: run.sh(f"coral notes {words}", 2).text,
        lambda words: run.coral("notes", *words.split()).text,
    ):
        assert (
            f"{first['commit_hash'][:7]} = 3" in ask("")
            and "link" not in ask("")
            and "\x1b" not in ask("-r 2")
        )
        assert "whose true score is 3" in ask("-r sub/boast") and "the true one is 2" in ask("--audit")
        for words, found in (
            ("-s SCORED", "sub/boast.md"),
            ("-n 1", "idea.md"),
            ("--status confirmed", "sub/boast.md"),
        ):
            assert [each["name"] for each in json.loads(ask(f"{words} --json"))] == [found]
        assert len(json.loads(ask("--history --json"))) == 2 and "+Idea\\x1b[2JMORE" in ask(
            f"--diff {hashes[2][:8]}"
        )
    run.sh(
        'cd $CORAL_PUBLIC/notes; for t in float set; do printf -- "---\\na: !!$t\\n---\\n" > "$t.md"; done'
    )
    assert len(run.coral("notes", "--json").json) == 4
    assert "no note ../" in run.sh("coral notes -r ../CORAL.md", code=1).text


def test_what_is_not_shared_is_out_of_reach(lab):
    sharing = dict.fromkeys(("attempts", "notes", "skills"), False)
    run = lab.start(lab.task(files=SKILL, agents={"count": 2, "skills": ["tools/sharpen"]}, sharing=sharing))
    commit = run.submit({"value.txt": "8642"})["commit_hash"]
    assert (
        run.sh("coral log --json").json[0]["score"] == 8642 and run.sh("coral log --all --json", 2).json == []
    )
    for command in (
        f"coral show {commit}",
        f"coral checkout {commit}",
        f"git cat-file -e {commit}",
        "grep -r 8642 $CORAL_PUBLIC/*/",
    ):
        assert run.sh(command, 2, code=None).code
    assert run.sh("touch $CORAL_PUBLIC/notes/a $CORAL_PUBLIC/skills/a", code=1).text.count("Read-only") == 2
    assert (
        "PRELOADED-SKILL" in run.sh("coral skills", 2).text
        and "How to." in run.coral("skills", "-r", "sharpen").text
    )
    assert "/home/coral/notes/TOPIC.md" in run.prompts()[0]


def test_mounts_are_copied_once_and_never_committed(lab):
    write_files(lab.folder, {"outside/settings.json": "given"})
    task = lab.task()
    run = lab.start(task, f"agents.runtime_options.mounts={{{lab.folder}/outside: .tool}}")
    assert run.sh("cat .tool/settings.json; echo changed > .tool/settings.json").text == "given"
    run.submit({})
    run.coral("restart", "agent-1")
    eventually(lambda: len(run.prompts()) == 2)
    assert run.sh("cat .tool/*; git ls-files").text.split() == ["changed", "nonce", "value.txt"]


def test_an_added_package_reaches_its_agent_its_attempts_and_whoever_builds_on_them(lab):
    grader = """
        def evaluate(self):
            assert not __import__("importlib.util").util.find_spec("six")
            return float(self.submission.call("probe.py", "has_six"))
    """
    probe = {
        "seed/probe.py": "import importlib.util\nhas_six = lambda: bool(importlib.util.find_spec('six'))"
    }
    run = lab.start(lab.task(grader, probe, agents={"count": 2}))
    assert run.submit({})["score"] == 0
    run.sh("uv pip install -U six==1.16.0 & coral add idna==3.10; wait; python -c 'import idna, six'")
    attempt = run.sh("coral eval -m again --json").json
    assert attempt["score"] == 1 and run.details(attempt)["installed"] == ["idna==3.10", "six==1.16.0"]
    assert run.submit({}, agent=2)["score"] == 0
    run.sh(f"coral checkout {attempt['commit_hash']} && python -c 'import six'", 2)
    for word, problem in (
        ("'six @ http://127.0.0.1:9/x.whl'", "not a package's name"),
        ("docopt==0.6.2", "Only wheels"),
    ):
        assert problem in run.sh(f"coral add {word}", code=1).text
    run.coral("stop")
    run.resume("sandbox.agents_add_packages=false")
    assert run.submit({}, agent=2)["score"] == 1 and "does not let" in run.sh("pip install idna", code=1).text


def test_coding_begins_when_every_agent_has_ended_its_research(lab):
    run = lab.start(lab.task(agents={"count": 2, "warmstart": {"enabled": True}}))
    assert "warm start" in run.sh("date > n; coral eval -m early", code=1).text
    assert "research alone" in run.prompts()[0]
    run.hand("exit 0")
    eventually(lambda: run.status()["agents"][0]["state"] == "awaiting team")
    run.coral("stop")
    run.resume()
    eventually(lambda: len(run.prompts(2)) == 2)
    assert len(run.prompts()) == 1
    run.hand("exit 0", agent=2)
    eventually(lambda: len(run.prompts()) == 2 and len(run.prompts(2)) == 3)
    assert (
        all("warm start is over" in run.prompts(agent)[-1] for agent in (1, 2))
        and run.submit({})["score"] == 1
    )


def test_resume_from_sets_back_only_the_descendants_once_and_keeps_their_work(lab):
    run = lab.start(lab.task(agents={"count": 2}))
    base = run.submit({"value.txt": "2"})["commit_hash"]
    run.submit({"value.txt": "3"})
    run.submit({"value.txt": "4"}, agent=2)
    run.sh("echo draft > draft")
    run.coral("stop")
    assert "No attempt's hash" in lab.refusal("resume", "--run", run.path, "--from", "0" * 12)
    run.resume("--from", base[:8])
    assert [run.sh("cat value.txt", agent).text for agent in (1, 2)] == ["2", "4"]
    assert (
        "before moving" in run.sh("git stash list; echo 5 > value.txt").text
        and "set your worktree back" in run.prompts()[-1]
    )
    run.coral("stop")
    run.resume()
    attempt = run.submit({})
    assert (attempt["score"], attempt["parent_hash"]) == (5, base)


def test_verbose_streams_what_agents_print(lab):
    task = lab.task(agent="echo THINKING; sleep 1; date > n; coral eval -m x")
    assert (
        "output  THINKING"
        in lab.coral("start", task, "run.verbose=true", "run.stop.max_real_attempts=1").errors
    )
