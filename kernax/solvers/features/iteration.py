"""Solving Nyström's normal equations without building them, by conjugate gradients.

As in Falkon (Rudi, Carratino and Rosasco, 2017), the preconditioner is the same system for a sample of the rows.
"""

import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, dot
from kernax.linalg.conjugate_gradient import Iterate, advance
from kernax.parameters import replace
from kernax.precision import to_numpy
from kernax.progress import progress_bar
from kernax.solvers.features.centers import CenterBasis, CenterFeatures, draw_rows, expand
from kernax.solvers.features.equations import Basis, Misfit, Normal, least_quadratic, misfit
from kernax.solvers.features.solver import FeatureSolver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data
from kernax.solvers.tolerance import typical_norm

_SAMPLE_PER_CENTER = 16
_PROBE_ROWS = 1024

# Iteration stops when the sum being minimised is within _TOLERANCE² of its least value, as a share of it.
_TOLERANCE = 3e-3

# Passes that a fit typically takes. It iterates only if twice as many cost less than the Gram matrix.
_TYPICAL_PASSES = 8

# A round of float32 steps must divide the squared residual by this much to earn another.
_LEAST_GAIN = 10


def iterate(solver: FeatureSolver, basis: CenterBasis, problem: Problem) -> tuple[Normal, Misfit, int] | None:
    """The solution with its true misfit and the passes made, or None once building the equations is cheaper."""
    budget, passes = _affordable_passes(problem, len(basis.whitening)), 0
    if budget < 2 * _TYPICAL_PASSES:
        return None
    normal = solver.normal(basis, sample := _sample(problem, _SAMPLE_PER_CENTER * len(basis.whitening)))
    # A wild row adds to the sum being minimised, but must not loosen the goal for the others.
    probe = _sample(problem, min(_PROBE_ROWS, len(sample.data.X))).data.padded()
    # Steps use float32 kernel values for as long as that gains ground. Only the true residual can end the solve.
    quick, last, last_size = replace(basis.design, dtype="float32"), None, np.array(np.inf)
    with progress_bar("Solving", unit=" passes") as bar, np.errstate(all="ignore"):

        def measure(design: CenterFeatures, u: Array, with_y: float) -> tuple[Misfit, Array]:
            nonlocal passes
            passes += 1
            bar.update()
            sums = solver.total(_misfit, (design, expand(basis, u), with_y), problem)
            return sums, np.asarray(_descent(basis, u, sums.slope))

        def multiply(u: Array) -> Array:
            return -measure(quick, u, 0.0)[1]

        def precondition(state: Iterate) -> tuple[np.ndarray, np.ndarray]:
            return to_numpy(_precondition(normal.root, state.residual))

        while passes < budget:
            sums, slope = measure(basis.design, normal.u, 1.0)
            state = Iterate(np.asarray(normal.u), slope, np.zeros_like(slope), np.zeros_like(slope))
            size, goal = precondition(state)[1], _TOLERANCE**2 * np.asarray(_typical_sum(basis, normal.u, sums, probe))
            if np.all(size <= goal):
                return normal, sums, passes
            if last is not None and not np.all(size <= np.maximum(last_size / _LEAST_GAIN, goal)):
                quick, state = basis.design, state if np.all(size <= last_size) else last
            last, (descent, size) = state, precondition(state)
            last_size, stop = size, budget if quick is basis.design else min(budget, passes + _TYPICAL_PASSES)
            # Aiming below the goal lets the true residual pass, though the goal falls with the sum.
            while passes < stop and np.any(size > goal / 2):
                state = advance(state, descent, multiply, last.residual)[0]
                descent, size = precondition(state)
            normal = normal._replace(u=state.solution)
    return None


def _affordable_passes(problem: Problem, centers: int) -> float:
    """For each row and centre, the Gram matrix takes 2.5m operations, and a pass as long as about 100."""
    (rows, columns), outputs = problem.data.X.shape, problem.data.y.shape[1]
    return 2.5 * centers * (1 - _SAMPLE_PER_CENTER * centers / rows) / (100 + columns + 4 * outputs)


def _sample(problem: Problem, count: int) -> Problem:
    """Some rows, with weights that add up to those of all."""
    sample = problem.data.subset(draw_rows(problem.data, count))
    factor = np.count_nonzero(problem.data.weight) / len(sample.X)
    return replace(problem, data=sample._replace(weight=sample.weight * factor))


def _misfit(shared: tuple[CenterFeatures, Array, Array], chunk: Data) -> tuple[Misfit, None]:
    """`misfit`, with y − offset multiplied by 1 or 0. With 0 its slope is −AᵀS²Aθ, from the same compiled code."""
    design, theta, with_y = shared
    offset = design.trend.offset
    return misfit((design, theta), chunk._replace(y=offset + with_y * (chunk.y - offset)))


@jax.jit
def _precondition(root: Array, slope: Array) -> tuple[Array, Array]:
    """The preconditioned slope, and the slope's squared size in that norm."""
    half = dot(root, slope)
    return dot(half.T, root).T, jnp.sum(half**2, axis=0)


_descent = jax.jit(Basis.descent)


@jax.jit
def _typical_sum(basis: CenterBasis, u: Array, sums: Misfit, probe: Data) -> Array:
    """The sum being minimised, (t,), or if less, twice what the typical residuals of the `probe` rows make of it."""
    root = jnp.sqrt(probe.weight)
    residual = probe.y - basis.design.trend.offset - basis.design.columns(probe.X).times(basis.expand(u))
    typical = typical_norm(root[:, None] * residual, root) ** 2
    return jnp.minimum(basis.lam * least_quadratic(basis, u, sums), jnp.where(typical > 0, 2 * typical, jnp.inf))
