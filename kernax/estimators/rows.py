"""Training rows, with the repeats merged."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from kernax.checks import as_weights


class Rows(NamedTuple):
    """X (n, d), y (n, t), positive weights (n,), and where each row first stood in the user's table (n,)."""

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    position: np.ndarray

    def subset(self, index: np.ndarray) -> "Rows":
        """Some of the rows."""
        return Rows(*(array[index] for array in self))

    def sample(self, most: int, seed: int) -> "Rows":
        """At most `most` rows, drawn at random."""
        if len(self.X) <= most:
            return self
        return self.subset(np.sort(np.random.default_rng(seed).choice(len(self.X), most, replace=False)))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The weighted mean of one value, or one row of values, per row."""
        return np.average(values, axis=0, weights=self.weight)


def merge_repeats(X: np.ndarray, y: np.ndarray, sample_weight: Any, same_y: bool = True) -> Rows:
    """Drop rows of weight zero, and make one of rows with the same x (and `same_y`), summing weights and averaging y.

    A repeat is predicted perfectly by its twin, which drives the noise to zero under any objective. The result is
    sorted, so that the order of the table changes nothing.
    """
    weight = np.asarray(as_weights(sample_weight, len(X)), np.float64)
    position = np.flatnonzero(weight)
    keys = (np.hstack([X, y]) if same_y else X)[position]
    order = np.lexsort(keys.T[::-1])
    keys, position = keys[order], position[order]
    starts = np.flatnonzero(np.append(True, np.any(keys[1:] != keys[:-1], axis=1)))
    members = csr_array((weight[position], position, np.append(starts, len(position))), (len(starts), len(X)))
    first, total = position[starts], members.sum(axis=1)
    return Rows(X[first], y[first] if same_y else members @ y / total[:, None], total, first)


def moments(values: np.ndarray, weight: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation, safe from overflow. A column that varies by rounding alone has 0."""
    low, extent = values.min(axis=0), np.ptp(values, axis=0)
    varies = extent > 4 * np.finfo(float).eps * np.abs(low)
    fraction = (values - low) / np.where(varies, extent, np.inf)
    mean = np.average(fraction, axis=0, weights=weight)
    return low + extent * mean, extent * np.sqrt(np.average((fraction - mean) ** 2, axis=0, weights=weight))
