"""Kernels of x·z, which have finitely many features."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, dot, nonzero_or, xp
from kernax.kernels.algebra import MOST_EXPONENT, power, power_feature_count, power_features
from kernax.kernels.base import Features, Kernel, positive_integer, scalar
from kernax.kernels.guess import Guess
from kernax.linalg.slopes import Slope, Tile
from kernax.parameters import Declared, nonnegative, positive, replace


def _products(X: Array, Z: Array, dtype: DTypeLike) -> Array:
    return dot(X.astype(dtype), Z.astype(dtype).T)


def _affine_features(X: Array, scale: Array | float, offset: Array) -> Features:
    return xp.column_stack([X, xp.ones_like(X[:, 0])]), xp.append(xp.full(X.shape[1], scale, X.dtype), offset)


def _typical_square(guess: Guess) -> Any:
    return nonzero_or(xp.mean(xp.sum(guess.X**2, axis=1)), 1.0)


class Linear(Kernel):
    """x·z + offset. With it, `Ridge` is ordinary ridge regression.

    Examples:
        >>> Linear(offset=1.0)([[1.0, 2.0]], [[3.0, 4.0]])
        array([[12.]])
    """

    offset: Declared = nonnegative(0.0)

    closed_form: ClassVar[bool] = True

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return _products(X, Z, dtype) + scalar(self, "offset", dtype)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return xp.sum(X.astype(dtype) ** 2, axis=1) + scalar(self, "offset", dtype)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        return Tile(self.block(X, Z, dtype), [Slope(np.ones((), dtype))])

    def feature_degree(self) -> float:
        return 1

    def feature_count(self, columns: int) -> float:
        return columns + 1

    def features(self, X: Array) -> Features:
        return _affine_features(X, 1, scalar(self, "offset", X.dtype))

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        square = _typical_square(guess)
        if guess.fine:
            return replace(self, offset=np.where(self.offset > 0, square, 0.0)), float(
                np.sum(guess.X.var(axis=0))
            ) or 1.0
        offset = xp.where(self.offset > 0, square * guess.factor(0.01, 3), 0.0)
        return replace(self, offset=offset), square + offset.sum()


class Polynomial(Kernel):
    """(scale · x·z + offset)^degree.

    Examples:
        >>> Polynomial(degree=2, scale=0.5, offset=1.0)([[1.0, 2.0]], [[2.0, 1.0]])
        array([[9.]])
    """

    degree: int = eqx.field(default=3, static=True, converter=positive_integer("Polynomial: degree", MOST_EXPONENT))
    scale: Declared = positive(1.0)
    offset: Declared = nonnegative(1.0)

    closed_form: ClassVar[bool] = True

    def _base(self, products: Array) -> Array:
        return scalar(self, "scale", products.dtype) * products + scalar(self, "offset", products.dtype)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return power(self._base(_products(X, Z, dtype)), self.degree)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return power(self._base(xp.sum(X.astype(dtype) ** 2, axis=1)), self.degree)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        base = self._base(products := _products(X, Z, dtype))
        slope = self.degree * power(base, self.degree - 1)
        return Tile(power(base, self.degree), [Slope(slope * products), Slope(slope)])

    def has_amplitude(self, X: Array | None = None) -> bool:
        return True

    def feature_count(self, columns: int) -> float:
        return power_feature_count(columns + 1, self.degree)

    def features(self, X: Array) -> Features:
        base = _affine_features(X, scalar(self, "scale", X.dtype), scalar(self, "offset", X.dtype))
        return power_features(base, self.degree)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        half = guess.variance ** (1 / self.degree) / 2
        # Far from 0, the top power must give the curvature within the data, and the lower ones cancel the rest.
        if guess.fine:
            scale = 2 * half / (float(np.sum(guess.X.var(axis=0))) or 1.0)
            offset = np.where(self.offset > 0, scale * _typical_square(guess), 0.0)
            return replace(self, scale=np.full_like(self.scale, scale), offset=offset), guess.variance
        scale = xp.full_like(self.scale, half / _typical_square(guess) * guess.factor(0.1, 2))
        return replace(self, scale=scale, offset=xp.where(self.offset > 0, half, 0.0)), guess.variance
