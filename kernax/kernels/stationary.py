"""Kernels that depend on x − z alone."""

import abc
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kernax.kernels.base import Kernel, scalar
from kernax.kernels.distance import column_sum, squared_distance, weighted
from kernax.kernels.guess import Guess
from kernax.parameters import positive, replace
from kernax.precision import Array, safe_sqrt


def per_column(kernel: Kernel, name: str, X: Array) -> Array:
    """A parameter that is one number or one per column of X."""
    value = jnp.asarray(getattr(kernel, name), X.dtype)
    if value.shape not in ((), X.shape[1:]):
        raise ValueError(
            f"{type(kernel).__name__}: {name} has shape {value.shape}, but its inputs have {X.shape[1]} columns. "
            "Give one number, or one per column."
        )
    return value


class Radial(Kernel):
    """A kernel that is a function of r² = Σ_c ((x_c − z_c) / ℓ_c)². Subclass it and define `profile`.

    Set `smooth = False` in a subclass whose slope in r² is unbounded at 0; its distances then never round.

    Attributes:
        lengthscale: ℓ, one number or one per column.

    Example:
        >>> import kernax as kx
        >>> class InverseMultiquadric(kx.Radial):
        ...     def profile(self, r2):
        ...         return (1 + r2) ** -0.5
        >>> InverseMultiquadric(lengthscale=4.0)([0.0], [3.0])
        array([[0.8]])
    """

    lengthscale: Array = positive(1.0)

    smooth: ClassVar[bool] = True

    @abc.abstractmethod
    def profile(self, r2: Array) -> Array:
        """k as an elementwise function of r²."""

    def block(self, X: Array, Z: Array, dtype: Any) -> Array:
        weights = per_column(self, "lengthscale", X) ** -2
        return self.profile(squared_distance(X, Z, weights, dtype, self.smooth)).astype(dtype)

    def diagonal(self, X: Array, dtype: Any) -> Array:
        per_column(self, "lengthscale", X)
        return self.profile(jnp.zeros(len(X), dtype)).astype(dtype)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        # Typical pairs of rows are then about one lengthscale apart.
        typical = guess.spread(self.lengthscale.shape) * np.sqrt(guess.X.shape[1])
        return replace(self, lengthscale=typical * _variety(guess)), 1.0


def _variety(guess: Guess) -> float:
    """A factor on a typical lengthscale, down to the spacing of the rows."""
    return guess.factor(min(0.3, 3 * len(guess.X) ** (-1 / guess.X.shape[1])), 4)


class RBF(Radial):
    """The Gaussian kernel exp(−r²/2), with r = ‖(x − z) / lengthscale‖. For very smooth functions.

    Example:
        >>> RBF(lengthscale=[1.0, 3.0])([[0.0, 0.0]], [[0.0, 3.0]]).round(4)
        array([[0.6065]])
    """

    def profile(self, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)


class Matern(Radial):
    """The Matérn kernel, with s = √(2ν) · ‖(x − z) / lengthscale‖. The smaller ν, the rougher the function.

    ν = 0.5: e⁻ˢ.  ν = 1.5: (1 + s) e⁻ˢ.  ν = 2.5: (1 + s + s²/3) e⁻ˢ.

    Example:
        >>> Matern(lengthscale=2.0, nu=0.5)([0.0], [2.0]).round(4)
        array([[0.3679]])
    """

    nu: float = eqx.field(default=2.5, static=True, converter=float)

    def __check_init__(self) -> None:
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"Matern: nu must be 0.5, 1.5 or 2.5, got {self.nu}. For the limit of large nu, use RBF.")

    @property
    def smooth(self) -> bool:  # type: ignore[override]
        return self.nu > 0.5

    def profile(self, r2: Array) -> Array:
        return _smooth_matern(r2, self.nu) if self.smooth else jnp.exp(-safe_sqrt(r2))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _smooth_matern(r2: Array, nu: float) -> Array:
    s = safe_sqrt(2 * nu * r2)
    return (1 + s if nu == 1.5 else 1 + s + s * s * (1 / 3)) * jnp.exp(-s)


