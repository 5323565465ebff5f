"""One turn of an agent that is numerical search, not a language model.

It adopts the team's best packing, searches for a few seconds from random starts and from changes to that
packing, submits what beats its own best, and leaves a note.
"""

import json
import os
import runpy
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

Circles = NDArray[np.float64]

COUNT = 26
TURN_SECONDS = 4
AGENT = os.environ["CORAL_AGENT_ID"]
FIRST, SECOND = np.triu_indices(COUNT, 1)
random = np.random.default_rng()


def coral(*arguments: str) -> Any:
    return json.loads(
        subprocess.run(["coral", *arguments, "--json"], stdout=subprocess.PIPE).stdout or "null"
    )


def distances(circles: Circles) -> Circles:
    return np.hypot(*(circles[FIRST, :2] - circles[SECOND, :2]).T)


def optimise(start: Circles) -> Circles:
    """SLSQP on all centres and radii. Pairs that start far apart are left out, which makes it much faster."""
    near = distances(start) < 0.42
    first, second, pairs = FIRST[near], SECOND[near], np.arange(near.sum())
    walls = np.kron(np.eye(COUNT), [[1, 0, -1], [0, 1, -1], [-1, 0, -1], [0, -1, -1]])
    wall_offsets = np.tile([0, 0, 1, 1], COUNT)
    gradient = np.tile([0.0, 0.0, -1.0], COUNT)

    def gaps(flat: Circles) -> Circles:
        circles = flat.reshape(-1, 3)
        between = distances(circles)[near] - circles[first, 2] - circles[second, 2]
        return np.concatenate([between, walls @ flat + wall_offsets])

    def gap_slopes(flat: Circles) -> Circles:
        circles = flat.reshape(-1, 3)
        direction = (circles[first, :2] - circles[second, :2]) / (distances(circles)[near, None] + 1e-12)
        slopes = np.zeros((len(pairs), COUNT, 3))
        slopes[pairs, first, :2], slopes[pairs, second, :2] = direction, -direction
        slopes[pairs, first, 2] = slopes[pairs, second, 2] = -1
        return np.vstack([slopes.reshape(len(pairs), -1), walls])

    result = minimize(
        lambda flat: gradient @ flat,
        start.ravel(),
        jac=lambda _: gradient,
        method="SLSQP",
        constraints={"type": "ineq", "fun": gaps, "jac": gap_slopes},
        options={"maxiter": 150, "ftol": 1e-11},
    )
    return make_valid(result.x.reshape(-1, 3))


def make_valid(circles: Circles) -> Circles:
    """Shrinks the radii until nothing overlaps, with a margin far above rounding error."""
    circles = np.clip(np.nan_to_num(circles), 1e-6, 1 - 1e-6)
    circles[:, 2] = np.minimum(circles[:, 2], np.minimum(circles[:, :2], 1 - circles[:, :2]).min(axis=1))
    tightest = (distances(circles) / (circles[FIRST, 2] + circles[SECOND, 2])).min()
    circles[:, 2] *= min(1.0, tightest) * (1 - 1e-12)
    return circles


def restart() -> Circles:
    """Random centres, each the most remote of a few draws so that they start spread out."""
    centres = random.uniform(0.08, 0.92, (1, 2))
    while len(centres) < COUNT:
        draws = random.uniform(0.08, 0.92, (12, 2))
        remoteness = np.linalg.norm(draws[:, None] - centres, axis=2).min(axis=1)
        centres = np.vstack([centres, draws[remoteness.argmax()]])
    return np.column_stack([centres, np.full(COUNT, 0.05)])


def perturb(circles: Circles) -> Circles:
    changed = circles.copy()
    if random.random() < 0.5:
        changed[:, :2] += random.normal(0, random.uniform(0.03, 0.08), (COUNT, 2))
    else:
        moved = random.choice(np.argsort(changed[:, 2])[:10], random.integers(1, 3), replace=False)
        changed[moved, :2] = random.uniform(0.05, 0.95, (len(moved), 2))
    changed[:, :2] = np.clip(changed[:, :2], 0.03, 0.97)
    changed[:, 2] *= 0.6
    return changed


def total(circles: Circles) -> float:
    return float(circles[:, 2].sum())


def search(adopted: Circles) -> tuple[Circles, str, int]:
    """The best new packing, how it was found, and the number of tries."""
    found: list[tuple[Circles, str]] = []
    ends = time.monotonic() + TURN_SECONDS
    while not found or time.monotonic() < ends:
        own = max(found, key=lambda entry: total(entry[0]))[0] if found else adopted
        starts = {"a random restart": restart(), "perturbing the team's best": perturb(adopted)}
        starts["perturbing its own find"] = perturb(own)
        how = random.choice(list(starts))
        circles = optimise(starts[how])
        # Falling back into the adopted packing is no find, and would draw the whole search to it.
        if not found or abs(total(circles) - total(adopted)) > 1e-7:
            found.append((circles, how))
    return *max(found, key=lambda entry: total(entry[0])), len(found)


def main() -> None:
    leader = next((attempt for attempt in coral("log", "-n", "1") if attempt["score"]), None)
    if leader:
        subprocess.run(["coral", "checkout", leader["commit_hash"]], check=True)
    circles, how, tries = search(np.array(runpy.run_path("solution.py")["pack"]()))

    source = f"{leader['agent_id']}'s {leader['commit_hash'][:12]}" if leader else "the seed"
    note = f"- From {source}, the best of {tries} tries was {total(circles):.6f}, by {how}."
    own_best = max(
        (attempt["score"] or 0 for attempt in coral("log", "-n", "1", "--agent", AGENT)), default=0
    )
    if total(circles) > own_best + 1e-7:
        rows = "".join(f"        {tuple(circle)},\n" for circle in circles.tolist())
        Path("solution.py").write_text(f"def pack():\n    return [\n{rows}    ]\n")
        if result := coral("eval", "-m", f"Found by {how}"):
            note += f" Submitted as {result['commit_hash'][:12]}."
    shared = Path(os.environ["CORAL_PUBLIC"], "notes")
    with ((shared if os.access(shared, os.W_OK) else Path.home()) / f"{AGENT}.md").open("a") as notes:
        print(note, file=notes)


if __name__ == "__main__":
    main()
