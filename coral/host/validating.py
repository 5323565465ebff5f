"""`coral validate`: grades a task's seed, and checks its grader."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from coral.blueprint.grants import Consent
from coral.blueprint.loader import load_blueprint
from coral.blueprint.places import Places
from coral.context import RunContext
from coral.engine.client import Engine
from coral.gateway.server import Gateway
from coral.grading.grader import Grader
from coral.grading.runner import Cancelled
from coral.host import creation
from coral.host.contexts import prepare_host, run_context
from coral.host.holdout import grade_held_out, holdout_grader
from coral.host.images import Images
from coral.host.planning import ask
from coral.host.readiness import check_grader_models
from coral.host.task_host import grade_seed
from coral.janitor import temporary_folder
from coral.progress import Progress
from coral.runs.folder import RunFolder
from coral.settings import load_settings
from coral.store.repository import EMPTY_TREE
from coral.types import Attempt


def validate(
    path: Path, overrides: Sequence[str], consent: Consent, progress: Progress, *, quick: bool = False
) -> dict[str, Any]:
    """Grades the seed exactly as `start` would, in a folder that is thrown away."""
    settings, blueprint = load_settings(), load_blueprint(path, overrides)
    places = Places.of(blueprint)
    grants = ask(blueprint, places, settings, consent, progress, keeps_results=False)
    check_grader_models(blueprint.definition)
    engine = Engine(settings.runtime)
    with temporary_folder() as scratch:
        folder = RunFolder(scratch)
        folder.lock_file.touch()
        prepare_host(folder, settings)
        creation.fill_folder(folder, blueprint, places, grants)
        with run_context(folder, engine, settings) as context:
            with (
                contextlib.closing(Gateway(context)) as gateway,
                contextlib.closing((images := Images(context, progress)).make_grader(gateway)) as grader,
            ):
                seed = grade_seed(context, grader, progress)
                final = holdout_grader(context, images, gateway)
                checks = _audit(context, places, grader, final, seed, progress, quick=quick)
            return {**vars(seed), **context.state.withheld(context.seed), "checks": checks}


def _audit(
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
