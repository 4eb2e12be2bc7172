"""A kernel as a finite sum of waves, from which functions can be drawn.

A stationary kernel is the mean of cos(ω · (x − z)) over its spectrum. The frequencies ω here are a fixed quadrature,
not a random sample. It reaches far into the spectrum's tail, which is all the doubt that dense data leaves.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from kernax.arrays import Array, dot, safe_sqrt, transforming, xp

# This share of the frequencies is spread evenly over the decades of the spectrum's tail, down to so little of it.
_TAIL_SHARE, _LEAST_TAIL = 0.25, 1e-14

# A kernel with up to so many features is drawn from them exactly. No kernel may come to more than the second.
_MOST_EXACT, _MOST_FEATURES = 4096, 1 << 17

# Taylor's series of cos 2πt in t², which is exact to rounding for |t| ≤ ½.
_COSINE = [(-4 * math.pi**2) ** order / math.factorial(2 * order) for order in range(15)]


def _cosine(turns: Array) -> Array:
    """cos 2πt. On a CPU, XLA takes its own cosine one number at a time, ten times as slowly."""
    near = turns - xp.round(turns)
    if not transforming():
        return np.cos(2 * np.pi * near)
    return functools.reduce(lambda total, term: total * near**2 + term, _COSINE[-2::-1], _COSINE[-1] + 0 * near)


class Waves(NamedTuple):
    """The kernel (e(x) · e(z)) (c(x) · c(z) + s(x) · s(z)), for `envelope` (n, m) and any `cos` and `sin` (n, F)."""

    envelope: Array
    cos: Any = None
    sin: Any = None

    @staticmethod
    def at(angles: Array, weights: Array) -> Waves:
        """Σ weights · cos(a − b), for the angles (n, F) of each row."""
        turns, sizes = angles / (2 * np.pi), safe_sqrt(weights).astype(angles.dtype)
        return Waves(xp.ones_like(turns[:, :1]), _cosine(turns) * sizes, _cosine(turns - 0.25) * sizes)

    def times(self, other: Waves) -> Waves:
        """The product of two kernels, whose frequencies add in pairs."""
        envelope = _outer(self.envelope, other.envelope)
        if self.cos is None or other.cos is None:
            return (other if self.cos is None else self)._replace(envelope=envelope)
        cos, sin = self.cos * other.cos - self.sin * other.sin, self.cos * other.sin + self.sin * other.cos
        return Waves(envelope, cos * cos.shape[1] ** 0.5, sin * cos.shape[1] ** 0.5)

    def blocks(self) -> list[Array]:
        """Blocks of columns Φ, with k(X, X) = Σ ΦΦᵀ."""
        return [self.envelope] if self.cos is None else [_outer(self.envelope, part) for part in (self.cos, self.sin)]


def _outer(left: Array, right: Array) -> Array:
    return (left[:, :, None] * right[:, None]).reshape(len(left), -1)


class Frequencies:
    """Gives each part of a kernel in turn `count` frequencies, in an order of its own so that any two are independent.

    Methods take the rows X, and a few training rows, the `anchors`, that say where and how wide the data is.
    """

    def __init__(self, count: int):
        self.count, self.parts = count, 0

    def of(self, kernel: Any, X: Array, anchors: Array) -> list[Waves]:
        """Terms that add up to any kernel."""
        # A subclass may have changed the formula.
        has_waves = "waves" in vars(type(kernel))
        if kernel.feature_count(X.shape[1]) <= (_MOST_EXACT if has_waves else _MOST_FEATURES):
            features, variances = kernel.features(X)
            return [Waves(features * safe_sqrt(variances))]
        if not has_waves:
            raise ValueError(
                f"Functions cannot be drawn from {kernel}. Use fit.sample(key, Z) for draws at given rows."
            )
        return kernel.waves(X, anchors, self)

    def product(self, factors: Iterable[Any], X: Array, anchors: Array) -> list[Waves]:
        """The terms of a product of kernels."""

        def times(terms: list[Waves], factor: Any) -> list[Waves]:
            others = self.of(factor, X, anchors)
            if sum(self._width(term, other) for term in terms for other in others) > _MOST_FEATURES:
                raise ValueError(f"The product with {factor} has too many terms to draw from. Use fit.sample(key, Z).")
            return [term.times(other) for term in terms for other in others]

        return functools.reduce(times, factors, [Waves(xp.ones_like(X[:, :1]))])

    def _width(self, *factors: Waves) -> int:
        has_waves = any(factor.cos is not None for factor in factors)
        return math.prod(factor.envelope.shape[1] for factor in factors) * (self.count if has_waves else 1)

    def blocks(self, kernel: Any, X: Array, anchors: Array) -> list[Array]:
        """Blocks of columns Φ, with k(X, X) ≈ Σ ΦΦᵀ."""
        return [block for term in self.of(kernel, X, anchors) for block in term.blocks()]

    def matrix(self, kernel: Any, X: Array, anchors: Array) -> Array:
        """Those side by side."""
        return xp.hstack(self.blocks(kernel, X, anchors))

    def next(self, columns: int) -> Design:
        """The design for one more part."""
        self.parts += 1
        return _design(self.count, columns, self.parts)

    def radial(self, scaled: Array, squares: Callable[[int, np.ndarray], Array]) -> Waves:
        """For rows in lengthscales, where squares(d, u) is the ‖ω‖² that a share u of the spectrum exceeds."""
        design = self.next(columns := scaled.shape[1])
        omega = design.directions * xp.sqrt(squares(columns, design.tails))[:, None]
        return Waves.at(dot(scaled, omega.T.astype(scaled.dtype)), design.weights)


class Design(NamedTuple):
    """For each frequency: a share of the spectrum beyond it, its weight, a unit vector, and even levels in (0, 1)."""

    tails: np.ndarray
    weights: np.ndarray
    directions: np.ndarray
    levels: np.ndarray


@functools.lru_cache(64)
def _design(count: int, columns: int, seed: int) -> Design:
    rng, even = np.random.RandomState(seed), (np.arange(count) + 0.5) / count
    # Frequencies of like size are at right angles.
    frames = np.linalg.qr(rng.normal(size=(-(-count // columns), columns, min(columns, count)))).Q
    directions = frames.swapaxes(1, 2).reshape(-1, columns)[:count] * rng.choice([-1, 1], (count, 1))
    grid = np.geomspace(_LEAST_TAIL, 1, 4096)
    ranks = (1 - _TAIL_SHARE) * grid ** (2 / 3) + _TAIL_SHARE * np.linspace(0, 1, len(grid))
    tails, edges = (np.interp(at, ranks, grid) for at in (even, np.linspace(0, 1, count + 1)))
    order = rng.permutation(count)
    levels = np.column_stack([rng.permutation(even) for _ in range(columns)])
    return Design(tails[order], np.diff(edges)[order], directions[order], levels)
