"""The state-space solver."""

import math
from typing import Any

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, concrete, cond, stop_gradient, transforming, xp
from kernax.engine import host_available, with_reverse_rule
from kernax.kernels import Kernel, Periodic
from kernax.kernels.modes import MOST_STATES, Harmonics, NoModesError
from kernax.linalg.kalman import lockstep
from kernax.linalg.tiles import pad_rows, split_rows
from kernax.parameters import Struct, parameters, replace
from kernax.precision import widest
from kernax.solvers.base import Evidence, Job, Solver, nan_unless
from kernax.solvers.innovations import Detrended, Innovations, SequentialSolver, columns
from kernax.solvers.problem import Problem
from kernax.solvers.series import Lanes, Process, Series

# A pass's time in operations of a matrix product: to begin, and for each row and squared state.
_START_COST, _STATE_COST = 4e8, 3e3

# The same when it is compiled, less the compilation.
_COMPILED_STATE_COST, _COMPILATION_COST = 5e2, 1.5e11

# Rows times squared states from which compiling repays its time: for one pass, and for the many that tuning takes.
_COMPILED_FIT, _COMPILED_LOSS = 1.5e7, 1.2e6

# Cross-validation is tuned through JAX, which first compiles for this long, and K folds take K passes.
_HELD_OUT_COST, _TYPICAL_FOLDS, _TYPICAL_EVALUATIONS = 2e11, 10, 10


class Layout(Struct):
    """As in `Series`. `counts` are the harmonics for a kernel whose values cannot be seen."""

    order: Array | None
    counts: tuple[int, ...] = eqx.field(static=True)
    compiled: bool = eqx.field(static=True)


