"""The likelihood and cross-validation from the normal equations, and the passes over the rows."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from kernax.arrays import Array, dot, safe_sqrt
from kernax.kernels import Kernel
from kernax.linalg.tiles import padded_size
from kernax.precision import full_precision
from kernax.solvers.base import Evidence, Folds, HeldOut, Job, Solver, nan_unless, residual_limit
from kernax.solvers.features.equations import (
    Basis,
    Normal,
    excess,
    least_quadratic,
    misfit,
    moments,
    solve_normal,
    spread,
    well_conditioned,
)
from kernax.solvers.folds import fold_memory, leave_folds_out
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data, Pass

# Up to this many rows are padded, so that nearby sizes share compiled code. More are never copied.
_MOST_PADDED_ROWS = 16384


class FeatureSolver(Solver):
    """A solver that works with m × m normal equations. A subclass gives the basis, and finishes a fit."""

    # Arrays of M × M numbers, and of a chunk's rows by M, that a fit holds at its peak. Derivatives double them.
    squares: ClassVar[int] = 8
    blocks: ClassVar[int] = 4

    @abc.abstractmethod
    def basis(self, problem: Problem) -> Basis:
        """Coordinates in which the normal equations lose little precision."""

    @abc.abstractmethod
    def basis_size(self, kernel: Kernel, columns: int) -> float:
        """m."""

    @abc.abstractmethod
    def chunk_rows(self, problem: Problem) -> int:
        """The most rows to handle at a time."""

    def width(self, problem: Problem) -> int:
        """m, for this problem."""
        return int(self.basis_size(problem.kernel, problem.data.X.shape[1]))

    def sweep(self, visit: Any, shared: Any, problem: Problem, **options: Any) -> tuple[Any, Any]:
        """One `Pass` over the rows."""
        size = min(padded_size(len(problem.data.X)), self.chunk_rows(problem))
        return Pass(visit, size, **options).over(problem.data, shared)

    def total(self, visit: Any, shared: Any, problem: Problem) -> Any:
        """The sum of `visit` over the rows."""
        return self.sweep(visit, shared, problem)[0]

    def lay_out(self, problem: Problem, job: Job, host: bool = True) -> Problem:
        data = problem.data
        return problem.for_xla(data.padded() if len(data.X) <= _MOST_PADDED_ROWS else data)

    def memory_needed(self, problem: Problem, job: Job) -> float:
        (rows, outputs), columns = problem.data.y.shape, problem.data.X.shape[1]
        width = self.width(problem) + (columns + 1 if problem.trend.kind == "linear" else 1) + outputs
        working = width * (self.squares * (width - outputs) + self.blocks * min(rows, self.chunk_rows(problem)))
        if job == "fit":
            return 8 * working
        # A compiled objective holds the rows themselves.
        return 8 * (2 * working + 2 * rows * (columns + outputs + 1) + (job == "held_out") * 8 * rows * outputs)

    def normal(self, basis: Basis, problem: Problem) -> Normal:
        """Build the normal equations, and solve them."""
        return solve_normal(basis, self.total(moments, basis, problem))

    def evidence(self, problem: Problem) -> Evidence:
        basis, lam, weight = self.basis(problem), problem.lam, problem.data.weight.astype(problem.lam.dtype)
        normal = self.normal(basis, problem)
        # Summing the residuals anew avoids yᵀy − bᵀu, which cancels when there is little noise.
        sums = self.total(misfit, (basis.design, basis.expand(normal.u)), problem)
        quadratic = least_quadratic(basis, normal.u, sums)

        # det(I + ΦᵀS²Φ/λ) is the determinant of θ's precision, times that of the covariance of its trend part.
        logdet = -2 * (jnp.sum(jnp.log(jnp.diagonal(normal.root) * jnp.sqrt(basis.lam))) + basis.log_volume())
        if problem.trend.kind != "zero":
            with full_precision():
                trend_root = jnp.linalg.qr(spread(basis, normal)[self.width(problem) :].T)[1]
            logdet += 2 * jnp.sum(jnp.log(jnp.abs(jnp.diagonal(trend_root))))
        logdet += jnp.sum(jnp.log(jnp.where(weight > 0, lam / jnp.where(weight > 0, weight, 1), 1)))

        accurate = jnp.all(excess(basis, normal, sums) / lam <= residual_limit(problem.dtype) * (quadratic + 1))
        # Adding tr(S²(K − Q))/λ makes this a lower bound on the likelihood of K (Titsias, 2009).
        result = Evidence(quadratic.astype(problem.dtype), (logdet + normal.left_out / lam).astype(problem.dtype))
        return nan_unless(accurate & _faithful(basis, normal, problem), result)

    def held_out(self, problem: Problem, folds: Folds) -> HeldOut:
        basis = self.basis(problem)
        normal = self.normal(basis, problem)
        if folds is not None:
            fold_memory(folds, len(normal.u), self.memory_needed(problem, "held_out"))
        visit = _leverages if folds is None else _influences
        residual, influence, left_out = self.sweep(visit, (basis, normal), problem)[1]
        weight = problem.data.weight.astype(residual.dtype)
        residual, inflation = leave_folds_out(folds, influence, residual)
        # Inflation is 1 / (1 − leverage), and the subtraction keeps only so many digits.
        accurate = jnp.all(inflation > 0) & (inflation.max() * jnp.finfo(inflation.dtype).eps ** 0.8 <= 1)
        weight = jnp.where(weight > 0, weight, 1)
        result = HeldOut(residual / jnp.sqrt(weight)[:, None], problem.lam * inflation / weight, left_out)
        result = jax.tree.map(lambda leaf: leaf.astype(problem.dtype), result)
        return nan_unless(accurate & _faithful(basis, normal, problem), result)


def _faithful(basis: Basis, normal: Normal, problem: Problem) -> Array:
    """Whether the equations are sound, and λ was raised by nothing that counts."""
    raised = basis.lam - problem.lam > jnp.finfo(basis.lam.dtype).tiny ** 0.3
    return well_conditioned(normal, normal.root.dtype) & ~raised


def _influences(shared: tuple[Basis, Normal], chunk: Data) -> tuple[None, tuple]:
    """Sr, and U = SAPRᵀ, for which UUᵀ maps Sy to its fit."""
    (basis, normal), root = shared, safe_sqrt(chunk.weight)[:, None]
    strips, left_out = basis.strips(chunk.X)
    rows = jnp.vstack(strips)
    fitted, influence = (dot(left.astype(rows.dtype), rows).T.astype(root.dtype) for left in (normal.u.T, normal.root))
    return None, (root * (chunk.y - basis.design.trend.offset - fitted), root * influence, left_out)


def _leverages(shared: tuple[Basis, Normal], chunk: Data) -> tuple[None, tuple]:
    residual, influence, left_out = _influences(shared, chunk)[1]
    return None, (residual, jnp.sum(influence**2, axis=1), left_out)
