"""What a task's author needs to write a grader. Standard library only: it runs in the grader's sandbox."""

from coral.grader.submission import Submission, SubmissionError, SubmissionTimeout
from coral.grader.task_grader import GraderConfig, TaskGrader

__all__ = ["GraderConfig", "Submission", "SubmissionError", "SubmissionTimeout", "TaskGrader"]