class StateSpace(SequentialSolver):
    """Solve exactly by Kalman's filter, for one input column: n·s² operations for s states, in memory linear in n.

    It takes `Matern` (1 to 3 states), `Laplacian`, `RandomWalk`, `Constant`, `Linear`, `Polynomial`, `Periodic` and
    `Cycle`, with their sums, products, powers and changepoints. Rows may be in any order, uneven and repeated.
    `fit.report.residual` is the relative rounding of the least well resolved variance.

    Args:
        tol: The share of a periodic kernel's variance that may be left out. It gets as many harmonics as that needs,
            up to 64, at two states each. With a traced lengthscale it gets 24, and results are NaN if it needs more.

    Examples:
        >>> import kernax as kx
        >>> fit = kx.Ridge(kx.RandomWalk(), lam=1.0, solver=kx.StateSpace()).fit([1.0], [4.0])
        >>> fit.predict([3.0]), fit.variance([3.0])
        (array([2.]), array([2.5]))
    """

    tol: float = eqx.field(default=1e-12, static=True, converter=float)

    def __check_init__(self) -> None:
        if not 1e-14 <= self.tol < 1:
            raise ValueError(f"StateSpace: tol must be from 1e-14 to below 1, got {self.tol}.")

    def _expand(self, kernel: Kernel, counts: tuple[int, ...] = ()) -> tuple[int, Harmonics]:
        """The number of states, and the harmonics that give it."""
        harmonics = Harmonics(self.tol, given=counts)
        states = sum(mode.states for mode in harmonics.of(kernel, np.zeros(1, widest())))
        if states > MOST_STATES:
            raise NoModesError(f"This kernel has {states} states, and the limit is {MOST_STATES}.")
        return states, harmonics

    def states(self, kernel: Kernel) -> float:
        """How many a kernel has; infinite if it cannot be solved so."""
        try:
            return self._expand(kernel)[0]
        except NoModesError:
            return math.inf

    def plan(self, problem: Problem, job: Job) -> tuple[Solver, ...]:
        if (count := problem.data.X.shape[1]) != 1:
            raise ValueError(f"StateSpace takes one input column, but X has {count}. Use solver=Vecchia(neighbours).")
        try:
            self._expand(problem.kernel)
        except NoModesError as error:
            raise ValueError(f"StateSpace: {error} Use Matern, or solver=Vecchia(neighbours).") from None
        return super().plan(problem, job)

    def cost(self, problem: Problem, job: Job) -> float:
        # Few rows are not worth a look at the kernel.
        if problem.data.X.shape[1] != 1 or len(problem.data.X) ** 3 / 3 < _START_COST:
            return math.inf
        try:
            states, harmonics = self._expand(problem.kernel)
        except NoModesError:
            return math.inf
        if not harmonics.seen:
            return math.inf
        work = len(problem.data.X) * states * (states + problem.data.y.shape[1] / 2)
        # A dense gradient takes about three factorisations, and this one a pass for each parameter.
        passes, compiled = (2 + len(parameters(problem.kernel))) / 3, _COMPILED_STATE_COST * work
        once = min(_START_COST + _STATE_COST * work, _COMPILATION_COST + compiled)
        loss = min(once * passes, _COMPILATION_COST / _TYPICAL_EVALUATIONS + compiled * passes)
        return {"fit": once, "evidence": loss, "held_out": _HELD_OUT_COST + _TYPICAL_FOLDS * loss}[job]

    def memory_needed(self, problem: Problem, job: Job) -> float:
        (rows, outputs), states = problem.data.y.shape, self._expand(problem.kernel)[0]
        (steps, lanes), size = lockstep(rows, states, False), states * (states + outputs + 2)
        # JAX keeps every row's state to differentiate anything but the likelihood.
        kept = {"fit": 0, "evidence": 2 * len(parameters(problem.kernel)) * (outputs + 1), "held_out": 12 * size}[job]
        return 8 * (rows * (12 + 6 * outputs + 4 * size / steps + kept) + 6 * steps * lanes * size)

    def remedy(self) -> str:
        return "Use fewer rows, or fewer periodic kernels: memory grows as the square of the states."

    def lay_out(self, problem: Problem, job: Job, host: bool = True) -> Problem:
        host, data = host and host_available(), problem.data.padded(len(problem.data.X), copy=False)
        states, harmonics = self._expand(problem.kernel)
        if not host and job != "fit" and harmonics.seen:
            harmonics = self._with_room(problem.kernel) or harmonics
        compiled = len(data.X) * states**2 > (_COMPILED_FIT if job == "fit" else _COMPILED_LOSS)
        layout = Layout(_order(problem.data.X), tuple(harmonics.counts), compiled)
        return replace(problem, data=data, on_host=host, layout=layout)

    def _with_room(self, kernel: Kernel) -> Harmonics | None:
        """Harmonics for cycles that tuning may yet sharpen."""

        def sharper(kernel: Kernel) -> Kernel:
            if isinstance(kernel, Periodic):
                return replace(kernel, lengthscale=np.asarray(kernel.lengthscale) / 3)
            return kernel.map_children(sharper)

        try:
            return self._expand(sharper(kernel))[1]
        except NoModesError:
            return None

    def _series(self, problem: Problem) -> Series:
        layout, (X, _, weight) = problem.layout, problem.data
        try:
            states, harmonics = self._expand(problem.kernel, layout.counts if transforming() else ())
        except NoModesError:
            # Tuning has gone too far. The harmonics that it began with will fail their check.
            states, harmonics = self._expand(problem.kernel, layout.counts)
        steps, width = lockstep(len(X) + 1, states, layout.compiled or transforming())
        total = len(X) + 1 + -(len(X) + 1) % (steps * width)

        def laid(array: Array, mode: str = "constant") -> Array:
            array = array if layout.order is None else xp.asarray(array)[layout.order]
            return pad_rows(xp.asarray(array, widest()), total, mode)

        x = laid(X[:, 0], "edge")
        arrays = x, xp.diff(x, prepend=x[:1]), laid(weight), laid(columns(problem))
        lam = xp.asarray(problem.lam, widest())
        process = Process(problem.kernel, lam, stop_gradient(x[0]), self.tol, tuple(harmonics.counts))
        lanes = Lanes(*(split_rows(array, steps) for array in arrays))
        return Series(process, lanes, layout.order, len(X), states, width, layout.compiled)

    def innovations(self, problem: Problem) -> tuple[Series, Innovations]:
        return self._series(problem).filtered()

    def evidence(self, problem: Problem) -> Evidence:
        terms = _evidence(self._series(problem), problem.data.y.shape[1])
        return Evidence(*(term.astype(problem.dtype) for term in terms))


def _order(X: Array) -> Array | None:
    if (values := concrete(X)) is not None:
        return None if np.all(values[1:] >= values[:-1]) else np.argsort(values[:, 0], kind="stable")
    x = stop_gradient(X[:, 0])
    return cond(xp.all(x[1:] >= x[:-1]), lambda: xp.arange(len(x)), lambda: xp.argsort(x))


def _forward(series: Series, outputs: int) -> tuple[Evidence, tuple]:
    series, found = series.filtered()
    fitted = Detrended.of(found, outputs)
    return fitted.evidence(), (series.starts, series.passages, fitted.mixture(), fitted.ok)


def _backward(saved: tuple, slopes: Evidence, wanted: Series, series: Series, _: int) -> Any:
    # β is optimal, so its own change does not count.
    process, lanes = replace(series, starts=saved[0], passages=saved[1]).pulled_back(saved[2], *slopes)
    found = replace(series, process=process, lanes=lanes)
    return nan_unless(saved[3], jax.tree.map(lambda leaf, keep: leaf if keep else None, found, wanted))


_evidence = with_reverse_rule(_forward, _backward)
