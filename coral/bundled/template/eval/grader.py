"""Agents never see this folder. Put answer keys here too."""

import math

from coral.grader import TaskGrader
from coral.types import ScoreBundle


def hidden_function(x: float) -> float:
    return math.sin(3 * x)


class Grader(TaskGrader):
    def evaluate(self) -> ScoreBundle:
        errors = []
        for x in (step / 20 for step in range(21)):
            # The submission computes, in a sandbox of its own. The grader judges.
            guess = self.submission.call("solution.py", "predict", x)
            if not isinstance(guess, (int, float)) or not abs(guess) < 1e100:
                return self.fail("predict() must return a finite number.")
            errors.append(guess - hidden_function(x))
        error = math.sqrt(sum(each**2 for each in errors) / len(errors))
        return self.score(error, feedback=f"The largest error is {max(map(abs, errors)):.3f}.")
