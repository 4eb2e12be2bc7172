"""Rows that are copies of one another. A copy predicts its twin perfectly, which drives the tuned noise to zero."""

import numpy as np

from kernax.arrays import Array
from kernax.solvers.rows import Data

# Past this many rows, the subset that is tuned on seldom holds a row with its copy.
_MOST_ROWS = 1 << 20

_FEWEST_VALUES, _MOST_DIFFERING = 10, 0.1


def merge_copies(data: Data) -> Data:
    """The data with the weights of each row's copies moved on to it, which changes no fit.

    Nothing is merged if y has few values, or often differs at a repeated input: equal rows are then chance ties.
    """
    if len(data.X) > _MOST_ROWS or not _FEWEST_VALUES <= len(np.unique(data.y[:, 0])) < len(data.y):
        return data
    used = np.flatnonzero(data.weight)
    inputs = _labels(data.X[used])
    whole = _labels(np.column_stack([inputs, data.y[used]]))
    first = np.unique(whole, return_index=True)[1]
    repeated, differing = np.bincount(inputs) > 1, np.bincount(inputs[first]) > 1
    if differing.sum() >= _MOST_DIFFERING * repeated.sum():
        return data
    weight = np.zeros(len(data.X))
    weight[used[first]] = np.bincount(whole, data.weight[used])
    return data._replace(weight=weight)


def _labels(rows: Array) -> np.ndarray:
    """A number from 0 up for each row, the same for equal rows."""
    # Adding 0 turns −0 into 0, so that equal rows have equal bytes.
    rows = np.ascontiguousarray(rows + 0.0)
    return np.unique(rows.view(f"V{rows[0].nbytes}").ravel(), return_inverse=True)[1]
