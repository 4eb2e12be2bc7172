"""Any kernel on the host. Its programs take one size of tile, so they serve every row count and composition."""

from typing import ClassVar

import jax
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array
from kernax.engine import nearby
from kernax.kernels.base import Kernel
from kernax.linalg.slopes import Slope, Tile, row_gradients
from kernax.linalg.tiles import pad_rows, split_rows

# The side of a tile, and the length of a single row or of the diagonal.
_SIZE, _LENGTH = 128, 1024

_block = nearby(jax.jit(lambda kernel, X, Z, dtype: kernel.block(X, Z, dtype), static_argnums=3))
_diagonal = nearby(jax.jit(lambda kernel, X, dtype: kernel.diagonal(X, dtype), static_argnums=2))
_row_gradients = nearby(jax.jit(row_gradients))


def _pieces(X: Array, size: int = _SIZE) -> Array:
    return split_rows(pad_rows(X, len(X) + -len(X) % size, "edge"), size)


class Compiled(Kernel):
    """A kernel that is written in JAX, with NumPy arrays in and out."""

    kernel: Kernel

    closed_form: ClassVar[bool] = True

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        rows, columns = (X[None], _pieces(Z, _LENGTH)) if len(X) == 1 else (_pieces(X), _pieces(Z))
        tiles = [[_block(self.kernel, x, z, np.dtype(dtype)) for z in columns] for x in rows]
        return np.vstack([np.hstack(row) for row in tiles])[: len(X), : len(Z)]

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return np.hstack([_diagonal(self.kernel, x, np.dtype(dtype)) for x in _pieces(X, _LENGTH)])[: len(X)]

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        def sums(matrix: Array, v: Array, mirrored: bool) -> Array:
            rows, columns = map(_pieces, (Z, X) if mirrored else (X, Z))
            weights = np.zeros((len(rows), _SIZE, len(columns), _SIZE), dtype)
            weights.reshape(len(rows) * _SIZE, -1)[: len(matrix), : len(v)] = matrix * v
            tiles = [
                [_row_gradients(self.kernel, x, z, weights[i, :, j]) for j, z in enumerate(columns)]
                for i, x in enumerate(rows)
            ]
            return np.vstack(np.sum(tiles, axis=1))[: len(matrix)]

        return Tile(self.block(X, Z, dtype), [Slope(np.ones((), dtype), sums)])
