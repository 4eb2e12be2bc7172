"""Everything that follows from being able to solve with B = S K S + λI, whichever way that is done.

Factors are never differentiated. Each quantity has a rule that gives the cotangent of B in closed form, which is
then pulled back through the kernel one tile at a time.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from kernax.kernels.matrices import symmetric_matrix
from kernax.linalg.system import System, cross_matrix, multiply, outer_tiles
from kernax.linalg.tiles import TileFunction, dense
from kernax.precision import Array, dot, full_precision, safe_sqrt
from kernax.solvers.base import Folds, Posterior, Report, Solution, Solver
from kernax.solvers.folds import fold_blocks, solve_folds, times_blocks
from kernax.solvers.problem import Problem, Trend


class Factor(eqx.Module):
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

    @abc.abstractmethod
    def logdet(self) -> Array:
        """log det B."""

    @abc.abstractmethod
    def inverse_tiles(self) -> TileFunction:
        """The lower tiles of B⁻¹."""

    @abc.abstractmethod
    def sound(self) -> Array:
        """Whether the factorisation succeeded, judged before any solve."""

    def invertible(self) -> Array:
        """Whether `solve` inverts B itself, as the objectives need, rather than a part of it."""
        return self.sound()

    def report(self, system: System, alpha: Array, target: Array, Y: Array) -> Report:
        """Judge the solution `alpha` of B α = target by its true residual, relative to Y."""
        residual = relative_norm(system.matvec(alpha) - target, Y)
        ok = self.sound() & (residual <= residual_limit(system.dtype))
        return Report(type(self).__name__.removesuffix("Factor"), ok, residual, system.active.sum())

    def unexplained(self, H: Array) -> Array:
        """What a singular B adds to B⁺H when the trend is estimated."""
        return jnp.zeros_like(H)


def residual_limit(dtype: Any) -> float:
    """The relative residual past which a direct solve counts as failed: 7e-4 in float64, 4e-2 in float32."""
    return float(jnp.finfo(dtype).eps) ** 0.2


def relative_norm(columns: Array, reference: Array) -> Array:
    """The largest ‖column‖ / ‖reference column‖."""
    size, scale = (jnp.linalg.norm(lax.stop_gradient(array), axis=0) for array in (columns, reference))
    return jnp.max(size / jnp.where(scale > 0, scale, 1))


def nan_unless(ok: Array, tree: Any) -> Any:
    """Poison a failed result and its derivatives."""
    return jax.tree.map(lambda leaf: leaf * jnp.where(ok, 1, jnp.nan).astype(leaf.dtype), tree)


def solve(system: System, factor: Factor, R: Array) -> Array:
    """B⁻¹R, differentiated implicitly."""
    return lax.custom_linear_solve(system.matvec, R, lambda _, columns: factor.solve(columns), symmetric=True)


@jax.custom_jvp
def _quadratic(system: System, factor: Factor, R: Array) -> Array:
    return factor.quadratic(R)


@_quadratic.defjvp
def _quadratic_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _quadratic(*primals), jax.jvp(lambda *args: jnp.sum(args[2] * solve(*args), axis=0), primals, tangents)[1]


def scaled(problem: Problem) -> tuple[System, Array, Array]:
    """The system B, with S(y − offset) and SH."""
    data, dtype = problem.data, problem.dtype
    root = safe_sqrt(data.weight).astype(dtype)
    Y = root[:, None] * (data.y - problem.trend.offset).astype(dtype)
    return (
        System(problem.kernel, problem.lam, data.X, root, data.rows),
        Y,
        root[:, None] * problem.trend.basis(data.X, dtype),
    )


class Detrended(NamedTuple):
    """Generalised least squares: β = G⁻¹HᵀB⁻¹Y with G = HᵀB⁻¹H, and α = B⁻¹(Y − Hβ)."""

    alpha: Array
    beta: Array
    solved_basis: Array
    inverse_gram: Array


def detrend(Y: Array, H: Array, solved: Array, unexplained: Array = 0) -> Detrended:
    """Estimate the trend from `solved` = B⁻¹[Y, H]."""
    solved_y, solved_basis = jnp.hsplit(solved, [Y.shape[1]])
    weighted = solved_basis + unexplained
    gram = dot(H.T, weighted)
    # A column of zeros in H gets the coefficient 0.
    gram = gram + jnp.diag(jnp.all(H == 0, axis=0).astype(gram.dtype))
    with full_precision():
        inverse_gram = 1 / gram if H.shape[1] <= 1 else jnp.linalg.inv(gram)
    beta = dot(inverse_gram, dot(weighted.T, Y))
    return Detrended(solved_y - dot(solved_basis, beta), beta, solved_basis, inverse_gram)


class DualPosterior(Posterior):
    """f(z) = offset + H(z)β + k(z, X) S α."""

    solver: "DualSolver"
    system: System
    trend: Trend
    solution: Detrended

    @property
    def size(self) -> int:
        return len(self.system.X)

    def mean(self, Z: Array) -> Array:
        system = self.system
        signal = multiply(system.kernel, Z, system.X, system.root_weight[:, None] * self.solution.alpha)
        return (
            signal + dot(self.trend.basis(Z, system.dtype), self.solution.beta) + self.trend.offset.astype(system.dtype)
        )

    def _cross(self, Z: Array) -> tuple[Array, Array]:
        """R = S k(X, Z), and the part of H(Z) that R does not account for."""
        system = self.system
        rows = cross_matrix(system.kernel, Z, system.X, system.dtype) * system.root_weight
        return rows.T, self.trend.basis(Z, system.dtype) - dot(rows, self.solution.solved_basis)

    def variance(self, cache: Factor, Z: Array) -> Array:
        R, gap = self._cross(Z)
        prior = self.system.kernel.diagonal(Z, self.system.dtype)
        from_trend = jnp.sum(dot(gap, self.solution.inverse_gram) * gap, axis=1)
        return nan_unless(cache.sound(), jnp.maximum(prior - _quadratic(self.system, cache, R) + from_trend, 0))

    def covariance(self, cache: Factor, Z: Array) -> Array:
        R, gap = self._cross(Z)
        prior = symmetric_matrix(self.system.kernel, Z, self.system.dtype)
        result = prior - dot(R.T, solve(self.system, cache, R)) + dot(dot(gap, self.solution.inverse_gram), gap.T)
        return nan_unless(cache.sound(), (result + result.T) / 2)

    def build_cache(self) -> Factor:
        return _factorise(self.solver, self.system)

    def coefficients(self, rows: int) -> Array:
        return (self.system.root_weight[:, None] * self.solution.alpha)[:rows]


class DualSolver(Solver):
    """A solver that works with the n × n system. A subclass only says how to factor it."""

    @abc.abstractmethod
    def factorise(self, system: System) -> Factor:
        """Prepare to solve with `system`. Traceable, and never differentiated."""

    def fit(self, problem: Problem) -> Solution:
        return _fit(self, problem)

    def evidence(self, problem: Problem) -> tuple[Array, Array]:
        return self.evidence_with_curvature(problem, None)[:2]

    def evidence_with_curvature(self, problem: Problem, scale: Array) -> tuple[Array, Array, Array]:
        """`evidence`, and the average-information matrix ½ UᵀB⁻¹U with U[:, i] = (∂B/∂θᵢ) α, unless `scale` is None.

        It approximates the likelihood's Hessian in the kernel's leaves, flattened, followed by λ, at a cost of O(pn²).
        """
        system, Y, H = scaled(problem)
        quadratic, logdet, curvature = _evidence((system, Y, H), self, scale)
        weight = jnp.where(system.active, problem.data.weight, 1)
        return quadratic, logdet - jnp.sum(jnp.log(weight)).astype(logdet.dtype), lax.stop_gradient(curvature)

    def held_out(self, problem: Problem, folds: Folds) -> tuple[Array, Array]:
        system, Y, H = scaled(problem)
        solved, blocks = _solve_with_blocks((system, jnp.hstack([Y, H])), self, folds)
        fitted = detrend(Y, H, solved)
        left = dot(fitted.solved_basis, fitted.inverse_gram)
        residual, variance = solve_folds(folds, blocks, left, fitted.solved_basis, fitted.alpha, system.active)
        root = jnp.where(system.active, system.root_weight, 1)
        return residual / root[:, None], variance / root**2


@jax.jit
def _factorise(solver: DualSolver, system: System) -> Factor:
    return solver.factorise(lax.stop_gradient(system))


@jax.jit
def _fit(solver: DualSolver, problem: Problem) -> Solution:
    system, Y, H = scaled(problem)
    factor = _factorise(solver, system)
    fitted = detrend(Y, H, solve(system, factor, jnp.hstack([Y, H])), factor.unexplained(H))
    # A trend that explains y leaves a target of pure rounding, so the residual is measured against y.
    report = factor.report(*lax.stop_gradient((system, fitted.alpha, Y - dot(H, fitted.beta), Y)))
    return DualPosterior(solver, system, problem.trend, nan_unless(report.ok, fitted)), factor, report


def _trustworthy(system: System, factor: Factor, solved: Array, R: Array) -> Array:
    """A stable solve leaves a residual near eps·|B||α|, which can be bounded without another pass over K."""
    rounding = jnp.finfo(system.dtype).eps * relative_norm(system.diagonal()[:, None] * solved, R)
    return factor.invertible() & (rounding <= residual_limit(system.dtype))


def _evidence_forward(_: Any, inputs: tuple, solver: DualSolver, scale: Array) -> tuple[tuple, tuple]:
    system, Y, H = inputs
    factor, R = solver.factorise(system), jnp.hstack([Y, H])
    solved = factor.solve(R)
    fitted = detrend(Y, H, solved)
    quadratic = jnp.sum((Y - dot(H, fitted.beta)) * fitted.alpha, axis=0)
    ok, curvature = _trustworthy(system, factor, solved, R), None
    if scale is not None:
        # Each output estimates the same information, so the strongest stands in for all.
        strongest = jnp.argmax(quadratic / scale)
        alpha = fitted.alpha[:, strongest] * safe_sqrt(jnp.sum(quadratic / scale) / quadratic[strongest]).astype(
            Y.dtype
        )
        U = jnp.hstack(
            [leaf.reshape(len(Y), -1).astype(Y.dtype) for leaf in jax.tree.leaves(system.sensitivities(alpha))]
        )
        curvature = factor.gram(U) / 2
    # Ordering the solves before the inverse lets it overwrite the factor instead of copying it.
    factor, fitted, curvature = lax.optimization_barrier((factor, fitted, curvature))
    return (*nan_unless(ok, (quadratic, factor.logdet())), curvature), (factor, fitted, ok)


@eqx.filter_custom_vjp
def _evidence(inputs: tuple, solver: DualSolver, scale: Array) -> tuple:
    return _evidence_forward(None, inputs, solver, scale)[0]


_evidence.def_fwd(_evidence_forward)


@_evidence.def_bwd
def _evidence_backward(saved: tuple, cotangents: tuple, wanted: tuple, inputs: tuple, *_: Any) -> tuple:
    # ∂ log det B = B⁻¹ and ∂ rᵀB⁻¹r = −ααᵀ. β is optimal, so its own change does not count.
    (factor, fitted, ok), system = saved, inputs[0]
    d_quadratic, d_logdet = (jnp.zeros((), system.dtype) if d is None else d for d in cotangents[:2])
    weighted = fitted.alpha * d_quadratic
    inverse, outer = factor.inverse_tiles(), outer_tiles(weighted, fitted.alpha, system.size)
    d_system = system.pull_back(lambda i, j: d_logdet * inverse(i, j) - outer(i, j), wanted[0])
    return nan_unless(ok, (d_system, 2 * weighted, -2 * dot(weighted, fitted.beta.T)))


def _solve_with_blocks_forward(_: Any, inputs: tuple, solver: DualSolver, folds: Folds) -> tuple[tuple, tuple]:
    system, R = inputs
    factor = solver.factorise(system)
    factor, solved = lax.optimization_barrier((factor, factor.solve(R)))
    ok = _trustworthy(system, factor, solved, R)
    inverse = dense(factor.inverse_tiles(), len(R), system.size, system.dtype)
    return (nan_unless(ok, solved), fold_blocks(folds, inverse)), (inverse, solved, ok)


@eqx.filter_custom_vjp
def _solve_with_blocks(inputs: tuple, solver: DualSolver, folds: Folds) -> tuple:
    """B⁻¹R, and the diagonal blocks of B⁻¹ that belong to the folds."""
    return _solve_with_blocks_forward(None, inputs, solver, folds)[0]


_solve_with_blocks.def_fwd(_solve_with_blocks_forward)


@_solve_with_blocks.def_bwd
def _solve_with_blocks_backward(
    saved: tuple, cotangents: tuple, wanted: tuple, inputs: tuple, _: Any, folds: Folds
) -> tuple:
    # With D the blocks' cotangent and u = B⁻¹ · (the solve's), B's is −B⁻¹DB⁻¹ − (uαᵀ + αuᵀ)/2.
    (inverse, solved, ok), system = saved, inputs[0]
    d_solved, d_blocks = cotangents
    u = jnp.zeros_like(solved) if d_solved is None else dot(inverse, d_solved)
    low_rank = outer_tiles(jnp.hstack([u, solved]) / 2, jnp.hstack([solved, u]), system.size)
    sandwich = outer_tiles(times_blocks(folds, inverse, d_blocks), inverse, system.size)
    return nan_unless(ok, (system.pull_back(lambda i, j: -sandwich(i, j) - low_rank(i, j), wanted[0]), u))
