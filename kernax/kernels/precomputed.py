"""A given matrix as a kernel."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, concrete, xp
from kernax.checks import as_numbers
from kernax.kernels.base import Kernel
from kernax.linalg.slopes import Tile
from kernax.parameters import Declared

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

    Examples:
        >>> Precomputed([[2.0, 1.0], [1.0, 3.0]])([1], [0, 1])
        array([[1., 3.]])
    """

    matrix: Declared = eqx.field(converter=_as_symmetric, metadata={"domain": "data"})

    closed_form: ClassVar[bool] = True
    smooth: ClassVar[bool] = False

    def _entries(self, rows: Array, columns: Array, dtype: DTypeLike) -> Array:
        i, j = (xp.clip(xp.nan_to_num(index), 0, len(self.matrix) - 1).astype(int) for index in (rows, columns))
        # Anything but a row number gives NaN, which the entry points report.
        return xp.where((i == rows) & (j == columns), xp.asarray(self.matrix)[i, j], np.nan).astype(dtype)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return self._entries(_row_numbers(X)[:, None], _row_numbers(Z), dtype)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return self._entries(_row_numbers(X), _row_numbers(X), dtype)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        return Tile(self.block(X, Z, dtype), [])


def _row_numbers(X: Array) -> Array:
    if X.shape[1] != 1:
        raise ValueError(f"Precomputed: the inputs must be one column of row numbers, got {X.shape[1]} columns.")
    return X[:, 0]
