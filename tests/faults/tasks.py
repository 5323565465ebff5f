"""Tasks to be broken. Their agents note down what the host has acknowledged."""

import collections
import re

from coral.api import Run
from tests.faults.subject import Subject
from tests.faults.upstream import MODEL
from tests.models import Calls, Say

# Like many graders it gives a failed submission 0, so a fault that passes for one shows as a wrong score.
GRADER = """
    def evaluate(self):
        try:
            said = subprocess.check_output("sleep 0.2; cat value.txt", shell=True, cwd=self.codebase_path)
            return 2 * len(said.split()) + float(Path(self.codebase_path, "value.txt").read_text())
        except Exception:
            return 0
"""
SUBMIT = """
    value=$(( $(date +%s%N) / 1000 % 1000000000 )); echo $value > value.txt
    echo $value > $CORAL_PUBLIC/notes/$CORAL_AGENT_ID.md
    coral eval -m $value --no-wait --json > /tmp/reply &&
        grep -o '"commit_hash": "[0-9a-f]*' /tmp/reply | cut -c17- >> ~/acknowledged
    coral wait $(git rev-parse HEAD)
"""
CALL = f"""
    body='{{"model": "{MODEL}", "max_tokens": 99, "messages": [], "stream": true}}'
    exec 3<> /dev/tcp/127.0.0.1/${{ANTHROPIC_BASE_URL##*:}}
    head='POST /v1/messages HTTP/1.1\\r\\nHost: m\\r\\nContent-Length: %s\\r\\n\\r\\n%s'
    printf "$head" ${{#body}} "$body" >&3
    grep -q message_stop <&3; exec 3>&-
"""
# It notes its mail last, so mail that is taken from a turn that was cut short shows as lost.
AGENT = f"""
    prompt=$(cat){CALL}{SUBMIT}
    echo "$prompt" | grep -o 'word[0-9]*[.]' >> ~/heard || ! echo "$prompt" | grep -q 'word[0-9]'
"""


class Task(Subject):
    roles = ("agent", "grader", "submission")
    listener = "agent-1"

    def blueprint(self):
        agents = {"count": 2, "model": MODEL, "restart_burst_threshold": 3}
        return self.lab.task(GRADER, agent=AGENT, agents=agents)

    def progress(self):
        return len(self.events("attempt.graded"))

    def heard(self):
        return self.noted("agents/agent-1/home/heard")

    def finish_work(self):
        self.until(lambda: self.sent.keys() <= set(self.heard()))
        self.await_progress()
        self.stop()
        if len(self.events("attempt.submitted")) > self.progress():
            self.launch("run.stop.max_real_attempts=1")  # Already met, so it only grades what waits.
            assert self.host.wait(120) == 0, self.console

    def check_work(self, is_final):
        acknowledged = {line[-40:] for line in self.noted("agents/*/home/acknowledged")}
        graded = collections.Counter(result["commitHash"] for result in self.data("attempt.graded"))
        submitted = collections.Counter(each["commitHash"] for each in self.data("attempt.submitted"))
        assert acknowledged <= set(submitted) and set(submitted.values()) <= {1} and not graded - submitted
        with Run(self.path) as run:
            attempts = [run.state.find_attempt(commit) for commit in graded]
        for attempt in attempts:
            assert (attempt.score, attempt.budget_class) == (2 + int(attempt.title), "real"), attempt
        assert [seed["score"] for seed in self.data("seed.graded")] in ([], [3])
        assert not self.events("agent.paused")
        if is_final:
            assert graded == submitted
            for commit in submitted:
                assert '"pending"' not in (self.path / f"public/attempts/{commit}.json").read_text()
            self.figures["attempts"] += len(submitted)


class ModelTask(Task):
    """Its agent is the built-in harness, which reads the model's answers."""

    def blueprint(self):
        self._heard = []
        self.upstream.answer = self._answer
        agents = {"runtime": "builtin", "model": MODEL, "timeout": 3}
        return self.lab.task(GRADER, agents=agents)

    def heard(self):
        heard = self._heard
        assert len(set(heard)) == len(heard), "the model was told a message twice"
        return heard

    def _answer(self, seen, **facts):
        self._heard = re.findall(r"word\d+\.", " ".join(seen.user_texts))
        if "tool_result" in str(seen.history[-1]) and len(seen.history) % 3 == 0:
            return Say(**facts)
        return Calls("", calls=[("shell", {"command": SUBMIT})], **facts)
