"""Main's turns: routes, mailboxes, commits, composers and stopping."""

import json
import signal
import sqlite3

import pytest

from tests.lab import eventually
from tests.swarms import COMPOSER, LiveSwarm, commits, definition, job, member, sends, writes


@pytest.fixture(scope="module")
def shared(module_lab):
    agents = ["a", "b", member("c", "batch-events")]
    return LiveSwarm(
        module_lab, definition(agents, ["ab", "ac", "ba"]), {"agents/a/bin/tool": "#!/bin/sh\necho ran"}
    )


@pytest.fixture
def swarm(shared):
    yield shared
    shared.settle()
    shared.verify()


def test_a_change_is_seen_after_turns_that_changed_nothing(swarm):
    for change in (
        "printf y 1<> AGENTS.md",
        "mkdir -p new; touch new/file",
        "rm context.py",
        "chmod +x AGENTS.md",
    ):
        for _ in range(2):
            swarm.do("b", "sleep 0.1")
        swarm.do("b", change)
        assert swarm.do("b", "git status --porcelain") == ""


def test_a_send_along_a_route_runs_the_sender_and_then_the_recipients(swarm):
    after = swarm.api.state.last_seq()
    assert swarm.do("a", "coral send --to b --to agent/c --to b --text '- hello'; bin/tool") == "ran\n"
    swarm.settle()
    asked, turn, sent, *later = swarm.events()[after:]
    assert (turn["causation"], sent["causation"], sent["actor"]) == ([asked["id"]], [turn["id"]], "agent/a")
    assert sent["data"] == {
        "from": "agent/a",
        "to": ["agent/b", "agent/c"],
        "content": [{"type": "text", "text": "- hello"}],
    }
    assert sorted((e["data"]["agentId"], *e["data"]["inputEventIds"]) for e in later) == [
        (to, sent["id"]) for to in "bc"
    ]
    assert sent["swarmRevision"] == swarm.revision
    prompt = swarm.prompts("b")[-1]
    assert prompt.startswith(
        f'<coral-turn id="{swarm.turns("b")[-1]["turnId"]}">\n\n[system]\nYou are b.\n\n[user]\n- hello'
    )
    assert "/coral/public/heads/a, /coral/public/heads/c" in prompt


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("send --to c --text x", "no route to c. You can send to: a."),
        ("send --to a --to nobody --text x", "no route to nobody"),
        ("send --to a --text ' '", "needs some text"),
        ("send --to a --text $(head -c 100001 /dev/zero | tr '\\0' x)", "at most 100,000"),
        ("propose --file nothing.json", "no file nothing.json"),
        ("propose --file AGENTS.md", "AGENTS.md:1: it is not valid JSON"),
        ("review --agent all --recent --number 31", "less than or equal to 30"),
        ("review --agent nobody", "no agent 'nobody'"),
        ("review --event event_1_000000000000", "no event"),
        ("approve fork_0 --frontier 1", "invalid choice"),
        ("eval -m x", "invalid choice"),
    ],
)
def test_a_bad_request_is_refused_at_once_and_spoils_no_other(swarm, command, message):
    said = swarm.do("b", f"{sends('a')}; coral {command} 2>&1 >/dev/null || echo exit $?")
    assert message in said and said.endswith("exit 1\n")
    sent = swarm.events("communication.sent")[-2:]
    assert [event["actor"].partition("/")[0] for event in sent] == ["human", "agent"]


def test_an_agent_reads_what_a_peer_has_just_committed_but_cannot_write_there(swarm):
    onward = (
        'coral send --to a --text "$(cat /coral/public/heads/a/secret.txt)"; ! touch /coral/public/heads/a/x'
    )
    swarm.do("a", f"{commits('secret.txt', 'FRESH')}; {sends('b', onward)}")
    swarm.settle()
    assert swarm.turns("b")[-1]["outcome"] == "completed" and "[user]\nFRESH" in swarm.prompts("a")[-1]


def test_a_blocked_agent_holds_up_no_other_and_policies_decide_the_batches(swarm):
    for agent in "bc":
        swarm.block(agent)
    queued = [swarm.api.send(["b", "c"], text) for text in ("one", "two")]
    swarm.do("a")
    mail = {agent["id"]: (agent["mail"], agent["running"]) for agent in swarm.status()["agents"]}
    rows = [line.split() for line in swarm.coral("status").text.splitlines()[-3:]]
    for agent in "bc":  # Before anything can fail, since later tests share this swarm.
        swarm.unblock(agent)
    assert mail == {"a": (0, 0), "b": (3, 1), "c": (3, 1)}
    assert ["b", "working", "2"] in [[row[0], row[1], row[3]] for row in rows]
    swarm.settle()
    assert [turn["inputEventIds"] for turn in swarm.turns("b")[-2:]] == [[each] for each in queued]
    assert swarm.turns("c")[-1]["inputEventIds"] == queued


