"""MAGIC's blend of partial returns (Thomas and Brunskill, 2016)."""

import numpy as np

from workbench.formats.stored import Array

# The 95th percentile of Student's t, for 1 to 24 degrees of freedom.
STUDENT = (
    *(6.3138, 2.9200, 2.3534, 2.1318, 2.0150, 1.9432, 1.8946, 1.8595, 1.8331, 1.8125, 1.7959),
    *(1.7823, 1.7709, 1.7613, 1.7531, 1.7459, 1.7396, 1.7341, 1.7291, 1.7247, 1.7207, 1.7171),
    *(1.7139, 1.7109),
)


def horizons_for(length: int) -> Array:
    """The last steps that importance weights correct. At -1 the model stands alone."""
    if length < 24:
        return np.arange(-1, length)
    return np.unique([-1, *(np.arange(1, 24) * (length // 24)), length - 1])


def student_interval(values: Array) -> tuple[float, float]:
    half = STUDENT[len(values) - 2] * values.std(ddof=1) / len(values) ** 0.5
    return values.mean() - half, values.mean() + half


def blend(shares: Array, low: float, high: float) -> float:
    """`shares` is [episodes, horizons]. A return's bias is its distance from the interval."""
    returns = shares.sum(0)
    bias = np.maximum(0, np.maximum(low - returns, returns - high))
    errors = len(shares) * np.cov(shares.T) + np.outer(bias, bias)
    return float(least_on_simplex(errors) @ returns) if np.isfinite(errors).all() else np.nan


def least_on_simplex(matrix: Array) -> Array:
    """The x ≥ 0 that sums to 1 and minimises xᵀMx.

    It is the y ≥ 0 that minimises yᵀMy / 2 − Σy, rescaled: Lawson and Hanson's method finds that.
    """
    size = len(matrix)
    matrix = matrix / (matrix.diagonal().max() or 1) + 1e-11 * np.eye(size)
    point, free = np.zeros(size), np.zeros(size, bool)
    for _ in range(3 * size):
        gains = np.where(free, 0, 1 - matrix @ point)
        if gains.max() < 1e-7:
            break
        free[gains.argmax()] = True
        while True:
            goal = np.zeros(size)
            goal[free] = np.linalg.solve(matrix[free][:, free], np.ones(free.sum()))
            if not len(blocked := np.flatnonzero(goal < 0)):
                break
            reach = point[blocked] / (point[blocked] - goal[blocked])
            point += reach.min() * (goal - point)
            free[blocked[reach.argmin()]] = False
        point = goal
    return np.asarray(point / point.sum())
