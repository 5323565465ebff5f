from __future__ import annotations

import json
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from coral.grader.extra_sandbox import ExtraSandbox
from coral.grader.history import earlier_attempts
from coral.grader.model import ModelError, ask
from coral.grader.submission import Submission
from coral.sandbox import paths
from coral.sandbox.grading import guard, link
from coral.types import Attempt, Score, ScoreBundle, Task


@dataclass
class GraderConfig:
    """The `grader:` section of task.yaml, as a grader sees it."""

    entrypoint: str = ""
    timeout: float = 300
    args: dict[str, Any] = field(default_factory=dict)
    private: list[str] = field(default_factory=list)
    protected: list[str] = field(default_factory=list)
    direction: str = "maximize"
    trust_submission: bool = False


class TaskGrader(ABC):
    """Subclass this and write `evaluate`. Each grading makes one instance in a fresh container."""

    private_dir = paths.PRIVATE
    """Holds `eval/`, and each path of `grader.private` under its last name. Read-only."""
    data_dir = paths.DATA
    """Holds each path of `workspace.data`. Agents and submissions see it at the same place."""
    tasks: ClassVar[list[Task]] = []

    def __init__(self, config: GraderConfig) -> None:
        self.config = config

    @abstractmethod
    def evaluate(self) -> float | ScoreBundle:
        """Judges the commit. Return a number, `self.score(...)`, `self.fail(...)` or a ScoreBundle."""

    async def grade(self, codebase_path: str, tasks: list[Task], **kwargs: Any) -> ScoreBundle:
        """Override it in place of `evaluate` to grade asynchronously."""
        result = self.evaluate()
        return result if isinstance(result, ScoreBundle) else self.score(result)

    def sandbox(self, name: str) -> ExtraSandbox:
        """Starts one of `grader.sandboxes`. Use it in a `with` block."""
        return ExtraSandbox(name)

    def ask_model(
        self, prompt: str, *, system: str = "", model: str | None = None, max_tokens: int = 4096
    ) -> str:
        """The answer of one of `grader.models`, by default the first. The run's budget pays for it."""
        models = link.current().models
        if (name := model or next(iter(models), "")) not in models:
            raise ModelError(f"List {model or 'a model'} in grader.models.")
        return ask(*models[name], prompt, system, max_tokens)

    def earlier_attempts(self, count: int = 1000) -> list[Attempt]:
        """The run's latest attempts, newest first, and then the seed."""
        return earlier_attempts(count)

    @property
    def island_id(self) -> str | None:
        return self.tasks[0].metadata["island_id"]  # type: ignore[no-any-return]

    @cached_property
    def random_seed(self) -> int:
        """New for each grading, and recorded. Draw from it, and `coral reproduce` gets the same score."""
        return int(self.tasks[0].metadata["random_seed"])

    @cached_property
    def submission(self) -> Submission:
        return Submission()

    @cached_property
    def codebase_path(self) -> str:
        """A throwaway checkout of the commit. Read it as data; do not import from it."""
        return link.current().checkout()

    @property
    def args(self) -> dict[str, Any]:
        return self.config.args

    @property
    def timeout(self) -> float | None:
        return self.config.timeout or None

    @property
    def budget_class(self) -> str:
        return str(self.tasks[0].metadata["budget_class"])

    @property
    def tune(self) -> bool:
        return self.budget_class == "tune"

    def describe_tune(self) -> str:
        """Put before the feedback of a tune attempt. Override it if tuning grades differently."""
        return "This is a tune attempt: it does not rank."

    @property
    def eval_logs_dir(self) -> Path:
        """Files written here are kept, and agents can read them."""
        folder = Path(paths.EVAL_LOGS, self.tasks[0].metadata["commit_hash"])
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def eval_logs_worktree_path(self, abs_path: str | Path) -> Path:
        """Where agents find a file of `eval_logs_dir`, from their public folder on."""
        return Path(abs_path).relative_to(os.path.dirname(paths.EVAL_LOGS))

    def read_eval_path(self, relative_path: str) -> Path:
        return Path(self.private_dir, "eval", relative_path)

    def read_eval(self, relative_path: str) -> str:
        return self.read_eval_path(relative_path).read_text(encoding="utf-8-sig")

    def score(
        self,
        value: float | None,
        explanation: str = "",
        feedback: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> ScoreBundle:
        scores = {"eval": Score(value, "eval", explanation or None)}
        return ScoreBundle(scores, value, feedback=feedback, metadata=metadata or {})

    bundle = score

    def fail(self, explanation: str = "", feedback: str | None = None) -> ScoreBundle:
        return self.score(None, explanation, feedback)

    def get_python_command(self) -> list[str]:
        """The submission's Python, with the task's packages."""
        return [sys.executable]

    def run_program(self, filename: str, *cmd_args: str) -> subprocess.CompletedProcess[str]:
        """Runs a Python file of the commit, in the submission's sandbox."""
        path = Path(self.codebase_path, filename)
        if not path.is_file():
            raise FileNotFoundError(f"{filename} is not in the commit")
        return self._run_python([str(path), *cmd_args], self.timeout)

    def run_script(self, script: str, *, timeout: float | None = 300) -> subprocess.CompletedProcess[str]:
        """Runs Python text in the submission's sandbox, from the checkout."""
        return self._run_python(["-c", script], timeout)

    def run_script_json(self, script: str, *, timeout: float | None = 300) -> dict[str, Any]:
        """The JSON object that a script prints, alone or on a late line. The submission can forge it."""
        result = self.run_script(script, timeout=timeout)
        if result.returncode != 0:
            raise RuntimeError(f"The script exited with {result.returncode}: {result.stderr[-2000:]}")
        for text in (result.stdout, *reversed(result.stdout.splitlines())):
            try:
                found = json.loads(text)
            except ValueError:
                continue
            if isinstance(found, dict):
                return found
        raise RuntimeError(f"The script printed no JSON object: {result.stdout[-2000:]}")

    def run_helper(self, argv: list[str], **options: Any) -> subprocess.CompletedProcess[Any]:
        """`subprocess.run`, but here, beside the private files. Never let it run submitted code."""
        with guard.suspended():
            return subprocess.run(argv, **options)

    def _run_python(self, arguments: list[str], timeout: float | None) -> subprocess.CompletedProcess[str]:
        command = [*self.get_python_command(), *arguments]
        return subprocess.run(
            command, cwd=self.codebase_path, capture_output=True, errors="replace", timeout=timeout
        )
