"""The Matérn kernel on a table of numbers and categories."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, dot, xp
from kernax.estimators.codes import mismatch_sums, mismatches
from kernax.kernels import Kernel, Matern
from kernax.kernels.distance import square_sums, squared_distance
from kernax.kernels.guess import Guess
from kernax.kernels.modes import Harmonics, Mode
from kernax.kernels.stationary import COLUMN_COST
from kernax.linalg.slopes import Slope
from kernax.parameters import replace, show


class TableMatern(Matern):
    """A Matérn kernel on a table, with r² = Σ_c δ_c / (size of c's group · ℓ²_group).

    δ is (x_c − z_c)² for a number. For a category it is 0 or 2, as between rows of indicators, so a category that is
    new lies as far from every known one as they do from each other.

    Attributes:
        groups: For each column, which entry of `lengthscale` it uses.
        categorical: The positions of the columns that hold codes.
    """

    groups: tuple[int, ...] = eqx.field(static=True, default=(0,))
    categorical: tuple[int, ...] = eqx.field(static=True, default=())

    closed_form: ClassVar[bool] = True
    keeps_stationarity: ClassVar[bool] = False

    def column_lengthscales(self) -> Array:
        """The lengthscale along each column, (d,)."""
        if self.lengthscale.size == len(self.groups):
            return self.lengthscale
        return (self.lengthscale * np.sqrt(np.bincount(self.groups)))[np.array(self.groups)]

    def _r2(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        weights = self.column_lengthscales().astype(X.dtype) ** -2
        if not self.categorical:
            # One shared weight has a cheaper derivative.
            return squared_distance(X, Z, weights[:1] if self.lengthscale.size == 1 else weights, dtype)
        codes, numbers = self._kinds()
        r2 = mismatches(X[:, codes], Z[:, codes], 2 * weights[codes], dtype)
        return r2 + squared_distance(X[:, numbers], Z[:, numbers], weights[numbers], dtype) if len(numbers) else r2

    def _kinds(self) -> tuple[np.ndarray, np.ndarray]:
        codes = np.array(self.categorical, int)
        return codes, np.delete(np.arange(len(self.groups)), codes)

    def _lengthscale_slope(self, slope: Array, r2: Array, X: Array, Z: Array) -> Slope:
        if self.lengthscale.size == 1 or (self.lengthscale.size == len(self.groups) and not self.categorical):
            return super()._lengthscale_slope(slope, r2, X, Z)
        (codes, numbers), weights = self._kinds(), self.column_lengthscales() ** -2
        # ∂r²/∂ℓ_group, for a unit of δ in each column.
        chain = np.equal.outer(self.groups, range(self.lengthscale.size)) * weights[:, None] * (-2 / self.lengthscale)
        squares = square_sums(X[:, numbers], Z[:, numbers], weights[numbers])
        differing = mismatch_sums(X[:, codes], Z[:, codes])

        def sums(*arguments: Any) -> Array:
            total = dot(squares(*arguments), chain[numbers])
            return total + dot(differing(*arguments), 2 * chain[codes]) if len(codes) else total

        return Slope(slope, sums)

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        return Kernel.modes(self, x, harmonics) if self.categorical else super().modes(x, harmonics)

    def host_cost(self, columns: int) -> float:
        return 1 + min(len(self.categorical), 4) * COLUMN_COST

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        return 1.0, np.asarray(self.column_lengthscales()) ** -2.0

    def code_columns(self) -> set[int]:
        return set(self.categorical)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return xp.ones(len(X), dtype)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        # Every group has unit spread, whatever its codes. Blank columns do not count, and keep their values.
        used = np.bincount(self.groups, np.ptp(guess.X, axis=0)) > 0
        unit_spread = np.resize([-1.0, 1.0], (max(used.sum(), 1), len(guess.X))).T
        typical = np.full(len(used), np.sqrt(unit_spread.shape[1]))
        typical = (guess if guess.fine else guess._replace(X=unit_spread)).lengthscale(typical)
        return replace(self, lengthscale=np.where(used, typical, self.lengthscale)), 1.0

    def formula(self) -> str:
        return f"TableMatern(lengthscale={show(self.lengthscale)}, nu={show(self.nu)})"
