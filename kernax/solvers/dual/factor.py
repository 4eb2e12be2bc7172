"""What a dual solver must be able to do with B = S K S + λI. Factors are never differentiated."""

import abc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.linalg.system import System
from kernax.linalg.tiles import TileFunction
from kernax.parameters import Module
from kernax.precision import Array, dot
from kernax.solvers.base import Report, residual_limit

_MOST_CHECKED_OUTPUTS = 32


class Factor(Module):
    """Whatever makes solving with B quick. Right-hand sides are (N, t), and zero in rows of weight zero."""

    @abc.abstractmethod
    def solve(self, R: Array) -> Array:
        """B⁻¹R."""

    def quadratic(self, R: Array) -> Array:
        """diag(RᵀB⁻¹R)."""
        return jnp.sum(R * self.solve(R), axis=0)

    def gram(self, R: Array) -> Array:
        """RᵀB⁻¹R."""
        return dot(R.T, self.solve(R))

    def logdet(self) -> Array:
        """log det B, which only a direct factor knows."""
        raise NotImplementedError

    def only_if(self, needed: Array) -> "Factor":
        """This factor, free to skip further work unless `needed`.

        With `needed` computed from the solves, XLA knows that they are over, and inverts in place instead of on a copy.
        """
        return self

    def inverse_tiles(self) -> TileFunction:
        """The lower tiles of B⁻¹, which only a direct factor knows."""
        raise NotImplementedError

    @abc.abstractmethod
    def sound(self) -> Array:
        """Whether the factorisation succeeded, judged before any solve."""

    def invertible(self) -> Array:
        """Whether `solve` inverts B itself, as the objectives need, rather than a part of it."""
        return self.sound()

    def matvec(self, system: System, V: Array) -> Array:
        """B · V, through which derivatives pass."""
        return system.matvec(V)

    def explained_variance(self, system: System, R: Array, prior: Array) -> Array:
        """diag(RᵀB⁻¹R), differentiable, and accurate enough to be taken off the variances `prior`."""
        return _quadratic(system, self, R)

    def explained_covariance(self, system: System, R: Array, prior: Array) -> Array:
        """RᵀB⁻¹R, likewise."""
        return dot(R.T, solve(system, self, R))

    def report(self, system: System, alpha: Array, target: Array, Y: Array) -> Report:
        """Judge the solution `alpha` of B α = target by its true residual, relative to Y."""
        residual = true_residual(system, alpha, target, Y)
        ok = self.sound() & (residual <= residual_limit(system.dtype))
        return Report(type(self).__name__.removesuffix("Factor"), ok, residual, system.active.sum())

    def unexplained(self, H: Array) -> Array:
        """What a singular B adds to B⁺H when the trend is estimated."""
        return jnp.zeros_like(H)


def relative_norm(columns: Array, reference: Array) -> Array:
    """The largest ‖column‖ / ‖reference column‖."""
    columns, reference = lax.stop_gradient((columns, reference))
    # Squares of very large or very small targets would leave the floating-point range.
    unit = jnp.abs(reference).max(axis=0)
    size, scale = (jnp.linalg.norm(array / jnp.where(unit > 0, unit, 1), axis=0) for array in (columns, reference))
    return jnp.max(size / jnp.where(scale > 0, scale, 1))


def true_residual(system: System, alpha: Array, target: Array, Y: Array) -> Array:
    """‖Bα − target‖ / ‖Y‖ for the worst output; for many, an estimate of the root of the sum of their squares."""
    if Y.shape[1] <= _MOST_CHECKED_OUTPUTS:
        return relative_norm(system.matvec(alpha) - target, Y)
    # Checking each would double the cost of the solve, and a random sum errs by as much as its worst term.
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (Y.shape[1], 4)).astype(Y.dtype)
    peak = jnp.abs(Y).max(axis=0)
    size = jnp.where(peak > 0, peak * jnp.linalg.norm(Y / peak, axis=0), 1)
    mixing = signs / size[:, None]
    return jnp.linalg.norm(system.matvec(dot(alpha, mixing)) - dot(target, mixing), axis=0).max()


def solve(system: System, factor: Factor, R: Array) -> Array:
    """B⁻¹R, differentiated implicitly."""
    return lax.custom_linear_solve(
        partial(factor.matvec, system), R, lambda _, columns: factor.solve(columns), symmetric=True
    )


@jax.custom_jvp
def _quadratic(system: System, factor: Factor, R: Array) -> Array:
    return factor.quadratic(R)


@_quadratic.defjvp
def _quadratic_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _quadratic(*primals), jax.jvp(lambda *args: jnp.sum(args[2] * solve(*args), axis=0), primals, tangents)[1]
