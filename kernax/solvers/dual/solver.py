"""Everything that follows from a factor of B."""

from typing import ClassVar

from kernax.arrays import Array, dot, stop_gradient, xp
from kernax.engine import on_host, program
from kernax.precision import to_numpy
from kernax.solvers.base import Evidence, Folds, HeldOut, Smoother, Solution, nan_unless
from kernax.solvers.dual.detrending import detrend, scaled, smooth
from kernax.solvers.dual.evidence import Solved, direct_evidence, unweighted
from kernax.solvers.dual.factor import Factor, Factoriser, solve
from kernax.solvers.dual.posterior import DualPosterior
from kernax.solvers.dual.validation import direct_folds, unscaled
from kernax.solvers.problem import Problem


class DirectSolver(Factoriser):
    """A solver that factors the n × n system. A subclass only says how."""

    factors_kernel: ClassVar[bool] = True

    def fit(self, problem: Problem) -> Solution:
        return _fit(self, problem)

    def evidence(self, problem: Problem) -> Evidence:
        return unweighted(direct_evidence(scaled(problem), self), problem)

    def held_out(self, problem: Problem, folds: Folds) -> HeldOut:
        return unscaled((inputs := scaled(problem)).system, HeldOut(*direct_folds(inputs, self, folds)))

    def smoother(self, problem: Problem) -> Smoother:
        factor, basis = _factor(self, problem)
        return lambda y: to_numpy(_smooth(problem, factor, basis, y))

    def influence(self, problem: Problem) -> tuple[Array, Array]:
        # Only the general way can be differentiated.
        if not on_host():
            return super().influence(problem)
        factor, fitted, ok = Solved.of(self, inputs := scaled(problem))
        root = xp.where(inputs.system.active, inputs.system.root_weight, 1)[:, None]
        return nan_unless(ok, (problem.lam * fitted.alpha / root, 1 - problem.lam * factor.inverse_diagonal(ok)))


@program
def _factor(solver: DirectSolver, problem: Problem) -> tuple[Factor, tuple[Array, Array]]:
    system, _, H = scaled(problem)
    return (factor := solver.factorise(system)), (H, factor.solve(H))


@program
def _smooth(problem: Problem, factor: Factor, basis: tuple[Array, Array], y: Array) -> Array:
    return nan_unless(factor.invertible(), smooth(problem, factor.solve, *basis, y))


@program
def _fit(solver: DirectSolver, problem: Problem) -> Solution:
    system, Y, H = scaled(problem)
    fixed = system.stored()
    factor = solver.factorise(fixed)
    fitted = detrend(Y, H, solve(system, factor, xp.hstack([Y, H])), factor.unexplained(H))
    # A trend that explains y leaves a target of pure rounding, so the residual is measured against y.
    report = factor.report(fixed, *stop_gradient((fitted.alpha, Y - dot(H, fitted.beta), Y)))
    return Solution(DualPosterior.of(solver, problem, system, nan_unless(report.ok, fitted)), factor, report)
