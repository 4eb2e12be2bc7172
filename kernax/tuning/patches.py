"""Subsets of neighbouring rows, which keep the fine structure that a random subset thins out."""

import numpy as np

from kernax.arrays import Array
from kernax.kernels.base import Kernel
from kernax.objectives.base import random_rows
from kernax.solvers.rows import Data

# A patch tells something new if a random subset of its size has gaps this many times as wide.
_WIDER_GAPS = 1.4

_PATCHES = 4

_TELLING_SHARE = 0.01

# Standard errors of agreement between neighbours that call for a closer look.
_SIGNIFICANT = 1.0

# Rows whose distances are taken at a time.
_CHUNK_ROWS = 1 << 16


def telling_columns(kernel: Kernel, X: Array, share: float = _TELLING_SHARE) -> np.ndarray:
    """The columns along which the kernel varies by over a `share` of the most; all, if it has no lengthscales."""
    sample = np.asarray(X[:: -(-len(X) // _CHUNK_ROWS)], float)
    variation = kernel.column_sharpness(X.shape[1])[1] * np.var(sample - sample[0], axis=0)
    return np.flatnonzero(variation > share * variation.max()) if variation.any() else np.arange(X.shape[1])


def is_local(count: int, rows: int, columns: np.ndarray, ratio: float = _WIDER_GAPS) -> bool:
    """Whether `count` neighbours among so many rows lie much closer together, in these columns, than random ones."""
    return len(columns) > 0 and (rows / count) ** (1 / len(columns)) >= ratio


def nearest_first(X: Array, row: int, columns: np.ndarray, count: int | None = None) -> np.ndarray:
    """The first `count` row numbers of X by distance from one row in these columns, each in units of its spread."""
    centre = np.asarray(X[row, columns], float)
    spread = np.std(X[:: -(-len(X) // _CHUNK_ROWS), columns] - centre, axis=0)
    chunks = (X[start : start + _CHUNK_ROWS, columns] - centre for start in range(0, len(X), _CHUNK_ROWS))
    weights = np.where(spread > 0, spread, 1) ** -2
    distances = np.concatenate([np.einsum("ij,ij,j->i", chunk, chunk, weights) for chunk in chunks])
    if count is None or count >= len(X):
        return np.argsort(distances)
    near = np.argpartition(distances, count)[:count]
    return near[np.argsort(distances[near])]


def neighbours_agree(X: Array, residual: np.ndarray) -> bool:
    """Whether residuals (n, t) are like those of their nearest rows, as they are not if a model has missed nothing."""
    spread = np.std(X := np.asarray(X, float) - X[0], axis=0)
    distances = np.square(X[:, None] - X) @ np.where(spread > 0, spread, 1) ** -2 + np.diag(np.full(len(X), np.inf))
    products = np.sum(residual * residual[distances.argmin(axis=1)], axis=1)
    return bool(products.sum() > _SIGNIFICANT * np.linalg.norm(products))


def rows_at_every_scale(kernel: Kernel, data: Data, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` rows of positive weight: at random, or mostly in patches where random ones would lie far apart."""
    index = random_rows(data, count, rng)
    columns = telling_columns(kernel, data.X, 0)
    if not is_local(count, len(data.X), columns, _WIDER_GAPS**2):
        return np.sort(index)
    size, unused = 3 * count // 4 // _PATCHES, int(np.sum(data.weight == 0))
    patches = (
        order[data.weight[order] > 0][:size]
        for order in (nearest_first(data.X, row, columns, size + unused) for row in index[:_PATCHES])
    )
    chosen = np.unique(np.concatenate([*patches]))
    return np.union1d(chosen, index[~np.isin(index, chosen)][: count - len(chosen)])
