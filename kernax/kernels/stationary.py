"""Kernels that depend on x − z alone."""

import abc
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
import scipy.special
from jax.typing import DTypeLike

from kernax.arrays import Array, dot, safe_sqrt, stop_gradient, transforming, xp
from kernax.engine import call_on_host
from kernax.kernels.base import Kernel, scalar
from kernax.kernels.distance import column_sum, difference_sums, square_sums, squared_distance, weighted
from kernax.kernels.guess import Guess
from kernax.kernels.modes import Harmonics, Mode
from kernax.kernels.waves import Frequencies, Waves
from kernax.linalg.slopes import Slope, Sums, Tile
from kernax.parameters import Declared, positive, replace
from kernax.precision import broadcasting

# The host's time for the differences along one column, where an RBF's is 1.
COLUMN_COST = 0.3


def per_column(kernel: Kernel, name: str, X: Array) -> Array:
    """A parameter that is one number or one per column of X."""
    value = xp.asarray(getattr(kernel, name), X.dtype)
    if value.shape not in ((), X.shape[1:]):
        raise ValueError(
            f"{type(kernel).__name__}: {name} has shape {value.shape}, but its inputs have {X.shape[1]} columns. "
            "Give one number, or one per column."
        )
    return value


def chained(sums: Sums, factors: Array, parameter: Array) -> Sums:
    """Sums for each column, times that column's factor, and added up if the columns share one `parameter`."""
    if parameter.size > 1:
        return lambda *arguments: sums(*arguments) * factors
    return lambda *arguments: np.sum(sums(*arguments) * factors, axis=1, keepdims=True)


class Radial(Kernel):
    """A kernel that is a function of r² = Σ_c ((x_c − z_c) / ℓ_c)². Subclass it and define `profile`.

    Set `smooth = False` in a subclass whose slope in r² is unbounded at 0; its distances then never round.

    Attributes:
        lengthscale: ℓ, one number or one per column.

    Examples:
        >>> import kernax as kx
        >>> class InverseMultiquadric(kx.Radial):
        ...     def profile(self, r2):
        ...         return (1 + r2) ** -0.5
        >>> InverseMultiquadric(lengthscale=4.0)([0.0], [3.0])
        array([[0.8]])
    """

    lengthscale: Declared = positive(1.0)

    keeps_stationarity: ClassVar[bool] = True

    @abc.abstractmethod
    def profile(self, r2: Array) -> Array:
        """k as an elementwise function of r²."""

    def linearised_profile(self, r2: Array) -> tuple[Array, ...]:
        """k, ∂k/∂r², and its derivative in each further parameter, for a kernel with a `closed_form`."""
        raise NotImplementedError

    def own_formula(self, row: Array) -> Array:
        return self.profile(row) if type(self).block is Radial.block else super().own_formula(row)

    def _r2(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return squared_distance(X, Z, per_column(self, "lengthscale", X) ** -2, dtype, self.smooth)

    def _lengthscale_slope(self, slope: Array, r2: Array, X: Array, Z: Array) -> Slope:
        if (scale := self.lengthscale).size == 1:
            return Slope(slope * r2 * (-2 / scale.item()))
        return Slope(slope, chained(square_sums(X, Z, scale**-2), -2 * scale**-3, scale))

    def _in_lengthscales(self, X: Array, anchors: Array) -> Array:
        return (X - anchors[0]) / per_column(self, "lengthscale", X)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return xp.asarray(self.profile(self._r2(X, Z, dtype)), dtype)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        values, slope, *others = self.linearised_profile(r2 := self._r2(X, Z, dtype))
        return Tile(values, [self._lengthscale_slope(slope, r2, X, Z), *map(Slope, others)])

    def host_cost(self, columns: int) -> float:
        return super().host_cost(columns) or 1 + (not self.smooth) * columns * COLUMN_COST

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        return 1.0, np.broadcast_to(self.lengthscale, columns) ** -2.0

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        per_column(self, "lengthscale", X)
        return self.profile(xp.zeros(len(X), dtype)).astype(dtype)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        # Typical pairs of rows are then about one lengthscale apart.
        typical = guess.spread(self.lengthscale.shape) * np.sqrt(guess.X.shape[1])
        return replace(self, lengthscale=guess.lengthscale(typical)), 1.0


class RBF(Radial):
    """The Gaussian kernel exp(−r²/2), with r = ‖(x − z) / lengthscale‖. For very smooth functions.

    Examples:
        >>> RBF(lengthscale=[1.0, 3.0])([[0.0, 0.0]], [[0.0, 3.0]]).round(4)
        array([[0.6065]])
    """

    closed_form: ClassVar[bool] = True

    def profile(self, r2: Array) -> Array:
        return xp.exp(-0.5 * r2)

    def linearised_profile(self, r2: Array) -> tuple[Array, ...]:
        return (values := self.profile(r2)), -0.5 * values

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        return [frequencies.radial(self._in_lengthscales(X, anchors), scipy.special.chdtri)]


class Matern(Radial):
    """The Matérn kernel, with s = √(2ν) · ‖(x − z) / lengthscale‖. The smaller ν, the rougher the function.

    ν = 0.5: e⁻ˢ.  ν = 1.5: (1 + s) e⁻ˢ.  ν = 2.5: (1 + s + s²/3) e⁻ˢ.

    Examples:
        >>> Matern(lengthscale=2.0, nu=0.5)([0.0], [2.0]).round(4)
        array([[0.3679]])
    """

    nu: float = eqx.field(default=2.5, static=True, converter=float)

    closed_form: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"Matern: nu must be 0.5, 1.5 or 2.5, got {self.nu}. For the limit of large nu, use RBF.")

    @property
    def smooth(self) -> bool:  # type: ignore[override]
        return self.nu > 0.5

    def profile(self, r2: Array) -> Array:
        if not self.smooth:
            return xp.exp(-safe_sqrt(r2))
        return _smooth_matern(r2, self.nu) if transforming() else _matern(r2, self.nu)[0]

    def linearised_profile(self, r2: Array) -> tuple[Array, ...]:
        if self.smooth:
            return _matern(r2, self.nu)
        return (values := self.profile(r2)), values / np.where(r2 > 0, -2 * np.sqrt(r2), np.inf)

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        rate = (2 * self.nu) ** 0.5 / scalar(self, "lengthscale", x.dtype)
        return [Mode.fading(rate, *(1.0, 1.0, 1 / 3)[: int(self.nu + 0.5)])]

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        return [frequencies.radial(self._in_lengthscales(X, anchors), partial(_student_squares, self.nu))]


