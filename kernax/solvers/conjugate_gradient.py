"""The matrix-free solver."""

import math
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from kernax.arrays import Array, dot
from kernax.device import TooLargeError, free_memory, on_cpu
from kernax.kernels.base import positive_integer
from kernax.linalg.conjugate_gradient import Goal, Progress
from kernax.linalg.mesh import mesh_field, on_every_device
from kernax.linalg.preconditioner import precondition
from kernax.linalg.system import System
from kernax.linalg.tile_cache import product_rows
from kernax.parameters import replace
from kernax.solvers.base import Evidence, Job, Report, Solution, Solver, nan_unless
from kernax.solvers.dual.budget import Budget
from kernax.solvers.dual.detrending import detrend, scaled
from kernax.solvers.dual.evidence import unweighted
from kernax.solvers.dual.factor import Factoriser, relative_norm
from kernax.solvers.dual.iterative import IterativeFactor, estimated_evidence, implicit, trend_goal, widened
from kernax.solvers.dual.posterior import DualPosterior
from kernax.solvers.problem import Problem

# The steps that a fit typically takes, and the share of k(x, x) below which λ doubles both them and their cost.
_TYPICAL_STEPS, _LOW_NOISE = 100, 1e-4


class ConjugateGradient(Factoriser):
    """Solve the exact model by preconditioned conjugate gradients: n² operations a step, in as little as O(n) memory.

    It stops when ‖(K + λI)α − y‖ ≤ tol · ‖y‖ for the residual recomputed in float64, and when each variance is within
    tol times itself. Neither y's level nor a few wild rows count towards that ‖y‖.
    If it cannot get there it raises `SolverError`, or under a transform gives NaN. Gradients come
    from further solves, to the same tolerance.

    `MarginalLikelihood` is an estimate here: its log-determinant and that term's gradient are averages over random
    probes, the same on every call. `Holdout` is exact. Leave-one-out and k-fold need `Cholesky`.

    Each row's variance is a solve of its own, so for thousands of them `Cholesky` is faster wherever it fits.

    Attributes:
        tol: The relative tolerance.
        memory: Bytes that a solve may allocate on each device; by default about two thirds of what is free. What the
            vectors and the preconditioner leave keeps tiles of K, and the other tiles are recomputed at every step.
        mesh: A `jax.sharding.Mesh` whose devices share the tiles. It is never saved.
        max_iterations: Steps after which a solve fails.
        probes: How many probes estimate the log-determinant. Its error falls as 1 / √probes.

    Examples:
        >>> import kernax as kx
        >>> fit = kx.Ridge(kx.RBF(), lam=1.0, solver=kx.ConjugateGradient()).fit([0.0], [4.0])
        >>> fit.predict([0.0]).round(6), fit.report.solver
        (array([2.]), 'ConjugateGradient')
    """

    tol: float = eqx.field(default=1e-4, static=True, converter=float)
    memory: float | None = eqx.field(default=None, static=True, converter=lambda size: size and float(size))
    mesh: Mesh | None = mesh_field()
    max_iterations: int = eqx.field(default=1000, static=True, converter=positive_integer("max_iterations"))
    probes: int = eqx.field(default=16, static=True, converter=positive_integer("probes"))

    iterates: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if not 0 < self.tol < 1:
            raise ValueError(f"ConjugateGradient: tol must be between 0 and 1, got {self.tol}.")
        if self.memory is not None and not 0 < self.memory < math.inf:
            raise ValueError(f"ConjugateGradient: memory must be a positive number of bytes, got {self.memory}.")
        if self.memory is None and self.mesh is not None and self.mesh.is_multi_process:
            raise ValueError("ConjugateGradient: a mesh of several processes needs memory=, so that all plan alike.")

    def _budget(self, X: Array) -> Budget:
        return Budget(self.memory or _usable_memory(self.mesh), product_rows(len(X)), X.shape[1])

    def within(self, cost: float, problem: Problem) -> ConjugateGradient | None:
        """This solver limited to the steps that `cost` pays for, or None if a fit would typically take more."""
        (rows, columns), outputs = problem.data.X.shape, problem.data.y.shape[1]
        # A kernel value, or fetching it from memory, takes as long as about 100 operations.
        if (steps := int(cost / rows**2 / (100 + columns + 2 * outputs))) < _TYPICAL_STEPS:
            return None
        sample = problem.data.subset(slice(128))
        slowdown = 2 if problem.lam < _LOW_NOISE * np.max(problem.kernel.diag(sample.X) * sample.weight) else 1
        return replace(self, max_iterations=steps // slowdown) if steps >= slowdown**2 * _TYPICAL_STEPS else None

    def plan(self, problem: Problem, job: Job) -> tuple[Solver, ...]:
        if job == "held_out":
            raise ValueError(
                "ConjugateGradient does not cross-validate, and gives no leverages for StudentT. Use Holdout, or "
                "solver=Cholesky() or Nystrom(centers)."
            )
        needed = self.memory_needed(problem, job)
        if self.memory is not None and needed > self.memory:
            raise TooLargeError(
                f"ConjugateGradient on {len(problem.data.X):,} rows needs memory={needed:.2g} bytes or more, and was "
                f"given {self.memory:.2g}. Raise memory. {self.remedy()}"
            )
        return super().plan(problem, job)

    def memory_needed(self, problem: Problem, job: Job) -> float:
        X, y = problem.data.X, problem.data.y
        trend = {"zero": 0, "constant": 1, "linear": 1 + X.shape[1]}[problem.trend.kind]
        return self._budget(X).least(y.shape[1] + trend + (self.probes if job == "evidence" else 0))

    def remedy(self) -> str:
        return "Fit fewer outputs at a time, or use solver=Nystrom(centers) to approximate the model."

    def padded_rows(self, rows: int) -> int:
        return product_rows(rows)

    def factorise(self, system: System, columns: int = 1) -> IterativeFactor:
        """The preconditioner, of a size that leaves room for `columns` right-hand sides."""
        budget = self._budget(system.X)
        system, preconditioner = _prepare(system, budget.rank(columns), self.mesh)
        return IterativeFactor(system, preconditioner, budget, self.tol, self.max_iterations, self.mesh)

    def fit(self, problem: Problem) -> Solution:
        system, R, goal = _right_hand_sides(problem, self.tol)
        factor = self.factorise(system, R.shape[1])
        # The preconditioner is large too, so variances build it again.
        posterior, report = _conclude(self, problem, factor, factor.run(R, goal))
        return Solution(posterior, None, report)

    def evidence(self, problem: Problem) -> Evidence:
        return unweighted(estimated_evidence(scaled(problem), self), problem)


def _usable_memory(mesh: Mesh | None) -> float:
    """Most of a device's free memory, rounded so that compiled programs are reused while it wanders."""
    sharing = len(mesh.local_devices) if mesh is not None and on_cpu() else 1
    return 2 ** (math.floor(2 * math.log2(0.95 * max(free_memory(), 1) / sharing)) / 2)


@partial(jax.jit, static_argnums=(1, 2))
def _prepare(system: System, rank: int, mesh: Mesh | None) -> tuple:
    system = widened(jax.lax.stop_gradient(system))
    return on_every_device((system, precondition(system, rank)), mesh)


@jax.jit
def _right_hand_sides(problem: Problem, tol: float) -> tuple[System, Array, Goal]:
    system, Y, H = scaled(problem)
    Y, H = (array.astype(widened(system).dtype) for array in (Y, H))
    return system, jnp.hstack([Y, H]), trend_goal(tol, widened(system), Y, H)


@jax.jit
def _conclude(
    solver: ConjugateGradient, problem: Problem, factor: IterativeFactor, state: Progress
) -> tuple[DualPosterior, Report]:
    system, R, goal = _right_hand_sides(problem, solver.tol)
    Y, H = goal.args[1:3]
    fitted = detrend(Y, H, implicit(system, factor, R, state.solution))
    residual = state.residual[:, : Y.shape[1]] - dot(state.residual[:, Y.shape[1] :], fitted.beta)
    ok = state.checked <= 1
    report = Report(
        "ConjugateGradient", ok, relative_norm(residual, Y), system.active.sum(), iterations=state.iterations
    )
    fitted = jax.tree.map(lambda leaf: leaf.astype(system.dtype), nan_unless(ok, fitted))
    return DualPosterior.of(solver, problem, system, fitted), report
