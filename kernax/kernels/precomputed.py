"""A given matrix as a kernel."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from kernax.checks import as_numbers
from kernax.kernels.base import Kernel
from kernax.precision import Array, concrete

# Relative asymmetry that rounding in float32 can explain.
_ROUNDING = 1e-5


def _as_symmetric(matrix: Any) -> Array:
    matrix = as_numbers(matrix, "matrix").astype(float, copy=False)
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        raise ValueError(f"Precomputed: matrix must be square, got shape {matrix.shape}.")
    values = concrete(matrix)
    if values is not None and (values - values.T).max() > _ROUNDING * max(values.max(), -values.min()):
        raise ValueError("Precomputed: matrix must be symmetric.")
    return matrix


class Precomputed(Kernel):
    """k(i, j) = matrix[i, j], for a symmetric (n, n) matrix. The inputs are row numbers, and `tune` leaves it alone.

    An indefinite matrix is solved by `Eigen`, to which `Auto` turns by itself.

    Example:
        >>> Precomputed([[2.0, 1.0], [1.0, 3.0]])([1], [0, 1])
        array([[1., 3.]])
    """

    matrix: Array = eqx.field(converter=_as_symmetric, metadata={"domain": "data"})

    def block(self, X: Array, Z: Array, dtype: Any) -> Array:
        if X.shape[1] != 1:
            raise ValueError(f"Precomputed: the inputs must be one column of row numbers, got {X.shape[1]} columns.")
        rows, columns = X.astype(int), Z.astype(int).T
        entries = jnp.asarray(self.matrix).at[rows, columns].get(mode="fill", wrap_negative_indices=False)
        # Anything but a row number gives NaN, which the entry points report.
        return jnp.where((rows == X) & (columns == Z.T), entries, jnp.nan).astype(dtype)
