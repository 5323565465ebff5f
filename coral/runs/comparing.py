"""Compares groups of runs: their best scores, and what it took them to reach a threshold."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coral import intervals
from coral.errors import CoralError
from coral.json_text import leaves
from coral.ledger.chain import canonical
from coral.ledger.state import State
from coral.runs import report
from coral.runs.benches import BenchRecord, has_finished
from coral.runs.finding import is_bench
from coral.runs.folder import LEDGER
from coral.runs.run import Run
from coral.runs.shapes import Comparison, Estimate
from coral.text import one_line

AXES = ("attempts", "seconds", "cost_usd")
_CURVE_POINTS = 60
_PLACES = ("workspace.run_dir", "workspace.results_dir")


@dataclass
class _Outcome:
    """What one run came to."""

    path: Path
    run_id: str
    is_finished: bool
    sign: int
    seed: float | None
    held_out: float | None
    climb: list[tuple[float, dict[str, float]]]
    """Each new best, and how far the run had come."""
    total: dict[str, float]
    agent_faults: Counter[str]
    infrastructure_faults: Counter[str]
    marks: list[str]
    inputs: str

    @property
    def best(self) -> float | None:
        return self.climb[-1][0] if self.climb else self.seed


@dataclass
class _Group:
    task: str
    configuration: str
    threshold: float | None
    planned: int = 0
    failed_starts: int = 0
    outcomes: list[_Outcome] = field(default_factory=list)


def compare(
    paths: Sequence[Path | str], threshold: float | None = None, *, curves: bool = False
) -> list[Comparison]:
    """Of benchmarks' folders, runs and archives. Runs with the same definition are taken for repeats."""
    given = list(dict.fromkeys(Path(path).resolve() if Path(path).exists() else Path(path) for path in paths))
    benches = [path for path in given if is_bench(path)]
    groups = [group for path in benches for group in _of_bench(path, len(benches) > 1)]
    groups += _of_runs([path for path in given if path not in benches])
    found = []
    for group in groups:
        peers = [
            each
            for other in groups
            if other.task == group.task
            for each in other.outcomes
            if each.is_finished
        ]
        found.append(_summary(group, group.threshold if threshold is None else threshold, peers, curves))
    return found


def _of_bench(folder: Path, is_one_of_many: bool) -> Iterator[_Group]:
    record = BenchRecord.read(folder)
    for key, cell in record.cells.items():
        name = f"{folder.name}: " * is_one_of_many + cell.configuration
        group = _Group(cell.task, name, cell.threshold, cell.repeats, cell.failed_starts)
        for path in record.runs(folder, key):
            if (path / LEDGER).is_file():
                with Run(path) as run:
                    group.outcomes.append(_outcome(run, path, has_finished(run.state)))
        yield group


def _of_runs(paths: Sequence[Path]) -> Iterator[_Group]:
    """Each group is named by the keys in which it differs from the task's other runs."""
    groups: dict[str, tuple[dict[str, str], _Group]] = {}
    for path in paths:
        with Run.find(path) as run:
            row = run.state.run()
            if row.revision or run.state.harness():
                raise CoralError(f"{path} is not a task's run, so it has no scores to compare.")
            keys = {name: canonical(value) for name, value in leaves(row.definition) if name not in _PLACES}
            new = _Group(row.definition["task"]["name"], "", row.definition["run"]["stop"]["score_threshold"])
            group = groups.setdefault(canonical(keys), (keys, new))[1]
            was_stopped = row.stop_reason == "operator" and not row.regrade
            shown = path if path.is_file() else run.folder.path
            group.outcomes.append(_outcome(run, shown, was_stopped or has_finished(run.state)))
            group.planned += 1
    for keys, group in groups.values():
        others = [each for each, other in groups.values() if other.task == group.task]
        differing = [
            f"{name}={one_line(text, 30)}"
            for name, text in keys.items()
            if any(o.get(name) != text for o in others)
        ]
        group.configuration = " ".join(differing) or "default"
        yield group


def _outcome(run: Run, path: Path, is_finished: bool) -> _Outcome:
    state = run.state
    with state.lock:
        row, best, seed = state.run(), state.best(), state.attempt(state.run().seed)
        query = (
            "SELECT score, number, seconds, cost_usd FROM bests JOIN progress USING (number) WHERE "
            "subject = 'run'"
        )
        climb = [
            (score, dict(zip(AXES, effort, strict=True)))
            for score, *effort in state.rows(query + " ORDER BY rank")
        ]
        held_out = best and state.data_of(best.commit_hash, "holdout")
        lock = state.environment((state.data_of(row.seed, "result") or {}).get("environment", "")) or {}
        return _Outcome(
            path,
            row.id,
            is_finished,
            row.sign,
            seed.score if seed else None,
            held_out["score"] if held_out else None,
            climb,
            dict(zip(AXES, (state.total("real"), row.seconds, state.spending("run").cost_usd), strict=True)),
            *_faults(state),
            report.caveats(best) if best else [],
            canonical(
                [row.seed, lock.get("files"), lock.get("definition", {}).get("grader", {}).get("args")]
            ),
        )


