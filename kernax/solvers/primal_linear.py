"""The normal equations of the plain linear kernel, straight from the caller's array.

Its features are the columns of X, so the host's BLAS can form XᵀX with no copy, and at half the work of a product.
"""

import jax
import jax.numpy as jnp
import numpy as np

from kernax.device import on_cpu
from kernax.kernels import Linear
from kernax.precision import Array
from kernax.solvers.features import Basis
from kernax.solvers.problem import Problem

_CHUNK_ROWS = 4096


def suits_host(problem: Problem) -> bool:
    """Whether `linear_moments` applies to this concrete problem."""
    return type(problem.kernel) is Linear and problem.trend.kind != "linear" and on_cpu()


def linear_moments(basis: Basis, problem: Problem) -> tuple:
    """The sums of `features.moments`, in the plain basis."""
    (X, y, weight), offset = problem.data.arrays, problem.trend.offset
    columns = X.shape[1]
    # The products of [X, 1] with [X, 1, y].
    sums = np.zeros((columns + 1, columns + 1 + y.shape[1]))
    # An overflow shows in the solution, which is checked.
    with np.errstate(all="ignore"):
        for start in range(0, len(X), _CHUNK_ROWS):
            rows, targets, weights = (np.asarray(a[start : start + _CHUNK_ROWS], float) for a in (X, y, weight))
            root = np.sqrt(weights)[:, None]
            rows = rows if np.all(root == 1) else rows * root
            rest = np.hstack([root, (targets - offset) * root])
            sums[:columns, :columns] += rows.T @ rows
            sums[:columns, columns:] += (rest.T @ rows).T
            sums[columns, columns:] += root[:, 0] @ rest
    sums[columns, :columns] = sums[:columns, columns]
    return _scaled(basis, sums)


@jax.jit
def _scaled(basis: Basis, sums: Array) -> tuple:
    # The offset's feature and the mean's column are both multiples of the column of ones.
    ones = len(sums) - 1
    scale = jnp.hstack(basis.design.columns(jnp.ones((1, ones)))).T
    source = np.minimum(np.arange(len(scale)), ones)
    sums = scale * sums[source]
    return [[sums[:, source] * scale.T]], sums[:, ones + 1 :], jnp.zeros(())
