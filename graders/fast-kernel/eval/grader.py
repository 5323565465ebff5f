import subprocess
import time

import numpy as np
from numpy.typing import NDArray

from coral.grader import TaskGrader
from coral.types import ScoreBundle

PRIME = 65521
PROBES = 4
ENTRY = np.dtype("<u2")
MAX_MESSAGE = 4000

Matrix = NDArray[np.int64]


class Rejected(Exception):
    """Its message is the feedback."""


class Grader(TaskGrader):
    def evaluate(self) -> ScoreBundle:
        try:
            self.build()
            times = [self.checked_time() for _ in range(self.args["rounds"])]
        except Rejected as problem:
            return self.fail(str(problem))
        # Other work on the machine only ever adds time, so the shortest run is the truest.
        listed = ", ".join(f"{seconds:.4f}" for seconds in times)
        return self.score(min(times), feedback=f"Every product is right. The runs took {listed} s.")

    def build(self) -> None:
        built = self.execute(["gcc", *self.args["flags"].split(), "kernel.c", "-o", "kernel", "-lm"])
        if built.returncode != 0:
            message = built.stderr.decode(errors="replace")[:MAX_MESSAGE]
            raise Rejected(f"kernel.c does not compile:\n{message}")

    def checked_time(self) -> float:
        size, count = self.args["size"], self.args["count"]
        random = np.random.default_rng()
        a, diagonals = random.integers(PRIME, size=(size, size)), random.integers(PRIME, size=(count, size))
        question = np.vstack([a, diagonals]).astype(ENTRY).tobytes()

        # Pipes, not files: the inputs arrive after the clock starts, and the answer is fixed when it stops.
        started = time.perf_counter()
        ran = self.execute(["./kernel", str(size), str(count)], question)
        seconds = time.perf_counter() - started

        if ran.returncode < 0:
            raise Rejected(f"./kernel was killed by signal {-ran.returncode}.")
        if ran.returncode > 0:
            raise Rejected(f"./kernel exited with {ran.returncode}.")
        if len(ran.stdout) != (wanted := a.size * ENTRY.itemsize):
            raise Rejected(f"./kernel wrote {len(ran.stdout)} bytes, and it must write {wanted}.")
        product = np.frombuffer(ran.stdout, ENTRY).reshape(size, size).astype(np.int64)
        if product.max() >= PRIME:
            raise Rejected(f"Every entry of the product must be below {PRIME}.")
        if wrong := wrong_rows(a, diagonals, product):
            raise Rejected(f"The product is wrong in {wrong} of its {size} rows.")
        return seconds

    def execute(self, command: list[str], stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        """In the submission's sandbox, like all that a grader starts with `subprocess`."""
        limit = self.args["seconds"]
        try:
            return subprocess.run(
                command, cwd=self.codebase_path, input=stdin, capture_output=True, timeout=limit
            )
        except subprocess.TimeoutExpired:
            raise Rejected(f"{command[0]} did not finish within {limit} s.") from None
        except OSError:
            raise Rejected(f"{command[0]} could not be started.") from None


def wrong_rows(a: Matrix, diagonals: Matrix, product: Matrix) -> int:
    """Freivalds' check: far cheaper than the product, and a wrong row passes once in PRIME ** PROBES."""
    # A generator of its own, since the inputs give away the state of the one that made them.
    probes = np.random.default_rng().integers(PRIME, size=(len(a), PROBES))
    expected = probes
    for diagonal in diagonals[::-1]:
        expected = (a @ expected + diagonal[:, None] * expected) % PRIME
    return int((product @ probes % PRIME != expected).any(axis=1).sum())
