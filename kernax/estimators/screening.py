"""Deciding which columns get a lengthscale of their own."""

import math

import numpy as np
from scipy.special import betainc

from kernax.estimators.rows import Rows, moments

# Every column gets its own lengthscale if there are this few, or this many rows for each, up to the last number.
_FEW_COLUMNS, _ROWS_PER_COLUMN, MANY_COLUMNS = 10, 10, 128

# The chance of selecting any column of pure noise.
_FALSE_ALARM = 0.1

_SCREENED_ROWS = 2048
_DEGREE = 3


def own_lengthscales(rows: Rows, seed: int) -> np.ndarray:
    """Whether each column (d,) gets a lengthscale of its own.

    A lengthscale for each of very many columns fits the noise. In such a table, only the columns whose effect is
    significant get their own, and the rest share one. If more stand out than the root of the rows, the
    signal is spread over the table, as in an image, and all share.
    """
    count, columns = rows.X.shape
    if columns <= np.clip(count // _ROWS_PER_COLUMN, _FEW_COLUMNS, MANY_COLUMNS):
        return np.ones(columns, bool)
    sample = rows.sample(_SCREENED_ROWS, seed)
    return np.isin(np.arange(columns), _stand_out(sample.X, sample.y, max(math.isqrt(len(sample.X)), _FEW_COLUMNS)))


def _stand_out(X: np.ndarray, y: np.ndarray, most: int) -> list[int]:
    """Forward selection of additive cubic effects, while the best passes an F test corrected for the many tried."""
    (rows, columns), outputs = X.shape, y.shape[1]
    bases = _orthonormal_powers(X)
    chosen: list[int] = []
    span = np.full((rows, 1), rows**-0.5)
    degrees = np.arange(1, _DEGREE + 1)
    while len(chosen) <= most:
        residual = y - span @ (span.T @ y)
        freedom, total = rows - span.shape[1], np.sum(residual**2)
        if freedom <= 2 * _DEGREE or total <= 1e-12 * np.sum(y**2):
            return chosen
        projections = (bases.reshape(-1, rows) @ residual).reshape(columns, _DEGREE, outputs)
        explained = np.minimum(np.cumsum(np.sum(projections**2, axis=2), axis=1) / total, 1)
        # Correlated outputs count as fewer: this is Box's correction.
        independent = total**2 / np.sum((residual.T @ residual) ** 2)
        chance = betainc(independent * (freedom - degrees) / 2, independent * degrees / 2, 1 - explained)
        column, degree = np.unravel_index(np.lexsort((-explained.ravel(), chance.ravel()))[0], chance.shape)
        if chance[column, degree] > _FALSE_ALARM / chance.size:
            return chosen
        chosen += [int(column)] * (column not in chosen)
        added = bases[column, : degree + 1].T
        directions, sizes, _ = np.linalg.svd(added - span @ (span.T @ added), full_matrices=False)
        span = np.hstack([span, directions[:, sizes > 1e-6]])
    return []


def _orthonormal_powers(X: np.ndarray) -> np.ndarray:
    """(d, degree, n): each column's centred powers, orthonormalised, and zero where it has too few distinct values."""
    centre, spread = moments(X)
    # Clipping keeps one far row from passing for an effect.
    z = np.clip((X - centre) / np.where(spread > 0, spread, 1), -3, 3).T
    bases = [np.full_like(z, len(X) ** -0.5)]
    for _ in range(_DEGREE):
        power = z * bases[-1]
        for basis in bases:
            power = power - basis * np.sum(basis * power, axis=1, keepdims=True)
        size = np.linalg.norm(power, axis=1, keepdims=True)
        bases.append(power / np.where(size > 1e-6, size, np.inf))
    return np.stack(bases[1:], axis=1)
