"""On an even grid, a stationary kernel's tile has few distinct values. The host computes each of them once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, dot
from kernax.linalg.slopes import Slope, Tile

# A tile needs this many entries, and this many for each lag, to repay the bookkeeping.
_FEWEST_ENTRIES, _ENTRIES_PER_LAG = 1 << 13, 12

# Rows are on a grid if they miss it by no more than this share of a step, which is below the least noise of a solve.
_MISS = 2e-12


class Lags:
    """The lags (L, 1) that occur in a tile, and the `index` (n, m) of each entry among them."""

    def __init__(self, lags: np.ndarray, index: np.ndarray):
        self.lags, self.index, self.zero = lags, index, np.zeros((1, 1), lags.dtype)

    @staticmethod
    def of(X: Array, Z: Array) -> Lags | None:
        """None unless X and Z are one column of float64 on the same grid."""
        if X.shape[1] != 1 or X.dtype != np.float64 or len(X) * len(Z) < _FEWEST_ENTRIES:
            return None
        both = np.append(X, Z)
        if not (gaps := np.diff(np.unique(both))).size:
            return None
        steps = np.rint((both - both.min()) / gaps.min())
        step = np.ptp(both) / steps.max()
        x, z = steps[: len(X)], steps[len(X) :]
        low, count = x.min() - z.max(), np.ptp(x) + np.ptp(z) + 1
        miss = np.abs(step * steps - (both - both.min())).max()
        if not (_ENTRIES_PER_LAG * count <= len(X) * len(Z) and miss <= _MISS * step):
            return None
        return Lags(step * (low + np.arange(count))[:, None], (x - low).astype(np.intp)[:, None] - z.astype(np.intp))

    def block(self, kernel: Any, dtype: DTypeLike) -> np.ndarray:
        """The kernel's tile."""
        return kernel.block(self.lags, self.zero, dtype)[:, 0].take(self.index)

    def linearised(self, kernels: Sequence[Any], dtype: DTypeLike) -> tuple[np.ndarray, Callable, list[int]]:
        """The tile of the kernels' sum, the `Sums` of all their slopes, and how many of those each kernel has."""
        tiles = [kernel.linearised(self.lags, self.zero, dtype) for kernel in kernels]
        ones = np.ones_like(self.lags, dtype)
        slopes = [np.hstack([ones[:, :0], *(sums(w * ones, ones[0], False) for w, sums in t.slopes)]) for t in tiles]
        table, values = np.hstack(slopes), np.sum([tile.values * ones for tile in tiles], axis=0)

        def sums(matrix: Array, v: Array, mirrored: bool) -> Array:
            cells = (self.index.T if mirrored else self.index) + len(table) * np.arange(len(matrix))[:, None]
            by_lag = np.bincount(cells.ravel(), (matrix * v).ravel(), len(matrix) * len(table))
            return dot(by_lag.reshape(len(matrix), -1), table).astype(dtype)

        return values[:, 0].take(self.index), sums, [slope.shape[1] for slope in slopes]


def summed(terms: Sequence[Any], X: Array, Z: Array, dtype: DTypeLike, lags: Lags) -> Tile:
    """The tile of a sum, whose stationary terms are computed together on the lags."""
    values, shared, counts = lags.linearised([term for term in terms if term.is_stationary()], dtype)
    others = {i: term.linearised(X, Z, dtype) for i, term in enumerate(terms) if not term.is_stationary()}

    def sums(matrix: Array, v: Array, mirrored: bool) -> Array:
        together, parts = iter(np.hsplit(shared(matrix, v, mirrored), np.cumsum(counts))), list[Array]()
        for index in range(len(terms)):
            if index not in others:
                parts.append(next(together))
            for weight, own in others[index].slopes if index in others else ():
                parts.append(own(matrix * (weight.T if mirrored else weight), v, mirrored))
        return np.hstack(parts)

    return Tile(sum((tile.values for tile in others.values()), values), [Slope(np.ones((), dtype), sums)])
