"""Everything that follows from being able to solve with B = S K S + λI, whichever way that is done.

Factors are never differentiated. Each quantity has a rule that gives the cotangent of B in closed form, which is
then pulled back through the kernel one tile at a time.
"""

import abc
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.kernels.matrices import symmetric_matrix
from kernax.linalg.system import StoredSystem, System, cross_strips, multiply, outer_tiles
from kernax.linalg.tiles import as_columns, dense, split_rows
from kernax.parameters import replace
from kernax.precision import Array, dot, full_precision, safe_sqrt
from kernax.solvers.base import Folds, Posterior, Solution, Solver
from kernax.solvers.factor import Factor, nan_unless, relative_norm, residual_limit, solve
from kernax.solvers.folds import fold_blocks, solve_folds, times_blocks
from kernax.solvers.problem import Data, Problem, Trend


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


def detrend(Y: Array, H: Array, solved: Array, unexplained: Array = None) -> Detrended:
    """Estimate the trend from `solved` = B⁻¹[Y, H]."""
    solved_y, solved_basis = solved[:, : Y.shape[1]], solved[:, Y.shape[1] :]
    unexplained = jnp.zeros_like(H) if unexplained is None else unexplained
    gram = dot(H.T, solved_basis + unexplained)
    # A column of zeros in H gets the coefficient 0.
    gram = gram + jnp.diag(jnp.all(H == 0, axis=0).astype(gram.dtype))
    with full_precision():
        inverse_gram = 1 / gram if H.shape[1] <= 1 else jnp.linalg.inv(gram)
    # Hᵀ(B⁻¹Y) rather than (B⁻¹H)ᵀY keeps α orthogonal to H however loosely B was solved.
    beta = dot(inverse_gram, dot(H.T, solved_y) + dot(unexplained.T, Y))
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

    @property
    def iterates(self) -> bool:
        return self.solver.iterates

    def mean(self, Z: Array) -> Array:
        system = self.system
        signal = multiply(system.kernel, Z, system.X, system.root_weight[:, None] * self.solution.alpha)
        return (
            signal + dot(self.trend.basis(Z, system.dtype), self.solution.beta) + self.trend.offset.astype(system.dtype)
        )

    def variance(self, cache: Factor, Z: Array) -> Array:
        R, prior, from_trend = _variance_terms(self, Z, False)
        return _variance(cache.sound(), prior, cache.explained_variance(self.system, R, prior), from_trend)

    def covariance(self, cache: Factor, Z: Array) -> Array:
        R, prior, from_trend = _variance_terms(self, Z, True)
        explained = cache.explained_covariance(self.system, R, jnp.diagonal(prior))
        return _covariance(cache.sound(), prior, explained, from_trend)

    def build_cache(self) -> Factor:
        return self.solver.factorise(self.system) if self.iterates else _factorise(self.solver, self.system)

    def coefficients(self, rows: int) -> Array:
        return (self.system.root_weight[:, None] * self.solution.alpha)[:rows]

    def retiled(self) -> "DualPosterior":
        """Padded to whole tiles here, for a posterior that was made on another device or by another version."""
        system, axis = self.system, self.system.X.ndim - 2
        rows = np.zeros(system.X.shape[axis])
        missing = len(self.solver.lay_out(Data(rows, rows, rows, system.rows)).X) - len(rows)
        if missing == 0:
            return self

        def pad(array: Array, mode: Any = "constant") -> Array:
            return np.pad(array, [(0, missing * (index == axis)) for index in range(array.ndim)], mode)

        solution = self.solution._replace(alpha=pad(self.solution.alpha), solved_basis=pad(self.solution.solved_basis))
        system = replace(system, X=pad(system.X, "edge"), root_weight=pad(system.root_weight))
        return replace(self, system=system, solution=solution)

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state)
        vars(self).update(vars(self.retiled()))


@partial(jax.jit, static_argnums=2)
def _variance_terms(posterior: DualPosterior, Z: Array, joint: bool) -> tuple[Array, Array, Array]:
    """R = S k(X, Z), and the prior's and the trend's variances at Z, or their covariances if `joint`."""
    system, solution = posterior.system, posterior.solution
    # Strips are the layout that the tiled solve takes, so XLA need not transpose them.
    strips = cross_strips(system.kernel, Z, system.X, system.root_weight)
    solved_basis = split_rows(solution.solved_basis, strips.shape[2])
    # The part of H(Z) that R does not account for.
    gap = posterior.trend.basis(Z, system.dtype) - dot(strips, solved_basis).sum(axis=0)
    weighted = dot(gap, solution.inverse_gram)
    if joint:
        return as_columns(strips), symmetric_matrix(system.kernel, Z, system.dtype), dot(weighted, gap.T)
    return as_columns(strips), system.kernel.diagonal(Z, system.dtype), jnp.sum(weighted * gap, axis=1)


