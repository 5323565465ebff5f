"""Opens a stopped task's run for a correction or a held-out grading. No agent starts."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from coral.blueprint.grants import SELF_REPORTED, Consent, How, requests_of
from coral.blueprint.loader import load_blueprint, override_definition
from coral.blueprint.places import Places
from coral.blueprint.team import harnesses_of
from coral.context import RunContext
from coral.errors import CoralError
from coral.gateway.server import Gateway
from coral.grading.environment import differences
from coral.grading.grader import Grader
from coral.grading.runner import Cancelled
from coral.host import corrections, creation, holdout
from coral.host.contexts import record_terms, reopened
from coral.host.images import Images
from coral.host.operator import operator
from coral.host.projections import Projections
from coral.host.readiness import check_grader_models
from coral.ledger import events
from coral.progress import Progress
from coral.research.agenda import Agenda
from coral.runs.benches import has_finished
from coral.runs.folder import RunFolder
from coral.runs.report import grader_words
from coral.text import key_name, one_line
from coral.types import Attempt

_TAKEN = ("grader.", "sandbox.packages.")
"""What a fixed task may change."""


def invalidate(path: Path, prefixes: Sequence[str], reason: str) -> list[str]:
    with _opened(path) as (context, agenda):
        return corrections.invalidate(context, agenda, prefixes, reason)


def regrade(
    path: Path,
    task: Path | None,
    prefixes: Sequence[str],
    overrides: Sequence[str],
    reason: str,
    consent: Consent,
    progress: Progress,
) -> dict[str, Any]:
    """All attempts with the task's grader as it is now, or else the named ones with the run's own."""
    if prefixes and (task or overrides):
        raise CoralError(
            "A changed grader regrades every attempt, so that all stay comparable. Name no hash."
        )
    with _opened(path) as (context, agenda), contextlib.closing(Gateway(context)) as gateway:
        state = context.state
        commits = [state.find_attempt(prefix).commit_hash for prefix in prefixes]
        if any(not state.data_of(commit, "result") for commit in commits):
            raise CoralError("An attempt that has no result yet is graded when the run resumes.")
        before = {commit: state.find_attempt(commit) for commit in commits or state.commits_where("result")}
        order = events.RegradeOrdered(reason=corrections.checked_reason(reason), commits=commits or None)
        old = state.environment((state.data_of(context.seed, "result") or {}).get("environment", ""))
        if commits:
            _grant(context, consent)
            context.ledger.append(order, operator())
        else:
            _replace_grader(context, gateway, task or _own_task(context), overrides, order, consent, progress)
        images = Images(context, progress)
        with contextlib.closing(images.make_grader(gateway)) as grader:
            corrections.finish_regrade(context, grader, agenda, progress)
        if context.definition.grader.holdout and has_finished(state) and (best := state.best()):
            _hold_out(
                context,
                images,
                gateway,
                [best.commit_hash] * (not state.data_of(best.commit_hash, "holdout")),
            )
        after = [
            state.find_attempt(commit)
            for commit, was in before.items()
            if commits or was.status != "invalidated"
        ]
        return {
            "regraded": len(after),
            "differences": differences(events.EnvironmentLocked(**old), grader.environment) if old else [],
            "changed": [
                {"before": vars(before[now.commit_hash]), "after": vars(now)}
                for now in after
                if (now.score, now.failure)
                != (before[now.commit_hash].score, before[now.commit_hash].failure)
            ],
            "best": (best := state.best()) and vars(best),
        }


def grade_held_out(
    path: Path, prefixes: Sequence[str], consent: Consent, progress: Progress
) -> list[dict[str, Any]]:
    """Of the named attempts, or of the best."""
    with _opened(path) as (context, _), contextlib.closing(Gateway(context)) as gateway:
        if not context.definition.grader.holdout:
            raise CoralError("This run has no grader.holdout. Add one to its task, and run `coral regrade`.")
        attempts = [*map(context.state.find_attempt, prefixes)] or [*filter(None, [context.state.best()])]
        if not attempts:
            raise CoralError("No attempt has a score yet.")
        _grant(context, consent)
        return _hold_out(context, Images(context, progress), gateway, [each.commit_hash for each in attempts])


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[RunContext, Agenda]]:
    with reopened(path) as context:
        if context.definition.swarm or context.state.harness():
            raise CoralError(f"{path} is not a task's run, so it has no attempts.")
        agenda = Agenda(context, harnesses_of(context.definition))
        with contextlib.closing(Projections(context, agenda)):
            yield context, agenda


def _hold_out(
    context: RunContext, images: Images, gateway: Gateway, commits: Sequence[str]
) -> list[dict[str, Any]]:
    with holdout.holdout_grader(context, images, gateway) as grader, _within_budget():
        return [
            holdout.grade_held_out(context, grader, commit).model_dump(by_alias=True) for commit in commits
        ]


@contextlib.contextmanager
def _within_budget() -> Iterator[None]:
    try:
        yield
    except Cancelled:
        raise CoralError(
            "The grader's model calls have reached the run's cap. Raise run.stop.max_cost_usd."
        ) from None


def _grant(context: RunContext, consent: Consent) -> None:
    """A run that was copied here has no grants."""
    definition, origins = override_definition(context.definition.model_dump(), ())
    check_grader_models(definition)
    record_terms(
        context,
        consent.decide(requests_of(definition, origins, context.settings, None), context.state.grants()),
        None,
    )


def _data(context: RunContext, event_type: str) -> list[dict[str, Any]]:
    return [json.loads(line)["data"] for line in context.state.event_lines(event_type=event_type)]


def _own_task(context: RunContext) -> Path:
    file = Path(_data(context, events.RunCreated.TYPE)[0]["blueprint"])
    if _data(context, events.RunAdopted.TYPE) or not file.is_file():
        raise CoralError("This run was copied here, or its task has moved. Name the task with --task PATH.")
    return file


def _replace_grader(
    context: RunContext,
    gateway: Gateway,
    task: Path,
    overrides: Sequence[str],
    order: events.RegradeOrdered,
    consent: Consent,
    progress: Progress,
) -> None:
    """Nothing changes unless the new grader builds, and can grade the seed."""
    earlier = [
        word
        for kind in (events.RunCreated, events.RunConfigured)
        for data in _data(context, kind.TYPE)
        for word in data["overrides"]
        if word.replace("=", ".").startswith(_TAKEN)
    ]
    blueprint = load_blueprint(task, [*earlier, *overrides])
    places, fixed, stored = Places.of(blueprint), blueprint.definition, context.definition.model_dump()
    stored["grader"], stored["sandbox"]["packages"] = (
        fixed.grader.model_dump(),
        fixed.sandbox.packages.model_dump(),
    )
    definition, origins = override_definition(stored, overrides)
    for key in map(key_name, origins.overrides):
        if not key.startswith((*_TAKEN, "run.stop.")):
            raise CoralError(f"A regrade cannot change {key}.")
    check_grader_models(definition)
    own = replace(places.for_grading(), data={})
    requests = requests_of(
        definition.model_copy(update={"agents": fixed.agents}), origins, context.settings, own
    )
    grants = consent.decide(requests, context.state.grants())
    record_terms(context, grants, None)
    staged = RunFolder(context.folder.scratch / "next")
    creation.copy_grader(staged, definition, places)
    trial = replace(context, folder=context.folder.with_grader(staged), definition=definition)
    with contextlib.closing(Images(trial, progress).make_grader(gateway)) as grader, _within_budget():
        more = _try_on_seed(trial, grader, consent, progress)
    with context.ledger.transaction():
        record_terms(context, more, definition.model_dump(), overrides)
        corrections.order_with_grader(context, staged.path, order)
    corrections.settle_grader(context)
    context.definition = definition


def _try_on_seed(context: RunContext, grader: Grader, consent: Consent, progress: Progress) -> dict[str, How]:
    progress.step("Trying the grader on the seed")
    grader.keeps_logs, grader.rechecks = False, True
    result, earlier = (
        grader.grade(Attempt(context.seed, "seed", "The seed")).result,
        context.state.attempt(context.seed),
    )
    is_broken = result.failure in ("grader_error", "invalid_result") and earlier and earlier.score is not None
    if is_broken or result.failure == "seal_broken":
        why = one_line(grader_words(result.model_dump()), 300)
        raise CoralError(f"The grader fails on the seed, so nothing was regraded: {why}")
    return consent.decide([SELF_REPORTED] * result.self_reported, context.state.grants())
