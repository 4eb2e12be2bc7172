"""The passes over the rows for a linear kernel, straight from the caller's array.

Its features are multiples of the columns of X and of 1, so the host's BLAS can form XᵀX with no copy,
and at half the work of a product.
"""

from collections.abc import Iterator

import numpy as np

from kernax.arrays import Array
from kernax.solvers.features.equations import Basis, Design, Misfit
from kernax.solvers.problem import Problem
from kernax.threads import one_thread

_CHUNK_ROWS = 4096


def is_linear(problem: Problem) -> bool:
    """Whether these passes apply to a problem on the host."""
    return problem.on_host and problem.kernel.feature_degree() <= 1 and problem.trend.kind != "linear"


@one_thread.lifted(True)
def linear_moments(basis: Basis, problem: Problem) -> tuple:
    """The sums of `equations.moments`, in the plain basis."""
    columns = problem.data.X.shape[1]
    # The products of [X, 1] with [X, 1, y].
    sums = np.zeros((columns + 1, columns + 1 + problem.data.y.shape[1]))
    for _, rows, targets, weights in _chunks(problem):
        root = np.sqrt(weights)
        rows = rows if np.all(root == 1) else rows * root
        rest = np.hstack([root, targets * root])
        sums[:columns, :columns] += rows.T @ rows
        sums[:columns, columns:] += (rest.T @ rows).T
        sums[columns, columns:] += root[:, 0] @ rest
    sums[columns, :columns] = sums[:columns, columns]
    scale, source = _multiples(basis.design, columns)
    scaled = scale * sums[source]
    return [[scaled[:, source] * scale.T]], scaled[:, columns + 1 :], np.zeros(())


@one_thread.lifted(True)
def linear_misfit(design: Design, theta: Array, problem: Problem) -> tuple[Misfit, Array]:
    """The sums of `equations.residuals`, and its S²r for every row."""
    columns, outputs = problem.data.X.shape[1], problem.data.y.shape[1]
    scale, source = _multiples(design, columns)
    gathered, slope, (squares, total) = *np.zeros((2, columns + 1, outputs)), np.zeros((2, outputs))
    np.add.at(gathered, source, scale * theta)
    weighted = np.empty(problem.data.y.shape)
    for span, rows, targets, weights in _chunks(problem):
        residual = targets - rows @ gathered[:-1] - gathered[-1]
        part = weighted[span] = weights * residual
        slope += np.vstack([(part.T @ rows).T, part.sum(axis=0)])
        squares += np.sum(part * residual, axis=0)
        total += np.sum(weights * targets**2, axis=0)
    return Misfit(scale * slope[source], squares, total), weighted


def _chunks(problem: Problem) -> Iterator[tuple[slice, Array, Array, Array]]:
    """Each chunk's place, its X, its y less the offset, and its weights as a column."""
    for start in range(0, len(problem.data.X), _CHUNK_ROWS):
        span = slice(start, start + _CHUNK_ROWS)
        X, y, weight = (np.asarray(array[span], float) for array in problem.data)
        yield span, X, y - np.asarray(problem.trend.offset), weight[:, None]


def _multiples(design: Design, columns: int) -> tuple[Array, Array]:
    """Each column of the design as a multiple (M, 1) of a column of [X, 1], and which that is."""
    # Where column c holds columns + 1 − c, a feature's value over its multiple names its column.
    scale, named = np.hstack(design.columns(np.stack([np.ones(columns), np.arange(columns + 1.0, 1, -1)])))
    return scale[:, None], columns + 1 - np.rint(np.nan_to_num(named / scale, nan=1)).astype(int)
