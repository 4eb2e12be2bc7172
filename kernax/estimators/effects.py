"""The additive kernel on a table: one effect for each column, and no interactions."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, dot, xp
from kernax.estimators.codes import mismatch_sums, mismatches
from kernax.kernels import Kernel
from kernax.kernels.pieces import Pieces
from kernax.linalg.slopes import Slope, Tile
from kernax.parameters import Declared, positive, show


class Effects(Kernel):
    """Σ_c variance[c's group] · e_c(x, z), divided by the size of the group.

    For a category, e is whether the two match. For a number, it is `linear` · x z plus a random walk with one step in
    each of the column's `pieces`.

    Attributes:
        groups, categorical: As in `TableMatern`.
    """

    pieces: Pieces
    groups: tuple[int, ...] = eqx.field(static=True)
    categorical: tuple[int, ...] = eqx.field(static=True)
    variance: Declared = positive(role="amplitude")
    linear: Declared = positive(1.0)

    closed_form: ClassVar[bool] = True

    def _columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Those of the categories, of the numbers, and of the `_features`."""
        codes = np.array(self.categorical, int)
        numbers = np.delete(np.arange(len(self.groups)), codes)
        return codes, numbers, np.append(numbers, np.array(self.pieces.columns, int))

    def _features(self, X: Array) -> Array:
        columns = np.array(self.pieces.columns, int)
        steps = (self.pieces.shares(X) - 0.5) * 2 / np.sqrt(np.bincount(columns)[columns])
        return xp.hstack([X[:, self._columns()[1]] * xp.sqrt(self.linear), steps])

    def column_variances(self) -> Array:
        """Each column's share of its group's `variance`, (d,)."""
        return (self.variance / np.bincount(self.groups))[np.array(self.groups)]

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return self._block(X, Z, (self._features(X), self._features(Z)), dtype)

    def _block(self, X: Array, Z: Array, features: tuple[Array, Array], dtype: DTypeLike) -> Array:
        (codes, _, sources), variances = self._columns(), self.column_variances()
        total = dot((features[0] * variances[sources]).astype(dtype), features[1].astype(dtype).T)
        if len(codes):
            total += variances[codes].sum().astype(dtype) - mismatches(
                X[:, codes], Z[:, codes], variances[codes], dtype
            )
        return total

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        (codes, _, sources), variances = self._columns(), self.column_variances()
        return (dot(self._features(X) ** 2, variances[sources]) + variances[codes].sum()).astype(dtype)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        (codes, numbers, sources), sides = self._columns(), (self._features(X), self._features(Z))
        shares = np.equal.outer(self.groups, range(self.variance.size)) / np.bincount(self.groups)
        straight = np.pad(self.column_variances()[numbers] / self.linear, (0, len(sources) - len(numbers)))
        chain, differing = np.column_stack([shares[sources], straight]), mismatch_sums(X[:, codes], Z[:, codes])

        def sums(matrix: Array, v: Array, mirrored: bool) -> Any:
            total = np.array(dot(sides[mirrored] * dot(matrix, sides[not mirrored] * v[:, None]), chain))
            if len(codes):
                total[:, :-1] += dot(dot(matrix, v[:, None]) - differing(matrix, v, mirrored), shares[codes])
            return total

        return Tile(self._block(X, Z, sides, dtype), [Slope(np.ones((), dtype), sums)])

    def host_cost(self, columns: int) -> float:
        return 0.5

    def formula(self) -> str:
        return f"Effects(variance={show(self.variance)}, linear={show(self.linear)})"