def _faults(state: State) -> tuple[Counter[str], Counter[str]]:
    """The agents', and those that say nothing of them."""

    def of(event_type: str, *keys: str) -> list[Any]:
        columns = ", ".join(f"json_extract(envelope, '$.data.{key}')" for key in keys)
        return state.rows(f"SELECT {columns} FROM events WHERE type = ?", event_type)

    own, other = Counter[str](), Counter[str]()
    unscored = "SELECT json_extract(shown, '$.failure'), json_extract(shown, '$.status') FROM attempts"
    for failure, status in state.rows(f"{unscored} WHERE merit IS NULL AND graded AND NOT stale"):
        (other if failure in ("grader_error", "invalid_result", "seal_broken") else own)[
            failure or status
        ] += 1
    for outcome, upstream in of("agent.turn.recorded", "outcome", "upstreamStatus"):
        if outcome == "failed":
            (other if upstream else own)["model_server" if upstream else "failed_turn"] += 1
    for (reason,) in of("agent.sandbox.stopped", "reason"):
        (other if reason == "exited" else own)[f"sandbox_{reason}"] += 1
    other.update(
        f"host_{reason}" for (reason,) in of("run.stopped", "reason") if reason in ("error", "killed")
    )
    return own, other


def _summary(group: _Group, threshold: float | None, peers: Sequence[_Outcome], curves: bool) -> Comparison:
    """Only finished runs give figures, but every run's faults count."""
    done = [each for each in group.outcomes if each.is_finished]
    efforts = [] if threshold is None else [_effort(each, threshold) for each in done]
    reached = sum(has_reached for _, has_reached in efforts)

    def to_threshold(axis: str) -> Estimate | None:
        if not reached:
            return None
        ends = intervals.of_effort([(spent[axis], has_reached) for spent, has_reached in efforts])
        return {
            "value": sum(spent[axis] for spent, _ in efforts) / reached,
            "interval": ends,
            "runs": len(done),
        }

    def spent_on(axis: str) -> Estimate | None:
        if (found := _mean([each.total[axis] for each in done])) and (ends := found["interval"]):
            ends[0] = max(ends[0] or 0.0, 0.0)
        return found

    is_free = any(has_reached and not any(spent.values()) for spent, has_reached in efforts)
    other = sum(
        (each.infrastructure_faults for each in group.outcomes), Counter(failed_start=group.failed_starts)
    )
    return {
        "task": group.task,
        "configuration": group.configuration,
        "runs": len(done),
        "unfinished": group.planned - len(done),
        "best": _mean([each.best for each in done]),
        "held_out": _mean([each.held_out for each in done]),
        "threshold": threshold,
        "reached": reached,
        "reached_interval": intervals.of_share(reached, len(done)) if efforts else None,
        "to_threshold": {axis: to_threshold(axis) for axis in AXES},
        "spent": {axis: spent_on(axis) for axis in AXES},
        "agent_faults": dict(sum((each.agent_faults for each in group.outcomes), Counter())),
        "infrastructure_faults": dict(+other),
        "caveats": sorted({mark for each in done for mark in each.marks})
        + ["the task's seed or grader differs between runs"] * (len({each.inputs for each in peers}) > 1)
        + ["the seed already meets the threshold"] * is_free
        + ["some runs are copies of one another"] * (len({each.run_id for each in done}) < len(done)),
        "scores": {str(each.path): each.best for each in done},
        "curves": {axis: _curve(done, axis) for axis in AXES} if curves and done else {},
    }


def _effort(outcome: _Outcome, threshold: float) -> tuple[dict[str, float], bool]:
    """Until it reached the threshold, or else in all."""
    start = [] if outcome.seed is None else [(outcome.seed, dict.fromkeys(AXES, 0.0))]
    reached = (
        spent for score, spent in (*start, *outcome.climb) if outcome.sign * score >= outcome.sign * threshold
    )
    return next(((spent, True) for spent in reached), (outcome.total, False))


def _mean(values: Sequence[float | None]) -> Estimate | None:
    if not (known := [value for value in values if value is not None]):
        return None
    ends = intervals.of_mean(known)
    return {"value": intervals.mean(known), "interval": [*ends] if ends else None, "runs": len(known)}


def _curve(outcomes: Sequence[_Outcome], axis: str) -> list[tuple[float, Estimate]]:
    """The mean best score so far, from where every run has one. A run that has ended keeps its last."""
    end, points = max(each.total[axis] for each in outcomes), []
    places = [[spent[axis] for _, spent in each.climb] for each in outcomes]
    scores = [[each.seed, *(score for score, _ in each.climb)] for each in outcomes]
    steps = (end * step / _CURVE_POINTS for step in range(_CURVE_POINTS + 1))
    for x in dict.fromkeys(round(step) if axis == "attempts" else step for step in steps):
        so_far = [own[bisect.bisect_right(at, x)] for at, own in zip(places, scores, strict=True)]
        if None not in so_far and (estimate := _mean(so_far)):
            points.append((x, estimate))
    return points
