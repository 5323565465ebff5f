"""The hidden tests are doctests. Their code runs in the instance's sandbox, and their answers stay here."""

import doctest
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from coral.grader import ExtraSandbox, SubmissionError, TaskGrader
from coral.types import Score, ScoreBundle

# Prints what each statement would print at Python's prompt.
RUNNER = """
import json, sys
names = {}
for source in json.load(sys.stdin):
    exec(compile(source, "<test>", "single"), names)
"""


class Grader(TaskGrader):
    def evaluate(self) -> ScoreBundle:
        names = sorted(path.stem for path in self.read_eval_path("tests").glob("*.txt"))
        with ThreadPoolExecutor(4) as threads:
            problems = dict(zip(names, threads.map(self.problem_with, names), strict=True))
        scores = {name: Score(float(not why), name, why or "resolved") for name, why in problems.items()}
        return ScoreBundle(scores, sum(not why for why in problems.values()) / len(names))

    def problem_with(self, name: str) -> str | None:
        patch = Path(self.codebase_path, "patches", f"{name}.diff")
        if not patch.is_file() or not patch.stat().st_size:
            return "there is no patch"
        with self.sandbox(name) as box:
            try:
                box.put(Path(self.codebase_path, "repos", name))
                box.put(patch, "/tmp/fix.diff")
                if box.run("git apply /tmp/fix.diff").returncode:
                    return "the patch does not apply"
                return None if self.passes(name, box) else "a hidden test fails"
            except subprocess.TimeoutExpired:
                return "the tests took too long"
            except SubmissionError as error:
                return str(error)

    def passes(self, name: str, box: ExtraSandbox) -> bool:
        examples = doctest.DocTestParser().get_examples(self.read_eval(f"tests/{name}.txt"))
        sources = json.dumps([example.source for example in examples])
        printed = box.run(["python", "-c", RUNNER], input=sources, timeout=30).stdout
        return printed == "".join(example.want for example in examples)
