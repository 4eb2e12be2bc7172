"""The system B on the host, where the kernel's own slopes take the place of JAX's derivatives."""

from collections.abc import Iterable

import numpy as np

from kernax.arrays import Array, dot
from kernax.engine import on_host
from kernax.linalg.slopes import Blocks
from kernax.linalg.system import System
from kernax.linalg.tiles import TileFunction, dense, lower_pairs, row_tile
from kernax.parameters import replace


class HostSystem(System):
    """A `System` of any number of rows, whose loops over tiles run in Python.

    Attributes:
        kept: B, if it was stored.
    """

    kept: np.ndarray | None = None

    def kernel_tile(self, i: Array, j: Array) -> Array:
        X_i, X_j = (row_tile(self.X, k, self.size) for k in (i, j))
        # Most data has no weights, which saves two passes.
        return self.kernel.block(X_i, X_j, self.dtype) if (self.root_weight == 1).all() else super().kernel_tile(i, j)

    def matrix(self) -> Array:
        if self.kept is not None:
            return self.kept.copy()
        matrix = dense(self.kernel_tile, len(self.X), self.size, self.dtype)
        matrix.flat[:: len(matrix) + 1] += self.noise
        return matrix

    def stored(self) -> "HostSystem":
        return replace(self, kept=self.matrix())

    def matvec(self, V: Array) -> Array:
        return dot(self.matrix() if self.kept is None else self.kept, V)

    def derivatives(self, cotangent: TileFunction, v: Array) -> tuple[Array, Array]:
        size, starts = self.size, range(0, len(self.X), self.size)
        X, root, weighted = (
            [a[s : s + size] for s in starts] for a in (self.X, self.root_weight, self.root_weight * v)
        )
        gradient, products, by_lam = 0.0, [0.0] * len(X), np.empty(0)
        for i, j in lower_pairs(len(X)):
            slopes, block = self.kernel.linearised(X[i], X[j], self.dtype).slopes, cotangent(i, j)

            def joined(parts: Iterable[Array], rows: int = i) -> Array:
                return np.hstack([X[rows][:, :0], *parts])

            pulled = root[i] @ joined(slope.sums(slope.weight * block, root[j], False) for slope in slopes)
            gradient += pulled if i == j else 2 * pulled
            products[i] += joined(slope.sums(slope.weight, weighted[j], False) for slope in slopes)
            if i == j:
                by_lam = np.append(by_lam, np.diagonal(block))
            else:
                products[j] += joined((slope.sums(slope.weight.T, weighted[i], True) for slope in slopes), j)
        products = np.column_stack([self.root_weight[:, None] * np.vstack(products), self.active * v])
        return np.append(gradient, by_lam @ self.active), products.astype(self.dtype)


def system_of(kernel: Blocks, lam: Array, X: Array, root_weight: Array) -> System:
    """The system for the present engine."""
    return (HostSystem if on_host() else System)(kernel.runnable(), lam, X, root_weight)