@_smooth_matern.defjvp
def _smooth_matern_jvp(nu: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The slope in r² is finite at 0, which the chain rule through the root would lose.
    s = safe_sqrt(2 * nu * primals[0])
    slope = (-1.5 if nu == 1.5 else -5 / 6 * (1 + s)) * jnp.exp(-s)
    return _smooth_matern(primals[0], nu), slope * tangents[0]


class RationalQuadratic(Radial):
    """(1 + r² / 2α)^−α, with r = ‖(x − z) / lengthscale‖: a mixture of RBFs of many lengthscales.

    Example:
        >>> RationalQuadratic(lengthscale=1.0, alpha=1.0)([0.0], [2.0]).round(4)
        array([[0.3333]])
    """

    alpha: Array = positive(1.0)

    def profile(self, r2: Array) -> Array:
        alpha = scalar(self, "alpha", r2.dtype)
        return jnp.exp(-alpha * jnp.log1p(r2 * (0.5 / alpha)))


class Laplacian(Kernel):
    """exp(−Σ_c |x_c − z_c| / ℓ_c), on the L1 distance. `lengthscale` is one number or one per column.

    Example:
        >>> Laplacian(lengthscale=3.0)([[0.0, 0.0]], [[1.0, 2.0]]).round(4)
        array([[0.3679]])
    """

    lengthscale: Array = positive(1.0)

    def block(self, X: Array, Z: Array, dtype: Any) -> Array:
        weights = 1 / per_column(self, "lengthscale", X)
        return jnp.exp(-weighted(lambda weights: column_sum(jnp.abs, X, Z, weights, dtype), weights, X.shape[1]))

    def diagonal(self, X: Array, dtype: Any) -> Array:
        per_column(self, "lengthscale", X)
        return jnp.ones(len(X), dtype)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        typical = 2 * guess.spread(self.lengthscale.shape) * guess.X.shape[1]
        return replace(self, lengthscale=typical * _variety(guess)), 1.0


class Periodic(Kernel):
    """exp(−2 Σ_c sin²(π (x_c − z_c) / p_c) / ℓ_c²). `lengthscale` and `period` are one number or one per column.

    The sum over columns keeps the kernel positive definite, which a Euclidean distance inside the sine would not.

    Example:
        >>> Periodic(lengthscale=1.0, period=7.0)([0.0], [14.0]).round(4)
        array([[1.]])
    """

    lengthscale: Array = positive(1.0)
    period: Array = positive(1.0)

    multimodal: ClassVar[bool] = True

    def block(self, X: Array, Z: Array, dtype: Any) -> Array:
        # This is an RBF on each column wrapped round a circle, which takes n + m sines instead of n·m.
        origin, period = jax.lax.stop_gradient(Z[0]), per_column(self, "period", X)
        weights = per_column(self, "lengthscale", X) ** -2

        def on_circles(inputs: Array) -> Array:
            angle = 2 * np.pi * (inputs - origin) / period
            return jnp.hstack([jnp.sin(angle), jnp.cos(angle)])

        weights = jnp.tile(weights, 2) if weights.size > 1 else weights
        return jnp.exp(-0.5 * squared_distance(on_circles(X), on_circles(Z), weights, dtype))

    def diagonal(self, X: Array, dtype: Any) -> Array:
        per_column(self, "lengthscale", X), per_column(self, "period", X)
        return jnp.ones(len(X), dtype)

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        periods = [guess.period(column) for column in range(min(self.period.size, guess.X.shape[1]))]
        lengthscale = np.full_like(self.lengthscale, np.sqrt(guess.X.shape[1]) * guess.factor(0.5, 3))
        return replace(self, lengthscale=lengthscale, period=np.resize(periods, self.period.shape)), 1.0
