import numpy as np

from coral.grader import TaskGrader
from coral.types import Score, ScoreBundle


class Grader(TaskGrader):
    def evaluate(self) -> ScoreBundle:
        rows = np.loadtxt(self.read_eval_path("test.csv"), dtype=int, delimiter=",", skiprows=1)
        labels, images = rows[:, 0], rows[:, 1:]
        # Only the images cross to the submission. The labels stay here.
        answer = self.submission.call("solution.py", "classify", images)
        guesses = answer.tolist() if isinstance(answer, np.ndarray) else answer
        if (
            not isinstance(guesses, list)
            or len(guesses) != len(labels)
            or any(g not in range(10) for g in guesses)
        ):
            return self.fail(f"classify() must return {len(labels)} labels, each from 0 to 9.")
        right = np.array(guesses) == labels
        recalls = [right[labels == digit].mean() for digit in range(10)]
        metrics = {"accuracy": right.mean(), "lowest_recall": min(recalls)}
        return ScoreBundle(
            {name: Score(value, name) for name, value in metrics.items()},
            aggregated=metrics["accuracy"],
            feedback=f"{right.sum()} of {len(labels)} are right. The hardest digit is {np.argmin(recalls)}.",
        )
