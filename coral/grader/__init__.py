"""What a task's author needs to write a grader. Standard library only: it runs in the grader's sandbox."""

from coral.grader.base import BaseGrader, FunctionGrader, GraderInterface, function_grader
from coral.grader.extra_sandbox import ExtraSandbox, SandboxStopped
from coral.grader.model import ModelError
from coral.grader.submission import Submission, SubmissionError, SubmissionTimeout
from coral.grader.task_grader import GraderConfig, TaskGrader

__all__ = [
    "BaseGrader",
    "ExtraSandbox",
    "FunctionGrader",
    "GraderConfig",
    "GraderInterface",
    "ModelError",
    "SandboxStopped",
    "Submission",
    "SubmissionError",
    "SubmissionTimeout",
    "TaskGrader",
    "function_grader",
]
