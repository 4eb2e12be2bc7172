"""Choosing a solver."""

from kernax.device import fits_in_memory
from kernax.parameters import replace
from kernax.precision import transforming
from kernax.solvers.base import Job, Solution, Solver
from kernax.solvers.cholesky import Cholesky
from kernax.solvers.eigen import Eigen
from kernax.solvers.problem import Problem

# Past this many rows an eigendecomposition takes minutes, and a singular system gets jitter instead.
_MOST_EIGEN_ROWS = 10_000


class Auto(Solver):
    """Pick the cheapest exact solver, and move on to another if K + λI turns out singular. See `fit.report`.

    Under a JAX transform it chooses by shape alone.

    Example:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF(), lam=0.0).fit([0.0, 1.0], [1.0, 2.0]).report.solver
        'Eigen'
    """

    def select(self, problem: Problem, job: Job) -> Solver:
        if job == "fit" and not transforming() and problem.lam == 0:
            return Eigen().select(problem, job)
        chosen = Cholesky().select(problem, job)
        return self if job == "fit" else chosen

    def fit(self, problem: Problem) -> Solution:
        """Cholesky, and then whatever can take a singular system."""
        if solution := Cholesky().attempt(problem):
            return solution
        if len(problem.data.X) > _MOST_EIGEN_ROWS or not fits_in_memory(Eigen().memory_needed(problem, "fit")):
            return Cholesky().fit_with_jitter(problem)
        posterior, factor, report = Eigen().fit(problem)
        return posterior, factor, replace(report, note=f"Cholesky failed its checks. {report.note}".strip())
