"""The Cholesky solver."""

import abc
from collections.abc import Iterable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, dot, transforming, xp
from kernax.engine import engine, host_available, on_host, program
from kernax.linalg import cholesky
from kernax.linalg.lapack import divide, inverse_from_root, invert_root, least_pivot, upper_root
from kernax.linalg.system import System, stores_tiles
from kernax.linalg.tiles import dense, padded_size, tile_side, tile_size
from kernax.solvers.base import NOT_FINITE, Job, SolverError
from kernax.solvers.dual.detrending import scaled
from kernax.solvers.dual.factor import Factor, Inverse
from kernax.solvers.dual.solver import DirectSolver
from kernax.solvers.problem import Problem

# Jitter to try, as powers of eps times the mean diagonal: 3e-13, 7e-11 and 1e-8 in float64.
_JITTER_EXPONENTS = (0.8, 0.65, 0.5)


def jitter_ladder(typical: float, dtype: np.dtype) -> Iterable[float]:
    """What to add to λ in turn, where the diagonal is of this size."""
    if not np.isfinite(typical):
        raise SolverError(NOT_FINITE)
    return (typical * float(np.finfo(dtype).eps) ** exponent for exponent in _JITTER_EXPONENTS)


class _Triangle(Factor):
    """B = LLᵀ, where `pivots` is the diagonal of L."""

    pivots: Array
    pivots_ok: Array

    @abc.abstractmethod
    def whiten(self, R: Array) -> Array:
        """L⁻¹R."""

    @property
    def rows(self) -> int:
        return len(self.pivots)

    def quadratic(self, R: Array) -> Array:
        whitened = self.whiten(R)
        return jnp.sum(whitened**2, axis=0) if transforming() else np.einsum("ij,ij->j", whitened, whitened)

    def logdet(self) -> Array:
        return 2 * xp.sum(xp.log(self.pivots))

    def sound(self) -> Array:
        return self.pivots_ok


class WholeFactor(_Triangle):
    """Lᵀ, stored whole."""

    upper: Array

    is_whole: ClassVar[bool] = True

    def whiten(self, R: Array) -> Array:
        return divide(self.upper, R, True)

    def solve(self, R: Array) -> Array:
        return divide(self.upper, self.whiten(R), False)

    def whole_inverse(self, ok: Array) -> Array:
        return inverse_from_root(self.upper)

    def inverse_diagonal(self, ok: Array) -> Array:
        return np.einsum("ij,ij->i", half := invert_root(self.upper), half)


class TiledFactor(_Triangle):
    """L in packed lower tiles, of which `count` rows are in use."""

    triangular: cholesky.Triangular
    count: Array

    def whiten(self, R: Array) -> Array:
        return cholesky.solve_lower(self.triangular, self.count, R)

    def solve(self, R: Array) -> Array:
        return cholesky.solve_upper(self.triangular, self.count, self.whiten(R))

    def inverse(self, ok: Array) -> Inverse:
        # Depending on `ok` tells XLA that the solves are over, so that it inverts in place and not on a copy.
        tile, whiten = cholesky.invert(self.triangular, jnp.where(ok, self.count, 0))
        return Inverse(tile, lambda R: dot((whitened := whiten(R)).T, whitened))

    def whole_inverse(self, ok: Array) -> Array:
        return dense(self.inverse(ok).tile, self.rows, tile_side(self.rows), self.pivots.dtype)


class Cholesky(DirectSolver):
    """Solve exactly by a Cholesky factorisation: n³/3 operations, and for large n, n²/2 numbers of memory.

    Each fit is judged by its pivots and its true residual. If it fails on concrete arrays, the least jitter that works
    is added to λ and shown in `fit.report`.

    Examples:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF(), lam=0.1, solver=kx.Cholesky()).fit([0.0, 1.0], [1.0, 2.0]).report.solver
        'Cholesky'
    """

    def factorise(self, system: System) -> Factor:
        def sound(pivots: Array) -> Array:
            rounding = least_pivot(system.active.sum().astype(system.dtype), system.dtype)
            return xp.all(pivots**2 > rounding * system.diagonal())

        if on_host() or system.size == len(system.X):
            upper = upper_root(system.matrix())
            return WholeFactor(pivots := upper.diagonal().copy(), sound(pivots), upper)
        capacity = len(system.X) // system.size
        triangular, pivots = cholesky.factorise(system.tile, capacity, system.count, system.size, system.dtype)
        return TiledFactor(pivots, sound(pivots), triangular, system.count)

    def cost(self, problem: Problem, job: Job) -> float:
        rows, outputs = problem.data.y.shape
        return rows**3 / 3 + 4 * rows**2 * outputs

    def memory_needed(self, problem: Problem, job: Job) -> float:
        rows = padded_size(len(problem.data.X))
        squares = 1 if job == "fit" and stores_tiles(problem.data.X) else 0.5
        squares = 3.5 if job == "held_out" else 2 if self.suits_host(problem.kernel, problem.data.X) else squares
        return (squares * rows + 3 * tile_size(rows) + 8 * problem.data.y.shape[1]) * rows * problem.dtype.itemsize

    def jitters(self, problem: Problem) -> Iterable[float]:
        with engine(host_available()):
            typical = float(_mean_diagonal(self.lay_out(problem, "fit")))
        return jitter_ladder(typical, problem.dtype)

    def failure(self, problem: Problem) -> str:
        return (
            f"K + λI is not positive definite at lam={problem.lam}, even with jitter. Raise lam, check the kernel "
            "with kernax.testing.check_kernel, or use solver=Eigen(), which takes indefinite matrices."
        )


@program
def _mean_diagonal(problem: Problem) -> Array:
    system = scaled(problem).system
    return xp.mean(system.diagonal(), where=system.active)