def test_commits_are_chained_events_and_shape_the_next_turn(swarm):
    base, composer = swarm.heads()["c"], COMPOSER.replace("context.read(", '"NEW " + context.read(')
    swarm.do(
        "c", f"{commits('AGENTS.md', 'Be brief.', 'first')}; {commits('context.py', composer, 'second')}"
    )
    first, second = swarm.data("agent.workspace.committed")[-2:]
    assert [(each["message"], each["parentCommit"]) for each in (first, second)] == [
        ("first", base),
        ("second", first["commit"]),
    ]
    assert (swarm.turn["inputWorkspaceCommit"], swarm.turn["workspaceCommit"]) == (base, second["commit"])
    assert swarm.do("c", "git rev-parse HEAD HEAD^{tree}").split() == [second["commit"], second["tree"]]
    assert "[system]\nNEW Be brief." in swarm.prompts("c")[-1] and not swarm.data("swarm.revision.proposed")


def test_uncommitted_work_is_dropped_recorded_and_recoverable(swarm):
    head = swarm.heads()["a"]
    swarm.do("a", "echo draft > loose.txt; echo more >> AGENTS.md; (sleep 0.3; touch late.txt) &")
    restored = swarm.data("agent.workspace.restored")[-1]
    kept = restored["discardedCommit"]
    assert (restored["commit"], restored["turnId"], swarm.heads()["a"]) == (head, swarm.turn["turnId"], head)
    assert swarm.do("a", f"sleep 0.5; git status --porcelain; git show {kept}:loose.txt") == "draft\n"
    assert kept in swarm.prompts("a")[-1] and "+draft" in swarm.coral("show", kept[:10], "--diff").text
    swarm.do("a")
    assert kept not in swarm.prompts("a")[-1]


def test_a_change_is_seen_in_a_worktree_that_had_long_stood_still(swarm):
    for script in (
        "sed s/./X/ AGENTS.md > /tmp/same; cat /tmp/same 1<> AGENTS.md",
        "git commit -q --allow-empty -m empty",
    ):
        for _ in range(2):
            swarm.do("c", "sleep 1.1")
        swarm.do("c", script)
        assert swarm.events()[-2]["type"].startswith("agent.workspace.")


@pytest.mark.parametrize(
    "script",
    [
        "git commit -q --amend --allow-empty -m other",
        f"git checkout -qb side; {commits('side')}; git checkout -q main; {commits('own')}; git merge -q "
        f"side -m merge",
        "git checkout -q --orphan fresh; git commit -qm fresh",
    ],
    ids=["amend", "merge", "orphan"],
)
def test_commits_that_are_no_chain_fail_the_turn_and_discard_its_actions(swarm, script):
    head, turns = swarm.heads()["a"], len(swarm.turns("b"))
    swarm.do("a", f"{sends('b')}; {script}", "failed")
    assert "no merge, amend or reset" in swarm.turn["failure"]
    assert swarm.do("a", "git rev-parse HEAD; git status --porcelain").strip() == head == swarm.heads()["a"]
    assert "took effect" in swarm.prompts("a")[-1] and len(swarm.turns("b")) == turns


@pytest.mark.parametrize("damage", ["rm -rf .git", "echo junk > .git/index", "touch new .git/index.lock"])
def test_a_damaged_clone_is_mended(swarm, damage):
    swarm.do("b", damage)
    swarm.do("b", commits("mended", damage))
    assert swarm.data("agent.workspace.committed")[-1]["turnId"] == swarm.turn["turnId"]


@pytest.mark.parametrize(
    "litter", ["git init -q sub; echo LOOSE > sub/f", "mkdir sub; echo LOOSE > sub/f; chmod 0 sub/f"]
)
def test_work_that_git_cannot_take_is_moved_aside_and_costs_no_commit(swarm, litter):
    swarm.do("b", f"{commits('good', litter)}; {litter}")
    assert (
        swarm.do("b", f"git status --short; cat good ~/discarded/{swarm.turn['turnId']}/sub/f")
        == f"{litter}LOOSE\n"
    )
    assert "moved to /home/coral/discarded" in swarm.prompts("b")[-1]


