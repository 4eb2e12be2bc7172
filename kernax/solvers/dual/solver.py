"""Everything that follows from a factor of B."""

from typing import ClassVar

from kernax.arrays import dot, stop_gradient, xp
from kernax.engine import program
from kernax.solvers.base import Evidence, Folds, HeldOut, Solution, nan_unless
from kernax.solvers.dual.detrending import detrend, scaled
from kernax.solvers.dual.evidence import direct_evidence, unweighted
from kernax.solvers.dual.factor import Factoriser, solve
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


@program
def _fit(solver: DirectSolver, problem: Problem) -> Solution:
    system, Y, H = scaled(problem)
    fixed = system.stored()
    factor = solver.factorise(fixed)
    fitted = detrend(Y, H, solve(system, factor, xp.hstack([Y, H])), factor.unexplained(H))
    # A trend that explains y leaves a target of pure rounding, so the residual is measured against y.
    report = factor.report(fixed, *stop_gradient((fitted.alpha, Y - dot(H, fitted.beta), Y)))
    return Solution(DualPosterior.of(solver, problem, system, nan_unless(report.ok, fitted)), factor, report)
