"""A factor with room for more rows.

For B = [[B₀, C], [Cᵀ, D]], it keeps B₀'s factor, W = B₀⁻¹C, and the Cholesky factor of D − CᵀW. A new row then costs
one solve with B₀, whose factor is shared and never copied.
"""

import numpy as np

from kernax.arrays import Array, Index, dot, xp
from kernax.linalg.lapack import divide, least_pivot, upper_root
from kernax.linalg.tiles import overwritten, pad_rows
from kernax.solvers.dual.factor import Factor


class Bordered(Factor):
    """Rows of the border that are not in use are those of the identity.

    Attributes:
        base: B₀'s factor, or None if every row is in the border.
        solved: Wᵀ, (k, n₀).
        corner: The upper factor, (k, k).
    """

    base: Factor | None
    solved: Array
    corner: Array
    ok: Array

    @staticmethod
    def around(base: Factor, rows: int, capacity: int, dtype: np.dtype) -> Bordered:
        """An empty border about the factor of so many rows."""
        spare = capacity - rows
        return Bordered(base, xp.zeros((spare, rows), dtype), xp.eye(spare, dtype=dtype), xp.asarray(base.sound()))

    @staticmethod
    def of(matrix: Array, capacity: int) -> Bordered:
        """With B in the border, so that no shape depends on its rows."""
        empty = Bordered(
            None, xp.zeros((capacity, 0), matrix.dtype), xp.eye(capacity, dtype=matrix.dtype), np.array(True)
        )
        return empty.extended(xp.zeros((capacity, len(matrix)), matrix.dtype), matrix, 0)

    @property
    def is_whole(self) -> bool:  # type: ignore[override]
        return self.base is None or self.base.is_whole

    @property
    def rows(self) -> int:
        return sum(self.solved.shape)

    @property
    def factored_rows(self) -> int:
        return max(self.solved.shape)

    def sound(self) -> Array:
        return self.ok

    def _split(self, R: Array) -> tuple[Array, Array]:
        """R's rows for the base, and its other rows less what those predict, whitened."""
        head, tail = xp.split(R, [self.solved.shape[1]])
        return head, divide(self.corner, tail - dot(self.solved, head), True)

    def _on_base(self, head: Array) -> Array:
        return head if self.base is None else self.base.solve(pad_rows(head, self.base.rows))[: len(head)]

    def solve(self, R: Array) -> Array:
        head = R[: self.solved.shape[1]]
        return self.solve_border(R) + pad_rows(self._on_base(head), len(R))

    def solve_border(self, R: Array) -> Array:
        """`solve`, if R is zero in the base's rows."""
        tail = divide(self.corner, self._split(R)[1], False)
        return xp.vstack([-dot(tail.T, self.solved).T, tail])

    def quadratic(self, R: Array) -> Array:
        head, whitened = self._split(R)
        from_base = 0 if self.base is None else self.base.quadratic(pad_rows(head, self.base.rows))
        return from_base + xp.sum(whitened**2, axis=0)

    def extended(self, columns: Array, block: Array, row: Index) -> Bordered:
        """With new rows from `row` on, which have these `columns` (N, m) against the old ones and this own `block`."""
        (head, whitened), at, diagonal = self._split(columns), row - self.solved.shape[1], block.diagonal()
        solved = self._on_base(head)
        root = upper_root(block - dot(head.T, solved) - dot(whitened.T, whitened))
        # A pivot's rounding grows with the weights by which the old rows predict the new one.
        growth = sum(xp.sum(part**2, axis=0) for part in (solved, divide(self.corner, whitened, False)))
        rounding = least_pivot(row + len(block), block.dtype) + 16 * xp.finfo(block.dtype).eps * growth
        ok = xp.all(root.diagonal() ** 2 > rounding * diagonal) & (self.base is None or self.base.invertible())
        corner = overwritten(self.corner, overwritten(whitened, xp.triu(root), at, 0), 0, at)
        fits = row + len(block) <= self.rows
        return Bordered(self.base, overwritten(self.solved, solved.T, at, 0), corner, xp.asarray(self.ok & ok & fits))