def test_a_failed_harness_keeps_its_commits_and_actions_and_is_not_retried(swarm):
    turns = len(swarm.turns())
    swarm.do("a", f"{commits('kept')}; {sends('b')}; echo BROKE; exit 3", "failed")
    swarm.settle()
    assert (
        swarm.turn["workspaceCommit"] != swarm.turn["inputWorkspaceCommit"]
        and "BROKE" in swarm.turn["failure"]
    )
    assert [turn["agentId"] for turn in swarm.turns()[turns:]] == ["a", "b"]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def compose(:", "SyntaxError"),
        (
            "def compose(c):\n    return c.read('../etc/passwd')",
            "inside the workspace, not '../etc/passwd' (line 2)",
        ),
        ("def compose(c):\n    return [{'role': 'boss', 'content': 'x'}]", "messages[0].role"),
        ("import os\nos._exit(7)", "exit code 7"),
        ("while True:\n    print('x' * 10000)", "more than 8M"),
        ("while True:\n    pass", "more than 10 s"),
    ],
    ids=["syntax", "read", "shape", "exit", "flood", "loop"],
)
def test_a_broken_composer_falls_back_to_the_last_good_one_and_can_be_repaired(swarm, source, reason):
    swarm.do("b", f"{commits('AGENTS.md', source)}; {commits('context.py', source)}")
    good = swarm.turn["inputWorkspaceCommit"]
    swarm.do("b", commits("context.py", COMPOSER))
    assert reason in swarm.turn["composerFault"] and swarm.turn["composerCommit"] == good
    assert f"[system]\n{source}" in swarm.prompts("b")[-1] and reason in swarm.prompts("b")[-1]
    swarm.do("b")
    assert "composerFault" not in swarm.turn


def test_review_lists_and_expands_events_and_one_turns_steps(swarm):
    swarm.do("c", "echo FIRST >&2; false", "failed")
    first = swarm.events("agent.turn.recorded")[-1]
    swarm.do("c", "echo SECOND")
    swarm.do("a")

    def review(arguments):
        return json.loads(swarm.do("a", f"coral review {arguments}"))

    listed = review("--agent c --recent --number 4")
    assert [event["type"] for event in listed] == ["communication.sent", "agent.turn.recorded"] * 2
    assert listed[1] == {key: first[key] for key in listed[1]} and len(listed[1]) == 8
    assert [event["seq"] for event in review(f"--agent all --after {first['seq']} --number 2")] == [
        first["seq"] + 1,
        first["seq"] + 2,
    ]
    assert review("--agent self --recent --number 0") == []
    assert review(f"--event {first['id']}")["data"]["failure"] == first["data"]["failure"]
    excerpt = review(f"--turn {first['id']}")["trajectory"]["excerpt"]
    assert "FIRST" in excerpt and job("echo SECOND") not in excerpt
    assert (
        "tests"
        not in review(f"--event {swarm.events('swarm.revision.activated')[0]['id']}")["data"]["revision"][
            "definition"
        ]
    )
    assert "no event" in swarm.do("a", f"! coral review --event {swarm.events()[0]['id']}")


TYPESCRIPT = """
    import { loud } from "./lib/words.ts";
    interface Message { role: "system" | "user"; content: string }
    export default async function ({ read, inputEvents, ...facts }: any): Promise<Message[]> {
      console.log("noise");
      const refused = await Promise.allSettled(["", "/etc/passwd", "lib/../../x"].map(read));
      return [
        { role: "system", content: loud(await read("AGENTS.md")) + refused.map((r) => r.status) },
        { role: "system", content: "FACTS " + JSON.stringify(facts) },
        ...inputEvents.map((event: any) => ({ role: "user", content: event.data.content[0].text })),
      ];
    }
"""


def test_a_typescript_composer_runs_on_node_and_is_loaded_afresh(lab):
    files = {"agents/a/context.py": None, "agents/a/context.ts": TYPESCRIPT, "agents/b/context.py": None}
    files["agents/a/lib/words.ts"] = "export const loud = (text: string) => text.toUpperCase();"
    swarm = LiveSwarm(lab, files=files)
    swarm.do("a", commits("lib/words.ts", "export const loud = (text: string) => text + '!';"))
    assert "[system]\nYOU ARE A.rejected,rejected,rejected" in swarm.prompts("a")[0]
    facts = json.loads(swarm.prompts("a")[0].partition("FACTS ")[2].partition("\n")[0])
    assert (facts["agentId"], facts["turnId"], facts["scope"], facts["plugins"]) == (
        "a",
        swarm.turn["turnId"],
        {"kind": "active"},
        [],
    )
    assert (
        facts["swarm"]["source"] == {"kind": "revision", "id": swarm.revision}
        and "tests" not in facts["swarm"]
    )
    assert [(a["id"], a["self"], a["sendsTo"], a["receives"]) for a in facts["swarm"]["agents"]] == [
        ("a", True, ["b"], []),
        ("b", False, [], ["a"]),
    ]
    swarm.do("a", commits("context.ts", "enum Erased { No }"))
    swarm.do("a")
    assert (
        all("You are a.!" in prompt for prompt in swarm.prompts("a")[1:])
        and "enum" in swarm.turn["composerFault"]
    )
    swarm.do("b")
    assert (
        "[system]\nYou are b.\n\n[user]\nFrom human/" in swarm.prompts("b")[0]
        and "composerFault" not in swarm.turn
    )


