"""Choosing among the exact solvers."""

import math

import equinox as eqx
import numpy as np

from kernax.device import fits_in_memory
from kernax.kernels import Kernel
from kernax.parameters import replace
from kernax.precision import transforming
from kernax.solvers.base import Job, Solution, Solver, SolverError
from kernax.solvers.cholesky import Cholesky
from kernax.solvers.conjugate_gradient import ConjugateGradient
from kernax.solvers.eigen import Eigen
from kernax.solvers.primal import Primal
from kernax.solvers.problem import Data, Problem

# Up to this many features, Primal is quick whatever the rows, and keeps digits that forming K would lose.
_FEW_FEATURES = 256

# Past this size a dense decomposition takes minutes, and a singular system gets jitter instead.
_MOST_DECOMPOSED = 10_000

# Steps that conjugate gradients typically needs to reach `_TOLERANCE`, for each size of float.
_TYPICAL_STEPS = 100
_LOW_NOISE = 1e-4
_TOLERANCE = {8: 1e-6, 4: 1e-3}


class Auto(Solver):
    """Pick the exact solver that should be quickest and fits in memory, and move on to another if it fails.

    `Primal` takes kernels with few features, `Eigen` takes λ = 0, `ConjugateGradient` takes fits of more than about
    30,000 rows or too many for the memory, and `Cholesky` takes the rest. It never approximates the model.
    `fit.report` names the solver, and notes any that failed. Under a JAX transform it never looks at values.

    Example:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF(), lam=0.0).fit([0.0, 1.0], [1.0, 2.0]).report.solver
        'Eigen'
    """

    def basis_size(self, kernel: Kernel, columns: int) -> float:
        return kernel.feature_count(columns)

    def select(self, problem: Problem, job: Job) -> Solver:
        if job != "fit":
            # With no more rows than features, Primal's residuals cancel at small λ.
            primal = _features(problem) < len(problem.data.X) and _prefers_primal(problem, job)
            return (Primal() if primal else Cholesky()).select(problem, job)
        return Attempts(_first_choice(problem).select(problem, job))

    def fit(self, problem: Problem) -> Solution:
        chosen = self.select(problem, "fit")
        return chosen.fit(replace(problem, data=chosen.lay_out(problem.data)))


class Attempts(Solver):
    """A fit by the `first` solver, and then by whichever can take what it could not."""

    first: Solver = eqx.field(static=True)

    def lay_out(self, data: Data) -> Data:
        return self.first.lay_out(data)

    def fit(self, problem: Problem) -> Solution:
        if isinstance(self.first, ConjugateGradient):
            return _iterate(self.first, problem)
        if isinstance(self.first, Cholesky):
            return _factorise(problem)
        return self.first.fit(problem)


def _features(problem: Problem) -> float:
    return problem.kernel.feature_count(problem.data.X.shape[1])


def _fits(solver: Solver, problem: Problem, job: Job = "fit") -> bool:
    return fits_in_memory(solver.memory_needed(problem, job))


def _cholesky_cost(problem: Problem) -> float:
    """Costs are in operations of a matrix product."""
    rows, outputs = problem.data.y.shape
    return rows**3 / 3 + 4 * rows**2 * outputs


def _step_cost(problem: Problem) -> float:
    """One product with K. A kernel value, or fetching it from memory, takes as long as about 100 operations."""
    (rows, columns), outputs = problem.data.X.shape, problem.data.y.shape[1]
    return rows**2 * (100 + columns + 2 * outputs)


def _prefers_primal(problem: Problem, job: Job) -> bool:
    features = _features(problem)
    if math.isinf(features) or not _fits(Primal(), problem, job):
        return False
    quicker = features**2 * (2 * len(problem.data.X) + 4 * features) <= _cholesky_cost(problem)
    return features <= _FEW_FEATURES or quicker or not _fits(Cholesky(), problem, job)


def _decomposes_features(problem: Problem) -> bool:
    """Whether Primal should take a singular system: it resolves features whose scales Eigen could not tell apart."""
    most = max(_FEW_FEATURES, min(2 * len(problem.data.X), _MOST_DECOMPOSED))
    return _features(problem) <= most and _fits(Primal(), problem)


def _first_choice(problem: Problem) -> Solver:
    if _prefers_primal(problem, "fit"):
        return Primal()
    if not transforming() and problem.lam == 0:
        return Primal() if _decomposes_features(problem) else Eigen()
    iterative = ConjugateGradient(tol=_TOLERANCE[problem.dtype.itemsize])
    if not _fits(Cholesky(), problem):
        return iterative
    # A traced fit cannot fall back, so it takes the surer solver. A concrete one gives up when it has cost as much.
    steps = int(_cholesky_cost(problem) / _step_cost(problem))
    if transforming() or steps < _TYPICAL_STEPS:
        return Cholesky()
    if problem.lam < _LOW_NOISE * np.max(problem.kernel.diag(problem.data.X[:128]) * problem.data.weight[:128]):
        # Tiles must then be float64, which halves the pace, and the steps are more.
        steps //= 2
        if steps < 2 * _TYPICAL_STEPS:
            return Cholesky()
    return replace(iterative, max_iterations=steps)


def _iterate(solver: ConjugateGradient, problem: Problem) -> Solution:
    try:
        posterior, cache, report = solver.fit(problem)
    except SolverError:
        if not _fits(Cholesky(), problem):
            raise
    else:
        # Each variance would be an iterative solve of its own, so they come from a factor, built when first needed.
        return replace(posterior, solver=Cholesky()) if _fits(Cholesky(), problem) else posterior, cache, report
    return _noted(_factorise(problem), "ConjugateGradient did not converge.")


def _factorise(problem: Problem) -> Solution:
    if solution := Cholesky().attempt(problem):
        return solution
    if _decomposes_features(problem) and (solution := Primal().attempt(problem)):
        return _noted(solution, "Cholesky failed its checks.")
    if len(problem.data.X) > _MOST_DECOMPOSED or not _fits(Eigen(), problem):
        return Cholesky().fit_with_jitter(problem)
    return _noted(Eigen().fit(problem), "Cholesky failed its checks.")


def _noted(solution: Solution, note: str) -> Solution:
    posterior, cache, report = solution
    return posterior, cache, replace(report, note=f"{note} {report.note}".strip())
