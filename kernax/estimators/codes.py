"""Mismatches between categories, which columns hold as codes."""

import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, dot, transforming
from kernax.kernels.distance import column_sum, difference_sums, differs
from kernax.linalg.slopes import Sums

# From this many columns, one product of their indicators is quicker on the host than a pass for each.
_MANY_COLUMNS = 3


def _indicators(X: Array, Z: Array) -> tuple[Array, Array, np.ndarray]:
    """For each code that Z holds: whether X lacks it, whether Z has it, and its column."""
    ordered = np.sort(Z.T, axis=1)
    column, place = np.nonzero(np.diff(ordered, axis=1, prepend=-np.inf))
    codes = ordered[column, place]
    return (X[:, column] != codes).astype(float), (Z[:, column] == codes).astype(float), column


def mismatches(X: Array, Z: Array, weights: Array, dtype: DTypeLike) -> Array:
    """Σ_c weights[c] · [x_c ≠ z_c] for every pair of rows."""
    if transforming() or min(X.shape) < _MANY_COLUMNS:
        return column_sum(0, X, Z, weights, dtype)
    lacks, has, column = _indicators(X, Z)
    return dot(lacks * weights[column], has.T).astype(dtype, copy=False)


def mismatch_sums(X: Array, Z: Array) -> Sums:
    """The sums for φ_c = [x_c ≠ z_c]."""
    if X.shape[1] < _MANY_COLUMNS:
        return difference_sums(differs, X, Z)
    *sides, column = _indicators(X, Z)
    starts = np.searchsorted(column, range(X.shape[1]))

    def sums(matrix: Array, v: Array, mirrored: bool) -> Array:
        return np.add.reduceat(sides[mirrored] * dot(matrix, sides[not mirrored] * v[:, None]), starts, axis=1)

    return sums
