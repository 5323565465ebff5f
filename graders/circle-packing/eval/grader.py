import math
from fractions import Fraction
from itertools import combinations

from coral.grader import TaskGrader
from coral.types import Score, ScoreBundle

Circle = tuple[float, float, float]


class Grader(TaskGrader):
    def evaluate(self) -> ScoreBundle:
        answer = self.submission.call("solution.py", "pack")
        try:
            circles = [(float(x), float(y), float(radius)) for x, y, radius in answer]
        except (TypeError, ValueError, OverflowError):
            return self.fail("pack() must return one (x, y, radius) for each circle.")
        if problem := first_problem(circles, self.args["circles"]):
            return self.fail(problem)
        radii = [radius for _, _, radius in circles]
        total = math.fsum(radii)
        (self.eval_logs_dir / "packing.svg").write_text(picture(circles, total))
        metrics = {"sum_of_radii": total, "covered_area": math.fsum(math.pi * radius**2 for radius in radii)}
        return ScoreBundle(
            {name: Score(value, name) for name, value in metrics.items()},
            aggregated=total,
            feedback=f"The packing is valid. Its radii run from {min(radii):.4f} to {max(radii):.4f}.",
        )


def first_problem(circles: list[Circle], wanted: int) -> str | None:
    if len(circles) != wanted:
        return f"There are {len(circles)} circles, and there must be {wanted}."
    if not all(math.isfinite(number) for circle in circles for number in circle):
        return "Every number must be finite."
    # Every float is a fraction, so nothing is rounded and no overlap is too small to see.
    exact = [tuple(map(Fraction, circle)) for circle in circles]
    for index, (x, y, radius) in enumerate(exact):
        if not 0 < radius <= min(x, y, 1 - x, 1 - y):
            return f"Circle {index} must have a positive radius and lie inside the square."
    for (i, (x1, y1, r1)), (j, (x2, y2, r2)) in combinations(enumerate(exact), 2):
        if (x1 - x2) ** 2 + (y1 - y2) ** 2 < (r1 + r2) ** 2:
            return f"Circles {i} and {j} overlap."
    return None


def picture(circles: list[Circle], total: float) -> str:
    largest = max(radius for _, _, radius in circles)
    shapes = "".join(
        f'<circle cx="{600 * x:.2f}" cy="{600 * (1 - y):.2f}" r="{600 * radius:.2f}" '
        f'fill="#ff7f50" fill-opacity="{0.9 * radius / largest:.2f}" stroke="#8a3b1c"/>\n'
        for x, y, radius in circles
    )
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="-20 -20 640 680" width="640" height="680">\n'
        '<rect x="-20" y="-20" width="640" height="680" fill="white"/>\n'
        f'<rect width="600" height="600" fill="none" stroke="#333333"/>\n{shapes}'
        '<text x="300" y="638" text-anchor="middle" font-family="sans-serif" font-size="20">'
        f"{len(circles)} circles, sum of radii {total:.6f}</text>\n</svg>\n"
    )