def _student_squares(nu: float, columns: int, tails: np.ndarray) -> np.ndarray:
    """A Matérn kernel's spectrum is Student's t with 2ν degrees of freedom."""
    return 2 * nu * (1 / scipy.special.betaincinv(nu, columns / 2, tails) - 1)


def _matern(r2: Array, nu: float) -> tuple[Array, Array]:
    """The value and its slope in r², for ν = 1.5 or 2.5."""
    s = (safe_sqrt if transforming() else np.sqrt)(2 * nu * r2)
    decay = xp.exp(-s)
    first = (1 + s) * decay
    return (first, -1.5 * decay) if nu == 1.5 else (first + 5 / 3 * r2 * decay, -5 / 6 * first)


_smooth_matern = jax.custom_jvp(lambda r2, nu: _matern(r2, nu)[0], nondiff_argnums=(1,))


@_smooth_matern.defjvp
@broadcasting
def _smooth_matern_jvp(nu: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The slope in r² is finite at 0, which the chain rule through the root would lose.
    return _smooth_matern(primals[0], nu), _matern(primals[0], nu)[1] * tangents[0]


class RationalQuadratic(Radial):
    """(1 + r² / 2α)^−α, with r = ‖(x − z) / lengthscale‖: a mixture of RBFs of many lengthscales.

    Examples:
        >>> RationalQuadratic(lengthscale=1.0, alpha=1.0)([0.0], [2.0]).round(4)
        array([[0.3333]])
    """

    alpha: Declared = positive(1.0)

    closed_form: ClassVar[bool] = True

    def profile(self, r2: Array) -> Array:
        alpha = scalar(self, "alpha", r2.dtype)
        return xp.exp(-alpha * xp.log1p(r2 * (0.5 / alpha)))

    def linearised_profile(self, r2: Array) -> tuple[Array, ...]:
        values, ratio = self.profile(r2), r2 * (0.5 / self.alpha.item())
        shrunk = values / (1 + ratio)
        return values, -0.5 * shrunk, shrunk * ratio - values * np.log1p(ratio)

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        # It is an RBF whose 1/ℓ² has a gamma distribution.
        levels, alpha = frequencies.next(1).levels[:, 0], scalar(self, "alpha", X.dtype)
        rates = call_on_host(
            lambda a: scipy.special.gammaincinv(a, levels) / a, jax.ShapeDtypeStruct(levels.shape, X.dtype), alpha
        )
        return [
            frequencies.radial(self._in_lengthscales(X, anchors), lambda *given: rates * scipy.special.chdtri(*given))
        ]


class Laplacian(Kernel):
    """exp(−Σ_c |x_c − z_c| / ℓ_c), on the L1 distance. `lengthscale` is one number or one per column.

    Examples:
        >>> Laplacian(lengthscale=3.0)([[0.0, 0.0]], [[1.0, 2.0]]).round(4)
        array([[0.3679]])
    """

    lengthscale: Declared = positive(1.0)

    closed_form: ClassVar[bool] = True
    smooth: ClassVar[bool] = False

    def _distance(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        weights = 1 / per_column(self, "lengthscale", X)
        return weighted(lambda weights: column_sum(1, X, Z, weights, dtype), weights, X.shape[1])

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return xp.exp(-self._distance(X, Z, dtype))

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        values, scale = np.exp(-(distance := self._distance(X, Z, dtype))), self.lengthscale
        if scale.size == 1:
            return Tile(values, [Slope(values * distance / scale.item())])
        return Tile(values, [Slope(values, chained(difference_sums(np.abs, X, Z), scale**-2, scale))])

    def host_cost(self, columns: int) -> float:
        return super().host_cost(columns) or 1 + columns * COLUMN_COST

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        return 1.0, np.broadcast_to(self.lengthscale, columns) ** -2.0

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        per_column(self, "lengthscale", X)
        return xp.ones(len(X), dtype)

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        return [Mode.fading(1 / scalar(self, "lengthscale", x.dtype), 1.0)]

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        # Each column's spectrum is Cauchy's. The columns take turns to reach into its tail.
        design = frequencies.next(columns := X.shape[1])
        turn = np.arange(frequencies.count)[:, None] % columns == np.arange(columns)
        sizes = np.sqrt(_student_squares(0.5, 1, np.where(turn, design.tails[:, None], design.levels)))
        omega = (sizes * np.sign(design.directions)).astype(X.dtype)
        return [Waves.at(dot((X - anchors[0]) / per_column(self, "lengthscale", X), omega.T), design.weights)]

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        typical = 2 * guess.spread(self.lengthscale.shape) * guess.X.shape[1]
        return replace(self, lengthscale=guess.lengthscale(typical)), 1.0


class Periodic(Kernel):
    """exp(−2 Σ_c sin²(π (x_c − z_c) / p_c) / ℓ_c²). `lengthscale` and `period` are one number or one per column.

    The sum over columns keeps the kernel positive definite, which a Euclidean distance inside the sine would not.

    Examples:
        >>> Periodic(lengthscale=1.0, period=7.0)([0.0], [14.0]).round(4)
        array([[1.]])
    """

    lengthscale: Declared = positive(1.0)
    period: Declared = positive(1.0, role="period")

    multimodal: ClassVar[bool] = True
    keeps_stationarity: ClassVar[bool] = True
    closed_form: ClassVar[bool] = True

    def _angles(self, X: Array, Z: Array) -> list[Array]:
        return [2 * np.pi * (inputs - stop_gradient(Z[0])) / per_column(self, "period", X) for inputs in (X, Z)]

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        # This is an RBF on each column wrapped round a circle, which takes n + m sines instead of n·m.
        weights = per_column(self, "lengthscale", X) ** -2
        weights = xp.tile(weights, 2) if weights.size > 1 else weights
        x, z = map(_on_circles, self._angles(X, Z))
        return xp.exp(-0.5 * squared_distance(x, z, weights, dtype))

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        # With angles a and b, log k = Σ (cos(a − b) − 1) / ℓ².
        values, scale, angles = self.block(X, Z, dtype), self.lengthscale, self._angles(X, Z)
        circles = [_on_circles(angle) for angle in angles]
        chords = square_sums(circles[0], circles[1], np.resize(scale**-2, 2 * X.shape[1]))

        def squared_chords(*arguments: Any) -> Array:
            return np.add(*np.hsplit(chords(*arguments), 2))

        def turns(matrix: Array, v: Array, mirrored: bool) -> Array:
            """The sums for φ = (a − b) sin(a − b)."""
            (sin, cos), other = np.hsplit(circles[mirrored], 2), circles[not mirrored] * v[:, None]
            turned = other * np.tile(angles[not mirrored], 2)
            products = dot(matrix, np.hstack([other, turned]))
            sums = np.hsplit(products, 4)
            return angles[mirrored] * (sin * sums[1] - cos * sums[0]) - (sin * sums[3] - cos * sums[2])

        sums = chained(squared_chords, scale**-3, scale), chained(turns, scale**-2 / self.period, self.period)
        return Tile(values, [Slope(values, part) for part in sums])

    def host_cost(self, columns: int) -> float:
        return super().host_cost(columns) or 1.5

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        per_column(self, "lengthscale", X), per_column(self, "period", X)
        return xp.ones(len(X), dtype)

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        return [harmonics.cycle(self, x, scalar(self, "period", x.dtype))]

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        scale = xp.tile(per_column(self, "lengthscale", X) * xp.ones_like(X[0]), 2)
        return [frequencies.radial(_on_circles(self._angles(X, anchors)[0]) / scale, scipy.special.chdtri)]

    def shape(self, cosine: Array, library: Any) -> Array:
        """k on one column, from the cosine of the angle between two points, by NumPy or `xp`."""
        return library.exp((cosine - 1) / library.asarray(self.lengthscale, cosine.dtype).reshape(()) ** 2)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        periods = [guess.period(column) for column in range(min(self.period.size, guess.X.shape[1]))]
        lengthscale = np.full_like(
            self.lengthscale, np.sqrt(guess.X.shape[1]) * (3 if guess.fine else guess.factor(0.5, 3))
        )
        return replace(self, lengthscale=lengthscale, period=np.resize(periods, self.period.shape)), 1.0


def _on_circles(angles: Array) -> Array:
    return xp.hstack([xp.sin(angles), xp.cos(angles)])
