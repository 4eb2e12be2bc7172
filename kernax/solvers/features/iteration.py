"""Solving Nyström's normal equations without building them, by conjugate gradients.

As in Falkon (Rudi, Carratino and Rosasco, 2017), the preconditioner is the same system for a sample of the rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax.parameters import replace
from kernax.precision import Array, dot, to_numpy
from kernax.progress import progress_bar
from kernax.solvers.features.centers import CenterBasis, CenterFeatures, draw_rows, expand
from kernax.solvers.features.equations import Misfit, Normal, least_quadratic, misfit
from kernax.solvers.features.solver import FeatureSolver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Rows

_SAMPLE_PER_CENTER = 16

# Iteration stops when the sum being minimised is within _TOLERANCE² of its least value, as a share of it.
_TOLERANCE = 3e-3

# Passes that a fit typically takes. It iterates only if twice as many cost less than the Gram matrix.
_TYPICAL_PASSES = 8

# A round of float32 steps must divide the squared residual by this much to earn another.
_LEAST_GAIN = 10


class _State(NamedTuple):
    """Conjugate gradients, a column per output. `size` is the squared preconditioned norm of `slope`."""

    u: Array
    slope: Array
    direction: Array
    size: Array


def iterate(solver: FeatureSolver, basis: CenterBasis, problem: Problem) -> tuple[Normal, Misfit, int] | None:
    """The solution with its true misfit and the passes made, or None once building the equations is cheaper."""
    budget, passes = _affordable_passes(problem, len(basis.whitening)), 0
    if budget < 2 * _TYPICAL_PASSES:
        return None
    normal = solver.normal(basis, _sample(problem, _SAMPLE_PER_CENTER * len(basis.whitening)))
    # Steps use float32 kernel values for as long as that gains ground. Only the true residual can end the solve.
    quick, last = replace(basis.design, dtype="float32"), None
    with progress_bar("Solving", unit=" passes") as bar:

        def measure(design: CenterFeatures, u: Array, with_y: float) -> Misfit:
            nonlocal passes
            passes += 1
            bar.update()
            return solver.total(_misfit, (design, expand(basis, u), with_y), problem)

        while passes < budget:
            sums = measure(basis.design, normal.u, 1.0)
            state, goal = to_numpy(_restart(basis, normal, sums, _TOLERANCE))
            if np.all(state.size <= goal):
                return normal, sums, passes
            if last is not None and not np.all(state.size <= np.maximum(last.size / _LEAST_GAIN, goal)):
                quick, state = basis.design, state if np.all(state.size <= last.size) else last
            last, stop = state, budget if quick is basis.design else min(budget, passes + _TYPICAL_PASSES)
            # Aiming below the goal lets the true residual pass, though the goal falls with the sum.
            while passes < stop and np.any(state.size > goal / 2):
                state = to_numpy(_step(basis, normal.root, state, measure(quick, state.direction, 0.0).slope))
            normal = normal._replace(u=state.u)
    return None


def _affordable_passes(problem: Problem, centers: int) -> float:
    """For each row and centre, the Gram matrix takes 2.5m operations, and a pass as long as about 100."""
    (rows, columns), outputs = problem.data.X.shape, problem.data.y.shape[1]
    return 2.5 * centers * (1 - _SAMPLE_PER_CENTER * centers / rows) / (100 + columns + 4 * outputs)


def _sample(problem: Problem, count: int) -> Problem:
    """Some rows, with weights that add up to those of all."""
    sample = problem.data.subset(draw_rows(problem.data, count))
    factor = np.count_nonzero(problem.data.weight) / len(sample.X)
    return replace(problem, data=replace(sample, weight=sample.weight * factor))


def _misfit(shared: tuple[CenterFeatures, Array, Array], chunk: Rows) -> tuple[Misfit, None]:
    """`misfit`, with y − offset multiplied by 1 or 0. With 0 its slope is −AᵀS²Aθ, from the same compiled code."""
    design, theta, with_y = shared
    offset = design.trend.offset
    return misfit((design, theta), chunk._replace(y=offset + with_y * (chunk.y - offset)))


def _precondition(root: Array, slope: Array) -> tuple[Array, Array]:
    half = dot(root, slope)
    return dot(half.T, root).T, jnp.sum(half**2, axis=0)


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom > 0, top / bottom, 0)


@jax.jit
def _restart(basis: CenterBasis, normal: Normal, sums: Misfit, tolerance: float) -> tuple[_State, Array]:
    u, slope = normal.u, basis.descent(normal.u, sums.slope)
    goal = tolerance**2 * basis.lam * least_quadratic(basis, u, sums)
    return _State(u, slope, *_precondition(normal.root, slope)), goal


@jax.jit
def _step(basis: CenterBasis, root: Array, state: _State, product: Array) -> _State:
    change = -basis.descent(state.direction, product)
    length = _ratio(state.size, jnp.sum(state.direction * change, axis=0))
    slope = state.slope - length * change
    direction, size = _precondition(root, slope)
    return _State(
        state.u + length * state.direction, slope, direction + _ratio(size, state.size) * state.direction, size
    )
