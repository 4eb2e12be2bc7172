"""Everything that follows from having m features, whichever they are. Rows are streamed, and the rest is m × m.

With A = [features, H], the fit minimises ‖S(y − offset − Aθ)‖² + λ · penalty(θ), which leaves the trend free. It works
in a basis θ = Pu chosen to be well conditioned, where the normal equations are (G + λΠ) u = b.
"""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from kernax.kernels import Kernel
from kernax.linalg.gram import assemble, gram_blocks, inverse_root
from kernax.linalg.tiles import padded_size
from kernax.parameters import Module
from kernax.precision import Array, dot, full_precision, safe_sqrt
from kernax.solvers.base import Folds, Job, Solver
from kernax.solvers.factor import nan_unless, residual_limit
from kernax.solvers.features_folds import fold_memory, leave_folds_out
from kernax.solvers.problem import Data, Problem, Trend
from kernax.solvers.rows import Pass, Rows

# Up to this many rows are padded, so that nearby sizes share compiled code. More are never copied.
_MOST_PADDED_ROWS = 16384


class Columns(NamedTuple):
    """A = [features, H] at some rows, (n, M). Its products do not copy it."""

    features: Array
    trend: Array

    def times(self, theta: Array) -> Array:
        """Aθ, in θ's dtype."""
        weights, beta = jnp.split(theta, [self.features.shape[1]])
        return dot(self.features, weights.astype(self.features.dtype)).astype(theta.dtype) + dot(self.trend, beta)

    def sums(self, R: Array) -> Array:
        """AᵀR, in R's dtype."""
        return jnp.hstack([dot(R.T.astype(part.dtype), part).astype(R.dtype) for part in self]).T


class Design(Module):
    """The M columns A(x): m features, then the trend's q."""

    kernel: Kernel
    trend: Trend

    @abc.abstractmethod
    def features(self, X: Array) -> Array:
        """(n, m). Its dtype is that of every array with an entry per row and feature."""

    def columns(self, X: Array) -> Columns:
        """A(X)."""
        return Columns(self.features(X), self.trend.basis(X, X.dtype))

    def unpenalised(self, dtype: Any) -> Array:
        """(q,): 1 for each column of H, but 0 for a column of zeros, which the penalty then holds at 0."""
        if self.trend.kind != "linear":
            return jnp.ones(int(self.trend.kind == "constant"), dtype)
        return jnp.append(True, jnp.any(self.trend.whitening != 0, axis=0)).astype(dtype)


class Basis(Module):
    """A design in the coordinates u, with the λ to solve at."""

    design: Design
    lam: Array

    @abc.abstractmethod
    def strips(self, X: Array) -> tuple[list[Array], Array]:
        """Strips of (A(X) P)ᵀ, (M, n), at training rows, and the prior variance (n,) that the features leave out."""

    @abc.abstractmethod
    def penalty(self) -> Array:
        """Π, (M, M)."""

    @abc.abstractmethod
    def expand(self, u: Array) -> Array:
        """Pu."""

    @abc.abstractmethod
    def reduce(self, sums: Array) -> Array:
        """Pᵀ · sums, where sums = A(X)ᵀ R at training rows."""

    def descent(self, u: Array, slope: Array) -> Array:
        """b − (G + λΠ) u, from the `Misfit`'s slope at u."""
        return self.reduce(slope) - self.lam * dot(self.penalty(), u)

    def log_volume(self) -> Array:
        """log |det P|, from coordinates in which the penalty of the features is the identity."""
        return 0.0


class Normal(NamedTuple):
    """The solved normal equations, in the basis's coordinates.

    Attributes:
        u: (M, t).
        root: R, lower triangular, with (G + λΠ)⁻¹ = RᵀR.
        condition: An estimate of the condition number of G + λΠ, scaled to a unit diagonal.
        left_out: The weighted sum of the prior variance that the features leave out.
    """

    u: Array
    root: Array
    condition: Array
    left_out: Array


class Misfit(NamedTuple):
    """Sums over the rows, for r = y − offset − Aθ: AᵀS²r (M, t), ‖Sr‖² (t,) and ‖S(y − offset)‖² (t,)."""

    slope: Array
    squares: Array
    total: Array


def moments(basis: Basis, chunk: Rows) -> tuple[tuple, None]:
    """A chunk's share of G, b and `left_out`."""
    strips, left_out = basis.strips(chunk.X)
    # Without the barrier, XLA takes the root again for every feature.
    root, dtype = lax.optimization_barrier(safe_sqrt(chunk.weight)), strips[0].dtype
    strips = [strip * root.astype(dtype) for strip in strips]
    Y = ((chunk.y - basis.design.trend.offset) * root[:, None]).astype(dtype)
    sums = gram_blocks(strips), jnp.vstack([dot(strip, Y) for strip in strips]), jnp.sum(chunk.weight * left_out)
    return jax.tree.map(lambda part: part.astype(root.dtype), sums), None


@jax.jit
def solve_normal(basis: Basis, sums: tuple) -> Normal:
    """Solve, given the sums of `moments`."""
    matrix = assemble(sums[0]) + basis.lam * basis.penalty()
    root = inverse_root(matrix)
    condition = lax.stop_gradient(jnp.max(jnp.diagonal(matrix) * jnp.sum(root**2, axis=0)))
    return Normal(dot(dot(root, sums[1]).T, root).T, root, condition, sums[2])


