"""Kernels for what drifts, cycles, grows or changes along a column, such as time."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
import scipy.special
from jax.typing import DTypeLike

from kernax.arrays import Array, concrete, dot, safe_sqrt, special, xp
from kernax.kernels.algebra import as_kernel, bracketed
from kernax.kernels.base import Kernel, scalar
from kernax.kernels.distance import squared_distance
from kernax.kernels.guess import Guess
from kernax.kernels.input_maps import Mapped
from kernax.kernels.modes import Harmonics, Mode, variances_of_harmonics
from kernax.kernels.stationary import COLUMN_COST, Periodic, per_column
from kernax.kernels.waves import Frequencies, Waves
from kernax.linalg.slopes import Slope, Tile
from kernax.parameters import Declared, fixed, positive, real, replace, show

# The range of log frequency with which a random walk is drawn, and the harmonics with which a cycle is.
_WALK_SPAN, _DRAWN_HARMONICS = 23.0, 64


def _only_column(kernel: Kernel, X: Array) -> Array:
    if X.shape[1] != 1:
        raise ValueError(f"{type(kernel).__name__} takes one column, but has {X.shape[1]}. Choose it with .on(column).")
    return X[:, 0]


class RandomWalk(Kernel):
    """Brownian motion from `origin`: (‖x − origin‖ + ‖z − origin‖ − ‖x − z‖) / 2.

    On one column past the origin, that is min(x, z) − origin. Times a number, the number is the variance that a step
    of length 1 adds. Forecasts stay at the last level, with error bars that widen without end. Under `mean="constant"`
    no prediction depends on `origin`, which `tune` leaves alone.

    Examples:
        >>> RandomWalk()([1.0, 3.0])
        array([[1., 1.],
               [1., 3.]])
    """

    origin: Declared = fixed(0.0)

    closed_form: ClassVar[bool] = True
    smooth: ClassVar[bool] = False

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        apart = safe_sqrt(squared_distance(X, Z, xp.ones((), X.dtype), X.dtype, smooth=False))
        return ((self.diagonal(X, X.dtype)[:, None] + self.diagonal(Z, X.dtype) - apart) / 2).astype(dtype)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return safe_sqrt(xp.sum((X - per_column(self, "origin", X)) ** 2, axis=1)).astype(dtype)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        return Tile(self.block(X, Z, dtype), [])

    def host_cost(self, columns: int) -> float:
        return super().host_cost(columns) or 1 + columns * COLUMN_COST

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        # One walk runs on from the origin, and another back from it.
        past, ones = x - scalar(self, "origin", x.dtype), xp.ones_like(x)
        return [Mode(xp.stack([ones, xp.maximum(-past, 0)]), xp.stack([xp.maximum(past, 0), ones]))]

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        # ‖τ‖ is in proportion to the mean over directions u of ∫ (1 − cos r u·τ) / r² dr, here on a grid in log r.
        design, origin = frequencies.next(columns := X.shape[1]), per_column(self, "origin", X)
        reach = self.diagonal(anchors, X.dtype).max()
        radii = np.exp(_WALK_SPAN * (design.levels[:, 0] - 0.3)) / xp.where(reach > 0, reach, 1)
        weights = _WALK_SPAN / len(radii) / scipy.special.beta(columns / 2, 0.5) / radii
        waves = Waves.at(dot(X - origin, (design.directions.T * radii).astype(X.dtype)), weights)
        return [waves._replace(cos=waves.cos - safe_sqrt(weights).astype(X.dtype))]

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        # What varies within the data, however far away the origin is.
        return self, xp.linalg.norm(guess.spread(guess.X.shape[1:]))


class Changepoint(Kernel):
    """One function `before` a location and another `after` it: (1 − s(x))(1 − s(z)) k₁(x, z) + s(x) s(z) k₂(x, z).

    s(x) = 1 / (1 + exp(−(x[column] − location) / width)). Both kernels see every column. A number stands for a
    `Constant`, so `Changepoint(0, 1)` is a step, and as a factor it switches a term on.

    Attributes:
        first, second: The kernels before and after.

    Examples:
        >>> Changepoint(1.0, 4.0, location=5.0, width=0.01)([0.0, 10.0]).round(4)
        array([[1., 0.],
               [0., 4.]])
    """

    first: Kernel
    second: Kernel
    location: Declared = real(0.0, role="position")
    width: Declared = positive(1.0)
    column: int = eqx.field(static=True, default=0)

    multimodal: ClassVar[bool] = True
    closed_form: ClassVar[bool] = True

    def __init__(self, before: Any, after: Any, location: Any = 0.0, width: Any = 1.0, column: int = 0):
        if not isinstance(column, int | np.integer):
            raise ValueError(f"Changepoint: column must be a position, got {column!r}. For a name, use .on(name).")
        self.first, self.second = as_kernel(before), as_kernel(after)
        self.location, self.width, self.column = location, width, int(column)

    def child_kernels(self) -> tuple[Kernel, ...]:
        return self.first, self.second

    def _along(self, X: Array) -> Array:
        if not -X.shape[1] <= self.column < X.shape[1]:
            raise ValueError(f"Changepoint: column {self.column} is out of range: X has {X.shape[1]} columns.")
        return X[:, self.column]

    def _sides(self, X: Array, dtype: DTypeLike) -> tuple[Array, Array, Array]:
        """1 − s, s, and their argument."""
        u = (self._along(X) - scalar(self, "location", X.dtype)) / scalar(self, "width", X.dtype)
        return special.expit(-u).astype(dtype), special.expit(u).astype(dtype), u.astype(dtype)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        sides = zip(self.child_kernels(), self._sides(X, dtype), self._sides(Z, dtype), strict=False)
        early, late = (x[:, None] * kernel.block(X, Z, dtype) * z for kernel, x, z in sides)
        return early + late

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        early, late, _ = self._sides(X, dtype)
        return early**2 * self.first.diagonal(X, dtype) + late**2 * self.second.diagonal(X, dtype)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        (*x, u), (*z, v), width = self._sides(X, dtype), self._sides(Z, dtype), self.width.item()
        gates = [np.outer(*pair) for pair in zip(x, z, strict=True)]
        tiles = [kernel.linearised(X, Z, dtype) for kernel in self.child_kernels()]
        slopes = [slope.times(gate) for tile, gate in zip(tiles, gates, strict=True) for slope in tile.slopes]
        early, late = (gate * tile.values for tile, gate in zip(tiles, gates, strict=True))
        # ∂ log s/∂u = 1 − s, and ∂ log(1 − s)/∂u = −s.
        by_u, by_v = early * x[1][:, None] - late * x[0][:, None], early * z[1] - late * z[0]
        own = (by_u + by_v) / width, (by_u * u[:, None] + by_v * v) / width
        return Tile(early + late, [*slopes, *map(Slope, own)])

    def host_cost(self, columns: int) -> float:
        return super().host_cost(columns) + 1

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        sides = zip(self.child_kernels(), self._sides(x[:, None], x.dtype), strict=False)
        return [mode.scaled(gate) for kernel, gate in sides for mode in harmonics.of(kernel, x)]

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        sides = zip(self.child_kernels(), self._sides(X, X.dtype), strict=False)
        return [Waves(gate[:, None]).times(term) for k, gate in sides for term in frequencies.of(k, X, anchors)]

    def has_amplitude(self, X: Array | None = None) -> bool:
        return all(kernel.has_amplitude(X) for kernel in self.child_kernels())

    def position_units(self, X: np.ndarray) -> list[float]:
        return [*super().position_units(X), float(np.std(self._along(X) - self._along(X)[0])) or 1.0]

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        x, unit = np.asarray(self._along(guess.X)), self.position_units(guess.X)[-1]
        location = np.quantile(x, 0.5 if guess.rng is None else guess.rng.uniform(0.05, 0.95))
        location = guess.break_point(self.column) if guess.fine else location
        # Each side is guessed from its own rows, if it has enough.
        sides = (guess.subset(rows) if rows.sum() > 8 else guess for rows in (x < location, x >= location))
        (first, early), (second, late) = (k.start(side) for k, side in zip(self.child_kernels(), sides, strict=True))
        width = unit * (2 / len(x) if guess.fine else 0.1)
        values = {"location": np.full_like(self.location, location), "width": np.full_like(self.width, width)}
        return replace(self, first=first, second=second, **values), (early + late) / 2 or 1.0

    def formula(self) -> str:
        column = f", column={self.column}" * bool(self.column)
        sides = ", ".join(bracketed(kernel) for kernel in self.child_kernels())
        return f"Changepoint({sides}, location={show(self.location, 7)}, width={show(self.width)}{column})"


class Cycle(Periodic):
    """`Periodic` on one column, less its mean over a period: (k − c) / (1 − c), with c = I₀(ℓ⁻²) exp(−ℓ⁻²).

    Its functions average to 0, so it takes no part of a trend. As the lengthscale grows, it becomes a cosine.

    Examples:
        >>> Cycle(lengthscale=100.0, period=2.0)([0.0], [0.0, 1.0]).round(3)
        array([[ 1., -1.]])
    """

    closed_form: ClassVar[bool] = True

    def _parts(self, X: Array, Z: Array) -> tuple[Array, Array, Array, Array, Array]:
        """ℓ⁻², 1 − c, the angles of X and of Z, and cos(a − b) − 1."""
        _only_column(self, X)
        sharpness, (a, b) = scalar(self, "lengthscale", X.dtype) ** -2, self._angles(X, Z)
        # The series keeps the digits that 1 − c would lose.
        rest = xp.where(sharpness < 1e-5, sharpness * (1 - 0.75 * sharpness), 1 - special.i0e(sharpness))
        x, z = (xp.hstack([xp.sin(angle), xp.cos(angle)]) for angle in (a, b))
        return sharpness, rest, a, b, dot(x, z.T) - 1

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        sharpness, rest, _, _, drop = self._parts(X, Z)
        return (1 + xp.expm1(sharpness * drop) / rest).astype(dtype)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        sharpness, rest, a, b, drop = self._parts(X, Z)
        fall = np.expm1(sharpness * drop) / rest
        height = fall + 1 / rest
        by_sharpness = height * drop - fall * ((special.i0e(sharpness) - special.i1e(sharpness)) / rest)
        turns = (a - b.T) * dot(np.hstack([np.sin(a), -np.cos(a)]), np.hstack([np.cos(b), np.sin(b)]).T)
        slopes = [
            Slope(by_sharpness.astype(dtype, copy=False)).times(-2 * sharpness**1.5),
            Slope((height * turns).astype(dtype, copy=False)).times(sharpness / self.period.item()),
        ]
        return Tile((1 + fall).astype(dtype, copy=False), slopes)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return xp.ones(len(_only_column(self, X)), dtype)

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        # Every harmonic has a frequency, and low ones have many, so that in a product they meet many others.
        design, most = frequencies.next(1), min(_DRAWN_HARMONICS, frequencies.count // 4 + 1)
        ranks = np.rint(design.levels[:, 0] * frequencies.count - 0.5)
        harmonics = np.where(ranks < most, ranks + 1, np.minimum(frequencies.count // (ranks + 1), most)).astype(int)
        weights = variances_of_harmonics(self, most, X.dtype)[harmonics] / np.bincount(harmonics)[harmonics]
        return [Waves.at(self._angles(X, anchors)[0] * (harmonics * design.directions[:, 0]).astype(X.dtype), weights)]

    def shape(self, cosine: Array, library: Any) -> Array:
        fall = library.expm1((cosine - 1) / library.asarray(self.lengthscale, cosine.dtype).reshape(()) ** 2)
        # The cosines are of even angles, over which the mean is 1 − c to the precision of the series itself.
        return 1 - fall / fall.mean()


class Growth(Kernel):
    """g(x) g(z) on one column, for the straight line g with g(end) = ratio · g(start) and the value 1 between them.

    As a factor, it makes a term's size grow or shrink.

    Examples:
        >>> Growth(ratio=3.0, span=[0.0, 10.0]).diag([0.0, 10.0]) ** 0.5
        array([0.5, 1.5])
    """

    ratio: Declared = positive(1.0)
    span: Declared = fixed((0.0, 1.0))

    closed_form: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if (span := concrete(self.span)) is not None and (span.shape != (2,) or span[0] >= span[1]):
            raise ValueError(f"Growth: span must be (start, end), with the start first, got {span}.")

    def _line(self, X: Array, dtype: DTypeLike) -> tuple[Array, Array]:
        """g, and the position from −1 at the start to 1 at the end."""
        (start, end), ratio = xp.asarray(self.span, X.dtype), scalar(self, "ratio", X.dtype)
        position = 2 * (_only_column(self, X) - start) / (end - start) - 1
        return (1 + position * (ratio - 1) / (ratio + 1)).astype(dtype), position.astype(dtype)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return self._line(X, dtype)[0][:, None] * self._line(Z, dtype)[0]

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return self._line(X, dtype)[0] ** 2

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        x, z = self._line(X, dtype), self._line(Z, dtype)
        slope = Slope(dot(np.column_stack(x), np.array(z[::-1]))).times(2 / (self.ratio.item() + 1) ** 2)
        return Tile(x[0][:, None] * z[0], [slope])

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        return [Mode(line := self._line(x[:, None], x.dtype)[0][None], line)]

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        return [Waves(self._line(X, X.dtype)[0][:, None])]

    def host_cost(self, columns: int) -> float:
        return super().host_cost(columns) or COLUMN_COST


class Shifted(Mapped):
    """k(x − origin, z − origin). It centres a `Linear` on data that lies far from 0, such as calendar years.

    Examples:
        >>> import kernax as kx
        >>> Shifted(kx.Linear(), origin=2000.0)([2002.0], [2003.0])
        array([[6.]])
    """

    kernel: Kernel
    origin: Declared = fixed(0.0)

    closed_form: ClassVar[bool] = True

    waves = Mapped.waves

    def transform(self, X: Array) -> Array:
        return X - per_column(self, "origin", X)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        return self.kernel.linearised(self.transform(X), self.transform(Z), dtype)

    def feature_count(self, columns: int) -> float:
        return self.kernel.feature_count(columns)

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        return harmonics.of(self.kernel, self.transform(x[:, None])[:, 0])

    def formula(self) -> str:
        return f"Shifted({self.kernel}, origin={show(self.origin, 7)})"
