"""How much, and on what scale, a fit depends on each column."""

from collections.abc import Callable

import numpy as np

from kernax.estimators.rows import Rows, moments
from kernax.kernels import Kernel

# Rows at which each column is varied: as many as this many operations allow, between the other two.
_WORK, _FEWEST_ROWS, _MOST_ROWS = 5e10, 16, 512


def relevance(predict: Callable, size: int, sample: Rows, source: np.ndarray, columns: int, seed: int) -> np.ndarray:
    """Sobol's total effect of each column: √(½ E[(f(x) − f(x with that column from another row))²]) / std(y).

    `predict` sums `size` basis functions, and `source` gives the column behind each of its inputs. Outputs are pooled.
    """
    count = int(np.clip(_WORK / (columns * size * (100 + 2 * len(source))), _FEWEST_ROWS, _MOST_ROWS))
    rng = np.random.default_rng(seed)
    X, others = (sample.X[np.resize(rng.permutation(len(sample.X)), _MOST_ROWS)] for _ in range(2))
    X, others = X[:count], rng.permutation(others)[:count]
    base, spread = predict(X), np.linalg.norm(moments(sample.y, sample.weight)[1]) or np.inf
    result = np.zeros(columns)
    for column in np.unique(source[source < columns]):
        change = predict(np.where(source == column, others, X)) - base
        result[column] = np.sqrt(np.sum(change**2) / (2 * count)) / spread
    return result


def lengthscales(kernel: Kernel, source: np.ndarray, unit: np.ndarray, columns: int) -> np.ndarray:
    """Each column's lengthscale in its own units: infinite if it is no input, and NaN if it has none."""
    sharpness = kernel.column_sharpness(len(source))[1]
    result = np.full(columns, np.inf)
    result[source] = np.nan
    lengths = unit / np.where(sharpness > 0, sharpness, np.nan) ** 0.5
    np.fmin.at(result, source, lengths)
    return result
