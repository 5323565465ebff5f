"""Proposals, Forks and decisions."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from coral.api import Refused
from tests.lab import eventually, grader_source
from tests.swarms import (
    BLOCK,
    COMPOSER,
    LiveSwarm,
    commits,
    definition,
    member,
    proposes,
    sends,
    trial,
    writes,
)

BOTH_WAYS = definition(routes=["ab", "ba"])


@pytest.fixture(scope="module")
def shared(module_lab):
    return LiveSwarm(module_lab)


@pytest.fixture
def swarm(lab):
    yield (made := LiveSwarm(lab))
    made.verify()


def test_a_proposal_is_one_event_with_every_head_and_changes_nothing(shared):
    revision = shared.revision
    shared.do("b", commits("b.txt"))
    shared.do(
        "a",
        f"{commits('a.txt')}; {proposes(BOTH_WAYS)} --reason 'So b can answer'; ! "
        f"{proposes(BOTH_WAYS).partition('json; ')[2]}",
    )
    *_, turn, event = shared.events()
    data = event["data"]
    assert (event["type"], event["actor"], event["causation"]) == (
        "swarm.revision.proposed",
        "agent/a",
        [turn["id"]],
    )
    assert (data["agentHeads"], data["baseRevision"], data["authoredBy"]) == (shared.heads(), revision, "a")
    made = {
        e["data"]["agentId"]: [{"commit": e["data"]["commit"], "eventId": e["id"]}]
        for e in shared.events("agent.workspace.committed")
    }
    assert data["workspaceCommits"] == made and shared.revision == revision
    assert "no route" in shared.do("b", f"! {sends('a')}")
    text = shared.coral("proposals", data["proposalId"][9:17]).text
    assert all(
        part in text
        for part in ("So b can answer", "adds the route b -> a", '| +      "from": "b"', "| +++ b/a.txt")
    )
    assert shared.coral("proposals", "--json").json[0]["proposalId"] == data["proposalId"]


@pytest.mark.parametrize(
    ("proposal", "message"),
    [
        (definition(tests=[]), "at least one"),
        (definition("a"), "routes[0] names the agent b"),
        (definition("abc"), "exactly the new agents: c"),
        ({"definition": definition(), "addedAgents": {"a": "/tmp"}}, "exactly the new agents: none"),
        ({"definition": definition("abc"), "addedAgents": {"c": "nowhere"}}, "no folder /tmp/nowhere"),
        ({"definition": definition("abc"), "addedAgents": {"c": "/dev"}}, "link or a special file"),
        (
            {"definition": definition("abc"), "addedAgentHeads": {"c": "1" * 40}},
            "not the root of a workspace",
        ),
        (definition(["a", "b", member("..")]), "agents[2].id"),
        (definition(["a", member("b", harness="magic", model="m")]), "should be one of"),
        (definition(["a", member("b", harness="command")]), "b: agents have no program"),
        (definition(rutes=[]), "no key definition.rutes"),
        (
            definition(grader={"entrypoint": "other:Grader"}),
            "no eval/other.py, and a Proposal cannot bring one",
        ),
        ({"agents": [member("b")]}, "Give `tests` anew"),
        ([], "JSON object"),
    ],
)
def test_a_bad_proposal_is_refused_to_its_agent(shared, proposal, message):
    before = len(shared.data("swarm.revision.proposed"))
    shared.do("a", proposes(proposal), "failed")
    assert (
        message in (shared.home("a") / "out").read_text()
        and len(shared.data("swarm.revision.proposed")) == before
    )


def test_sibling_forks_share_their_start_diverge_and_see_neither_each_other_nor_later_main(shared):
    script = f"{commits('mine', 'x')}; date +%N > mine; git commit -qam own; ! coral propose --file AGENTS.md"
    proposal = shared.propose(
        definition(routes=["ab", "ba"], tests=[trial(script=script, expect="agent.workspace.committed")])
    )
    start = shared.heads()
    shared.do("a", commits("later"))
    later = shared.events("agent.turn.recorded")[-1]
    with ThreadPoolExecutor() as pool:
        one, two = (fork["forkId"] for fork in pool.map(shared.fork, [proposal] * 2))
    assert [shared.data("swarm.fork.created", fork)[0]["agentHeads"] for fork in (one, two)] == [start] * 2
    assert shared.data("communication.sent", one) == shared.data("communication.sent", two)
    assert len({shared.heads(scope)["a"] for scope in ("", one, two)}) == 3
    assert "cannot make one" in (shared.home("a", one) / "out").read_text() and len(shared.containers()) == 2
    assert "send to: a." in shared.do("b", "tail -9 ~/prompts; coral definition", fork=one)
    assert "tests" not in json.loads(shared.do("b", "coral definition", fork=one))

    own, sibling = (
        next(e for e in shared.events("agent.turn.recorded") if e["scope"].get("forkId") == f)
        for f in (one, two)
    )
    seen = json.loads(shared.do("a", "coral review --agent all --recent --number 30", fork=one))
    assert {json.dumps(event["scope"]) for event in seen} == {
        json.dumps(event["scope"]) for event in (own, later)
    }
    assert own["id"] in [event["id"] for event in seen] and later["id"] not in [event["id"] for event in seen]
    assert (
        json.loads(shared.do("a", f"coral review --event {own['id']}", fork=one))["data"]["turnId"]
        == own["data"]["turnId"]
    )
    for hidden in (later, sibling):
        commit = hidden["data"]["workspaceCommit"]
        assert "no event" in shared.do(
            "a", f"! coral review --turn {hidden['id']}; ! git cat-file -e {commit} || exit 1", fork=one
        )

    seen_by_main = shared.do(
        "b", f"coral review --turn {own['id']}; coral review --event {own['causation'][0]}"
    )
    assert (
        own["data"]["turnId"] in seen_by_main and "RUN:" not in seen_by_main and "/works" not in seen_by_main
    )
    shared.verify()


def test_main_cannot_read_what_a_fork_wrote_and_a_large_file_hides_nothing_from_the_approver(shared):
    quoting = "w=HID; echo ${w}DEN | tee -a AGENTS.md; seq 500000 > 0.txt; git add -A; git commit -qm ${w}DEN"
    fork = shared.fork(
        shared.propose(
            definition(
                tests=[trial(script=f"{quoting}; echo ${{w}}DEN > loose; coral send --to b --text ${{w}}DEN")]
            )
        )
    )
    ids = [event["id"] for event in shared.events() if event["scope"].get("forkId") == fork["forkId"]]
    seen = shared.do(
        "b",
        f"for id in {' '.join(ids)}; do coral review --event $id; done; git cat-file --batch-all-objects "
        f"--batch | grep -a DEN || true",
    )
    assert "agent.workspace.committed" in seen and "HIDDEN" not in seen
    review = shared.coral("proposals", fork["forkId"]).text
    assert "| +You are a.HIDDEN" in review and "this file is cut here" in review and "+200000\n" not in review
    assert "+200000\n" in shared.coral("show", shared.heads(fork["forkId"])["a"], "--path", "0.txt").text
    shared.verify()


def test_a_fork_that_cannot_start_harms_nothing_else(shared):
    proposal = shared.propose(definition(sandbox={"image": "127.0.0.1:0/none"}))
    assert "could not pull" in shared.lab.refusal("fork", proposal, "--yes", "--run", shared.path)
    proposal = shared.propose(definition(sandbox={"gpus": 1000}))
    assert "cannot run" in shared.lab.refusal("fork", proposal, "--yes", "--run", shared.path)
    assert "start a container" in shared.refused("approve", shared.api.evolution()["forks"][0], "--override")
    shared.do("a")


def test_a_failed_turn_after_the_expected_event_takes_an_override_too(shared):
    fork = shared.fork(shared.propose(definition(tests=[trial(script=sends("b", "false"))])))
    assert fork["tests"][0]["status"] == "passed" and "A turn failed" in shared.refused("approve", fork)


@pytest.mark.parametrize(
    ("test", "why"),
    [
        (trial(script="false"), "no completed turn led to agent.turn.recorded"),
        (trial(script=f"{sends('b')}; false"), "no completed turn"),
        (trial(script=f"{commits('x')}; false", expect="agent.workspace.committed"), "no completed turn"),
        (trial(expect="communication.sent"), "led to communication.sent"),
        (
            trial(script="for n in $(seq 101); do coral send --to b --text x || true; done"),
            "limit on deliveries",
        ),
    ],
    ids=["failed", "after-failed", "commit-of-failed", "only-the-input", "too-many"],
)
def test_a_failing_fork_is_not_approved_without_an_override(shared, test, why):
    fork = shared.fork(shared.propose(definition(tests=[test, trial("fine")])))
    assert [(each["status"], why in each["why"]) for each in fork["tests"]] == [
        ("failed", True),
        ("passed", False),
    ]
    assert "failed these tests: works. To approve it all the same, add --override" in shared.refused(
        "approve", fork
    )


def test_approval_needs_a_human_the_exact_frontier_and_tests_or_an_override(swarm):
    fork = swarm.fork(swarm.propose(BOTH_WAYS), "--no-tests")
    assert "have not all run" in swarm.refused("approve", fork)
    assert "frontier" in swarm.refused("approve", {**fork, "frontier": fork["frontier"] + 1}, "--override")
    assert "only with a Fork of a Revision" in swarm.refused(
        "approve", fork, "--override", "--restore-workspaces"
    )
    for name in ("agent/a", " "):
        with pytest.raises(Refused, match="Only a human"):
            swarm.api.approve(fork["forkId"], fork["frontier"], override=True, by=name)
    sibling = swarm.fork(fork["sourceId"], "--no-tests")
    assert swarm.fork(sibling["forkId"])["tests"][0]["status"] == "passed"
    assert "frontier" in swarm.refused("deny", sibling)
    swarm.approve(fork, "--override")
    assert swarm.data("swarm.decision.recorded")[-1]["override"] == "Its tests have not all run."
    assert "approved already" in swarm.refused("deny", fork)
    swarm.do("b", sends("a"))


def test_approval_promotes_the_fork_and_replays_what_main_did_since(swarm):
    first = swarm.revision
    proposal = swarm.propose(
        definition(routes=["ab", "ba"], tests=[trial(script=commits("tried"))]), before=commits("early")
    )
    rival = swarm.propose(definition(routes=[]), "b")
    fork, sibling, rival_fork = swarm.fork(proposal), swarm.fork(proposal), swarm.fork(rival)
    swarm.do("b", commits("b.txt"))
    swarm.block("a", then=f"{commits('one')}; {commits('two')}")
    queued = swarm.tell("a", "ls > ~/listing")
    approving = swarm.lab.spawn(*swarm.decision("approve", fork))
    eventually(lambda: "Waiting for 1 turn to end: a" in approving.console.read_text())
    shown = approving.console.read_text()
    assert swarm.revision == first and "committed in the Fork" in shown and "+++ b/tried" in shown
    swarm.unblock("a")
    assert approving.wait(60) == 0
    swarm.settle()

    *_, decision, one, two, activation, turn = swarm.events()
    revision, tried = activation["data"]["revision"], swarm.heads(fork["forkId"])
    assert (
        decision["actor"].startswith("human/")
        and decision["data"]["revisionId"] == revision["id"] == swarm.revision
    )
    assert (revision["agentHeads"], revision["parentRevision"], revision["sourceProposalId"]) == (
        tried,
        first,
        proposal,
    )
    assert (
        len(revision["workspaceCommits"]["a"]) == 2 and activation["data"]["workspaceHeads"] == swarm.heads()
    )
    assert [e["data"]["parentCommit"] for e in (one, two)] == [tried["a"], one["data"]["commit"]]
    assert (turn["data"]["inputEventIds"], turn["swarmRevision"]) == ([queued], revision["id"])
    assert {"early", "tried", "one", "two"} <= set((swarm.home("a") / "listing").read_text().split())
    assert swarm.do("a", "git log -2 --format='%an %s'") == "a two\na one\n" and not swarm.data(
        "agent.workspace.restored"
    )
    swarm.propose(BOTH_WAYS)
    listed = swarm.data("swarm.revision.proposed")[-1]["workspaceCommits"]
    assert [each["eventId"] for each in listed["a"]] == [one["id"], two["id"]] and len(listed["b"]) == 1

    refusal = swarm.refused("approve", rival_fork, "--override")
    assert f"{swarm.revision} is active now" in refusal and "adds the route b -> a" in refusal
    swarm.lab.coral(*swarm.decision("deny", sibling, "--reason", "One is enough"))
    assert swarm.api.review(sibling["forkId"])["fork"]["decision"]["reason"] == "One is enough"
    for source in (first, swarm.revision, rival):
        assert swarm.fork(source)["tested"]
    assert "is active now" in swarm.refused("approve", swarm.fork(rival))

    past = swarm.coral("status", "--at", decision["seq"] - 1, "--json").json
    assert (past["swarm"]["revision"], len(past["swarm"]["forks"]), len(past["swarm"]["proposals"])) == (
        first,
        3,
        2,
    )
    assert tuple(past["agents"][0][key] for key in ("head", "mail", "turns")) == (
        two["data"]["sourceCommit"],
        1,
        2,
    )
    assert all(f"after event {seq}" in swarm.coral("status", "--at", seq).text for seq in (1, fork["seq"]))


def test_a_replay_conflict_changes_nothing(swarm):
    fork = swarm.fork(swarm.propose(definition(tests=[trial(script=commits("AGENTS.md", "the Fork's"))])))
    swarm.do("a", commits("AGENTS.md", "Main's"))
    heads, last = swarm.heads(), swarm.api.state.last_seq()
    assert "conflicts in AGENTS.md" in swarm.refused("approve", fork)
    assert (swarm.heads(), swarm.api.state.last_seq()) == (heads, last)
    assert (
        swarm.api.review(fork["forkId"])["fork"]["status"] == "open"
        and swarm.do("a", "cat AGENTS.md") == "Main's"
    )


def test_an_agent_is_added_with_its_seed_removed_with_its_mail_done_and_brought_back(swarm):
    seed = f"{writes('/tmp/c/AGENTS.md', 'You check.')}; {writes('/tmp/c/context.py', COMPOSER)}"
    with_c = definition("abc", ["ab", "ac"], [trial(script=commits("in-fork"), to="c")])
    fork = swarm.fork(swarm.propose({"definition": with_c, "addedAgents": {"c": "c"}}, before=seed))
    assert "You check." in swarm.prompts("c", fork["forkId"])[0] and list(swarm.heads()) == ["a", "b"]
    assert "+You check." in swarm.coral("proposals", fork["forkId"]).text
    three = swarm.approve(fork)
    swarm.do("a", sends("c", commits("on-main")))
    swarm.settle()

    fork = swarm.fork(swarm.propose(definition()))
    swarm.block("c")
    swarm.tell("c")
    assert "removes c, which has 1 message queued" in swarm.refused("approve", fork)
    swarm.unblock("c")
    swarm.settle()
    last_head = swarm.heads()["c"]
    swarm.approve(fork)
    assert swarm.data("swarm.revision.activated")[-1]["removedAgentHeads"] == {"c": last_head}
    assert "has been removed" in swarm.lab.refusal("send", "--to", "c", "--text", "x", "--run", swarm.path)
    assert (
        swarm.do("a", "ls /coral/public/heads").split() == ["a", "a.commit", "b", "b.commit"]
        and len(swarm.containers()) == 2
    )
    assert (
        "on-main" in swarm.coral("show", last_head).text
        and swarm.api.review(three)["definition"]["agents"][2]["id"] == "c"
    )

    swarm.approve(swarm.fork(three, "--no-tests"), "--override")
    assert swarm.heads()["c"] == last_head and "on-main" in swarm.do("c", "ls")


def test_a_rollback_keeps_later_commits_unless_it_restores_workspaces(swarm):
    first, seeds = swarm.revision, swarm.heads()
    second = swarm.approve(swarm.fork(swarm.propose(BOTH_WAYS, before=commits("habit"))))
    swarm.approve(swarm.fork(first))
    assert "habit" in swarm.do("a", "ls") and "no route" in swarm.do("b", f"! {sends('a')}")
    outdated, fork = swarm.fork(first), swarm.fork(first)
    swarm.approve(fork, "--restore-workspaces")
    assert swarm.heads() == seeds and "habit" not in swarm.do("a", f"ls; {commits('anew')}")
    assert "Fork it anew" in swarm.refused("approve", outdated)
    swarm.approve(swarm.fork(second))
    assert {"habit", "anew"} <= set(swarm.do("a", "ls").split())


def test_a_new_grant_is_shown_first_and_needed_before_a_fork_runs(lab):
    swarm = LiveSwarm(lab, env={"TOKEN": "granted-value"})
    wanting = definition(sandbox={"secrets": ["TOKEN"]}, tests=[trial(script="test $TOKEN = granted-value")])
    proposal = swarm.propose(wanting)
    assert swarm.coral("proposals", proposal).text.startswith("ASKS TO:  give agents this variable")
    assert "--grant secret:TOKEN" in lab.refusal("fork", proposal, "--yes", "--run", swarm.path)
    with pytest.raises(Refused, match="not granted: secret:TOKEN"):
        swarm.api._ask("fork", source=proposal, tests=True, grants={})
    fork = swarm.fork(proposal, "--grant", "secret:TOKEN")
    assert fork["tests"][0]["status"] == "passed" and swarm.do("a", "echo $TOKEN") == "\n"
    assert "--grant secret:TOKEN" in lab.refusal("fork", swarm.propose(wanting), "--run", swarm.path)
    assert lab.coral(*swarm.decision("approve", fork)).text.startswith("ASKS TO:")
    assert swarm.do("a", "echo $TOKEN") == "granted-value\n"


GRADER = """
    def evaluate(self):
        messages = json.loads(Path(self.codebase_path, "messages.json").read_text())
        senders = [message["actor"] for message in messages]
        ran = self.submission.call("agents/a/solution.py", "solve")
        points = self.args["each"] * senders.count("agent/b") + (ran == [])
        return self.score(points, feedback=" ".join(senders))