def residuals(design: Design, columns: Columns, theta: Array, chunk: Rows) -> tuple[Misfit, Array]:
    """A chunk's share of the `Misfit`, and its S²r."""
    Y, weight = chunk.y - design.trend.offset, chunk.weight[:, None]
    residual = Y - columns.times(theta)
    weighted = weight * residual
    slope = columns.sums(weighted)
    return Misfit(slope, jnp.sum(weighted * residual, axis=0), jnp.sum(weight * Y**2, axis=0)), weighted


def misfit(shared: tuple[Design, Array], chunk: Rows) -> tuple[Misfit, None]:
    """A chunk's share of the `Misfit` of (design, θ)."""
    design, theta = shared
    return residuals(design, design.columns(chunk.X), theta, chunk)[0], None


def _excess(basis: Basis, normal: Normal, sums: Misfit) -> Array:
    """How far the minimised sum of squares lies above its true minimum, (t,)."""
    slope = basis.descent(normal.u, sums.slope)
    return lax.stop_gradient(jnp.sum(dot(normal.root, slope) ** 2, axis=0))


def relative_error(basis: Basis, normal: Normal, sums: Misfit) -> Array:
    """The true residual of the normal equations, in the norm that bounds ‖fit − exact fit‖ / ‖y‖ at the rows."""
    total = lax.stop_gradient(sums.total)
    return jnp.sqrt(jnp.max(_excess(basis, normal, sums) / jnp.where(total > 0, total, 1)))


def least_quadratic(basis: Basis, u: Array, sums: Misfit) -> Array:
    """The minimised sum over λ, (t,). It equals rᵀ(K + λ / weight)⁻¹r, for r = y less its fitted trend."""
    return sums.squares / basis.lam + jnp.sum(u * dot(basis.penalty(), u), axis=0)


def spread(basis: Basis, normal: Normal) -> Array:
    """C, (M, M), such that θ has covariance CCᵀ."""
    return basis.expand(jnp.sqrt(basis.lam) * normal.root.T)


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
        return Pass(visit, size, **options).over(problem.data.arrays, shared)

    def total(self, visit: Any, shared: Any, problem: Problem) -> Any:
        """The sum of `visit` over the rows."""
        return self.sweep(visit, shared, problem)[0]

    def lay_out(self, data: Data) -> Data:
        return data.padded() if len(data.X) <= _MOST_PADDED_ROWS else data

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

    def evidence(self, problem: Problem) -> tuple[Array, Array]:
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

        accurate = jnp.all(_excess(basis, normal, sums) / lam <= residual_limit(problem.dtype) * (quadratic + 1))
        # Adding tr(S²(K − Q))/λ makes this a lower bound on the likelihood of K (Titsias, 2009).
        result = quadratic.astype(problem.dtype), (logdet + normal.left_out / lam).astype(problem.dtype)
        return nan_unless(accurate & _faithful(basis, normal, problem), result)

    def held_out(self, problem: Problem, folds: Folds) -> tuple[Array, Array, Array]:
        basis = self.basis(problem)
        normal = self.normal(basis, problem)
        if folds is not None:
            fold_memory(folds, len(normal.u))
        visit = _leverages if folds is None else _influences
        residual, influence, left_out = self.sweep(visit, (basis, normal), problem)[1]
        weight = problem.data.weight.astype(residual.dtype)
        residual, inflation = leave_folds_out(folds, influence, residual)
        # Inflation is 1 / (1 − leverage), and the subtraction keeps only so many digits.
        accurate = jnp.all(inflation > 0) & (inflation.max() * jnp.finfo(inflation.dtype).eps ** 0.8 <= 1)
        weight = jnp.where(weight > 0, weight, 1)
        result = residual / jnp.sqrt(weight)[:, None], problem.lam * inflation / weight, left_out
        result = jax.tree.map(lambda leaf: leaf.astype(problem.dtype), result)
        return nan_unless(accurate & _faithful(basis, normal, problem), result)


def well_conditioned(normal: Normal, dtype: Any) -> Array:
    """Whether rounding in G leaves the solution, and its covariance, meaningful."""
    return normal.condition * jnp.finfo(dtype).eps <= residual_limit(dtype)


def _faithful(basis: Basis, normal: Normal, problem: Problem) -> Array:
    """Whether the equations are sound, and λ was raised by nothing that counts."""
    raised = basis.lam - problem.lam > jnp.finfo(basis.lam.dtype).tiny ** 0.3
    return well_conditioned(normal, normal.root.dtype) & ~raised


def _influences(shared: tuple[Basis, Normal], chunk: Rows) -> tuple[None, tuple]:
    """Sr, and U = SAPRᵀ, for which UUᵀ maps Sy to its fit."""
    (basis, normal), root = shared, safe_sqrt(chunk.weight)[:, None]
    strips, left_out = basis.strips(chunk.X)
    rows = jnp.vstack(strips)
    fitted, influence = (dot(left.astype(rows.dtype), rows).T.astype(root.dtype) for left in (normal.u.T, normal.root))
    return None, (root * (chunk.y - basis.design.trend.offset - fitted), root * influence, left_out)


def _leverages(shared: tuple[Basis, Normal], chunk: Rows) -> tuple[None, tuple]:
    residual, influence, left_out = _influences(shared, chunk)[1]
    return None, (residual, jnp.sum(influence**2, axis=1), left_out)
