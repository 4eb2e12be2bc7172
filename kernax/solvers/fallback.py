"""The one loop that moves on when a fit fails."""

import itertools

import jax
import numpy as np

from kernax.arrays import Array, transforming
from kernax.engine import engine
from kernax.kernels import Kernel
from kernax.parameters import replace
from kernax.precision import to_numpy
from kernax.solvers.base import Solution, Solver, SolverError
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data

# A float32 variance errs by about 1e-6 of k(x, x), and can be as small as λ over the number of near rows. So λ must be
# this share of k(x, x) for each row, counting no fewer and no more than these.
_LAM_PER_ROW, _COUNTED_ROWS = 2e-6, (100, 1000)


def solve(plan: tuple[Solver, ...], problem: Problem) -> Solution:
    """The first fit that succeeds: by each solver in turn, and then with jitter. A traced fit has only one attempt."""
    jittered = ((solver, jitter) for solver in plan for jitter in solver.jitters(problem))
    failure, notes = None, []
    for solver, jitter in itertools.chain(((solver, 0.0) for solver in plan), jittered):
        posed = solver.lay_out(replace(problem, lam=np.asarray(problem.lam + jitter)) if jitter else problem, "fit")
        # A fit must not share arrays with its caller. XLA's results never do.
        posed = (
            replace(posed, kernel=jax.tree.map(np.array, posed.kernel), lam=np.array(posed.lam))
            if posed.on_host
            else posed
        )
        try:
            with engine(posed.on_host):
                posterior, cache, report = solver.fit(posed)
            if not transforming() and not report.ok:
                raise SolverError(solver.failure(problem))
        except SolverError as error:
            # The factor, and the frames that hold it, must be gone before the next solver allocates.
            failure, cache = error.with_traceback(None), None
            notes.append(f"{type(solver).__name__} {'did not converge' if solver.iterates else 'failed its checks'}.")
            continue
        if solver.iterates and len(plan) > 1:
            # Each variance would be an iterative solve of its own, so they come from a factor, built when first needed.
            posterior = replace(posterior, solver=plan[1])
        if not transforming():
            posterior, report = (posterior, report) if posed.on_host else to_numpy((posterior, report))
            if (jitter := jitter + float(report.jitter)) > 0:
                notes = [f"The system is singular to working precision, so {jitter:.2g} was added to λ."]
            note = " ".join([*notes, report.note]).strip()
            report = replace(report, jitter=np.array(jitter), iterations=np.array(report.iterations), note=note)
        return Solution(posterior if posed.on_host else posterior.trimmed(len(problem.data.X)), cache, report)
    assert failure is not None
    raise failure


def solve_if_resolved(plan: tuple[Solver, ...], problem: Problem) -> Solution | None:
    """`solve`, or None for a concrete float32 problem whose rounding would swamp λ, and with it the variances."""
    if problem.dtype != np.float32 or transforming() or not plan[0].rounds_to_dtype:
        return solve(plan, problem)
    if not float32_resolves(problem.kernel, problem.lam, problem.data, len(problem.data.X)):
        return None
    try:
        solution = solve(plan[:1], problem)
    except SolverError:
        return None
    return None if solution.report.jitter > 0 else solution


def float32_resolves(kernel: Kernel, lam: Array, data: Data, rows: int) -> bool:
    """Whether the noise of these concrete rows stands above float32's rounding, in a fit to so many."""
    sample, least = data.sample(1024), _LAM_PER_ROW * np.clip(rows, *_COUNTED_ROWS)
    return not lam < least * np.max(np.asarray(kernel.diag(sample.X)) * sample.weight)
