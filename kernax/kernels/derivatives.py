"""The covariance of a function's slopes, which is the kernel's derivative in each argument.

Each row is differentiated along one direction of its own, so a tile's derivative is one pass in forward mode. For a
radial kernel that pass is a few matrix products.
"""

import copy
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, transforming
from kernax.engine import engine, nearby
from kernax.kernels.base import Features, Kernel
from kernax.kernels.channels import Stacked, ValueAndSlopes
from kernax.kernels.distance import small_tiles
from kernax.kernels.guess import Guess
from kernax.kernels.waves import Frequencies, Waves

# Steps, in spreads of the inputs, at one of which differences must bear out a user's kernel, and how closely.
_STEPS, _AGREEMENT = 10.0 ** -np.arange(1, 7), 0.01

# A tile costs about so many of the plain kernel's.
_PASSES = 5

# Rows from which the size of the slopes is guessed, and half the step between differences there.
_GUESS_ROWS, _GUESS_STEP = 128, 1e-4


def _between(kernel: Kernel, left: tuple[Array, ...], right: tuple[Array, ...], dtype: DTypeLike) -> Array:
    """The covariance of a f(x) + u · ∇f(x) with b f(z) + v · ∇f(z), for the rows (x, a, u) and (z, b, v)."""
    (X, a, U), (Z, b, V) = left, right

    def against(Z: Array) -> Array:
        values, slopes = jax.jvp(lambda X: kernel.block(X, Z, dtype), (X,), (U,))
        return a.astype(dtype) * values + slopes

    values, slopes = jax.jvp(against, (Z,), (V,))
    return b.T.astype(dtype) * values + slopes


@small_tiles()
def _own(kernel: Kernel, rows: tuple[Array, ...], dtype: DTypeLike) -> Array:
    """The diagonal of `_between`."""
    return jax.vmap(lambda *row: _between(kernel, row, row, dtype)[0, 0])(*(part[:, None] for part in rows))


class WithSlopes(Stacked):
    """The kernel of rows that are values and slopes."""

    kernel: Kernel = eqx.field(metadata={"path": "kernel"})
    channels: ValueAndSlopes

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return _between(self.kernel, self.channels.split(X), self.channels.split(Z), dtype)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return _own(self.kernel, self.channels.split(X), dtype)

    def host_cost(self, columns: int) -> float:
        return _PASSES * super().host_cost(columns)

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        return [Waves(self.channels.read(lambda points: frequencies.matrix(self.kernel, points, anchors[:, :-1]), X))]

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        # The slopes' size follows from the lengthscales, so a rehearsal with the same draws finds it.
        kernel, size = self.started(guess._replace(rng=copy.deepcopy(guess.rng), used=copy.copy(guess.used)), 1.0)
        (points, is_value, direction), inner = (
            self.channels.split(guess.X[:_GUESS_ROWS]),
            cast(WithSlopes, kernel).kernel,
        )
        with engine(host=True):
            left, right = points - _GUESS_STEP * direction, points + _GUESS_STEP * direction
            ends = ((left, left), (right, right), (left, right))
            first, last, between = (inner.runnable().block(*pair, points.dtype).diagonal() for pair in ends)
        gain = float(np.mean(is_value[:, 0] * first + (first + last - 2 * between) / (2 * _GUESS_STEP) ** 2)) / size
        return self.started(guess, gain if 0 < gain < np.inf else 1.0)


class Along(Kernel):
    """The covariance of the slope of f(x) along a `direction` (d,) with f(z), and with itself on the diagonal."""

    kernel: Kernel
    direction: Array

    def _tangent(self, X: Array) -> Array:
        return jnp.broadcast_to(self.direction.astype(X.dtype), X.shape)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return jax.jvp(lambda X: self.kernel.block(X, Z, dtype), (X,), (self._tangent(X),))[1]

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return _own(self.kernel, (X, jnp.zeros_like(X[:, :1]), self._tangent(X)), dtype)

    def feature_count(self, columns: int) -> float:
        return self.kernel.feature_count(columns)

    def features(self, X: Array) -> Features:
        (_, variances), (slopes, _) = jax.jvp(self.kernel.features, (X,), (self._tangent(X),))
        return slopes, variances


@nearby
@jax.jit
def _variances_of_slopes(kernel: Kernel, X: Array, direction: Array) -> tuple[Array, Array, Array]:
    """At a few rows: by JAX, by differences over each of the steps, and the rounding of those."""

    @small_tiles()
    def by_differences(step: Array, x: Array) -> Array:
        ends = x + step * jnp.stack([direction, -direction])
        values = kernel.block(ends, ends, X.dtype)
        return jnp.stack([2 * values.trace() - values.sum(), 1e-15 * jnp.abs(values).sum()]) / (2 * step) ** 2

    found = jax.vmap(jax.vmap(by_differences, (None, 0)), (0, None))(_STEPS, X)
    return Along(kernel, direction).diagonal(X, X.dtype), found[..., 0], found[..., 1]


def require_smooth(kernel: Kernel, X: Any) -> None:
    """Refuse a kernel whose functions have no slopes, or whose formula hides them from JAX, as √‖x − z‖² does."""
    for part in kernel.nested_kernels():
        if not part.smooth:
            raise ValueError(f"The functions of {part} have no slopes. Use a smooth kernel, such as Matern(nu=2.5).")
    if transforming() or kernel.is_closed():
        return
    X = np.asarray(X[:: -(-len(X) // _GUESS_ROWS)], float)
    spread = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1.0)
    direction = spread * np.random.RandomState(0).uniform(0.5, 1, X.shape[1])
    with engine(host=True):
        claimed, measured, rounding = map(np.asarray, _variances_of_slopes(kernel, X[[0, -1]], direction))
        agrees = np.abs(measured - claimed) <= _AGREEMENT * np.abs(measured) + rounding
    if not agrees.any(axis=0).all():
        raise ValueError(
            f"{kernel} is not twice differentiable where x = z. If it takes the root of a squared distance, add 1e-12 "
            "under the root, or build it from Matern, as in Matern().after(fn)."
        )
