"""Snapshots made on the spot, whose agents run the shell scripts that they are sent."""

import base64
import itertools
import json
import shlex
import signal
import textwrap

from coral.api import Run
from tests.lab import LiveRun, eventually, write_files

OBEYS = """
import base64, os, re, sys
prompt, home = sys.stdin.read(), os.environ["HOME"]
with open(home + "/prompts", "a") as prompts:
    prompts.write(prompt + "\\f")
for job in re.findall(r"RUN:([\\w+/=]+)", prompt):
    with open("/tmp/job", "wb") as file:
        file.write(base64.b64decode(job))
    if os.system("bash -e /tmp/job > ~/out 2>&1"):
        sys.exit(open(home + "/out").read() or "failed")
"""
COMPOSER = """
def compose(context):
    texts = [part["text"] for event in context.inputEvents for part in event["data"]["content"]]
    return [
        {"role": "system", "content": context.read("AGENTS.md")},
        *({"role": "user", "content": text} for text in texts),
    ]
"""
BLOCK = "touch ~/blocked; until [ -e ~/go ]; do sleep 0.02; done; rm ~/go ~/blocked"
_numbers = itertools.count(1)


def job(script):
    return "RUN:" + base64.b64encode(textwrap.dedent(script).encode()).decode()


def sends(to, script="true"):
    return f"coral send --to {to} --text {job(script)}"


def writes(path, text):
    return f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} > {path}"


def commits(path, text="x", message=None):
    return f"{writes(path, text)}; git add -A; git commit -qm {shlex.quote(message or path)}"


def proposes(proposal):
    return f"{writes('/tmp/next.json', json.dumps(proposal))}; coral propose --file /tmp/next.json"


def member(id, policy="single-event", **more):
    plain = {"harness": "command", "options": {"command": ["python", "-S", "-c", OBEYS]}}
    return {"id": id, "turnPolicy": policy, **({} if "harness" in more else plain), **more}


def trial(id="works", script="true", to="a", expect="agent.turn.recorded", text=None):
    data = {"to": [f"agent/{to}"], "content": [{"type": "text", "text": text or job(script)}]}
    return {
        "id": id,
        "inputEvents": [{"type": "communication.sent", "data": data}],
        "expect": {"eventType": expect},
    }


def definition(agents="ab", routes=("ab",), tests=None, **more):
    return {
        "agents": [member(agent) if isinstance(agent, str) else agent for agent in agents],
        "routes": [{"from": sender, "to": to} for sender, to in routes],
        "tests": [trial()] if tests is None else tests,
        **more,
    }


def snapshot(parent, swarm=None, files=None, **manifest):
    """A file whose content is None is left out."""
    swarm, folder = swarm or definition(), parent / f"swarm-{next(_numbers)}"
    ids = [agent["id"] for agent in swarm["agents"]]
    whole = {"formatVersion": 1, "name": folder.name, "definition": swarm, "pluginBundles": {}}
    whole |= {"workspaces": {id: f"agents/{id}" for id in ids}, **manifest}
    seeds = {f"agents/{id}/AGENTS.md": f"You are {id}." for id in ids if id.isalnum()}
    seeds |= {f"agents/{id}/context.py": COMPOSER for id in ids if id.isalnum()}
    everything = {"snapshot.json": json.dumps(whole), **seeds, **(files or {})}
    write_files(folder, {name: content for name, content in everything.items() if content is not None})
    return folder


class LiveSwarm(LiveRun):
    def __init__(self, lab, swarm=None, files=None, *arguments, env=None, folder=None):
        folder = folder or snapshot(lab.folder, swarm, files)
        self.env, path = env, lab.folder / f"swarm-run-{next(_numbers)}"
        super().__init__(lab, path, lab.spawn("create", folder, path, *(arguments or ["--no-view"]), env=env))
        self.api = Run(path)

    def start(self, *arguments):
        self._adopt(self.lab.spawn("start", self.path, *arguments, env=self.env))
        eventually(
            lambda: self.api.folder.socket.exists() and self.status()["agents"][0]["state"] != "starting"
        )

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        self.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()
        eventually(lambda: not self.containers())

    def data(self, event_type, scope=""):
        found = (e for e in self.events(event_type) if e["scope"].get("forkId", "") == scope)
        return [event["data"] for event in found]

    def turns(self, agent=None, scope=""):
        return [turn for turn in self.data("agent.turn.recorded", scope) if agent in (None, turn["agentId"])]

    def settle(self):
        eventually(lambda: not self.api.state.mailbox_sizes(), 120)

    def tell(self, agent, script="true"):
        return self.api.send([agent], job(script))

    def do(self, agent, script="true", outcome="completed", fork=""):
        """Has the agent take a turn, and returns what its script printed."""
        event = self.api.send_to_fork(fork, [agent], job(script)) if fork else self.tell(agent, script)
        (self.turn,) = eventually(
            lambda: [t for t in self.turns(agent, fork) if event in t["inputEventIds"]], 120
        )
        assert self.turn["outcome"] == outcome, self.turn
        return (self.home(agent, fork) / "out").read_text()

    def block(self, agent, then="true"):
        self.tell(agent, f"{BLOCK}; {then}")
        eventually((self.home(agent) / "blocked").exists)

    def unblock(self, agent, fork=""):
        (self.home(agent, fork) / "go").touch()

    def home(self, agent, fork=""):
        return self.path / (fork and f"forks/{fork}") / "agents" / agent / "home"

    def prompts(self, agent, fork=""):
        return (self.home(agent, fork) / "prompts").read_text().split("\f")[:-1]

    def propose(self, proposal, agent="a", before="true"):
        self.do(agent, f"{before}; {proposes(proposal)}")
        return self.data("swarm.revision.proposed")[-1]["proposalId"]

    def fork(self, id, *arguments):
        return self.coral("fork", id, "--json", *arguments, env=self.env).json

    def decision(self, verb, fork, *arguments):
        return (verb, fork["forkId"], "--frontier", fork["frontier"], *arguments, "--run", self.path)

    def approve(self, fork, *arguments):
        return self.lab.coral(*self.decision("approve", fork, *arguments), "--json", env=self.env).json[
            "revisionId"
        ]

    def refused(self, verb, fork, *arguments):
        before = self.api.state.last_seq()
        refusal = self.lab.refusal(*self.decision(verb, fork, *arguments), env=self.env)
        assert not [e for e in self.events() if e["seq"] > before and e["type"].startswith("swarm.")]
        return refusal

    def heads(self, scope=""):
        return self.api.state.within(scope).heads()

    @property
    def revision(self):
        return self.api.state.revision_id()

    def verify(self):
        assert self.api.verify()["faults"] == []
