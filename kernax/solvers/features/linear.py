"""The passes over the rows for the plain linear kernel, straight from the caller's array.

Its features are the columns of X, so the host's BLAS can form XᵀX with no copy, and at half the work of a product.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from kernax.device import on_cpu
from kernax.kernels import Linear
from kernax.precision import Array, to_numpy
from kernax.solvers.features.equations import Basis, Design, Misfit
from kernax.solvers.problem import Problem

_CHUNK_ROWS = 4096


def suits_host(problem: Problem) -> bool:
    """Whether these passes apply to this concrete problem."""
    return type(problem.kernel) is Linear and problem.trend.kind != "linear" and on_cpu()


def linear_moments(basis: Basis, problem: Problem) -> tuple:
    """The sums of `equations.moments`, in the plain basis."""
    columns = problem.data.X.shape[1]
    # The products of [X, 1] with [X, 1, y].
    sums = np.zeros((columns + 1, columns + 1 + problem.data.y.shape[1]))
    # An overflow shows in the solution, which is checked.
    with np.errstate(all="ignore"):
        for _, rows, targets, weights in _chunks(problem):
            root = np.sqrt(weights)
            rows = rows if np.all(root == 1) else rows * root
            rest = np.hstack([root, targets * root])
            sums[:columns, :columns] += rows.T @ rows
            sums[:columns, columns:] += (rest.T @ rows).T
            sums[columns, columns:] += root[:, 0] @ rest
    sums[columns, :columns] = sums[:columns, columns]
    return _scaled(basis, sums)


def linear_misfit(design: Design, theta: Array, problem: Problem) -> tuple[Misfit, Array]:
    """The sums of `equations.residuals`, and its S²r for every row."""
    columns, outputs = problem.data.X.shape[1], problem.data.y.shape[1]
    (scale, source), theta = to_numpy((_multiples(design, columns), theta))
    slopes, level = scale[:columns] * theta[:columns], np.sum(scale[columns:] * theta[columns:], axis=0)
    slope, (squares, total) = np.zeros((columns + 1, outputs)), np.zeros((2, outputs))
    weighted = np.empty(problem.data.y.shape)
    with np.errstate(all="ignore"):
        for span, rows, targets, weights in _chunks(problem):
            residual = targets - rows @ slopes - level
            part = weighted[span] = weights * residual
            slope += np.vstack([(part.T @ rows).T, part.sum(axis=0)])
            squares += np.sum(part * residual, axis=0)
            total += np.sum(weights * targets**2, axis=0)
        return Misfit(scale * slope[source], squares, total), weighted


def _chunks(problem: Problem) -> Iterator[tuple[slice, Array, Array, Array]]:
    """Each chunk's place, its X, its y less the offset, and its weights as a column."""
    for start in range(0, len(problem.data.X), _CHUNK_ROWS):
        span = slice(start, start + _CHUNK_ROWS)
        X, y, weight = (np.asarray(array[span], float) for array in problem.data.arrays)
        yield span, X, y - np.asarray(problem.trend.offset), weight[:, None]


@partial(jax.jit, static_argnums=1)
def _multiples(design: Design, columns: int) -> tuple[Array, Array]:
    """Each column of the design as a multiple (M, 1) of a column of [X, 1], and which that is."""
    # The offset's feature and the mean's column are both multiples of the column of ones.
    scale = jnp.hstack(design.columns(jnp.ones((1, columns)))).T
    return scale, jnp.minimum(jnp.arange(len(scale)), columns)


@jax.jit
def _scaled(basis: Basis, sums: Array) -> tuple:
    ones = len(sums) - 1
    scale, source = _multiples(basis.design, ones)
    sums = scale * sums[source]
    return [[sums[:, source] * scale.T]], sums[:, ones + 1 :], jnp.zeros(())
