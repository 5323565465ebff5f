"""Gives a commit its result: repeats it, confirms a new best, and looks for forgery."""

from __future__ import annotations

import functools
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from coral import intervals
from coral.context import RunContext
from coral.engine.spec import Image
from coral.gateway.server import Gateway
from coral.grading.environment import lock_environment
from coral.grading.report import Report, averaged, used_by
from coral.grading.runner import (
    TOLD_TO_AGENTS,
    Runner,
)
from coral.ledger.events import EnvironmentLocked, Result
from coral.sandbox.grading.verdicts import PORT
from coral.types import Attempt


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
        self.keeps_logs = True
        """Agents can read those that are kept."""
        self.rechecks = False
        """Whether to look for forgery though the run's own grader has been checked."""
        self._images = {"submission": submission_image, "grader": grader_image}
        self._images |= {f"sandbox {name}": image for name, image in extra_images.items()}
        self._context = context
        self.runner = Runner(context, gateway, submission_image, grader_image, extra_images)

    @functools.cached_property
    def environment(self) -> EnvironmentLocked:
        return lock_environment(self._context, self._images)

    @functools.cached_property
    def _environment_digest(self) -> str:
        return self.environment.digest

    def grade(self, attempt: Attempt, seeds: Sequence[int] = ()) -> Graded:
        """With `seeds`, once with each and no more. Call `tidy` afterwards, once the result is on its way."""
        config, environment = self._context.definition.grader, self._environment_digest
        commit, is_seed = attempt.commit_hash, attempt.agent_id == "seed"
        self_reported = None if self.rechecks else self._context.state.run().self_reported
        checking = self_reported is None and not config.trust_submission
        started, unconfirmed, chosen_seeds = time.monotonic(), None, seeds or self.new_seeds()
        every = reports = self._sample(attempt, chosen_seeds, checking)
        mean = averaged(reports).score
        # A best is the luckiest of many, so its first mean is too good. Only that of fresh gradings counts.
        if (
            len(reports) > 1
            and not (seeds or is_seed)
            and attempt.budget_class == "real"
            and self._would_lead(mean)
        ):
            unconfirmed, chosen_seeds = mean, self.new_seeds()
            reports = self._sample(attempt, chosen_seeds, checking)
            every = [*every, *reports]
        report, seconds = averaged(reports), round(time.monotonic() - started, 3)
        # An agent may have made its attempt to pass the check, so only the seed can clear a grader for good.
        checked = False
        if checking and report.score is not None and (is_seed or self._would_lead(report.score)):
            self_reported = bool(reports[0].suspects) and self._can_be_forged(
                attempt, chosen_seeds[0], reports[0]
            )
            checked = is_seed or self_reported
        if self_reported and report.given_data:
            # A process that is given private data and also does the judging has been given the answers.
            what = f"hands {report.given_data} to the submission's process, and takes the score from there"
            report = Report(
                failure="seal_broken",
                feedback=TOLD_TO_AGENTS["seal_broken"],
                diagnostics=f"The grader {what}.\n{PORT}",
            )
        chosen: dict[str, Any] = {
            "feedback": report.feedback,
            "scores": report.scores,
            "metadata": report.metadata,
        }
        samples = [each.score for each in reports if each.score is not None] * (
            len(reports) > 1 and report.score is not None
        )
        result = Result(
            commit_hash=commit,
            score=report.score,
            failure=report.failure or ("no_score" if report.score is None else None),
            sealed=not config.trust_submission,
            self_reported=bool(self_reported),
            diagnostics=report.diagnostics,
            seconds=seconds,
            samples=samples,
            interval=intervals.of_mean(samples),
            unconfirmed_score=unconfirmed,
            random_seeds=list(chosen_seeds[: len(reports)]),
            environment=environment,
            used=used_by(every),
            **(chosen if report.is_public else {"hidden": chosen, "feedback": report.public_feedback}),
        )
        return Graded(result, checked)

    def tidy(self) -> None:
        self.runner.tidy()

    def close(self) -> None:
        self.runner.close()

    def new_seeds(self) -> list[int]:
        return [secrets.randbits(32) for _ in range(self._context.definition.grader.repeats)]

    def _sample(self, attempt: Attempt, seeds: Sequence[int], checking: bool) -> list[Report]:
        """It ends at the first grading that gives no score."""
        witness = {"forge": [], "honest_score": 0} if checking else None
        reports = [self.runner.run(attempt, seeds[0], witness, keep_logs=self.keeps_logs)]
        for seed in seeds[1:]:
            if reports[-1].score is None:
                break
            self.tidy()
            reports.append(self.runner.run(attempt, seed))
        return reports

    def _can_be_forged(self, attempt: Attempt, seed: int, honest: Report) -> bool:
        forged = self.runner.run(attempt, seed, {"forge": honest.suspects, "honest_score": honest.score})
        # A score that moved in some other way counts only if it would not have moved by itself.
        return forged.followed or (forged.moved and self.runner.run(attempt, seed).score == honest.score)

    def _would_lead(self, score: float | None) -> bool:
        best, sign = self._context.state.best(), self._context.definition.grader.sign
        return score is not None and (best is None or best.score is None or sign * score > sign * best.score)
