"""Lays out the chart of best scores. Places are percentages, so its text keeps its size at any width."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from coral.runs.shapes import Point, ScoreHistory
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
    right = max(history["sample"][-1][axis], total, 1 if axis != "cost_usd" else 0.01)
    middle, reach = (min(scores) + max(scores)) / 2, (max(scores) - min(scores)) / 2
    reach = (
        max(reach, abs(middle) * 1e-9, 1e-300) if reach else max(abs(middle) / 10, 1e-300) if middle else 1
    )

    def height(score: float) -> float:
        return round(50 - 45 * max(min((score - middle) / reach, 9), -9), 2)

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
    step = max(_round_step(right / 4), 0.01 if axis == "cost_usd" else 1)
    if axis == "seconds":
        step = next((each for each in _TIME_STEPS if each >= right / 4), step)
    rise = _round_step(reach / 3)
    levels = [
        n * rise for n in range(math.ceil((middle - reach) / rise), math.floor((middle + reach) / rise) + 1)
    ]
    dots = (place(point) for point in history["sample"] if point["score"] is not None)
    return Chart(
        [(round(100 * n * step / right, 2), _LABELS[axis](n * step)) for n in range(int(right / step) + 1)],
        [(height(level), f"{level:.10g}") for level in levels],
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
