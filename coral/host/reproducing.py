"""Grades recorded attempts again, in an environment rebuilt from their lock. The run is not changed."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coral.agents.packages import by_name
from coral.blueprint.definition import Definition
from coral.blueprint.grants import Consent, requests_of
from coral.blueprint.loader import load_blueprint, stored_definition
from coral.blueprint.origins import Origins
from coral.blueprint.places import Places
from coral.bundled import GRADERS
from coral.context import RunContext
from coral.engine.client import Engine
from coral.errors import CoralError
from coral.gateway.server import Gateway
from coral.grading.environment import LIMITS, LOCKED_KEYS, differences, file_digests
from coral.grading.runner import Cancelled
from coral.host import creation
from coral.host.adoption import refuse_links_if_copied
from coral.host.contexts import prepare_host, run_context
from coral.host.holdout import held_out
from coral.host.images import Images
from coral.host.readiness import check_grader_models
from coral.janitor import temporary_folder
from coral.ledger import events
from coral.ledger.attempt_reducer import INVALIDATED
from coral.ledger.replay import state_at
from coral.ledger.state import State
from coral.progress import Progress
from coral.runs.folder import RunFolder
from coral.runs.run import Run
from coral.runs.stores import store_of
from coral.settings import Settings, load_settings
from coral.store.repository import EMPTY_TREE
from coral.store.seeds import MAX_SEED_BYTES
from coral.text import one_line

_MAX_SEEDS = 100


@dataclass(frozen=True)
class _Claim:
    result: events.Result
    is_held_out: bool
    seq: int


class Reproduction:
    def __init__(
        self, run: Run, task: Path | None, tolerance: float, consent: Consent, progress: Progress
    ) -> None:
        self._run, self._state = run, run.state
        self._task = task
        self._tolerance = tolerance
        self._consent = consent
        self._progress = progress

    def of(self, prefixes: Sequence[str], every: bool) -> dict[str, Any]:
        """The named attempts, all of them, or else the best. A held-out result goes with its attempt."""
        refuse_links_if_copied(self._run)
        groups: dict[tuple[str, bool], list[_Claim]] = {}
        for claim in self._claims(prefixes, every):
            groups.setdefault((claim.result.environment, claim.is_held_out), []).append(claim)
        results, found = [], []
        for (digest, is_held_out), claims in groups.items():
            if not (recorded := self._state.environment(digest)):
                raise CoralError(f"The result of {claims[0].result.commit_hash[:12]} names no environment.")
            lock = events.EnvironmentLocked.model_validate(recorded)
            with self._rebuilt(lock, is_held_out) as context:
                graded, differing = self._grade(context, lock, claims)
            results += graded
            found += [each for each in differing if each not in found]
        return {"ok": all(each["same"] for each in results), "results": results, "differences": found}

    def _claims(self, prefixes: Sequence[str], every: bool) -> Iterator[_Claim]:
        state = self._state
        if state.revision_id() or state.harness():
            raise CoralError("Only a task's run has attempts to reproduce.")
        if every:
            attempts = [
                each
                for each in map(state.find_attempt, state.commits_where("result"))
                if each.status != INVALIDATED
            ]
        else:
            attempts = [*map(state.find_attempt, prefixes)] or [*filter(None, [state.best()])]
        if not attempts:
            raise CoralError("No attempt has a score, so there is no best to reproduce.")
        for attempt in attempts:
            if attempt.status in ("pending", "regrading", INVALIDATED):
                raise CoralError(
                    f"{attempt.commit_hash[:12]} is {attempt.status}, so it has no result that stands."
                )
            for column in ("result", "holdout"):
                if data := state.data_of(attempt.commit_hash, column):
                    yield _Claim(
                        events.Result.model_validate(data),
                        column == "holdout",
                        state.seq_of(attempt.commit_hash, column),
                    )

    @contextlib.contextmanager
    def _rebuilt(self, lock: events.EnvironmentLocked, is_held_out: bool) -> Iterator[RunContext]:
        settings, store, seed = load_settings(), store_of(self._run.folder), self._state.run().seed
        definition = _definition_of(lock)
        requests = requests_of(definition, Origins("The lock"), settings, None)
        grants = self._consent.decide(requests, {}, "run")
        check_grader_models(definition)
        store.check_size(EMPTY_TREE, seed, MAX_SEED_BYTES)
        with temporary_folder() as scratch:
            folder = RunFolder(scratch)
            prepare_host(folder, settings)
            creation.make_blank(folder, definition, seed, grants)
            with run_context(
                self._with_files(folder, lock, settings), Engine(settings.runtime), settings
            ) as context:
                context.store = store
                for agent in self._state.agents():
                    event = events.WorkspaceInitialized(agent_id=agent.id, commit=seed, island=agent.island)
                    context.ledger.append(event, "workspace/runtime")
                with held_out(context) if is_held_out else contextlib.nullcontext(context) as own:
                    yield own

    def _with_files(self, folder: RunFolder, lock: events.EnvironmentLocked, settings: Settings) -> RunFolder:
        source = self._run.folder
        if not self._task and (
            not lock.files or any(any(inner.iterdir()) for inner in (*source.of_grader, source.data))
        ):
            (folder := folder.with_grader(source)).data = source.data
            return folder
        blueprint = load_blueprint(self._task or _bundled_task(lock))
        places = Places.of(blueprint)
        requests = requests_of(blueprint.definition, blueprint.origins, settings, places.for_grading())
        self._consent.decide([request for request in requests if request.kind == "path"], {})
        creation.copy_grader(folder, blueprint.definition, places)
        creation.copy_data(folder, places)
        if not self._task and not lock.files.items() <= file_digests(folder).items():
            raise _needs_task(lock)
        return folder

    def _grade(
        self, context: RunContext, lock: events.EnvironmentLocked, claims: Sequence[_Claim]
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        images, results = Images(context, self._progress, lock.packages), []
        with (
            contextlib.closing(Gateway(context)) as gateway,
            contextlib.closing(images.make_grader(gateway)) as grader,
        ):
            grader.keeps_logs = False
            for claim in claims:
                attempt = self._state.as_submitted(claim.result.commit_hash)
                context.store.check_size(context.seed, attempt.commit_hash, context.settings.max_commit_size)
                self._add_packages(context, images, attempt.packages)
                self._progress.step(
                    f"Grading {attempt.commit_hash[:12]}" + " on what was held out" * claim.is_held_out
                )
                grader.runner.history = functools.partial(self._before, claim)
                try:
                    now = grader.grade(attempt, claim.result.random_seeds[:_MAX_SEEDS]).result
                except Cancelled:
                    raise CoralError(
                        "The grader's model calls have reached your cap, max_cost_usd."
                    ) from None
                grader.tidy()
                results.append(
                    {
                        "commit_hash": attempt.commit_hash,
                        "held_out": claim.is_held_out,
                        "same": self._agree(claim.result, now),
                        "recorded": claim.result.model_dump(by_alias=True),
                        "now": now.model_dump(by_alias=True),
                    }
                )
            return results, differences(lock, grader.environment)

    def _before(self, claim: _Claim) -> contextlib.closing[State]:
        return contextlib.closing(state_at(self._run.folder.ledger, claim.seq - 1))

    def _add_packages(self, context: RunContext, images: Images, key: str | None) -> None:
        if key and not (folder := context.folder.packages / key).exists():
            folder.mkdir()
            if pins := list(by_name(self._state.package_sets()[key][1]).values()):
                images.install_wheels(pins, folder, context.limits.disk)

    def _agree(self, then: events.Result, now: events.Result) -> bool:
        if then.score is None or now.score is None:
            return (then.score, then.failure) == (now.score, now.failure)
        return math.isclose(then.score, now.score, rel_tol=self._tolerance)


def _definition_of(lock: events.EnvironmentLocked) -> Definition:
    """Only the keys that a grading reads, whatever else the lock says."""
    given = stored_definition(lock.definition, "The lock").model_dump(include=LOCKED_KEYS)
    given["sandbox"] |= {name: lock.limits.get(name) for name in LIMITS}
    return stored_definition(given, "The lock")


def _bundled_task(lock: events.EnvironmentLocked) -> Path:
    """One of coral's own with that name. Its files are used only if their hashes are the locked ones."""
    for file in GRADERS.glob("*/task.yaml"):
        if load_blueprint(file).definition.task.name == lock.definition["task"]["name"]:
            return file
    raise _needs_task(lock)


def _needs_task(lock: events.EnvironmentLocked) -> CoralError:
    return CoralError(
        f"The archive has these only by their hashes: {one_line(', '.join(lock.files), 200)}. Name the "
        "task that holds them with --task PATH."
    )