@jax.jit
def _variance(sound: Array, prior: Array, explained: Array, from_trend: Array) -> Array:
    return nan_unless(sound, jnp.maximum(prior - explained + from_trend, 0))


@jax.jit
def _covariance(sound: Array, prior: Array, explained: Array, from_trend: Array) -> Array:
    result = prior - explained + from_trend
    return nan_unless(sound, (result + result.T) / 2)


class DualSolver(Solver):
    """A solver that works with the n × n system. A subclass only says how to factor it."""

    # Whether `factorise` and the factor's solves compile their own steps, and so run outside `jit` when they can.
    iterates: ClassVar[bool] = False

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
        quadratic, logdet, curvature = self.scaled_evidence((system, Y, H), scale)
        weight = jnp.where(system.active, problem.data.weight, 1)
        return quadratic, logdet - jnp.sum(jnp.log(weight)).astype(logdet.dtype), lax.stop_gradient(curvature)

    def scaled_evidence(self, inputs: tuple[System, Array, Array], scale: Array) -> tuple[Array, Array, Array]:
        """`evidence_with_curvature` for the result of `scaled`, with log det B."""
        return _evidence(inputs, self, scale)

    def held_out(self, problem: Problem, folds: Folds) -> tuple[Array, Array, Array]:
        system, Y, H = scaled(problem)
        solved, blocks = _solve_with_blocks((system, jnp.hstack([Y, H])), self, folds)
        fitted = detrend(Y, H, solved)
        left = dot(fitted.solved_basis, fitted.inverse_gram)
        residual, variance = solve_folds(folds, blocks, left, fitted.solved_basis, fitted.alpha, system.active)
        root = jnp.where(system.active, system.root_weight, 1)
        return residual / root[:, None], variance / root**2, 0.0


@jax.jit
def _factorise(solver: DualSolver, system: System) -> Factor:
    return solver.factorise(lax.stop_gradient(system))


def stores_tiles(problem: Problem) -> bool:
    """Whether a fit keeps K for its residual, where computing it again, in n²d operations, would rival n³/3."""
    rows, columns = problem.data.X.shape
    return rows <= min(2048 + 32 * columns, 8192)


@jax.jit
def _fit(solver: DualSolver, problem: Problem) -> Solution:
    system, Y, H = scaled(problem)
    fixed = lax.stop_gradient(system)
    fixed = StoredSystem.of(fixed) if stores_tiles(problem) else fixed
    factor = solver.factorise(fixed)
    fitted = detrend(Y, H, solve(system, factor, jnp.hstack([Y, H])), factor.unexplained(H))
    # A trend that explains y leaves a target of pure rounding, so the residual is measured against y.
    report = factor.report(fixed, *lax.stop_gradient((fitted.alpha, Y - dot(H, fitted.beta), Y)))
    return DualPosterior(solver, system, problem.trend, nan_unless(report.ok, fitted)), factor, report


def _trustworthy(system: System, factor: Factor, solved: Array, R: Array) -> Array:
    """A stable solve leaves a residual near eps·|B||α|, which can be bounded without another pass over K."""
    rounding = jnp.finfo(system.dtype).eps * relative_norm(system.diagonal()[:, None] * solved, R)
    return factor.invertible() & (rounding <= residual_limit(system.dtype))


def average_information(system: System, factor: Factor, alpha: Array, quadratic: Array, scale: Array) -> Array:
    """The curvature that `evidence_with_curvature` describes."""
    if scale is None:
        return None
    # Each output estimates the same information, so the strongest stands in for all.
    strongest = jnp.argmax(quadratic / scale)
    column = alpha[:, strongest] * safe_sqrt(jnp.sum(quadratic / scale) / quadratic[strongest]).astype(alpha.dtype)
    slopes = jax.tree.leaves(system.sensitivities(column))
    return factor.gram(jnp.hstack([leaf.reshape(len(alpha), -1).astype(alpha.dtype) for leaf in slopes])) / 2


def _evidence_forward(_: Any, inputs: tuple, solver: DualSolver, scale: Array) -> tuple[tuple, tuple]:
    system, Y, H = inputs
    factor, R = solver.factorise(system), jnp.hstack([Y, H])
    solved = factor.solve(R)
    fitted = detrend(Y, H, solved)
    quadratic = jnp.sum((Y - dot(H, fitted.beta)) * fitted.alpha, axis=0)
    ok = _trustworthy(system, factor, solved, R)
    curvature = average_information(system, factor, fitted.alpha, quadratic, scale)
    solves_done = ok if curvature is None else ok | jnp.isnan(curvature[0, 0])
    return (*nan_unless(ok, (quadratic, factor.logdet())), curvature), (factor.only_if(solves_done), fitted, ok)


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
    solved = factor.solve(R)
    ok = _trustworthy(system, factor, solved, R)
    inverse = dense(factor.only_if(ok).inverse_tiles(), len(R), system.size, system.dtype)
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
