"""Solves, variances and the log-determinant of B by conjugate gradients, with their derivatives."""

import math
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from equinox.internal import nondifferentiable
from jax import lax
from jax.sharding import Mesh

from kernax.arrays import Array, dot, transforming
from kernax.engine import with_reverse_rule
from kernax.linalg import conjugate_gradient
from kernax.linalg.conjugate_gradient import Goal, Progress, log_quadrature
from kernax.linalg.preconditioner import Preconditioner, rounding_level
from kernax.linalg.system import System
from kernax.linalg.tile_cache import uncached
from kernax.parameters import replace
from kernax.precision import broadcasting, widest
from kernax.solvers.base import NOT_FINITE, Evidence, SolverError, nan_unless
from kernax.solvers.dual.budget import Budget
from kernax.solvers.dual.detrending import Scaled, detrend
from kernax.solvers.dual.factor import Factor, relative_norm, solve
from kernax.solvers.tolerance import typical_norm


def widened(system: System) -> System:
    """The system in float64 wherever JAX allows it: the iteration narrows its tiles by itself."""
    return replace(system, root_weight=system.root_weight.astype(widest()))


class IterativeFactor(Factor):
    """B and its preconditioner. Tiles of K are kept only while a solve lasts."""

    system: System
    preconditioner: Preconditioner
    budget: Budget = eqx.field(static=True)
    tol: float = eqx.field(static=True)
    max_iterations: int = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)

    def run(self, R: Array, goal: Goal, columns: int | None = None) -> Progress:
        """Iterate until `goal` is met. If it is not, raise, or under a transform return a solution of NaN.

        Memory is set aside for `columns` right-hand sides, by default R's.
        """
        R, goal = lax.stop_gradient((R, goal)) if transforming() else (R, goal)
        state = conjugate_gradient.solve(
            self.system,
            self.preconditioner,
            R.astype(self.system.dtype),
            goal,
            max_iterations=self.max_iterations,
            cache_memory=self.budget.for_tiles(self.preconditioner.rank, columns or R.shape[1]),
            mesh=self.mesh,
        )
        if transforming():
            return state._replace(solution=nan_unless(state.checked <= 1, state.solution))
        if not float(state.checked) <= 1:
            raise SolverError(self._failure(float(state.checked), int(state.iterations)))
        return state

    def _failure(self, excess: float, iterations: int) -> str:
        if math.isnan(excess):
            return NOT_FINITE
        remedy = (
            "Raise max_iterations, memory, tol or lam."
            if iterations >= self.max_iterations
            else "It has stopped falling: K + λI is singular or indefinite to working precision, or tol is below "
            "rounding. Raise lam or tol, or use solver=Eigen() on fewer rows."
        )
        return (
            f"ConjugateGradient did not converge at lam={self.system.lam}: after {iterations} iterations the true "
            f"residual is {excess:.2g} times what tol={self.tol:g} allows. {remedy}"
        )

    def solve(self, R: Array) -> Array:
        return self.run(R, Goal(residual_excess, self.tol)).solution.astype(R.dtype)

    @property
    def rows(self) -> int:
        return len(self.system.X)

    @property
    def spare_memory(self) -> float:
        return self.budget.unplanned

    def sound(self) -> Array:
        return np.array(True)

    def matvec(self, system: System, V: Array) -> Array:
        return uncached(widened(system), self.mesh).matvec(V.astype(widest())).astype(V.dtype)

    def explained_variance(self, system: System, R: Array, prior: Array) -> Array:
        return _explained(system, self, R, self._solve_for_variances(R, prior), False)

    def explained_covariance(self, system: System, R: Array, prior: Array) -> Array:
        return _explained(system, self, R, self._solve_for_variances(R, prior), True)

    def _solve_for_variances(self, R: Array, prior: Array) -> Array:
        def solve_batch(part: Array, prior: Array) -> Array:
            goal = Goal(_variance_excess, self.tol, self.system, prior)
            return self.run(part, goal, R.shape[1]).solution.astype(R.dtype)

        batches = R.shape[1] // self.budget.batch(self.preconditioner.rank, R.shape[1])
        if batches == 1:
            return solve_batch(R, prior)
        if not transforming():
            return jnp.hstack(list(map(solve_batch, jnp.hsplit(R, batches), jnp.split(prior, batches), strict=True)))
        stacked = R.reshape(len(R), batches, -1).swapaxes(0, 1), prior.reshape(batches, -1)
        return lax.map(lambda batch: solve_batch(*batch), stacked).swapaxes(0, 1).reshape(R.shape)


def residual_excess(tol: float, R: Array, solution: Array, residual: Array) -> Array:
    """The goal ‖residual‖ ≤ tol · ‖R‖ in every column."""
    return relative_norm(residual, R) / tol


def trend_goal(tol: float, system: System, Y: Array, H: Array) -> Goal:
    """The same for R = [Y, H, ...], and also for the combination Y − Hβ that the fit will use.

    That is judged against Y's typical norm, so that neither a wild row nor a large level loosens it for the others.
    """
    fixed = lax.stop_gradient(Y)
    peak = jnp.abs(fixed).max(axis=0)
    unit = jnp.where(peak > 0, peak, 1)
    whole = jnp.linalg.norm(fixed / unit, axis=0)
    typical = typical_norm(fixed / unit, lax.stop_gradient(system.root_weight)) / jnp.where(whole > 0, whole, 1)
    # An iteration cannot be counted on for more than half the digits.
    share = jnp.where(typical > 0, jnp.maximum(typical, jnp.finfo(Y.dtype).eps ** 0.5 / tol), 1)
    return Goal(_trend_excess, tol, Y, H, jnp.minimum(share, 1))


