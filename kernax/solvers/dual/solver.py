"""Everything that follows from being able to solve with B, whichever way that is done."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from kernax.linalg.system import System, to_factor
from kernax.precision import Array, dot
from kernax.solvers.base import Folds, Solution, Solver, nan_unless
from kernax.solvers.dual.derivatives import direct_evidence, solve_with_blocks
from kernax.solvers.dual.detrending import detrend, scaled
from kernax.solvers.dual.factor import Factor, solve
from kernax.solvers.dual.posterior import DualPosterior
from kernax.solvers.folds import solve_folds
from kernax.solvers.problem import Problem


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
        return direct_evidence(inputs, self, scale)

    def held_out(self, problem: Problem, folds: Folds) -> tuple[Array, Array, Array]:
        system, Y, H = scaled(problem)
        solved, blocks = solve_with_blocks((system, jnp.hstack([Y, H])), self, folds)
        fitted = detrend(Y, H, solved)
        left = dot(fitted.solved_basis, fitted.inverse_gram)
        residual, variance = solve_folds(folds, blocks, left, fitted.solved_basis, fitted.alpha, system.active)
        root = jnp.where(system.active, system.root_weight, 1)
        return residual / root[:, None], variance / root**2, 0.0


@jax.jit
def _fit(solver: DualSolver, problem: Problem) -> Solution:
    system, Y, H = scaled(problem)
    fixed = to_factor(system)
    factor = solver.factorise(fixed)
    fitted = detrend(Y, H, solve(system, factor, jnp.hstack([Y, H])), factor.unexplained(H))
    # A trend that explains y leaves a target of pure rounding, so the residual is measured against y.
    report = factor.report(fixed, *lax.stop_gradient((fitted.alpha, Y - dot(H, fitted.beta), Y)))
    return DualPosterior(solver, system, problem.trend, nan_unless(report.ok, fitted)), factor, report
