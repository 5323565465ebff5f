"""95% confidence intervals."""

from __future__ import annotations

import functools
import math
import random
import statistics
from collections.abc import Sequence

Interval = list[float]
_Z = 1.959963984540054
_RESAMPLES = 2000


def mean(values: Sequence[float]) -> float:
    return float(statistics.mean(values))  # Exact, so the mean of equal scores is that score.


def of_mean(values: Sequence[float]) -> Interval | None:
    """Student's. One value has none, and nor have values too large to subtract."""
    if len(values) < 2 or max(map(abs, values)) > 1e300:
        return None
    reach = _t(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return [mean(values) - reach, mean(values) + reach]


def of_share(hits: int, total: int) -> Interval:
    """Wilson's."""
    middle, scale = hits + _Z**2 / 2, total + _Z**2
    reach = _Z * math.sqrt(hits * (total - hits) / total + _Z**2 / 4)
    return [(middle - reach) / scale if hits else 0.0, (middle + reach) / scale if hits < total else 1.0]


def of_effort(efforts: Sequence[tuple[float, bool]]) -> list[float | None] | None:
    """Of all the effort that was spent, for each success. By the bootstrap; None stands for no bound."""
    if len(efforts) < 2:
        return None
    chance, ratios = random.Random(0), []
    for _ in range(_RESAMPLES):
        spent, successes = map(sum, zip(*chance.choices(efforts, k=len(efforts)), strict=True))
        ratios.append(spent / successes if successes else math.inf)
    ends = sorted(ratios)[_RESAMPLES // 40], sorted(ratios)[-_RESAMPLES // 40]
    return [end if math.isfinite(end) else None for end in ends]


@functools.cache
def _t(freedom: int) -> float:
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _central_share(angle, freedom) < 0.95 else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _central_share(angle: float, freedom: int) -> float:
    """P(|T| < sqrt(freedom) tan(angle)), by the finite series that holds for whole degrees of freedom."""
    is_odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if is_odd else 1.0, 0.0
    for power in range(is_odd, freedom - 1, 2):
        total, term = total + term, term * cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if is_odd else math.sin(angle) * total
