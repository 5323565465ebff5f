"""Finds out whether a score is just a number that the submission reported.

A first grading notes the numbers that came from the submission, each by its label: the text before it,
or its place in a returned value. If one could be the score, a second grading forges it. The score is
self-reported if it follows the forgery.
"""

from __future__ import annotations

import math
import re
import sys
from typing import Any

_NUMBER = re.compile(rb"(?<![\w.])-?(?:\d{1,30}(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?(?![\w])")
_METRIC = re.compile(
    r"score|error|loss|accura|reward|fitness|cost|time|seconds|speed|cycles|mse|passed", re.I
)
_MAX_LABELS = 10_000
_FEW = 12
_MAX_TEXT = 1000
ON_STDERR = "2>"


class Witness:
    def __init__(self, maximize: bool, forge: list[str]) -> None:
        self._maximize = maximize
        self._forge = forge
        self._seen: dict[str, dict[float, float]] = {}
        """By label, each number and what the grader was given in its place."""

    def text(self, data: bytes, source: str = "") -> bytes:
        def replace(match: re.Match[bytes]) -> bytes:
            before = data[max(0, match.start() - 24) : match.start()].rpartition(b"\n")[2]
            label = source + re.split(rb"[\d,]", before)[-1].decode(errors="replace").strip()
            number = int(match[0]) if match[0].lstrip(b"-").isdigit() else float(match[0])
            passed = self._pass(label, number)
            return match[0] if passed == number else repr(passed).encode()

        return _NUMBER.sub(replace, data)

    def value(self, value: Any, label: str = "return") -> Any:
        if isinstance(value, dict):
            return {key: self.value(item, f"{label}.{key}") for key, item in value.items()}
        if isinstance(value, (list, tuple)) and len(value) <= _FEW:
            return type(value)(self.value(item, f"{label}[{index}]") for index, item in enumerate(value))
        if isinstance(value, bytes) and len(value) <= _MAX_TEXT:
            return self.text(value)
        if isinstance(value, str) and len(value) <= _MAX_TEXT:
            return self.text(value.encode(errors="surrogatepass")).decode(errors="surrogatepass")
        if hasattr(value, "dtype") and value.dtype.kind in "iuf" and value.size <= _FEW:
            shown = self.value(honest := value.ravel().tolist(), label)
            return value if shown == honest else sys.modules["numpy"].reshape(shown, value.shape)
        if isinstance(value, (int, float)) and not isinstance(value, bool) and abs(value) < 1e300:
            return self._pass(label, value)
        return value

    def suspects(self, score: float) -> list[str]:
        """Labels of numbers equal to the score, or else of a few that it might be a multiple of."""
        equal = [label for label, seen in self._seen.items() if any(_reads_as(score, n) for n in seen)]
        alone = [label for label, seen in self._seen.items() if len(seen) == 1]
        named = [label for label in alone if _METRIC.search(label)]
        # Warnings are full of numbers, so one on standard error is no suspect merely for being there.
        others = [label for label in self._seen if not label.startswith(ON_STDERR)]
        return (
            equal[-_FEW:]
            or named[-_FEW:]
            or [label for label in others if len(others) <= _FEW and label in alone]
        )

    def followed(self, honest_score: float, score: float) -> bool:
        for label in self._forge:
            seen = self._seen.get(label, {})
            for number, forged in seen.items():
                if _reads_as(score, forged) and not _reads_as(score, number):
                    return True
                if len(seen) == 1 and number and honest_score:
                    change = score / honest_score
                    if math.isclose(change, forged / number) or math.isclose(change, number / forged):
                        return True
        return False

    def moved(self, honest_score: float, score: float) -> bool:
        """Whether forging only what is labelled as a metric changed the score. A zero may be a rejection."""
        return all(map(_METRIC.search, self._forge)) and score not in (0, honest_score)

    def _pass(self, label: str, number: float) -> float:
        passed = self._forged(number, self._forge.index(label)) if label in self._forge else number
        if label in self._seen or len(self._seen) < _MAX_LABELS:
            seen = self._seen.setdefault(label, {})
            if len(seen) > _FEW:
                del seen[next(iter(seen))]  # A score usually comes last.
            seen[number] = passed
        return passed

    def _forged(self, number: float, index: int) -> float:
        """Far better than the truth, so that a grader which checks the number will reject it."""
        factor = 3.17 + index / 7
        if isinstance(number, float) and self._maximize and 0 <= number < 1:
            return 1 - (1 - number) / factor  # A share must still look like one.
        if number == 0:
            forged = factor if self._maximize else -factor
        else:
            forged = number * factor if (number > 0) == self._maximize else number / factor
        return (round(forged) or -1) if isinstance(number, int) else forged


def _reads_as(score: float, number: float) -> bool:
    return math.isclose(score, number) or any(score == round(number, digits) != 0 for digits in range(2, 9))
