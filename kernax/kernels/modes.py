"""A kernel of one column as a sum of modes, which is its state-space form.

For x ≥ z and u = rate · (x − z), a mode is late(x)·early(z) · Σⱼ powers[j] uʲ · exp(−u).
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from kernax.arrays import Array, concrete, dot, xp

# A state's covariance takes the square of this in time and memory, for every row.
MOST_STATES = 512

# The counts of harmonics that a cycle may have. With few of them, few programs are compiled.
_HARMONICS = 2, 4, 6, 8, 12, 16, 24, 32, 48, 64

# The count for a cycle whose lengthscale is traced.
_UNSEEN_HARMONICS = 24


class NoModesError(ValueError):
    """A kernel has no state-space form, or none of a workable size."""


class Mode(NamedTuple):
    """`late` and `early` are features at the points, (f, n), or (f, 1) if constant. With no `rate`, it never fades."""

    late: Array
    early: Array
    rate: Array | None = None
    powers: tuple[Array | float, ...] = (1.0,)

    @staticmethod
    def fading(rate: Array, *powers: float) -> Mode:
        return Mode(ones := np.ones((1, 1), rate.dtype), ones, rate, powers)

    @property
    def states(self) -> int:
        return len(self.late) * len(self.powers)

    def scaled(self, gain: Array) -> Mode:
        """Times gain(x) · gain(z), for a gain (n,)."""
        return self._replace(late=self.late * gain, early=self.early * gain)

    def times(self, other: Mode) -> Mode:
        late, early = (
            (both := own[:, None] * its).reshape(-1, both.shape[-1])
            for own, its in ((self.late, other.late), (self.early, other.early))
        )
        if self.rate is None or other.rate is None:
            return (other if self.rate is None else self)._replace(late=late, early=early)
        rate, powers = self.rate + other.rate, list[Any]([0.0] * (len(self.powers) + len(other.powers) - 1))
        for i, own in enumerate(self.powers):
            for j, its in enumerate(other.powers):
                powers[i + j] += own * (self.rate / rate) ** i * its * (other.rate / rate) ** j
        return Mode(late, early, rate, tuple(powers))


def product(factors: Iterable[list[Mode]]) -> list[Mode]:
    """The modes of a product of kernels."""

    def times(left: list[Mode], right: list[Mode]) -> list[Mode]:
        if math.prod(sum(len(mode.late) for mode in side) for side in (left, right)) > MOST_STATES:
            raise NoModesError(f"This product of kernels has more than {MOST_STATES} states.")
        return [own.times(other) for own in left for other in right]

    return functools.reduce(times, factors)


class Harmonics:
    """Expands each cycle of a kernel in turn into waves, leaving out at most `tol` of its variance.

    Attributes:
        counts: How many harmonics each cycle has. Those that are not `given` are chosen as they are met.
        origin: Where every wave has phase 0. Near the data, it keeps the angles' digits.
        seen: Whether every count that was chosen came from the cycle's values.
    """

    def __init__(self, tol: float, origin: Any = 0.0, given: tuple[int, ...] = ()):
        self.tol, self.origin, self.given, self.counts, self.seen = tol, origin, given, list[int](), True

    def of(self, kernel: Any, x: Array) -> list[Mode]:
        """The modes of any kernel at the points x (n,)."""
        if not kernel.closed_form:
            raise NoModesError(f"{kernel} has no state-space form.")
        return kernel.modes(x, self)

    def cycle(self, kernel: Any, x: Array, period: Array) -> Mode:
        """For a kernel of k(x, x) = 1, whose `shape` is a function of the cosine of the angle between two points."""
        index = len(self.counts)
        self.counts.append(count := self.given[index] if index < len(self.given) else self._count(kernel))
        variances = variances_of_harmonics(kernel, count, x.dtype)
        dropped = 1 - variances.sum()
        variances = variances * xp.where(dropped <= self.tol + 64 * np.finfo(x.dtype).eps, 1, np.nan).astype(x.dtype)
        turns = (x - self.origin) / period
        angles = np.arange(1, count + 1, dtype=x.dtype)[:, None] * (2 * np.pi * (turns - xp.round(turns)))
        waves = xp.concatenate([xp.ones_like(angles[:1]), xp.cos(angles), xp.sin(angles)])
        return Mode(waves, waves * xp.concatenate([variances, variances[1:]])[:, None])

    def _count(self, kernel: Any) -> int:
        if concrete(kernel.lengthscale) is None:
            self.seen = False
            return _UNSEEN_HARMONICS
        most = _HARMONICS[-1]
        dropped = 1 - _cosine_series(kernel.shape(np.cos(_angles(most)), np), most, np.matmul).cumsum()
        if not dropped[most] <= self.tol:
            raise NoModesError(f"{kernel} needs more than {most} harmonics. Give it a longer lengthscale.")
        return next(count for count in _HARMONICS if dropped[count] <= self.tol)


def variances_of_harmonics(kernel: Any, count: int, dtype: Any) -> Array:
    """Those from 0 to `count` of a kernel with a `shape`."""
    return _cosine_series(kernel.shape(np.cos(_angles(count)).astype(dtype), xp), count, dot)


def _angles(count: int) -> np.ndarray:
    return np.pi * (np.arange(2 * count) + 0.5) / (2 * count)


def _cosine_series(values: Array, count: int, multiply: Any) -> Array:
    """The coefficients 0 to `count` of an even function with these values at `_angles`."""
    orders = np.arange(count + 1)[:, None]
    return multiply((np.cos(orders * _angles(count)) * (1 + (orders > 0)) / (2 * count)).astype(values.dtype), values)
