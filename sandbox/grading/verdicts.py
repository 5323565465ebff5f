"""Findings that decide a grading even if the grader catches the exception that announced them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

PORT = """\
Let the submission compute and the grader judge:

    answer = self.submission.call("solution.py", "solve", inputs)  # runs in the submission's sandbox
    return self.score(judge(answer, expected))                     # runs here, beside the private files

Or set `grader.trust_submission: true` to run both in one container; results are then marked unsealed."""
_INSTEAD_OF_DOCKER = """\
The grader needs Docker, which no sandbox can reach. Declare its images in task.yaml, and ask coral for them:
    grader: {sandboxes: {tests: {image: "python:3.12", packages: {pip: [pytest]}}}}

    with self.sandbox("tests") as box:
        box.put(self.codebase_path)
        result = box.run("pytest", timeout=600)"""


class GradingAborted(RuntimeError):
    def __init__(self, failure: str, message: str) -> None:
        super().__init__(message)
        self.failure = failure


first: GradingAborted | None = None
on_record: Callable[[str], object] = len


def record(failure: str, message: str) -> GradingAborted:
    global first
    on_record(message)
    aborted = GradingAborted(failure, message)
    first = first or aborted
    return aborted


def refuse_docker() -> NoReturn:
    raise record("seal_broken", _INSTEAD_OF_DOCKER)


def refuse_unsealed(what: str) -> NoReturn:
    raise record("seal_broken", f"The grader {what}.\n{PORT}")
