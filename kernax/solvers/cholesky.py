"""The tiled Cholesky solver."""

import jax
import jax.numpy as jnp
import numpy as np

from kernax.linalg import cholesky
from kernax.linalg.system import System, stores_tiles
from kernax.linalg.tiles import TileFunction, padded_size, tile_size
from kernax.parameters import replace
from kernax.precision import Array, dot, transforming
from kernax.solvers.base import NOT_FINITE, Job, Solution, SolverError
from kernax.solvers.dual.detrending import scaled
from kernax.solvers.dual.factor import Factor
from kernax.solvers.dual.solver import DualSolver
from kernax.solvers.problem import Problem

# Jitter to try, as powers of eps times the mean diagonal: 3e-13, 7e-11 and 1e-8 in float64.
_JITTER_EXPONENTS = (0.8, 0.65, 0.5)


def least_pivot(rows: Array, dtype: np.dtype) -> Array:
    """A squared pivot below this share of its diagonal entry is rounding, not signal."""
    return 16 * float(np.finfo(dtype).eps) * rows**0.5


class CholeskyFactor(Factor):
    """B = LLᵀ in packed lower tiles."""

    triangular: cholesky.Triangular
    count: Array
    pivots: Array
    pivots_ok: Array

    def solve(self, R: Array) -> Array:
        return cholesky.solve_upper(self.triangular, self.count, cholesky.solve_lower(self.triangular, self.count, R))

    def quadratic(self, R: Array) -> Array:
        return jnp.sum(cholesky.solve_lower(self.triangular, self.count, R) ** 2, axis=0)

    def gram(self, R: Array) -> Array:
        whitened = cholesky.solve_lower(self.triangular, self.count, R)
        return dot(whitened.T, whitened)

    def logdet(self) -> Array:
        return 2 * jnp.sum(jnp.log(self.pivots))

    def only_if(self, needed: Array) -> "CholeskyFactor":
        return replace(self, count=jnp.where(needed, self.count, 0))

    def inverse_tiles(self) -> TileFunction:
        return cholesky.invert(self.triangular, self.count)

    def sound(self) -> Array:
        return self.pivots_ok


class Cholesky(DualSolver):
    """Solve exactly by a tiled Cholesky factorisation: n³/3 operations and n²/2 numbers of memory.

    Each fit is judged by its pivots and its true residual. If it fails on concrete arrays, the least jitter that works
    is added to λ and shown in `fit.report`.

    Example:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF(), lam=0.1, solver=kx.Cholesky()).fit([0.0, 1.0], [1.0, 2.0]).report.solver
        'Cholesky'
    """

    def factorise(self, system: System) -> CholeskyFactor:
        capacity = len(system.X) // system.size
        triangular, pivots = cholesky.factorise(system.tile, capacity, system.count, system.size, system.dtype)
        rounding = least_pivot(system.active.sum().astype(system.dtype), system.dtype)
        return CholeskyFactor(triangular, system.count, pivots, jnp.all(pivots**2 > rounding * system.diagonal()))

    def memory_needed(self, problem: Problem, job: Job) -> float:
        rows = padded_size(len(problem.data.X))
        squares = 3.5 if job == "held_out" else 1 if job == "fit" and stores_tiles(problem.data.X) else 0.5
        return (squares * rows + 3 * tile_size(rows) + 8 * problem.data.y.shape[1]) * rows * problem.dtype.itemsize

    def attempt(self, problem: Problem) -> Solution | None:
        """The fit without jitter, or None if it is concrete and failed."""
        solution = super().fit(problem)
        return solution if transforming() or solution[2].ok else None

    def fit(self, problem: Problem) -> Solution:
        return self.attempt(problem) or self.fit_with_jitter(problem)

    def fit_with_jitter(self, problem: Problem) -> Solution:
        """Raise λ by a few roundings of K until the fit succeeds."""
        typical = float(_mean_diagonal(problem))
        if not np.isfinite(typical):
            raise SolverError(NOT_FINITE)
        for exponent in _JITTER_EXPONENTS:
            jitter = typical * float(np.finfo(problem.dtype).eps) ** exponent
            if solution := self.attempt(replace(problem, lam=np.asarray(problem.lam + jitter))):
                note = f"K + λI is singular to working precision, so {jitter:.2g} was added to λ."
                return solution[0], solution[1], replace(solution[2], jitter=jitter, note=note)
        raise SolverError(
            f"K + λI is not positive definite at lam={problem.lam}, even with jitter of {jitter:.2g}. Raise lam, check "
            "the kernel with kernax.testing.check_kernel, or use solver=Eigen(), which takes indefinite matrices."
        )


@jax.jit
def _mean_diagonal(problem: Problem) -> Array:
    system = scaled(problem)[0]
    return jnp.mean(system.diagonal(), where=system.active)
