import json

import pytest

from tests.lab import eventually, git

GRADER = """
    def evaluate(self):
        value = Path(self.codebase_path, "value.txt").read_text().strip()
        if value.startswith("slow"):
            time.sleep(2)
            value = value[4:]
        if value == "bad":
            return self.fail("not a number")
        (self.eval_logs_dir / "trace.txt").write_text(f"read {value}")
        scores = {"value": Score(float(value), "value", "as written"), "length": Score(len(value), "length")}
        return ScoreBundle(scores, float(value), feedback="Well done.", metadata={"tune": self.tune})
"""


@pytest.fixture(scope="module")
def run(module_lab):
    return module_lab.start(module_lab.task(GRADER, agents={"count": 3}))


def test_the_seed_is_graded_first_and_is_no_attempt(run):
    types = [event["type"] for event in run.events()]
    assert types.index("seed.graded") < types.index("run.started")
    assert run.status()["seed"]["score"] == 1
    assert run.status()["attempts"] == 0
    assert run.sh("coral log --all --json").json == []


def test_the_first_prompt_is_the_brief(run):
    assert "Raise the value." in eventually(run.prompts)[0]
    assert run.sh("echo $CORAL_AGENT_ID; cat $CORAL_PUBLIC/CORAL.md", agent=2).text.startswith(
        "agent-2\n# Trial"
    )


def test_status_is_judged_against_the_agents_own_best(run):
    statuses = [run.submit({"value.txt": value}, agent=3)["status"] for value in ("5", "7", "7", "6", "bad")]
    assert statuses == ["improved", "improved", "baseline", "regressed", "crashed"]
    assert run.submit({"value.txt": "2"}, agent=2)["status"] == "improved"


def test_a_result_has_metrics_feedback_and_logs(run):
    attempt = run.submit({"value.txt": "12.5"})
    assert attempt["scores"] == {"value": 12.5, "length": 4}
    assert attempt["feedback"] == "Well done.\nvalue: as written"
    assert attempt["metadata"] == {"tune": False, "budget_class": "real"}
    assert run.sh(f"cat {attempt['eval_logs']}/trace.txt", agent=2).text == "read 12.5"
    public = run.sh(f"cat $CORAL_PUBLIC/attempts/{attempt['commit_hash']}.json", agent=2).json
    assert (public["score"], public["agent_id"]) == (12.5, "agent-1")


def test_eval_without_changes_exits_1(run):
    run.submit({"value.txt": "3"})
    assert "no changes" in run.sh("coral eval -m again", code=1).text


def test_commits_that_the_agent_made_itself_are_submitted(run):
    base = run.submit({"value.txt": "3"})
    run.sh("for n in 8 9; do echo $n > value.txt; git commit -qam own; done")
    attempt = run.sh("coral eval -m mine --json").json
    assert (attempt["score"], attempt["parent_hash"]) == (9, base["commit_hash"])


def test_a_pending_attempt_fills_the_queue_and_can_be_waited_for(run):
    pending = run.submit({"value.txt": "slow4"}, "--timeout 0.01 || [ $? = 2 ]")
    assert pending["status"] == "pending"
    assert "waiting for a result" in run.sh("echo 5 > value.txt; coral eval -m more", code=1).text
    assert run.sh("git rev-parse HEAD").text.strip() == pending["commit_hash"]
    assert run.sh(f"coral wait {pending['commit_hash'][:7]} --json").json["score"] == 4


def test_a_submission_outlives_its_client(run):
    run.sh("echo slow21 > value.txt; timeout -s KILL 1 coral eval -m orphan", code=None)
    eventually(lambda: [a for a in run.attempts() if a.title == "orphan" and a.score == 21])


def test_agents_read_and_adopt_each_others_work(run):
    theirs = run.submit({"value.txt": "40", "deep/idea.txt": "try forty"})
    assert "+try forty" in run.sh(f"coral show {theirs['commit_hash'][:8]} --diff", agent=2).text
    eventually(
        lambda: (
            run.sh("cat $CORAL_PUBLIC/heads/agent-1/deep/idea.txt", agent=2, code=None).text == "try forty"
        )
    )
    run.sh(f"echo unsaved > draft.txt; coral checkout {theirs['commit_hash'][:8]}", agent=2)
    assert run.sh("cat deep/idea.txt; ls draft.txt", agent=2, code=2).text.startswith("try forty")
    assert run.submit({"value.txt": "41"}, agent=2)["parent_hash"] == theirs["commit_hash"]
    assert run.sh("git stash pop > /dev/null; cat draft.txt", agent=2).text == "unsaved\n"


