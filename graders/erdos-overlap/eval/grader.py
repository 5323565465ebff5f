import math
from fractions import Fraction
from operator import mul

from coral.grader import TaskGrader
from coral.types import ScoreBundle

GRID = 2**64
MAX_MISS = Fraction(1, 10**6)


class Grader(TaskGrader):
    def evaluate(self) -> ScoreBundle:
        answer = self.submission.call("solution.py", "heights", timeout=self.args["seconds"])
        heights = answer.tolist() if hasattr(answer, "tolist") else answer
        if problem := first_problem(heights, self.args["max_steps"]):
            return self.fail(problem)
        # Without a grid, one tiny float would make every number a thousand bits long.
        levels = [round(height * GRID) for height in heights]
        integral = Fraction(2 * sum(levels), len(levels) * GRID)
        if abs(integral - 1) > MAX_MISS:
            return self.fail(f"The integral is {float(integral):.9f}, and it must be within 1e-6 of 1.")
        overlap, shift = largest_overlap(*repaired(levels))
        return self.score(
            rounded_up(overlap),
            feedback=f"The overlap is largest at a shift of {shift} of the {len(levels)} steps.",
        )


def first_problem(heights: object, max_steps: int) -> str | None:
    if not isinstance(heights, (list, tuple)):
        return "heights() must return a list or an array of numbers."
    if not 1 <= len(heights) <= max_steps:
        return f"There are {len(heights)} steps, and there must be from 1 to {max_steps}."
    for index, height in enumerate(heights):
        # To isinstance, a bool is an int.
        if type(height) not in (int, float):
            return f"Height {index} is of type {type(height).__name__}, and it must be an int or a float."
        if not 0 <= height <= 1:
            return f"Height {index} must be a finite number from 0 to 1."
    return None


def repaired(levels: list[int]) -> tuple[list[int], int]:
    """Numerators and their one denominator, for heights with an integral of exactly 1."""
    steps, total = len(levels), sum(levels)
    if 2 * total >= steps * GRID:
        return [level * steps for level in levels], 2 * total
    # Scaling h up could lift a step above 1. Scaling 1 - h down cannot.
    gaps, denominator = repaired([GRID - level for level in levels])
    return [denominator - gap for gap in gaps], denominator


def largest_overlap(numerators: list[int], denominator: int) -> tuple[Fraction, int]:
    """The overlap is linear in the shift between whole steps, so only those need trying."""
    steps = len(numerators)
    gaps = [denominator - numerator for numerator in numerators]
    total, shift = max(
        (sum(map(mul, numerators[max(-shift, 0) :], gaps[max(shift, 0) :])), shift)
        for shift in range(1 - steps, steps)
    )
    return Fraction(2 * total, steps * denominator**2), shift


def rounded_up(value: Fraction) -> float:
    nearest = float(value)
    return nearest if nearest >= value else math.nextafter(nearest, math.inf)
