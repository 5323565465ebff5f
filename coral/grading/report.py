"""What a grader's sandbox says of one grading, and what several gradings come to."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, JsonValue, ValidationError

from coral import intervals
from coral.errors import Refused
from coral.ledger.chain import canonical
from coral.ledger.events import Failure
from coral.sandbox.channel import Stream


class Usage(BaseModel):
    """Not every kernel gives both."""

    model_config = ConfigDict(defer_build=True)

    cpu_seconds: float = Field(0, ge=0, le=1e12)
    peak_memory: float = Field(0, ge=0, le=1e18)


class Report(BaseModel):
    """Like all that a sandbox writes, it is checked before use."""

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
    usages: list[Usage] = Field([], max_length=1)


def read_report(stream: Stream) -> Report:
    try:
        report = Report.model_validate(stream.receive())
        canonical(report.metadata), report.model_dump_json()  # The ledger must be able to store it.
    except (ValidationError, ValueError, Refused) as error:
        return Report(
            failure="invalid_result", diagnostics=str(error)[:2000].encode(errors="replace").decode()
        )
    return report


def averaged(reports: Sequence[Report]) -> Report:
    """The first one's words, with the means of the numbers. If the last has no score, there is none."""
    if len(reports) == 1 or reports[-1].score is None:
        return reports[-1]
    metrics = {name: [report.scores.get(name) for report in reports] for name in reports[0].scores}
    means = {name: _mean(values) for name, values in metrics.items()}
    is_public = all(report.is_public for report in reports)
    return reports[0].model_copy(
        update={"score": _mean([report.score for report in reports]), "scores": means, "is_public": is_public}
    )


def used_by(reports: Sequence[Report]) -> dict[str, float]:
    used = {
        "cpu_seconds": round(sum(usage.cpu_seconds for report in reports for usage in report.usages), 3),
        "peak_memory": max(sum(usage.peak_memory for usage in report.usages) for report in reports),
    }
    return {name: amount for name, amount in used.items() if amount}


def _mean(values: Sequence[float | None]) -> float | None:
    return None if None in values else intervals.mean([value for value in values if value is not None])
