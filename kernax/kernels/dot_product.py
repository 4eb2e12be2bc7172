"""Kernels of x·z, which have finitely many features."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from kernax.kernels.algebra import power_feature_count, power_features
from kernax.kernels.base import Features, Kernel, positive_integer, scalar
from kernax.kernels.guess import Guess
from kernax.parameters import nonnegative, positive, replace
from kernax.precision import Array, dot


def _affine_features(X: Array, scale: Array, offset: Array) -> Features:
    return jnp.column_stack([X, jnp.ones_like(X[:, 0])]), jnp.append(jnp.full(X.shape[1], scale, X.dtype), offset)


def _typical_square(guess: Guess) -> float:
    return float(np.mean(np.sum(guess.X**2, axis=1))) or 1.0


class Linear(Kernel):
    """x·z + offset. With it, `Ridge` is ordinary ridge regression.

    Example:
        >>> Linear(offset=1.0)([[1.0, 2.0]], [[3.0, 4.0]])
        array([[12.]])
    """

    offset: Array = nonnegative(0.0)

    def block(self, X: Array, Z: Array, dtype: Any) -> Array:
        return dot(X.astype(dtype), Z.astype(dtype).T) + scalar(self, "offset", dtype)

    def feature_count(self, columns: int) -> float:
        return columns + 1

    def features(self, X: Array) -> Features:
        return _affine_features(X, 1, scalar(self, "offset", X.dtype))

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        square = _typical_square(guess)
        offset = np.where(self.offset > 0, square * guess.factor(0.01, 3), 0.0)
        return replace(self, offset=offset), square + offset.item()


class Polynomial(Kernel):
    """(scale · x·z + offset)^degree.

    Example:
        >>> Polynomial(degree=2, scale=0.5, offset=1.0)([[1.0, 2.0]], [[2.0, 1.0]])
        array([[9.]])
    """

    degree: int = eqx.field(default=3, static=True, converter=positive_integer("Polynomial: degree"))
    scale: Array = positive(1.0)
    offset: Array = nonnegative(1.0)

    def block(self, X: Array, Z: Array, dtype: Any) -> Array:
        products = dot(X.astype(dtype), Z.astype(dtype).T)
        return (scalar(self, "scale", dtype) * products + scalar(self, "offset", dtype)) ** self.degree

    def feature_count(self, columns: int) -> float:
        return power_feature_count(columns + 1, self.degree)

    def features(self, X: Array) -> Features:
        base = _affine_features(X, scalar(self, "scale", X.dtype), scalar(self, "offset", X.dtype))
        return power_features(base, self.degree)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        half = guess.variance ** (1 / self.degree) / 2
        scale = np.full_like(self.scale, half / _typical_square(guess) * guess.factor(0.1, 2))
        return replace(self, scale=scale, offset=np.where(self.offset > 0, half, 0.0)), guess.variance
