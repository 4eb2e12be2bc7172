"""What a dual solver must be able to do with B = S K S + λI. Factors are never differentiated."""

import abc
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.arrays import Array, dot, stop_gradient, transforming, xp
from kernax.engine import host_factors
from kernax.kernels.base import Kernel
from kernax.linalg.system import System
from kernax.linalg.tiles import TileFunction, padded_size, tile_side, tiles_of
from kernax.parameters import Struct, replace
from kernax.precision import broadcasting
from kernax.solvers.base import Job, Report, Solver, residual_limit
from kernax.solvers.problem import Problem

_MOST_CHECKED_OUTPUTS = 32

_MOST_UNPADDED = 128


class Inverse(NamedTuple):
    """B⁻¹, as its lower tiles and as R ↦ RᵀB⁻¹R."""

    tile: TileFunction
    gram: Callable[[Array], Array]


class Factor(Struct):
    """Whatever makes solving with B quick. Right-hand sides are (N, t), and zero in rows of weight zero."""

    # Whether it is made of whole matrices, which the host can use.
    is_whole: ClassVar[bool] = False

    @abc.abstractmethod
    def solve(self, R: Array) -> Array:
        """B⁻¹R."""

    def quadratic(self, R: Array) -> Array:
        """diag(RᵀB⁻¹R)."""
        return xp.sum(R * self.solve(R), axis=0)

    def logdet(self) -> Array:
        """log det B, which only a direct factor knows."""
        raise NotImplementedError

    @property
    @abc.abstractmethod
    def rows(self) -> int:
        """N."""

    @property
    def factored_rows(self) -> int:
        """The rows of its largest triangle."""
        return self.rows

    @property
    def spare_memory(self) -> float:
        """The bytes that its budget leaves for the right-hand sides of variances."""
        return np.inf

    def whole_inverse(self, ok: Array) -> Array:
        """B⁻¹, which may take over the factor's memory. `ok` says whether the solves, which come first, succeeded."""
        raise NotImplementedError

    def inverse_diagonal(self, ok: Array) -> Array:
        """diag(B⁻¹), likewise."""
        return self.whole_inverse(ok).diagonal()

    def inverse(self, ok: Array) -> Inverse:
        """The same, for a caller that does not need it whole."""
        matrix = self.whole_inverse(ok)
        return Inverse(tiles_of(matrix, tile_side(len(matrix))), lambda R: dot(R.T, dot(matrix, R)))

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
        return _quadratic(system, self, R) if transforming() else self.quadratic(R)

    def explained_covariance(self, system: System, R: Array, prior: Array) -> Array:
        """RᵀB⁻¹R, likewise."""
        return dot(R.T, solve(system, self, R))

    def report(self, system: System, alpha: Array, target: Array, Y: Array) -> Report:
        """Judge the solution `alpha` of B α = target by its true residual, relative to Y."""
        residual = true_residual(system, alpha, target, Y)
        ok = self.sound() & (residual <= residual_limit(system.dtype))
        return Report("Cholesky", ok, residual, system.active.sum())

    def unexplained(self, H: Array) -> Array:
        """What a singular B adds to B⁺H when the trend is estimated."""
        return xp.zeros_like(H)


class Factoriser(Solver):
    """A solver that can prepare to solve with B."""

    @abc.abstractmethod
    def factorise(self, system: System) -> Factor:
        """Prepare to solve with `system`. Traceable, and never differentiated."""

    def suits_host(self, kernel: Kernel, X: Array) -> bool:
        """Whether the host should factor the system of these rows."""
        return not self.iterates and host_factors(kernel, X)

    def padded_rows(self, rows: int) -> int:
        """The rows of the system that XLA is given."""
        # Under a user's transform each shape is compiled anyway, and a small matrix is quickest as one tile.
        return rows if transforming() and rows <= _MOST_UNPADDED else padded_size(rows)

    def lay_out(self, problem: Problem, job: Job, host: bool = True) -> Problem:
        rows = len(problem.data.X)
        if host and self.suits_host(problem.kernel, problem.data.X):
            return replace(problem, data=problem.data.padded(rows), on_host=True)
        return problem.for_xla(problem.data.padded(self.padded_rows(rows)))


def relative_norm(columns: Array, reference: Array) -> Array:
    """The largest ‖column‖ / ‖reference column‖."""
    columns, reference = stop_gradient((columns, reference))
    # Squares of very large or very small targets would leave the floating-point range.
    unit = xp.abs(reference).max(axis=0)
    size, scale = (xp.linalg.norm(array / xp.where(unit > 0, unit, 1), axis=0) for array in (columns, reference))
    return xp.max(size / xp.where(scale > 0, scale, 1))


def true_residual(system: System, alpha: Array, target: Array, Y: Array) -> Array:
    """‖Bα − target‖ / ‖Y‖ for the worst output; for many, an estimate of the root of the sum of their squares."""
    if Y.shape[1] <= _MOST_CHECKED_OUTPUTS:
        return relative_norm(system.matvec(alpha) - target, Y)
    # Checking each would double the cost of the solve, and a random sum errs by as much as its worst term.
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (Y.shape[1], 4)).astype(Y.dtype)
    peak = xp.abs(Y).max(axis=0)
    size = xp.where(peak > 0, peak * xp.linalg.norm(Y / peak, axis=0), 1)
    mixing = signs / size[:, None]
    return xp.linalg.norm(system.matvec(dot(alpha, mixing)) - dot(target, mixing), axis=0).max()


def solve(system: System, factor: Factor, R: Array) -> Array:
    """B⁻¹R, differentiated implicitly."""
    if not transforming():
        return factor.solve(R)
    return lax.custom_linear_solve(
        partial(factor.matvec, system), R, lambda _, columns: factor.solve(columns), symmetric=True
    )


@jax.custom_jvp
def _quadratic(system: System, factor: Factor, R: Array) -> Array:
    return factor.quadratic(R)


@_quadratic.defjvp
@broadcasting
def _quadratic_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _quadratic(*primals), jax.jvp(lambda *args: jnp.sum(args[2] * solve(*args), axis=0), primals, tangents)[1]
