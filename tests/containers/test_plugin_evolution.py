"""Drafts, pins and their approval, with a plugin in JavaScript."""

import copy
import json

import pytest

from coral.errors import CoralError
from tests.lab import eventually
from tests.plugins import IDLE, deploy, plugin, sent_by, snapshot_with
from tests.swarms import LiveSwarm, commits, definition, writes

GRANT = ("--grant", "secret:q/TOKEN")
BELL = {
    "prompt.md": "Ring the bell, v1.",
    "version.mjs": 'export const version = "v1";',
    "bin/bell.mjs": """#!/usr/bin/env node
import { appendFileSync, readFileSync } from "node:fs";
import { version } from "../version.mjs";
const { CORAL_PLUGIN_STATE: state, CORAL_AGENT_ID: id, CORAL_PLUGIN_MODE: mode } = process.env;
appendFileSync(`${state}/rings`, "x");
console.log(version, id, mode, readFileSync(`${state}/rings`, "utf8"));
""",
    "runtime.mjs": """
import { writeFile } from "node:fs/promises";
import { version } from "./version.mjs";
export async function start({ id, stateRoot, emit }) {
  return {
    stop: () => writeFile(`${stateRoot}/stopped`, version),
    view: {
      plugin: id,
      title: "Bell",
      render: () => `<p>${version}</p>`,
      read: (name, params, { events }) => ({
        contentType: "application/json",
        body: JSON.stringify([name, params.get("q"), events.length]),
      }),
      handle: (name, params) => emit({
        type: "communication.sent",
        actor: `plugin/${id}`,
        data: { from: `plugin/${id}`, to: [], source: { plugin: id },
                content: [{ type: "text", text: version }] },
      }),
    },
  };
}
""",
}


def in_draft(id, script):
    return f"(cd ~/plugins/{id}; {script})"


def pinning(swarm, commit):
    proposed = copy.deepcopy(swarm.api.lineage().active().definition)
    proposed["plugins"][0]["commit"] = commit
    return {"definition": proposed, "reason": "Better"}


def version(number):
    return in_draft(
        "bell", commits("version.mjs", f'export const version = "v{number}";', f"Version {number}")
    )


def test_a_javascript_plugin_goes_through_a_whole_evolution(lab):
    swarm = deploy(lab, plugin("bell", BELL))
    first = swarm.api.plugin("bell")["commit"]
    assert swarm.do("a", "bell") == "v1 a live x\n"
    assert "Ring the bell" not in swarm.prompts("a")[-1]  # That is for its own composer to add.
    assert "plugins/bell" in swarm.prompts("a")[-1]
    swarm.api.act_on_plugin("bell", "ring")
    assert json.loads(swarm.api.read_plugin("bell", "log", "q=1").body) == ["log", "1", 1]

    swarm.do("a", f"{in_draft('bell', commits('prompt.md', 'Ring it, v2.'))}; {version(2)}")
    made = [each["commit"] for each in swarm.data("plugin.workspace.committed")]
    shown = swarm.coral("plugins", "bell", "--json").json
    assert (shown["commit"], shown["draftCommit"], len(made)) == (first, made[-1], 2)
    assert '+export const version = "v2"' in swarm.coral("plugins", "bell").text
    assert made[-1][:8] in swarm.coral("plugins").text
    assert swarm.do("a", "bell") == "v1 a live xx\n"

    proposal = swarm.propose(pinning(swarm, made[-1]))
    assert [
        each["commit"] for each in swarm.data("swarm.revision.proposed")[-1]["pluginCommits"]["bell"]
    ] == made
    assert '+export const version = "v2"' in swarm.coral("proposals", proposal).text
    fork = swarm.fork(proposal)["forkId"]
    script = (
        "bell; cat /coral/public/plugins/bell/prompt.md; ! touch /coral/public/plugins/bell/x 2>/dev/null"
    )
    assert swarm.do("a", script, fork=fork) == "v2 a mock x\nRing it, v2."
    swarm.do("a", version(3))
    assert swarm.api.render_plugin("bell").body == b"<p>v1</p>"

    swarm.approve(swarm.api.review(fork)["fork"])
    assert swarm.api.render_plugin("bell").body == b"<p>v2</p>"
    assert [path.read_text() for path in swarm.path.rglob("stopped")] == ["v1"]
    assert swarm.do("a", "bell; cat /coral/public/plugins/bell/prompt.md") == "v2 a live xxx\nRing it, v2."
    swarm.api.act_on_plugin("bell", "ring")
    assert [event["data"]["content"][0]["text"] for event in sent_by(swarm, "bell")] == ["v1", "v2"]
    later = swarm.api.plugin("bell")["draftCommit"]
    assert later not in made
    swarm.propose(pinning(swarm, later))
    swarm.stop()
    swarm.verify()

    swarm.api.export_snapshot(exported := lab.folder / "exported")
    assert not list(exported.rglob("rings"))
    again = LiveSwarm(lab, folder=exported)
    assert again.do("a", "bell; git -C ~/plugins/bell log --format=%H").split() == [
        *["v2", "a", "live", "x"],
        *reversed([first, *made]),
    ]
    again.verify()


@pytest.fixture
def swarm(lab):
    return deploy(lab, plugin("p", {**IDLE, "bin/p.py": ""}, to="ab"), routes=["ab", "ba"])


