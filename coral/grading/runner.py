"""Runs one grading in a fresh pair of sandboxes, and turns whatever happened into a report."""

from __future__ import annotations

import contextlib
import queue
import shutil
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from coral.context import RunContext
from coral.engine.sandbox import FINISHED, SIGNALLED, Stop
from coral.engine.spec import Image
from coral.errors import Refused
from coral.faults import is_disk_full
from coral.gateway.server import Gateway
from coral.grading.checkouts import Checkouts
from coral.grading.pair import GraderSide, Habits, History, SubmissionSide, grading_spec
from coral.grading.pool import WarmPool
from coral.grading.report import Report, Usage, read_report
from coral.ledger.events import Failure
from coral.sandbox import files
from coral.sandbox.channel import Stream
from coral.sandbox.wire import Disconnected
from coral.types import Attempt, Task

MAX_LOG_BYTES = 32 * 1024**2
MAX_LOG_FILES = 1000
_LOG_SECONDS = 60
_TRIES = 6
_FAILURES: dict[str, Failure] = {
    "memory": "out_of_memory",
    "pids": "process_limit",
    "disk": "disk_limit",
    "output": "output_limit",
    "timeout": "timeout",
}
TOLD_TO_AGENTS = {
    "grader_error": "The grader failed on this commit. The operator can see why.",
    "invalid_result": "The grader's result was not a finite number.",
    "seal_broken": "The grader tried to run this commit beside its private files, and was stopped.",
    "output_limit": "The submission wrote more output or files than a grading allows.",
}


class Cancelled(Exception):
    """The host is stopping. The attempt stays in the queue."""


class Runner:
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
        self.history: History = lambda: contextlib.nullcontext(context.state)
        self._context = context
        extras = {name: grading_spec(context, "extra", image) for name, image in extra_images.items()}
        self._habits = habits = Habits()
        self._checkouts = checkouts = Checkouts(context)
        cpus, workers = context.cpus_for_grading, context.definition.grader.parallel.max_workers
        self._cpus: queue.SimpleQueue[str] = queue.SimpleQueue()
        for own in cpus or [""] * workers:
            self._cpus.put(own)
        spare = 0 if cpus else workers + 1  # One that is starting would take time from a timed grading.
        self._submissions = WarmPool(
            lambda cpuset: SubmissionSide(context, submission_image, cpuset, checkouts, habits),
            SubmissionSide.warm,
            spare,
        )
        self._graders = WarmPool(
            lambda cpuset: GraderSide(
                context,
                grader_image,
                cpuset,
                checkouts,
                habits,
                self._submissions,
                gateway,
                extras,
                lambda: self.history(),
            ),
            GraderSide.warm,
            spare,
        )

    def run(self, attempt: Attempt, seed: int, witness: object = None, *, keep_logs: bool = False) -> Report:
        cpuset = self._cpus.get()
        try:
            for _ in range(_TRIES):
                grader = self._graders.take(cpuset)
                report = self._converse(grader, attempt, self._job(attempt, seed), witness, keep_logs)
                for side in filter(None, (grader, grader.submission)) if cpuset else ():
                    self._context.engine.remove_container(side.sandbox.id)  # Before the next is timed there.
                # A grading that was ended from outside says nothing of the commit.
                if not (grader.sandbox.stopped and grader.sandbox.stopped.from_outside):
                    break
        finally:
            self._cpus.put(cpuset)
        if grader.caller.out_of_budget:
            # Its result would say nothing of the commit, so it is graded when the run resumes.
            raise Cancelled
        self.given.update(report.given)
        if report.failure:
            report.score, report.feedback = None, report.feedback or TOLD_TO_AGENTS.get(report.failure, "")
        if output := grader.sandbox.output.decode(errors="replace").strip():
            report.diagnostics = f"{report.diagnostics}\nThe end of its output:\n{output}".strip()
        return report

    def tidy(self) -> None:
        """Removes used sandboxes and starts spare ones. Both take processor time that a result needs more."""
        self._graders.tidy(refill=True)
        self._submissions.tidy(refill=self._habits.submission)

    def close(self) -> None:
        """Also cancels the gradings under way."""
        self._graders.close()
        self._submissions.close()
        self._checkouts.close()

    def _job(self, attempt: Attempt, seed: int) -> dict[str, Any]:
        task, is_seed = self._context.definition.task, attempt.agent_id == "seed"
        facts = {
            "commit_hash": attempt.commit_hash,
            "agent_id": attempt.agent_id,
            "budget_class": "real" if is_seed else attempt.budget_class,
            "island_id": None if is_seed else self._context.state.agent(attempt.agent_id).island or None,
            "random_seed": seed,
        }
        return Task(task.name, task.name, task.description, facts).to_dict()

    def _converse(
        self, grader: GraderSide, attempt: Attempt, task: dict[str, Any], witness: object, keep_logs: bool
    ) -> Report:
        sandbox, timeout = grader.sandbox, self._context.definition.grader.timeout
        try:
            with sandbox.deadline(timeout, f"it took more than {timeout} s (grader.timeout)"):
                stream = grader.begin(attempt, task=task, witness=witness)
                report = read_report(stream)
            with sandbox.deadline(_LOG_SECONDS, "its eval logs took too long"):
                if grader.submission:
                    with contextlib.suppress(Refused, ValidationError):
                        report.usages.append(
                            Usage.model_validate(grader.submission.sandbox.channel.ask("usage"))
                        )
                    if grader.submission.sandbox.stopped:
                        raise Disconnected("the submission's sandbox ended first")
                self._habits.numpy |= report.uses_numpy
                if keep_logs:
                    report.diagnostics += self._keep_logs(stream, attempt.commit_hash)
        except ConnectionError as error:
            return _report_of_stop(sandbox.explain(error), grader)
        finally:
            sandbox.stop()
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


def _report_of_stop(stop: Stop, grader: GraderSide) -> Report:
    if stop is FINISHED:
        raise Cancelled
    if stop.from_outside or stop is SIGNALLED:
        return Report(failure="grader_error", diagnostics=f"A sandbox of the grading stopped: {stop.detail}.")
    if stop.reason in _FAILURES:
        return Report(failure=_FAILURES[stop.reason], feedback=f"The grading was stopped: {stop.detail}.")
    if grader.submission_stopped_first:
        return Report(
            failure="submission_error",
            feedback="The submission's sandbox broke down.",
            diagnostics=stop.detail,
        )
    return Report(failure="grader_error", diagnostics=f"The grader's sandbox stopped: {stop.detail}.")
