"""Choosing a solver by what each says of itself, and how many rows it can afford."""

import math
import operator

import numpy as np

from kernax.arrays import transforming
from kernax.device import fits_in_memory, free_memory, on_cpu
from kernax.kernels.base import Kernel
from kernax.solvers.base import Job, Solver, cheaper_than_exact
from kernax.solvers.cholesky import Cholesky
from kernax.solvers.conjugate_gradient import ConjugateGradient
from kernax.solvers.eigen import Eigen
from kernax.solvers.nystrom import Nystrom
from kernax.solvers.primal import Primal
from kernax.solvers.problem import Problem
from kernax.solvers.state_space import StateSpace

_DIRECT = Primal(), Cholesky()

# Primal comes first: it resolves features whose scales Eigen could not tell apart.
_SINGULAR = Primal(), Eigen()

# For each size of float, with a tolerance at which predictions do not jump at the switch.
_ITERATIVE = {8: ConjugateGradient(1e-6), 4: ConjugateGradient(1e-3)}

# Past this many rows, the estimators approximate.
MOST_EXACT_ROWS = 50_000

# Nyström's centres are as many as n·m² allows within this, in steps of 512 and between these two.
_NYSTROM_WORK, _FEWEST_CENTERS, _MOST_CENTERS = 5e12, 1024, 6144

# With so many states, a row costs about what it would with the most centres.
_MOST_STATES = 256


class Auto(Solver):
    """Pick the exact solver that should be quickest and fits in memory, and move on to another if it fails.

    `Primal` takes kernels with few features, `StateSpace` takes long series, `Eigen` takes λ = 0, `ConjugateGradient`
    takes fits of more than about 30,000 rows or too many for the memory, and `Cholesky` takes the rest. It never
    approximates the model.
    `fit.report` names the solver, and notes any that failed. Under a JAX transform it never looks at values.

    Examples:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF(), lam=0.0).fit([0.0, 1.0], [1.0, 2.0]).report.solver
        'Eigen'
    """

    def basis_size(self, kernel: Kernel, columns: int) -> float:
        return kernel.feature_count(columns)

    def plan(self, problem: Problem, job: Job) -> tuple[Solver, ...]:
        series, others = StateSpace(), min(solver.cost(problem, job) for solver in _DIRECT)
        if series.cost(problem, job) >= others or not fits_in_memory(series.memory_needed(problem, job)):
            return self._without_states(problem, job)
        # Only a singular system fails, and then so would any other solver that did not resolve it.
        return series, *(solver for solver in _SINGULAR if job == "fit" and _resolves(solver, problem))

    def _without_states(self, problem: Problem, job: Job) -> tuple[Solver, ...]:
        def fits(solver: Solver) -> bool:
            return fits_in_memory(solver.memory_needed(problem, job))

        costs = [(solver.cost(problem, job), solver) for solver in _DIRECT]
        able = [(cost, solver) for cost, solver in costs if cost < math.inf and fits(solver)]
        budget, quickest = min(able, key=operator.itemgetter(0), default=(math.inf, None))
        if job != "fit":
            return (quickest or Cholesky()).plan(problem, job)
        if quickest is not None and not quickest.factors_kernel:
            return (quickest,)
        singular = [solver for solver in _SINGULAR if _resolves(solver, problem)]
        if not transforming() and problem.lam == 0:
            return (*singular, Eigen())[0].plan(problem, job)
        iterative = _ITERATIVE[problem.dtype.itemsize]
        if quickest is None:
            return iterative.plan(problem, job)
        # A traced fit cannot fall back, so it takes the surer solver. A concrete one gives up when it has cost as much.
        if not transforming() and (limited := iterative.within(budget, problem)) and fits(limited):
            return limited, quickest, *singular
        return quickest, *singular


def _resolves(solver: Solver, problem: Problem) -> bool:
    return solver.resolves_singular(problem) and fits_in_memory(solver.memory_needed(problem, "fit"))


def affordable(kernel: Kernel, rows: int, columns: int, fits: int = 1) -> Solver:
    """The solver for a caller that accepts an approximation where so many exact `fits` would take too long."""
    if fits * rows**2 <= MOST_EXACT_ROWS**2 or kernel.feature_count(columns) <= _MOST_CENTERS:
        return Auto()
    if columns == 1 and StateSpace().states(kernel) <= _MOST_STATES:
        return Auto()
    return Nystrom(int(np.clip(np.sqrt(_NYSTROM_WORK / rows / fits) // 512 * 512, _FEWEST_CENTERS, _MOST_CENTERS)))


def most_tuned_rows(basis: float, dtype: np.dtype) -> float:
    """The rows at which a loss and its gradient take a few seconds, for a solver of this `basis_size`."""
    budget = 8192 if on_cpu() else 32768
    if cheaper_than_exact(basis, budget):
        return budget**3 / (8 * basis**2)
    return min(budget, int(np.sqrt(free_memory() / (8 * dtype.itemsize))))
