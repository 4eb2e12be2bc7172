"""Training rows, with the repeats merged."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from kernax.checks import as_weights

# Rows are copies if they agree to these shares of each column's spread.
_SAME_X, _SAME_Y = 1e-3, 1e-5

# Rows fill a grid if its columns have at most so many values, and there are at most so many cells for each row.
_FEW_VALUES, _CELLS_PER_ROW = 20, 8

# Copies never disagree, so this share of the repeated rows that do shows that they are not copies.
_DISAGREEING = 0.05


class Rows(NamedTuple):
    """X (n, d), y (n, t), positive weights (n,), and where each row first stood in the user's table (n,).

    `groups` (n,) are whole numbers, the same for rows that must be held out together.
    """

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    position: np.ndarray
    groups: np.ndarray | None = None

    def subset(self, index: np.ndarray) -> Rows:
        """Some of the rows."""
        return Rows(*(None if array is None else array[index] for array in self))  # type: ignore[arg-type]

    def sample(self, most: int, seed: int) -> Rows:
        """At most `most` rows, drawn at random."""
        if len(self.X) <= most:
            return self
        return self.subset(np.sort(np.random.default_rng(seed).choice(len(self.X), most, replace=False)))

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The weighted mean of one value, or one row of values, per row."""
        return np.average(values, axis=0, weights=self.weight)


def merge_repeats(
    X: np.ndarray, y: np.ndarray, sample_weight: Any, groups: np.ndarray | None = None, same_y: bool = True
) -> Rows:
    """Drop rows of weight zero, and make one of rows with the same x (and `same_y`), summing weights and averaging y.

    A repeat is predicted perfectly by its twin, which drives the noise to zero under any objective. The result is
    sorted, so that the order of the table changes nothing.
    """
    weight = np.asarray(as_weights(sample_weight, len(X)), np.float64)
    position = np.flatnonzero(weight)
    X, y = _without_rounding(X, y, position)
    # A blank equals another blank.
    keys = np.nan_to_num(
        np.column_stack([X, *[y] * same_y, *([] if groups is None else [groups])])[position], nan=np.inf
    )
    order = np.lexsort(keys.T[::-1])
    keys, position = keys[order], position[order]
    starts = np.flatnonzero(np.append(True, np.any(keys[1:] != keys[:-1], axis=1)))
    members = csr_array((weight[position], position, np.append(starts, len(position))), (len(starts), len(X)))
    first, total = position[starts], members.sum(axis=1)
    return Rows(
        X[first],
        y[first] if same_y else members @ y / total[:, None],
        total,
        first,
        None if groups is None else groups[first],
    )


def repeats_are_observations(inputs: np.ndarray, mixed: int, repeated: int) -> bool:
    """Whether rows with the same x met by chance, and are not copies that would make noise look predictable.

    Of the distinct `inputs`, so many are `repeated`, and so many are `mixed`: their rows differ in y.
    """
    if mixed > _DISAGREEING * repeated:
        return True
    cells = 1
    for column in inputs.T:
        cells *= (values := len(np.unique(column)))
        if values > _FEW_VALUES or cells > _CELLS_PER_ROW * len(inputs):
            return False
    return True


def merge_copies(X: np.ndarray, y: np.ndarray, weight: np.ndarray, groups: np.ndarray | None) -> Rows:
    """`merge_repeats`, unless y has so few values that equal rows are separate observations."""
    rows, used = merge_repeats(X, y, weight, groups), np.flatnonzero(weight)
    if len(rows.X) == len(used) or len(np.unique(rows.y, axis=0)) > max(_FEW_VALUES, len(rows.X) / 4):
        return rows
    cells, outcomes = (merge_repeats(a, np.zeros((len(a), 1)), None) for a in (X[used], rows.X))
    if not repeats_are_observations(cells.X, int(np.sum(outcomes.weight > 1)), int(np.sum(cells.weight > 1))):
        return rows
    order = used[np.lexsort(np.nan_to_num(np.column_stack([X, y, weight])[used], nan=np.inf).T[::-1])]
    return Rows(X[order], y[order], weight[order], order, None if groups is None else groups[order])


def _without_rounding(X: np.ndarray, y: np.ndarray, used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """X and y, where rows that differ only as a copy does after rounding have been made the same."""
    mean, spread = moments(y[used])
    keys = np.round((y[used] - mean) / np.where(spread > 0, spread, 1) / _SAME_Y)
    if len(np.unique(keys[:, 0])) == len(keys):
        return X, y
    values = np.nan_to_num(X[used])
    spread = moments(values)[1]
    # Far below the gaps that as many random rows would have. Whole numbers were not rounded.
    share = min(_SAME_X, len(used) ** (-1 / max(int(np.count_nonzero(spread)), 1)) / 20)
    allowed = share * spread * np.any(values != np.round(values), axis=0)
    order = np.lexsort([*values.T[np.argsort(-allowed, kind="stable")][::-1], *keys.T])
    same = (keys[order][1:] == keys[order][:-1]).all(axis=1) & (np.abs(np.diff(values[order], axis=0)) <= allowed).all(
        axis=1
    )
    same &= (np.isnan(X[used[order[1:]]]) == np.isnan(X[used[order[:-1]]])).all(axis=1)
    first = np.arange(len(X))
    first[used[order]] = used[order][np.maximum.accumulate(np.arange(len(used)) * np.append(True, ~same))]
    return X[first], y[first]


def moments(values: np.ndarray, weight: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation, safe from overflow. A column that varies by rounding alone has 0."""
    low, extent = values.min(axis=0), np.ptp(values, axis=0)
    varies = extent > 4 * np.finfo(float).eps * np.abs(low)
    fraction = (values - low) / np.where(varies, extent, np.inf)
    mean = np.average(fraction, axis=0, weights=weight)
    return low + extent * mean, extent * np.sqrt(np.average((fraction - mean) ** 2, axis=0, weights=weight))
