"""Grades one commit, and turns whatever happened into a result."""

from __future__ import annotations

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, JsonValue, ValidationError

from coral.context import RunContext
from coral.engine.client import EngineError
from coral.engine.sandbox import FINISHED, Stop
from coral.engine.spec import Image
from coral.errors import Refused
from coral.faults import is_disk_full
from coral.gateway.server import Gateway
from coral.grading.checkouts import Checkouts
from coral.grading.pair import GraderSide, Habits, SubmissionSide, grading_spec
from coral.grading.pool import WarmPool
from coral.ledger.chain import canonical
from coral.ledger.events import Failure, Result
from coral.sandbox import files
from coral.sandbox.channel import Stream
from coral.sandbox.grading.verdicts import PORT
from coral.sandbox.wire import Disconnected
from coral.types import Attempt, Task

MAX_LOG_BYTES = 32 * 1024**2
MAX_LOG_FILES = 1000
_LOG_SECONDS = 60

_FAILURES: dict[str, Failure] = {
    "memory": "out_of_memory",
    "pids": "process_limit",
    "disk": "disk_limit",
    "output": "output_limit",
    "timeout": "timeout",
}
_TOLD_TO_AGENTS = {
    "grader_error": "The grader failed on this commit. The operator can see why.",
    "invalid_result": "The grader's result was not a finite number.",
    "seal_broken": "The grader tried to run this commit beside its private files, and was stopped.",
    "output_limit": "The submission wrote more output or files than a grading allows.",
}


class Cancelled(Exception):
    """The host is stopping. The attempt stays in the queue."""


class _Report(BaseModel):
    """What a grader's sandbox says. Like all that a sandbox writes, it is checked before use."""

    model_config = ConfigDict(strict=True, defer_build=True)

    score: FiniteFloat | None = None
    failure: Failure | None = None
    feedback: str = Field("", max_length=20_000)
    diagnostics: str = Field("", max_length=20_000)
    scores: dict[str, FiniteFloat | None] = {}
    metadata: dict[str, JsonValue] = {}
    is_public: bool = True
    public_feedback: str = Field("", max_length=20_000)
    given: list[str] = Field([], max_length=100)
    given_data: str = ""
    uses_numpy: bool = False
    suspects: list[str] = []
    followed: bool = False
    moved: bool = False


@dataclass(frozen=True)
class Graded:
    result: Result
    checked: bool
    """Whether this grading settled if the grader's scores are self-reported."""