def test_agents_that_keep_answering_each_other_meet_the_limit(lab):
    echo = {
        "command": ["sh", "-c", "for n in 1 2; do coral send --to $0 --text again 2>> ~/refused; done; true"]
    }
    agents = [
        member(id, harness="command", options={"command": [*echo["command"], to]}) for id, to in ("ab", "ba")
    ]
    swarm = LiveSwarm(lab, definition(agents, ["ab", "ba"]), env={"CORAL_MAX_DELIVERIES": "12"})
    for rounds in (1, 2):
        swarm.tell("a")
        swarm.settle()
        assert len(swarm.turns()) == 12 * rounds
    assert "limit of 12 deliveries" in (swarm.home("b") / "refused").read_text()


def test_a_stop_closes_ingress_runs_the_queue_and_unlocks(lab):
    swarm = LiveSwarm(lab)
    swarm.block("a", then=sends("b"))
    swarm.tell("a")
    assert "already running" in lab.refusal("start", swarm.path)
    swarm.process.send_signal(signal.SIGINT)
    eventually(lambda: "Draining: a 1 pending, running." in swarm.console)
    assert "no more input" in lab.refusal("send", "--to", "b", "--text", "late", "--run", swarm.path)
    swarm.unblock("a")
    swarm.wait()
    assert sorted((t["agentId"], t["outcome"]) for t in swarm.turns()) == [(id, "completed") for id in "aab"]

    before = swarm.events()
    swarm.start()
    swarm.stop()
    assert swarm.events() == before and not swarm.containers()
    swarm.start()
    swarm.do("b")
    assert swarm.events()[len(before)]["previousHash"] == before[-1]["hash"]
    swarm.stop()

    with sqlite3.connect(swarm.path / "ledger.sqlite3") as database:
        database.execute("DROP TRIGGER events_hold")
        database.execute(
            "UPDATE events SET envelope = replace(envelope, 'completed', 'failed')  WHERE seq < ?",
            [len(before)],
        )
    assert "was altered: event" in lab.refusal("start", swarm.path)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_turn_that_is_cut_off_takes_no_effect_and_loses_nothing(lab, end):
    swarm = LiveSwarm(lab, env={"CORAL_DRAIN_SECONDS": "0.2"})
    head, hang = swarm.heads()["a"], f"{writes('half', 'HALF')}; touch ~/again; sleep 99"
    swarm.tell(
        "a",
        f"{commits('done')}; {sends('b')}; test -e ~/again || {{ {hang}; }}",
    )
    queued = swarm.tell("a")
    eventually((swarm.home("a") / "again").exists)
    getattr(swarm, end)()
    assert swarm.heads()["a"] == head and swarm.api.state.mailbox_sizes() == {"a": 2}
    swarm.start()
    swarm.settle()
    done = [turn for turn in swarm.turns() if turn["outcome"] == "completed"]
    assert sorted(turn["agentId"] for turn in done) == ["a", "a", "b"] and swarm.turns("a")[-1][
        "inputEventIds"
    ] == [queued]
    (committed,), (restored,) = (
        swarm.data("agent.workspace.committed"),
        swarm.data("agent.workspace.restored"),
    )
    assert committed["parentCommit"] == head and restored["discardedCommit"] in swarm.prompts("a")[1]
    assert swarm.do("a", f"git show {restored['discardedCommit']}:half") == "HALF"
    swarm.verify()


def test_a_composer_is_confined_like_its_agent(lab):
    (outside := lab.folder / "host-secret").write_text("SECRET")
    spy = f"""
        import glob, os
        def compose(context):
            found = [path for path in ({str(outside)!r}, "/var/run/docker.sock") if os.path.exists(path)]
            found += glob.glob("/coral/**/grader.py", recursive=True)
            found += [value for value in os.environ.values() if "sk-" in value]
            return [{{"role": "user", "content": f"FOUND {{found}} {{os.getuid() > 0}}"}}]
    """
    swarm = LiveSwarm(lab, definition(grader={}), {"agents/a/context.py": spy, "eval/grader.py": "SECRET"})
    swarm.tell("a")
    swarm.settle()
    assert "FOUND [] True" in swarm.prompts("a")[0]
    assert swarm.do("b", "! touch /coral/public/notes/x /coral/public/skills/x").count("Read-only") == 2
