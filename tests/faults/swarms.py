"""A swarm to be broken. Each message has one agent commit a word, and then pass it to the other."""

import collections
import json

from coral.api import Run
from tests.faults.subject import Subject
from tests.faults.tasks import CALL
from tests.faults.upstream import MODEL
from tests.lab import git
from tests.plugins import IDLE, plugin, snapshot_with
from tests.swarms import member, trial

AGENT = f"""
    set -e; words=$(grep -o 'word[0-9a-z]*[.]' || true)
    ({CALL}) || true
    [ -n "$words" ] || exit 0
    echo "$words" >> words; git add words; git commit -qm Words
    [ $CORAL_AGENT_ID = b ] || coral send --to b --text "$words"
"""
# It emits a word again until that is acknowledged, as a plugin with an outside source does.
TICKER = """
import os, threading, time

def start(context):
    def tick():
        receipts = context["stateRoot"] + "/receipts"
        number = len(open(receipts).readlines()) if os.path.exists(receipts) else 0
        while True:
            time.sleep(0.7)
            content = [{"type": "text", "text": f"wordtick{number}."}]
            try:
                context["emit"]({"data": {"content": content, "source": {"externalRef": number}}})
                with open(receipts, "a") as file:
                    file.write(f"wordtick{number}.\\n")
                number += 1
            except Exception:
                pass

    threading.Thread(target=tick, daemon=True).start()
    return {}
"""


class Swarm(Subject):
    roles = ("agent", "plugin")
    listener = "a"

    def blueprint(self):
        self._acknowledged = []
        """The Proposals, Forks and Revisions that the operator was told of."""
        options = {"command": ["bash", "-c", AGENT]}
        agents = [member(id, "batch-events", harness="command", model=MODEL, options=options) for id in "ab"]
        ticker = plugin("ticker", {**IDLE, "runtime.py": TICKER, "bin/ticker.py": "#!/usr/bin/env python\n"})
        return snapshot_with(self.lab.folder, ticker, agents=agents, tests=[trial(text="Hello")])

    def progress(self):
        return len(self.events("agent.workspace.committed"))

    def jobs(self):
        return [self.send, self.evolve]

    def evolve(self):
        """Takes the next step towards another Revision, from wherever the last fault left things."""
        if not self.exists:
            return None
        with Run(self.path) as run, run.state.lock:
            active = run.lineage().active()
            proposals = [p for p in self.data("swarm.revision.proposed") if p["baseRevision"] == active.id]
            forks = [fork for fork in run.lineage().forks() if fork.base == active.id]
        if not proposals:
            tests = [trial(f"after-{active.seq}", text="Hello")]
            (file := self.lab.folder / "next.json").write_text(
                json.dumps({**active.definition, "tests": tests})
            )
            answer = self.ask("propose", file=str(file), reason="Next")
        elif not forks:
            answer = self.ask("fork", source=proposals[0]["proposalId"], tests=True, grants={})
        elif not forks[0].tested:
            answer = self.ask("test", fork=forks[0].id)
        else:
            answer = self.ask("approve", fork_id=forks[0].id, frontier=forks[0].frontier, by="tester")
        return self._acknowledged.extend((answer or {}).values())

    def finish_work(self):
        """The stop works off the mail."""
        revisions = len(self.events("swarm.revision.activated"))
        self.until(lambda: self.evolve() or len(self.events("swarm.revision.activated")) > revisions)
        ticks = len(self.noted("state/ticker/receipts"))
        self.until(lambda: len(self.noted("state/ticker/receipts")) > ticks)
        self.stop()

    def check_work(self, is_final):
        acknowledged, ticks = set(self._acknowledged), set(self.noted("state/ticker/receipts"))
        with Run(self.path) as run, run.state.lock:
            heads, forks = run.state.heads(), run.lineage().forks()
        decisions = [decision["revisionId"] for decision in self.data("swarm.decision.recorded")]
        revisions = [each["revision"]["id"] for each in self.data("swarm.revision.activated")]
        proposals = [proposal["proposalId"] for proposal in self.data("swarm.revision.proposed")]
        assert acknowledged <= {*proposals, *(fork.id for fork in forks), *revisions}
        assert len(set(revisions)) == len(revisions) and set(decisions) <= set(revisions)
        assert [turn for turn in self.data("agent.turn.recorded") if turn["outcome"] == "failed"] == []
        from_plugin = (m for m in self.events("communication.sent") if m["actor"] == "plugin/ticker")
        emitted = collections.Counter(message["data"]["content"][0]["text"] for message in from_plugin)
        assert ticks <= set(emitted) and set(emitted.values()) <= {1}
        store = self.path / "public/repo.git"
        for agent, head in heads.items():
            has_words = git(store, "ls-tree", head, "words")
            words = collections.Counter(
                git(store, "show", f"{head}:words").decode().split() if has_words else ()
            )
            assert set(words.values()) <= {1}, f"{agent} acted twice on {words.most_common(1)}"
            assert not is_final or {*self.sent, *emitted} <= set(words), f"{agent} never acted on some"
        if is_final:
            assert decisions == revisions
            self.figures.update({"approvals": len(decisions) - 1, "plugin messages": len(emitted)})
