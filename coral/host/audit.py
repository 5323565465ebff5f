"""What `coral validate` tells an author about a task, beyond the seed's score."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from coral.blueprint.places import Places
from coral.context import RunContext
from coral.grading.grader import Grader
from coral.grading.runner import Cancelled
from coral.host.holdout import grade_held_out
from coral.progress import Progress
from coral.store.repository import EMPTY_TREE
from coral.types import Attempt


def audit(
    context: RunContext,
    places: Places,
    grader: Grader,
    final: AbstractContextManager[Grader],
    seed: Attempt,
    progress: Progress,
    *,
    quick: bool,
) -> dict[str, Any]:
    """`final` gives the held-out grader. With `quick`, what would take another grading is None."""
    private = [
        *(["eval"] if places.eval else []),
        *places.private,
        *places.holdout,
        *(path.name for path in places.grader_source),
    ]
    checks: dict[str, Any] = {
        "agents_see": {
            "seed": [change.path for change in context.store.changes(EMPTY_TREE, context.seed)],
            "data": list(places.data),
            "skills": list(places.skills),
            "copies": list(places.extras),
        },
        "private": list(dict.fromkeys(private)),
        "given_to_submissions": sorted(grader.runner.given),
        "self_reported": context.state.run().self_reported,
        **dict.fromkeys(("empty_scores", "empty_score", "repeatable", "second_score", "holdout")),
    }
    if quick or seed.score is None:
        return checks
    try:
        progress.step("Grading the seed again, and an empty submission")
        again, empty = (
            grader.grade(each).result.score for each in (seed, replace(seed, commit_hash=EMPTY_TREE))
        )
        if context.definition.grader.holdout:
            with final as own:
                checks["holdout"] = grade_held_out(context, own, context.seed).model_dump(by_alias=True)
    except Cancelled:
        raise context.ending.error or context.cut_short() from None
    repeatable = again is not None and math.isclose(again, seed.score, rel_tol=1e-12)
    return checks | {
        "empty_scores": empty is not None,
        "empty_score": empty,
        "repeatable": repeatable,
        "second_score": again,
    }
