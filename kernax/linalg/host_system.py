"""The system B on the host, where the kernel's own slopes take the place of JAX's derivatives."""

from typing import Any

import numpy as np

from kernax.arrays import Array, dot
from kernax.engine import on_host
from kernax.linalg.slopes import Blocks, Slope, Tile
from kernax.linalg.system import System
from kernax.linalg.tiles import TileFunction, dense, lower_pairs, row_tile
from kernax.parameters import replace

# Up to this many rows, slopes are kept from the first pass over the kernel instead of computed in a second.
_MOST_KEPT_ROWS = 1024

# glibc hands freed memory back to the system, to be faulted in again for the next tile, until it has once freed a
# block this large. The block is never touched.
np.empty(1 << 24, np.uint8)


class HostSystem(System):
    """A `System` of any number of rows, whose loops over tiles run in Python.

    Attributes:
        kept: B, if it was stored.
        slopes: Those of each tile so far, if they are being kept.
        diagonals: Beside the slopes, B's once it is known.
    """

    kept: np.ndarray | None = None
    slopes: dict[tuple, list[Slope]] | None = None
    diagonals: list[Array] | None = None

    def _linearised(self, i: Array, j: Array) -> Tile:
        return self.kernel.linearised(row_tile(self.X, i, self.size), row_tile(self.X, j, self.size), self.dtype)

    def kernel_tile(self, i: Array, j: Array) -> Array:
        if self.slopes is None:
            block = self.kernel.block(row_tile(self.X, i, self.size), row_tile(self.X, j, self.size), self.dtype)
        else:
            block, self.slopes[i, j] = self._linearised(i, j)
        # Most data has no weights, which saves two passes.
        if (self.root_weight == 1).all():
            return block
        return row_tile(self.root_weight, i, self.size)[:, None] * block * row_tile(self.root_weight, j, self.size)

    def matrix(self) -> Array:
        if self.kept is not None:
            return self.kept.copy()
        matrix = dense(self.kernel_tile, len(self.X), self.size, self.dtype)
        matrix.reshape(-1)[:: len(matrix) + 1] += self.noise
        if self.diagonals is not None:
            self.diagonals.append(matrix.diagonal().copy())
        return matrix

    def diagonal(self) -> Array:
        return self.diagonals[0] if self.diagonals else super().diagonal()

    def stored(self) -> HostSystem:
        return replace(self, kept=self.matrix())

    def for_derivatives(self) -> HostSystem:
        return replace(self, slopes={}, diagonals=[]) if len(self.X) <= _MOST_KEPT_ROWS else self

    def matvec(self, V: Array) -> Array:
        return dot(self.matrix() if self.kept is None else self.kept, V)

    def derivatives(self, cotangent: TileFunction, v: Array) -> tuple[Array, Array]:
        size, gradient, diagonal = self.size, 0.0, np.empty(len(self.X))
        root, weighted = (np.split(a, range(size, len(a), size)) for a in (self.root_weight, self.root_weight * v))
        products: list[Any] = [0.0] * len(root)
        for i, j in lower_pairs(len(root)):
            slopes, block = self.slopes.pop((i, j)) if self.slopes else self._linearised(i, j).slopes, cotangent(i, j)
            # A kernel may have no parameters.
            pulled, down, across = (list[Array]([np.empty((rows, 0))]) for rows in (len(block), *block.shape))
            for weight, sums in slopes:
                weight = weight if np.ndim(weight) else np.full_like(block, weight)
                pulled.append(sums(weight * block, root[j], False))
                down.append(sums(weight, weighted[j], False))
                if i != j:
                    across.append(sums(weight.T, weighted[i], True))
            gradient += (1 if i == j else 2) * (root[i] @ np.hstack(pulled))
            products[i] += np.hstack(down)
            if i == j:
                row_tile(diagonal, i, size)[:] = block.diagonal()
            else:
                products[j] += np.hstack(across)
        sensitivities = np.column_stack([self.root_weight[:, None] * np.vstack(products), self.active * v])
        return np.append(gradient, diagonal @ self.active), sensitivities.astype(self.dtype)


def system_of(kernel: Blocks, lam: Array, X: Array, root_weight: Array) -> System:
    """The system for the present engine."""
    return (HostSystem if on_host() else System)(kernel.runnable(), lam, X, root_weight)
