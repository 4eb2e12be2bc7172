"""The kernel that the estimators choose, with its inputs and its priors."""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, dot, xp
from kernax.estimators.rows import Rows, moments
from kernax.estimators.screening import own_lengthscales
from kernax.estimators.table import Column
from kernax.kernels import Kernel, Matern
from kernax.kernels.distance import column_sum, difference_sums, square_sums, squared_distance
from kernax.kernels.guess import Guess
from kernax.kernels.stationary import COLUMN_COST
from kernax.linalg.slopes import Slope
from kernax.parameters import replace, show
from kernax.tuning import LogNormal

# Past this many spreads from the centre, a column continues on a logarithmic scale, so one wild value does no harm.
_FAR = 30.0

# The distance between a normal's 5% and 95% points, in standard deviations.
_CENTRAL_WIDTH = 3.29

# The second term is added when there are this many rows, and this many for each of its lengthscales.
_ROWS_FOR_DETAIL, _ROWS_PER_LENGTHSCALE = 200, 25


def _differs(gap: Array) -> Array:
    return gap != 0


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
        r2 = column_sum(_differs, X[:, codes], Z[:, codes], 2 * weights[codes], dtype)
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
        mismatches = difference_sums(_differs, X[:, codes], Z[:, codes])

        def sums(*arguments: Any) -> Array:
            total = dot(squares(*arguments), chain[numbers])
            return total + dot(mismatches(*arguments), 2 * chain[codes]) if len(codes) else total

        return Slope(slope, sums)

    def host_cost(self, columns: int) -> float:
        return 1 + len(self.categorical) * COLUMN_COST

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        return 1.0, np.asarray(self.column_lengthscales()) ** -2.0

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


class Standardised(NamedTuple):
    """The default kernel's inputs: the `source` columns, less their `centre`, in their `unit`.

    An infinite unit makes a blank column. Past `far` units, a column continues on a logarithmic scale.
    """

    source: np.ndarray
    centre: np.ndarray
    unit: np.ndarray
    far: float

    def encode(self, table: np.ndarray) -> np.ndarray:
        """Rows of the table (m, d) as the kernel sees them."""
        X = (table.take(self.source, axis=1) - self.centre) / self.unit
        far = np.abs(X) > self.far
        if far.any():
            X[far] = np.sign(X[far]) * self.far * (1 + np.log(np.abs(X[far]) / self.far))
        return X


def design(
    rows: Rows, columns: tuple[Column, ...], variance: float, detail: bool, seed: int
) -> tuple[Standardised, Kernel, dict[str, LogNormal]]:
    """The inputs, starting kernel and priors for these rows, whose y has this `variance`.

    The kernel is a Matérn-5/2 for the broad shape. With `detail` and enough rows, a rougher Matérn-3/2 with
    lengthscales of its own is added, for local structure that would otherwise shorten the first or count as noise.
    """
    inputs, own, coded = _inputs(rows, columns, seed)
    groups = np.where(own, np.cumsum(own) - 1, own.sum())
    count = len(np.unique(groups[np.isfinite(inputs.unit)])) or 1

    def term(share: float, lengthscale: float, nu: float, path: str) -> tuple[Kernel, dict[str, LogNormal]]:
        # Rows lie about √count apart, so the lengthscales that keep them correlated grow with it.
        typical = lengthscale * np.sqrt(count)
        shape = TableMatern(np.full(groups.max() + 1, typical), nu, tuple(groups.tolist()), coded)
        amplitude, lengthscales = LogNormal(share * variance, 3.0), LogNormal(typical, 2.0)
        return share * variance * shape, {f"{path}.*.value": amplitude, f"{path}.*.lengthscale": lengthscales}

    noise = {"lam": LogNormal(0.1 * variance, 4.0)}
    if not detail or len(rows.X) < max(_ROWS_FOR_DETAIL, _ROWS_PER_LENGTHSCALE * count):
        kernel, priors = term(1.0, 2.0, 2.5, "kernel")
        return inputs, kernel, priors | noise
    (broad, priors), (fine, fine_priors) = term(1.0, 2.0, 2.5, "kernel.terms.0"), term(0.1, 0.5, 1.5, "kernel.terms.1")
    return inputs, broad + fine, priors | fine_priors | noise


def _inputs(rows: Rows, columns: tuple[Column, ...], seed: int) -> tuple[Standardised, np.ndarray, tuple[int, ...]]:
    """The columns that vary, whether each has a lengthscale of its own, and the positions of those that hold codes."""
    spread = moments(rows.X)[1]
    source = np.flatnonzero(spread)
    own = own_lengthscales(rows._replace(X=rows.X[:, source]), seed)
    is_code = np.array([columns[index].kind == "categories" for index in source], bool)
    centre, unit = _scales(rows.X[:, source], spread[source], own, is_code)
    # A kernel needs a column, even if none varies.
    blanks = (0, int(len(source) == 0))
    inputs = Standardised(
        np.pad(source, blanks), np.pad(centre, blanks), np.pad(unit, blanks, constant_values=np.inf), _FAR
    )
    return inputs, np.pad(own, blanks, constant_values=True), tuple(np.flatnonzero(is_code).tolist())


def _scales(X: np.ndarray, spread: np.ndarray, own: np.ndarray, is_code: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's centre and unit."""
    low, centre, high = np.quantile(X, [0.05, 0.5, 0.95], axis=0)
    central = (high - low) / _CENTRAL_WIDTH
    unit = np.where(central > 0, np.minimum(central, spread), spread)
    shared = ~own & ~is_code
    if shared.any():
        # By their spread, columns that seldom vary would dominate a shared lengthscale; by their range, none can.
        extent = np.ptp(X[:, shared], axis=0)
        unit[shared] = extent * np.sqrt(np.mean((spread[shared] / extent) ** 2))
    return np.where(is_code, 0.0, centre), np.where(is_code, 1.0, unit)
