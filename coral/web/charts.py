"""Lays out the chart of best scores. Places are percentages, so its text keeps its size at any width."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from coral.runs.shapes import Comparison, Point, ScoreHistory
from coral.spending import dollars
from coral.text import format_duration

Axis = Literal["seconds", "number", "cost_usd"]
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_LABELS: dict[str, Callable[[float], str]] = {
    "seconds": format_duration,
    "number": "{:,.0f}".format,
    "cost_usd": dollars,
}


@dataclass(frozen=True)
class Chart:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[dict[str, Any]]
    dots: list[tuple[float, float]]
    seed_y: float | None


class _Frame:
    """Spans some scores, and an axis from zero."""

    def __init__(self, scores: Sequence[float], right: float, axis: Axis) -> None:
        self.right = max(right, 1 if axis != "cost_usd" else 0.01)
        self._axis = axis
        self._middle = middle = (min(scores) + max(scores)) / 2
        reach = (max(scores) - min(scores)) / 2
        self._reach = (
            max(reach, abs(middle) * 1e-9, 1e-300)
            if reach
            else max(abs(middle) / 10, 1e-300)
            if middle
            else 1
        )

    def height(self, score: float) -> float:
        return round(50 - 45 * max(min((score - self._middle) / self._reach, 9), -9), 2)

    def ticks(self) -> tuple[list[tuple[float, str]], list[tuple[float, str]]]:
        right, axis, middle, reach = self.right, self._axis, self._middle, self._reach
        step = max(_round_step(right / 4), 0.01 if axis == "cost_usd" else 1)
        if axis == "seconds":
            step = next((each for each in _TIME_STEPS if each >= right / 4), step)
        rise = _round_step(reach / 3)
        levels = [
            n * rise
            for n in range(math.ceil((middle - reach) / rise), math.floor((middle + reach) / rise) + 1)
        ]
        return (
            [
                (round(100 * n * step / right, 2), _LABELS[axis](n * step))
                for n in range(int(right / step) + 1)
            ],
            [(self.height(level), f"{level:.10g}") for level in levels],
        )


def curves(rows: Sequence[Comparison], axis: Axis, close_up: bool) -> Chart | None:
    """Each configuration's mean best score, in the band of its interval. A close-up spans its later half."""
    series = {
        row["configuration"]: row["curves"].get("attempts" if axis == "number" else axis, []) for row in rows
    }
    scores = [
        _bounded(at["value"]) for points in series.values() for _, at in points[len(points) // 2 * close_up :]
    ]
    if not scores:
        return None
    ends = [
        _bounded(end) for points in series.values() for _, at in points[-1:] for end in at["interval"] or ()
    ]
    frame = _Frame([*scores, *ends], max(x for points in series.values() for x, _ in points), axis)

    def trace(points: Iterable[tuple[float, float | None]]) -> str:
        return "L".join(f"{100 * x / frame.right:.2f} {frame.height(_bounded(y))}" for x, y in points)

    lines = []
    for name, points in series.items():
        low, high = ([(x, at["interval"][end]) for x, at in points if at["interval"]] for end in (0, 1))
        mean = trace((x, at["value"]) for x, at in points)
        lines.append(
            {"name": name, "path": mean and f"M{mean}", "band": low and f"M{trace([*low, *high[::-1]])}Z"}
        )
    return Chart(*frame.ticks(), lines, [], None)


def chart(
    history: ScoreHistory, axis: Axis, close_up: bool = False, seed: float | None = None, total: float = 0
) -> Chart | None:
    """Its height spans the seed and the bests, which no wild result can flatten, or their later half."""
    scores = [
        _bounded(point["score"])
        for points in history["bests"].values()
        for point in points[len(points) // 2 * close_up :]
    ]
    if not scores:
        return None
    if seed is not None and not close_up:
        scores.append(_bounded(seed))
    frame = _Frame(scores, max(history["sample"][-1][axis], total), axis)
    height, right = frame.height, frame.right

    def place(point: Point) -> tuple[float, float]:
        return round(100 * point[axis] / right, 2), height(_bounded(point["score"]))

    lines = [
        {
            "name": name,
            "path": "M{} {}".format(*place(points[0]))
            + "".join("H{}V{}".format(*place(p)) for p in points[1:])
            + "H100",
            "points": [(*place(point), point) for point in points if 0 <= place(point)[1] <= 100],
        }
        for name, points in history["bests"].items()
    ]
    dots = (place(point) for point in history["sample"] if point["score"] is not None)
    return Chart(
        *frame.ticks(),
        lines,
        [(x, y) for x, y in dots if 0 <= y <= 100],
        height(_bounded(seed)) if seed is not None and 0 <= height(_bounded(seed)) <= 100 else None,
    )


def _bounded(score: float | None) -> float:
    """So that sums of scores stay finite."""
    return max(min(score or 0.0, 1e300), -1e300)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * 0.999)