def test_notes_and_skills_are_shared(run):
    run.sh("cd $CORAL_PUBLIC; echo idea > notes/a.md; mkdir skills/s; echo how > skills/s/SKILL.md")
    assert (
        run.sh("cd $CORAL_PUBLIC; echo more >> notes/a.md; cat notes/a.md skills/s/*", agent=2).text
        == "idea\nmore\nhow\n"
    )


def test_diff_shows_new_files_and_revert_drops_a_commit(run):
    first = run.submit({"value.txt": "10"})
    run.submit({"value.txt": "11"})
    assert "+fresh" in run.sh("echo fresh > new.txt; coral diff").text
    assert run.sh("git status --porcelain; rm new.txt").text == "?? new.txt\n"
    run.sh("coral revert")
    assert run.sh("git rev-parse HEAD; cat value.txt").text == f"{first['commit_hash']}\n10"


def test_tune_attempts_do_not_rank(run):
    attempt = run.submit({"value.txt": "9999"}, "--tune")
    assert attempt["metadata"] == {"tune": True, "budget_class": "tune"}
    assert run.status()["best"]["score"] < 9999
    assert [a["score"] for a in run.sh("coral log --class tune --json").json] == [9999]


def test_agent_and_operator_see_the_same_log(run):
    run.sh("echo 77 > value.txt; coral eval -m 'Ünique idea'")
    for options in ([], ["--recent", "-n", "2"], ["--agent", "agent-1"], ["--search", "üNIQUE"], ["--all"]):
        assert run.sh(f"coral log {' '.join(options)}").text == run.coral("log", *options).text
    assert [a["score"] for a in run.coral("log", "--search", "üNIQUE", "--json").json] == [77]
    scores = [a["score"] for a in run.coral("log", "--json").json if a["score"] is not None]
    assert scores == sorted(scores, reverse=True)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show 0123456789abcdef", "No attempt's hash starts with 0123456789abcdef"),
        ("checkout nonsense", "not a commit hash"),
        ("eval", "required: -m"),
        ("eval -m ' '", "Say what you changed"),
        ("log --agent nobody", "no agent 'nobody'"),
        ("log -n 0", "at least 1"),
        ("approve x", "invalid choice"),
        ("diff --workdir /tmp", "Your worktree is /workspace"),
    ],
)
def test_bad_commands_get_a_message(run, command, message):
    output = run.sh(f"coral {command}", code=1).text
    assert message in output and "Traceback" not in output


def test_a_message_arrives_with_the_next_turn_and_only_once(run):
    run.coral("send", "--to", "agent-3", "--text", "try harder")
    for turns in (2, 3):
        run.hand("exit 0", agent=3)
        eventually(lambda turns=turns: len(run.prompts(3)) == turns)
    assert run.prompts(3)[1].endswith("A message from the operator:\ntry harder\n")
    assert "Carry on." in run.prompts(3)[2] and "try harder" not in run.prompts(3)[2]


def test_export_makes_a_branch_that_can_be_cloned(run):
    attempt = run.submit({"value.txt": "55"})
    repository = run.coral("export", attempt["commit_hash"][:8], "-b", "best", "--json").json["repository"]
    git(run.lab.folder, "clone", "--no-local", "--single-branch", "-b", "best", repository, "clone")
    assert (run.lab.folder / "clone/value.txt").read_text() == "55"
    assert "already exists" in run.lab.refusal(
        "export", attempt["commit_hash"], "-b", "best", "--run", run.path
    )
    run.coral("export", attempt["parent_hash"], "-b", "best", "--force")


def test_a_live_run_verifies_and_logs_json(run):
    assert run.coral("verify", "--json").json["ok"]
    assert [json.loads(line) for line in run.coral("events").text.splitlines()][:5] == run.events()[:5]
    logged = [json.loads(line)["event"] for line in (run.path / "coral.log").read_text().splitlines()]
    assert "seed.graded" in logged