class Grader:
    def __init__(
        self,
        context: RunContext,
        gateway: Gateway,
        submission_image: Image,
        grader_image: Image,
        extra_images: Mapping[str, Image],
    ) -> None:
        self.given: set[str] = set()
        """The private files that gradings have copied to where submitted code runs."""
        extras = {name: grading_spec(context, "extra", image) for name, image in extra_images.items()}
        self._context = context
        self._habits = habits = Habits()
        self._checkouts = checkouts = Checkouts(context)
        spare = context.definition.grader.parallel.max_workers + 1
        self._submissions = WarmPool(
            lambda: SubmissionSide(context, submission_image, checkouts, habits), SubmissionSide.warm, spare
        )
        self._graders = WarmPool(
            lambda: GraderSide(context, grader_image, checkouts, habits, self._submissions, gateway, extras),
            GraderSide.warm,
            spare,
        )

    def grade(self, attempt: Attempt) -> Graded:
        """Call `tidy` afterwards, once the result is on its way."""
        config, task = self._context.definition.grader, self._context.definition.task
        commit, is_seed = attempt.commit_hash, attempt.agent_id == "seed"
        facts = {
            "commit_hash": commit,
            "agent_id": attempt.agent_id,
            "budget_class": "real" if is_seed else attempt.budget_class,
            "island_id": None if is_seed else self._context.state.agent(attempt.agent_id).island or None,
        }
        job = Task(task.name, task.name, task.description, facts).to_dict()
        self_reported = self._context.state.run().self_reported
        checking = self_reported is None and not config.trust_submission
        started = time.monotonic()
        report = self._run(
            attempt, job, {"forge": [], "honest_score": 0} if checking else None, keep_logs=True
        )
        seconds = round(time.monotonic() - started, 3)
        # An agent may have made its attempt to pass the check, so only the seed can clear a grader for good.
        checked = False
        if checking and report.score is not None and (is_seed or self._would_lead(report.score)):
            self_reported = bool(report.suspects) and self._can_be_forged(attempt, job, report)
            checked = is_seed or self_reported
        if self_reported and report.given_data:
            # A process that is given private data and also does the judging has been given the answers.
            what = f"hands {report.given_data} to the submission's process, and takes the score from there"
            report = _Report(
                failure="seal_broken",
                feedback=_TOLD_TO_AGENTS["seal_broken"],
                diagnostics=f"The grader {what}.\n{PORT}",
            )
        chosen: dict[str, Any] = {
            "feedback": report.feedback,
            "scores": report.scores,
            "metadata": report.metadata,
        }
        result = Result(
            commit_hash=commit,
            score=report.score,
            failure=report.failure or ("no_score" if report.score is None else None),
            sealed=not config.trust_submission,
            self_reported=bool(self_reported),
            diagnostics=report.diagnostics,
            seconds=seconds,
            **(chosen if report.is_public else {"hidden": chosen, "feedback": report.public_feedback}),
        )
        return Graded(result, checked)

    def tidy(self) -> None:
        """Removes used sandboxes and starts spare ones. Both take processor time that a result needs more."""
        self._graders.tidy(refill=True)
        self._submissions.tidy(refill=self._habits.submission)

    def close(self) -> None:
        """Also cancels the gradings under way."""
        self._graders.close()
        self._submissions.close()
        self._checkouts.close()

    def _can_be_forged(self, attempt: Attempt, job: dict[str, Any], honest: _Report) -> bool:
        forged = self._run(
            attempt, job, {"forge": honest.suspects, "honest_score": honest.score}, keep_logs=False
        )
        # A score that moved in some other way counts only if it would not have moved by itself.
        return forged.followed or (
            forged.moved and self._run(attempt, job, None, keep_logs=False).score == honest.score
        )

    def _would_lead(self, score: float) -> bool:
        best, sign = self._context.state.best(), self._context.definition.grader.sign
        return best is None or best.score is None or sign * score > sign * best.score

    def _run(self, attempt: Attempt, task: dict[str, Any], witness: object, *, keep_logs: bool) -> _Report:
        grader = self._graders.take()
        sandbox, timeout = grader.sandbox, self._context.definition.grader.timeout
        try:
            with sandbox.deadline(timeout, f"it took more than {timeout} s (grader.timeout)"):
                stream = grader.begin(attempt, task=task, witness=witness)
                report = _read_report(stream)
            if grader.submission and grader.submission.sandbox.stopped:
                raise Disconnected("the submission's sandbox ended first")
            self._habits.numpy |= report.uses_numpy
            if keep_logs:
                with sandbox.deadline(_LOG_SECONDS, "its eval logs took too long"):
                    report.diagnostics += self._keep_logs(stream, attempt.commit_hash)
        except ConnectionError as error:
            report = _report_of_stop(sandbox.explain(error), grader)
        finally:
            sandbox.stop()
        if grader.caller.out_of_budget:
            # Its result would say nothing of the commit, so it is graded when the run resumes.
            raise Cancelled
        self.given.update(report.given)
        if report.failure:
            report.score, report.feedback = None, report.feedback or _TOLD_TO_AGENTS.get(report.failure, "")
        if output := sandbox.output.decode(errors="replace").strip():
            report.diagnostics = f"{report.diagnostics}\nThe end of its output:\n{output}".strip()
        return report

    def _keep_logs(self, stream: Stream, commit: str) -> str:
        """Returns a remark for the operator if some were not kept. The result stands either way."""
        folder = self._context.folder.public.eval_logs / commit
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            files.receive_files(stream, str(folder), max_bytes=MAX_LOG_BYTES, max_files=MAX_LOG_FILES)
        except (Refused, OSError) as error:
            if is_disk_full(error):
                raise
            return f"\nNot all eval logs were kept: {error}."
        if not any(folder.iterdir()):
            folder.rmdir()
        return ""


def _read_report(stream: Stream) -> _Report:
    try:
        report = _Report.model_validate(stream.receive())
        canonical(report.metadata), report.model_dump_json()  # The ledger must be able to store it.
    except (ValidationError, ValueError, Refused) as error:
        return _Report(
            failure="invalid_result", diagnostics=str(error)[:2000].encode(errors="replace").decode()
        )
    return report


def _report_of_stop(stop: Stop, grader: GraderSide) -> _Report:
    if stop is FINISHED:
        raise Cancelled
    if stop.reason == "engine":
        raise EngineError(stop.detail)
    if stop.reason in _FAILURES:
        return _Report(failure=_FAILURES[stop.reason], feedback=f"The grading was stopped: {stop.detail}.")
    if grader.submission_stopped_first:
        return _Report(
            failure="submission_error",
            feedback="The submission's sandbox broke down.",
            diagnostics=stop.detail,
        )
    return _Report(failure="grader_error", diagnostics=f"The grader's sandbox stopped: {stop.detail}.")
