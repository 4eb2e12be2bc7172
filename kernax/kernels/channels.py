"""Several things measured at a point, as rows of one problem: a point's columns, and then the number of a channel.

Every solver of the n × n system then takes slopes or correlated outputs as it takes any other kernel.
"""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, xp
from kernax.kernels.base import Kernel
from kernax.kernels.guess import Guess
from kernax.parameters import Declared, Parametrised, fixed, replace


def indicators(X: Array, count: int) -> Array:
    """Which of so many channels each row is, (n, count)."""
    return (X[:, -1:] == np.arange(count)).astype(X.dtype)


class Channels(Parametrised):
    """The solver sees (measurement − level) / unit, with an entry (c,) of each for every channel."""

    level: Declared = fixed()
    unit: Declared = fixed()

    @property
    @abc.abstractmethod
    def predicted(self) -> np.ndarray:
        """The channels that are outputs."""

    def rows(self, Z: Array, channels: np.ndarray) -> Array:
        """Each point (m, d) with each of some channels in turn, (m · len(channels), d + 1)."""
        return xp.column_stack([xp.repeat(Z, len(channels), axis=0).astype(float), np.tile(channels, len(Z))])

    def select(self, values: Array, X: Array) -> Array:
        """Each row's entry of `values` (c,)."""
        return xp.asarray(values)[X[:, -1].astype(int)]

    @abc.abstractmethod
    def read(self, function: Callable[[Array], Array], X: Array) -> Array:
        """What each row would measure of a JAX function from points to their outputs, in the solver's units, (n, 1)."""

    @abc.abstractmethod
    def basis(self, trend: Any, X: Array, dtype: DTypeLike) -> Array:
        """The basis at these rows of a `trend` over points."""

    @abc.abstractmethod
    def used_columns(self, used: Array) -> Array:
        """Which columns of that basis are not all zero, from the same for the trend's own."""

    def seen_in(self, X: Array, weight: Array) -> Self:
        """These channels, for a trend that is fitted to these rows."""
        return self

    @abc.abstractmethod
    def noise_ratios(self, given: Array) -> Array:
        """Each channel's noise over λ in the solver's units, (c,), from the model's parameter."""


class Outputs(Channels):
    """Channel j is output j."""

    @property
    def predicted(self) -> np.ndarray:
        return np.arange(len(self.unit))

    def read(self, function: Callable[[Array], Array], X: Array) -> Array:
        if (values := function(X[:, :-1])).shape[1] not in (1, len(self.unit)):
            raise ValueError(f"mean must return one number or {len(self.unit)}, got {values.shape[1]}.")
        return (values / self.unit * indicators(X, len(self.unit))).sum(axis=1, keepdims=True)

    def basis(self, trend: Any, X: Array, dtype: DTypeLike) -> Array:
        own = indicators(X, len(self.unit)).astype(dtype)
        return (own[:, :, None] * trend.point_basis(X[:, :-1], dtype)[:, None]).reshape(len(X), -1)

    def used_columns(self, used: Array) -> Array:
        return xp.tile(used, len(self.unit))

    def noise_ratios(self, given: Array) -> Array:
        return given


class ValueAndSlopes(Channels):
    """Channel 0 is the function, and channel 1 + c its slope along column c.

    Attributes:
        has_values: 0 if a trend saw only slopes, which say nothing of its level.
    """

    has_values: Declared = fixed(1.0)

    @property
    def predicted(self) -> np.ndarray:
        return np.arange(1)

    def split(self, X: Array) -> tuple[Array, Array, Array]:
        """The points (n, d), whether each row is a value (n, 1), and the direction of each slope (n, d)."""
        own = indicators(X, len(self.unit)) / self.unit.astype(X.dtype)
        return X[:, :-1], own[:, :1], own[:, 1:]

    def read(self, function: Callable[[Array], Array], X: Array) -> Array:
        points, is_value, direction = self.split(X)
        values, slopes = jax.jvp(function, (points,), (direction,))
        return is_value * values + slopes

    def basis(self, trend: Any, X: Array, dtype: DTypeLike) -> Array:
        points, is_value, direction = self.split(X)
        values = trend.point_basis(points, dtype) * is_value.astype(dtype)
        return (values + trend.basis_slopes(direction, dtype)) * self.used_columns(np.ones(values.shape[1], bool))

    def used_columns(self, used: Array) -> Array:
        return used & ((np.arange(len(used)) > 0) | (self.has_values > 0))

    def seen_in(self, X: Array, weight: Array) -> Self:
        return replace(self, has_values=xp.asarray(xp.any((X[:, -1] == 0) & (weight > 0)), float))

    def noise_ratios(self, given: Array) -> Array:
        return xp.append(1.0, given / self.unit[1:] ** 2)


class Stacked(Kernel):
    """The covariance of such rows, from a `kernel` over points."""

    kernel: Any

    def child_kernels(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def pinned(self, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        return replace(self, kernel=self.kernel.pinned(columns - 1, dtypes))

    def additive_terms(self) -> tuple[Kernel, ...]:
        return tuple(replace(self, kernel=term) for term in self.kernel.additive_terms())

    def has_amplitude(self, X: Array | None = None) -> bool:
        return self.kernel.has_amplitude(None if X is None else X[:, :-1])

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        amplitude, sharpness = self.kernel.column_sharpness(columns - 1)
        return amplitude, np.append(sharpness, 0)

    def position_units(self, X: np.ndarray) -> list[float]:
        return self.kernel.position_units(X[:, :-1])

    def started(self, guess: Guess, gain: float) -> tuple[Kernel, float]:
        """`start`, where rows vary `gain` times as much as the points' kernel."""
        kernel, size = self.kernel.start(guess._replace(X=guess.X[:, :-1], variance=guess.variance / gain))
        return replace(self, kernel=kernel), size * gain

    def formula(self) -> str:
        return self.kernel.formula()