def _trend_excess(tol: float, Y: Array, H: Array, share: Array, R: Array, solution: Array, residual: Array) -> Array:
    outputs, used = Y.shape[1], Y.shape[1] + H.shape[1]
    beta = detrend(Y, H, solution[:, :used]).beta
    # Until the solve has begun there is no β.
    combined = residual[:, :outputs] - dot(residual[:, outputs:used], jnp.where(jnp.isfinite(beta), beta, 0))
    return jnp.maximum(relative_norm(residual, R), relative_norm(combined / share, Y)) / tol


def _variance_excess(tol: float, system: System, prior: Array, R: Array, solution: Array, residual: Array) -> Array:
    """The goal that each variance errs by at most tol times itself, or by rounding.

    A small relative residual is not enough: the variance is a difference of near equals. Its error is
    rᵀB⁻¹r ≤ ‖r‖² / λ.
    """
    eps = jnp.finfo(R.dtype).eps
    variance = jnp.maximum(prior - jnp.sum(solution * (R + residual), axis=0), 0)
    allowed = (tol * variance + 1000 * eps * prior) * jnp.maximum(system.lam.astype(R.dtype), rounding_level(system))
    return jnp.sqrt(jnp.max(jnp.sum(residual**2, axis=0) / jnp.where(allowed > 0, allowed, 1)))


@jax.custom_jvp
def implicit(system: System, factor: IterativeFactor, R: Array, solved: Array) -> Array:
    """`solved`, which must be B⁻¹R, with the derivative B⁻¹(dR − dB · solved)."""
    return solved


@implicit.defjvp
@broadcasting
def _implicit_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (system, factor, R, _), solved = primals, implicit(*primals)
    change = jax.jvp(lambda system, R: R - factor.matvec(system, solved), (system, R), (tangents[0], tangents[2]))[1]
    return solved, solve(system, factor, change)


@partial(jax.jit, static_argnums=4)
def _explained(system: System, factor: IterativeFactor, R: Array, solved: Array, joint: bool) -> Array:
    """RᵀB⁻¹R in the form RᵀX + Xᵀ(R − BX), whose error is of second order in X's."""
    solved = implicit(system, factor, R, solved)
    residual = R - factor.matvec(system, solved)
    return dot(R.T, solved) + dot(solved.T, residual) if joint else jnp.sum(solved * (R + residual), axis=0)


def _evidence_forward(inputs: Scaled, solver: Any) -> tuple[Evidence, tuple]:
    """The likelihood's terms, with log det B and its gradient estimated from fixed random probes."""
    system, Y, H = nondifferentiable(inputs, name="The gradient of ConjugateGradient's likelihood")
    dtype, used, probes = Y.dtype, Y.shape[1] + H.shape[1], solver.probes
    factor = solver.factorise(system, used + probes)
    system = factor.system
    Y, H, Z = Y.astype(system.dtype), H.astype(system.dtype), factor.preconditioner.probes(system.active, probes)
    state = factor.run(jnp.hstack([Y, H, Z]), trend_goal(factor.tol, system, Y, H))
    fitted = detrend(Y, H, state.solution[:, :used])
    residual = state.residual[:, : Y.shape[1]] - dot(state.residual[:, Y.shape[1] : used], fitted.beta)
    quadratic = jnp.sum((Y - dot(H, fitted.beta) + residual) * fitted.alpha, axis=0)
    # log det B = log det P + tr log(P⁻¹B). For z of covariance P, P^-½ z has covariance I and squared length near n.
    excess_logdet = system.active.sum() * jnp.mean(log_quadrature(state.coefficients[..., used:]))
    logdet = nan_unless(state.checked <= 1, factor.preconditioner.logdet() + excess_logdet)
    # E[B⁻¹z · (P⁻¹z)ᵀ] = B⁻¹.
    saved = fitted.alpha, fitted.beta, state.solution[:, used:], factor.preconditioner.solve(Z) / probes
    return jax.tree.map(lambda leaf: leaf.astype(dtype), (Evidence(quadratic, logdet), saved))


def _evidence_backward(saved: tuple, cotangents: Evidence, wanted: Scaled, inputs: Scaled, solver: Any) -> Scaled:
    # ∂ log det B = B⁻¹ and ∂ rᵀB⁻¹r = −ααᵀ, so B's cotangent is left · rightᵀ: one product pulls it back.
    alpha, beta, solved_probes, dual_probes = saved
    d_quadratic, d_logdet = cotangents
    weighted = alpha * d_quadratic
    left, right = jnp.hstack([d_logdet * solved_probes, -weighted]), jnp.hstack([dual_probes, alpha])
    varied, fixed = eqx.partition(inputs.system, wanted.system)
    pull_back = jax.vjp(lambda varied: uncached(eqx.combine(varied, fixed), solver.mesh).matvec(right), varied)[1]
    return Scaled(pull_back(left)[0], 2 * weighted, -2 * dot(weighted, beta.T))


estimated_evidence = with_reverse_rule(_evidence_forward, _evidence_backward)
