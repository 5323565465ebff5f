"""The share of the tests in which the swarm's last answer was right."""

import json
import re
from pathlib import Path

from coral.grader import TaskGrader


class Grader(TaskGrader):
    def evaluate(self):
        expected, given = json.loads(self.read_eval("answers.json")), {}
        for message in json.loads(Path(self.codebase_path, "messages.json").read_text()):
            if message["actor"].startswith("agent/"):
                test = message["correlation"].partition("/")[2]
                for answer in re.findall(r"ANSWER:(.*)", message["data"]["content"][0]["text"]):
                    given[test] = answer.replace(",", "").strip(" .*`")
        wrong = [test for test, answer in expected.items() if given.get(test) != answer]
        return self.score(1 - len(wrong) / len(expected), feedback=f"Wrong: {', '.join(wrong) or 'none'}.")