"""
SPY = "import glob\ndef solve():\n    return glob.glob('/coral/private/*/*.py')"


def test_the_active_revisions_grader_scores_the_fork_against_main(lab):
    held_out = trial("held-out", sends("b", f"{sends('a')} || true"))
    files = {"eval/grader.py": grader_source(GRADER), "agents/a/solution.py": SPY}
    swarm = LiveSwarm(lab, definition(tests=[held_out], grader={"args": {"each": 10}}), files)
    own = definition(
        routes=["ab", "ba"],
        tests=[trial("held-out", to="b", script=sends("a"))],
        grader={"args": {"each": 999}},
    )
    fork = swarm.fork(swarm.propose(own))
    scores = fork["comparison"]
    assert (scores["fork"]["score"], scores["main"]["score"]) == (11, 1)
    assert scores["fork"]["feedback"] == "test/held-out agent/a agent/b" and fork["tests"][0]["turns"] == 2
    assert (
        "Fork 11, for $0" in (text := swarm.coral("proposals", fork["forkId"]).text)
        and "Main 1, for $0" in text
    )
    baseline = {
        "forkId": scores["baselineId"],
        "frontier": swarm.api.lineage().fork(scores["baselineId"]).frontier,
    }
    assert (
        "throwaway" in swarm.refused("approve", baseline, "--override")
        and not swarm.home("a", baseline["forkId"]).exists()
    )
    graded = swarm.events("swarm.fork.graded")[0]["id"]
    everything = "git cat-file --batch-all-objects --batch | grep -a held-out || true"
    seen = swarm.do("b", f"coral review --event {graded} || true; coral review --agent all; {everything}")
    assert "no event" in seen and "held-out" not in seen

    inherited = swarm.propose({"agents": own["agents"], "routes": []})
    assert swarm.api.review(inherited)["changes"] == ["removes the route a -> b"]
    swarm.verify()


def test_a_stopped_swarm_is_forked_and_approved_with_main_standing_still(lab):
    swarm = LiveSwarm(lab)
    swarm.coral("stop", "--agent", "b")
    swarm.tell("b")
    swarm.stop()
    (file := lab.folder / "next.json").write_text(json.dumps(BOTH_WAYS))
    proposal = swarm.coral("propose", "--file", file, "--json").json["proposalId"]
    revision = swarm.approve(swarm.fork(proposal))
    assert (
        swarm.revision == revision
        and swarm.status()["state"] == "stopped"
        and not swarm.containers()
        and not swarm.turns()
    )
    swarm.start()
    swarm.coral("restart", "b")
    swarm.do("b", sends("a"))
    swarm.verify()


def test_a_command_that_hosts_a_stopped_swarm_serves_others_and_can_be_stopped(swarm):
    proposal = swarm.propose(definition(tests=[trial(script=BLOCK)]))
    swarm.stop()
    commands, forks = [], []
    for number in range(3):
        commands.append(swarm.lab.spawn("fork", proposal, "--run", swarm.path))
        forks.append(eventually(lambda n=number: swarm.api.evolution()["forks"][::-1][n:])[0]["forkId"])
        eventually((swarm.home("a", forks[-1]) / "blocked").exists)
    swarm.unblock("a", forks[0])
    eventually(lambda: "another command" in commands[0].console.read_text())
    swarm.lab.coral(*swarm.decision("deny", swarm.api.evolution()["forks"][1]))
    swarm.coral("stop")
    assert [command.wait(60) for command in commands] == [0, 1, 1] and not swarm.containers()


def test_a_running_fork_can_be_denied(swarm):
    proposal = swarm.propose(definition(tests=[trial(script=BLOCK)]))
    forking = swarm.lab.spawn("fork", proposal, "--run", swarm.path)
    (fork,) = eventually(lambda: swarm.api.evolution()["forks"])
    eventually((swarm.home("a", fork["forkId"]) / "blocked").exists)
    swarm.do("a")
    swarm.lab.coral(*swarm.decision("deny", swarm.api.evolution()["forks"][0]))
    assert (
        forking.wait(60) == 1
        and "has been denied" in forking.console.read_text()
        and len(swarm.containers()) == 2
    )


def test_a_fork_that_is_killed_goes_on_at_the_next_start(swarm):
    proposal = swarm.propose(
        definition(tests=[trial("first", commits("one")), trial("second", f"{BLOCK}; {sends('b')}")])
    )
    swarm.lab.spawn("fork", proposal, "--run", swarm.path)
    fork_id = eventually(lambda: swarm.api.evolution()["forks"])[0]["forkId"]
    eventually((swarm.home("a", fork_id) / "blocked").exists)
    swarm.kill()
    assert [test["status"] for test in swarm.api.evolution()["forks"][0]["tests"]] == ["passed", "running"]
    swarm.unblock("a", fork_id)
    swarm.start()
    eventually(lambda: swarm.data("swarm.fork.tested", fork_id))
    assert [turn["agentId"] for turn in swarm.turns(scope=fork_id)] == ["a", "a", "b"]
    swarm.approve(swarm.api.evolution()["forks"][0])
    assert "one" in swarm.do("a", "ls")


# Kills the host when it has appended this kind of event, which is before that is committed.
DIES_AT = """
import os, sys
from coral import cli
from coral.ledger import writer
from coral.swarm import deciding
store, approve, moment = writer.store, deciding.approve, sys.argv.pop(1)
writer.store = lambda event, *rest: (store(event, *rest), event.TYPE == moment and os.kill(os.getpid(), 9))
deciding.approve = lambda *arguments: (approve(*arguments), os.kill(os.getpid(), 9))
cli.main()
"""


def test_a_kill_during_approval_leaves_the_old_revision_or_the_new_one_whole(swarm):
    lab, first = swarm.lab, swarm.revision
    fork = swarm.fork(swarm.propose(definition(routes=["ab", "ba"], tests=[trial(script=commits("tried"))])))
    swarm.do("a", commits("later"))
    swarm.coral("stop", "--agent", "b")
    queued, heads, ordinary = swarm.tell("b", sends("a")), swarm.heads(), lab.command
    swarm.stop()
    for moment in (
        "swarm.decision.recorded",
        "agent.workspace.reapplied",
        "swarm.revision.activated",
        "after",
    ):
        assert (swarm.revision, swarm.heads(), len(swarm.data("swarm.decision.recorded"))) == (
            first,
            heads,
            1,
        )
        lab.command = [sys.executable, "-c", DIES_AT, moment]
        swarm.start()
        lab.command = ordinary
        assert "did not answer" in lab.refusal(*swarm.decision("approve", fork))
        swarm.kill()
    swarm.start()
    assert swarm.revision != first and {"tried", "later"} <= set(swarm.do("a", "ls").split())
    swarm.coral("restart", "b")
    swarm.settle()
    assert [(turn["inputEventIds"], turn["outcome"]) for turn in swarm.turns("b")] == [
        ([queued], "completed")
    ]


def test_an_exported_swarm_deploys_with_its_definition_and_files(swarm):
    first = swarm.revision
    more = "ln -s /etc/passwd link; echo '*.log' > .gitignore; echo x > kept.log; git add -f kept.log"
    swarm.approve(swarm.fork(swarm.propose(BOTH_WAYS, before=f"{more}; {commits('bin/tool')}")))
    said = swarm.coral("snapshot", folder := swarm.lab.folder / "out/second").text
    manifest = json.loads((folder / "snapshot.json").read_text())
    assert "link agents/a/link" in said and manifest["source"] == {
        "revisionId": swarm.revision,
        "agentHeads": swarm.heads(),
    }
    copy = LiveSwarm(swarm.lab, folder=folder)
    assert copy.api.lineage().active().definition == swarm.api.lineage().active().definition
    listing = copy.do("a", "git rev-list --count HEAD; git ls-files; test -x bin/tool")
    assert listing.split() == ["1", ".gitignore", "AGENTS.md", "bin/tool", "context.py", "kept.log"]
    swarm.coral("snapshot", old := folder.with_name("first"), "--revision", first)
    assert not (old / "agents/a/bin").exists() and "not empty" in swarm.lab.refusal(
        "snapshot", old, "--run", swarm.path
    )
