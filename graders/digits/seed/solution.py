import os

import numpy as np
from numpy.typing import NDArray

COMPONENTS = 4
NEIGHBOURS = 25


def classify(images: NDArray[np.int64]) -> NDArray[np.int64]:
    """A vote of the nearest training images, in the space of the first principal components."""
    rows = np.loadtxt(f"{os.environ['CORAL_PUBLIC']}/data/train.csv", dtype=int, delimiter=",", skiprows=1)
    labels, known = rows[:, 0], rows[:, 1:]
    axes = np.linalg.svd(known - known.mean(axis=0), full_matrices=False)[2][:COMPONENTS].T
    points = known @ axes
    nearest = [np.argsort(((points - point) ** 2).sum(axis=1))[:NEIGHBOURS] for point in images @ axes]
    return np.array([np.bincount(labels[indices]).argmax() for indices in nearest])