def test_the_second_of_two_concurrent_edits_is_set_aside_and_can_be_rebased(swarm):
    head = swarm.heads()["b"]
    swarm.block("b", f"{in_draft('p', commits('late'))}; {commits('own')}; coral send --to a --text Lost")
    swarm.do("a", in_draft("p", commits("early")))
    swarm.unblock("b")
    (turn,) = eventually(lambda: swarm.turns("b"))
    assert (turn["outcome"], swarm.heads()["b"]) == ("failed", head)
    assert "Lost" not in json.dumps(swarm.data("communication.sent"))
    assert list(swarm.api.trajectory("b", turn["turnId"]))
    shown = swarm.api.plugin("p")
    ((aside, agent),) = [(each["commit"], each["agentId"]) for each in shown["setAside"]]
    assert (agent, shown["lineage"][0]["message"]) == ("b", "early")
    assert aside[:8] in swarm.coral("plugins", "p").text

    swarm.do("b", in_draft("p", f"git cherry-pick main..{aside}; ls early late"))
    assert f"cherry-pick main..{aside[:12]}" in swarm.prompts("b")[-1]
    assert [each["message"] for each in swarm.api.plugin("p")["lineage"][:2]] == ["late", "early"]
    swarm.verify()


def test_a_runtime_that_fails_on_activation_stops_the_run_and_keeps_the_revision(swarm):
    swarm.do("a", in_draft("p", commits("runtime.py", "raise ValueError('broken on purpose')")))
    fork = swarm.fork(swarm.propose(pinning(swarm, swarm.api.plugin("p")["draftCommit"])))
    first = swarm.revision
    swarm.lab.coral(*swarm.decision("approve", fork), code=None)
    assert swarm.process.wait(60) == 1
    assert "broken on purpose" in swarm.status()["stop_detail"]
    assert swarm.revision != first
    assert not swarm.containers()
    with pytest.raises(CoralError, match="not running"):
        swarm.tell("a")

    swarm.approve(swarm.fork(first))
    swarm.start("--no-view")
    swarm.do("a", "p")
    swarm.verify()


def test_a_proposal_can_bring_a_new_plugin_but_no_unrecorded_pin(swarm):
    files = {**IDLE, "bin/q.py": "print('new')"}
    proposal = pinning(swarm, "1" * 40)
    asked = f"{writes('/tmp/p.json', json.dumps(proposal))}; ! coral propose --file /tmp/p.json"
    assert "no recorded commit of the plugin p" in swarm.do("a", asked)

    proposal = pinning(swarm, swarm.api.plugin("p")["commit"]) | {"addedPlugins": {"q": "/tmp/q"}}
    proposal["definition"]["plugins"].append({"id": "q", "command": "q", "exposedTo": ["b"], "mode": "live"})
    before = "; ".join(writes(f"/tmp/q/{name}", text) for name, text in files.items())
    swarm.approve(swarm.fork(swarm.propose(proposal, before=before)))
    assert swarm.do("b", "q") == "new\n"
    swarm.verify()


def test_a_plugin_that_cannot_start_stops_the_deployment(lab):
    folder = snapshot_with(lab.folder, plugin("p", {**IDLE, "runtime.py": "import nothing", "bin/p.py": ""}))
    assert "No module named 'nothing'" in lab.refusal("create", folder, lab.folder / "run", "--no-view")
    folder = snapshot_with(lab.folder, plugin("p", IDLE))
    assert "bin/p.py" in lab.refusal("create", folder, lab.folder / "other", "--no-view")


def test_a_key_goes_only_to_the_plugin_that_it_was_granted_for(lab):
    swarm = deploy(lab, env={"TOKEN": "dummy"})
    assert "Its plugins: none" in lab.refusal("plugins", "q", "--run", swarm.path)
    first, files = swarm.revision, {**IDLE, "bin/q.py": "import os; print(os.environ.get('TOKEN'))"}
    entry = {"id": "q", "command": "q", "exposedTo": ["a"], "secrets": ["TOKEN"]}
    adding = {"definition": definition(plugins=[entry]), "addedPlugins": {"q": "/tmp/q"}}
    before = "; ".join(writes(f"/tmp/q/{name}", text) for name, text in files.items())
    swarm.lab.coral(*swarm.decision("deny", swarm.fork(swarm.propose(adding, before=before), *GRANT)))
    second = swarm.approve(swarm.fork(swarm.propose(adding, before=before)))
    assert swarm.do("a", f"q; {in_draft('q', commits('unpinned'))}") == "None\n"
    draft = swarm.api.plugin("q")["draftCommit"]

    swarm.approve(swarm.fork(first))
    again = f"{before}; {writes('/tmp/p.json', json.dumps(adding))}; ! coral propose --file /tmp/p.json"
    assert "Choose another id" in swarm.do("a", again)
    third = swarm.approve(swarm.fork(second, *GRANT))
    assert (swarm.do("a", "q"), swarm.api.plugin("q")["draftCommit"]) == ("dummy\n", draft)
    swarm.approve(swarm.fork(first))
    swarm.approve(swarm.fork(third))
    assert swarm.do("a", "q") == "None\n"
    swarm.verify()


def test_a_slow_stop_does_not_end_the_commands_of_the_last_turns(lab):
    runtime = """
import time
def start(context):
    return {"stop": lambda: time.sleep(60), "receive": lambda request: {"status": 204, "body": "Dropped"}}
"""
    swarm = deploy(
        lab, plugin("p", {**IDLE, "runtime.py": runtime, "bin/p.py": "import time; time.sleep(6)"})
    )
    assert swarm.api.feed_plugin("p", "", b"") == (204, "text/plain", b"")
    swarm.tell("a", "p")
    swarm.stop()
    assert [turn["outcome"] for turn in swarm.turns()] == ["completed"]
