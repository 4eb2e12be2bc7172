"""Laplace's approximation, by the solvers of the Gaussian model.

At f, an observation acts like the target f + g / W of weight W, where g and −W are the derivatives of log p. A fit to
those sites is a step of Newton's method. Below, K is the prior covariance of f, and a = K⁻¹f.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from kernax.arrays import Array, repeat, stop_gradient, transforming, xp
from kernax.parameters import replace
from kernax.solvers.base import Smoother, Solver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data

_MOST_STEPS = 100

# A step that gains under this many nats leaves about their square: for an answer, and for the tuner or in float32.
_SETTLED, _NEARLY_SETTLED = 1e-9, 1e-4

# Conjugate gradients stop when the squared residual has fallen by this much.
_SOLVED = 1e-12

_LENGTHS = np.append(2.0 ** -np.arange(8), [2.0**-12, 2.0**-20, 0])


class Slopes(NamedTuple):
    """∂ log p / ∂f (n, t); a weight (n, 1) near the curvature of −log p; and v ↦ that curvature times v (n, t)."""

    gradient: Array
    weight: Array
    curvature: Callable[[Array], Array]


class Sites(NamedTuple):
    """Gaussian observations, and what each (N,) adds to their −log p(y) to make it that of the real ones."""

    data: Data
    remainder: Array


def observable(data: Data) -> Array:
    """y, with a real observation in the unused rows, whose own may lie outside the support."""
    return xp.where(data.weight[:, None] > 0, data.y, data.y[data.weight.argmax()])


def _weighted_slopes(likelihood: Any, data: Data, f: Array, dtype: Any) -> Slopes:
    gradient, weight, curvature = likelihood.slopes(observable(data), f)
    own, eps = data.weight[:, None], float(np.finfo(dtype).eps)
    # A flat density would put its target too far away to be subtracted again.
    weight = xp.maximum(weight, eps**0.5 * xp.sum(gradient**2, axis=1, keepdims=True) + eps**2)

    def weighted(array: Array) -> Array:
        return xp.where(own > 0, own * array, 0)

    return Slopes(weighted(gradient), weighted(weight), lambda v: weighted(curvature(v)))


def _over(values: Array, weight: Array) -> Array:
    return values / xp.where(weight > 0, weight, 1)


def _log_densities(likelihood: Any, data: Data, f: Array) -> Array:
    own = data.weight[:, None]
    return xp.sum(xp.where(own > 0, own * xp.asarray(likelihood.log_density(observable(data), f)), 0), axis=-1)


def sites(likelihood: Any, data: Data, f: Array, dtype: Any) -> Sites:
    """The sites at f."""
    gradient, weight, _ = _weighted_slopes(likelihood, data, f, dtype)
    step, used = _over(gradient, weight), weight[:, 0] > 0
    volume = likelihood.rank(f.shape[1]) * xp.log(xp.where(used, weight[:, 0] / (2 * np.pi), 1))
    remainder = (volume - xp.sum(gradient * step, axis=1)) / 2 - _log_densities(likelihood, data, f)
    return Sites(Data(data.X, f + step, weight[:, 0]), remainder)


def _newton_solve(likelihood: Any, slopes: Slopes, smoother: Smoother, R: Array) -> tuple[Array, Array]:
    """d = (K⁻¹ + curvature)⁻¹R and K⁻¹d, by conjugate gradients that a fit to the sites preconditions."""

    def precondition(residual: Array) -> Array:
        # Each pair is a vector and K⁻¹ times it.
        solved = smoother(_over(residual, slopes.weight))
        return xp.stack([solved, residual - slopes.weight * solved])

    first = precondition(R)
    if likelihood.has_exact_sites:
        return first[0], first[1]

    def step(state: tuple) -> tuple:
        count, solution, residual, direction, size = state
        image = direction[1] + slopes.curvature(direction[0])
        bend = xp.sum(direction[0] * image)
        # Where the density is not concave, the direction so far is still one of ascent.
        length = xp.where(bend > 0, size / bend, count == 0)
        descent = precondition(residual := residual - length * image)
        new_size = xp.where(bend > 0, xp.sum(residual * descent[0]), 0)
        return count + 1, solution + length * direction, residual, descent + new_size / size * direction, new_size

    size = xp.sum(R * first[0])
    state = xp.zeros((), int), xp.zeros_like(first), R, first, size
    solution = repeat(lambda state: (state[4] > _SOLVED * size) & (state[0] < _MOST_STEPS), step, state)[1]
    return solution[0], solution[1]


def mode(likelihood: Any, solver: Solver, problem: Problem, start: Array | None) -> Array:
    """The most probable f at the rows, (N, t), differentiated implicitly."""
    settled = _SETTLED if start is None and problem.dtype == np.float64 else _NEARLY_SETTLED
    start = likelihood.guess(observable(problem.data)) if start is None else start
    fixed, fixed_solver, posed, start = stop_gradient((likelihood, solver, problem, start))
    data = posed.data

    def linearised(f: Array) -> tuple[Slopes, Smoother]:
        slopes = _weighted_slopes(fixed, data, f, posed.dtype)
        return slopes, fixed_solver.smoother(replace(posed, data=data._replace(weight=slopes.weight[:, 0])))

    def step(state: tuple) -> tuple:
        count, f, a, last = state
        slopes, smoother = linearised(f)
        d, d_a = _newton_solve(fixed, slopes, smoother, slopes.gradient - a)
        expected, lengths = xp.sum(d * (slopes.gradient - a)) / 2, _LENGTHS.astype(f.dtype)
        densities = _log_densities(fixed, data, f + lengths[:, None, None] * d).sum(axis=1)
        scores = xp.nan_to_num(densities - lengths * xp.sum(d * a) - lengths**2 * xp.sum(d * d_a) / 2, nan=-np.inf)
        length = xp.where(expected < _NEARLY_SETTLED, 1, xp.asarray(lengths)[scores.argmax()])
        # Rounding may leave no step that helps, or stop the gains from falling.
        rounding = (length == 0) | ((expected < _NEARLY_SETTLED) & (expected > last / 2))
        return count + 1, f + length * d, a + length * d_a, expected * ~rounding

    slopes, smoother = linearised(start)
    f = smoother(start + _over(slopes.gradient, slopes.weight))
    state = xp.zeros((), int), f, slopes.gradient + slopes.weight * (start - f), xp.full((), np.inf, f.dtype)
    _, f, _, left = repeat(lambda state: (state[3] >= settled) & (state[0] < _MOST_STEPS), step, state)
    f = xp.where(left < _NEARLY_SETTLED, f, np.nan)
    if not transforming():
        return f
    moved = solver.fitted(replace(problem, data=sites(likelihood, problem.data, f, problem.dtype).data))
    change = xp.where(data.weight[:, None] > 0, moved - stop_gradient(moved), 0)
    if likelihood.has_exact_sites:
        return f + change
    # The fit has moved by the sites' curvature. JAX would need a product only to differentiate the fixed matrix.
    slopes, smoother = linearised(f)
    missed = slopes.weight * change - slopes.curvature(change)
    rest = lax.custom_linear_solve(
        lambda v: v, missed, lambda _, R: _newton_solve(fixed, slopes, smoother, R)[0], symmetric=True
    )
    return f + change + rest


def response(likelihood: Any, data: Data, f: Array, leverage: Array, smoother: Smoother) -> tuple[Array, Array]:
    """The Newton step for the slope in f of ½ log det(I + WK), which is ½ leverage · ∂ log W."""
    slopes = _weighted_slopes(likelihood, data, f, leverage.dtype)
    moving = xp.where(slopes.weight > 0, data.weight[:, None] * likelihood.weight_slopes(observable(data), f), 0)
    pull = likelihood.rank(f.shape[1]) / 2 * leverage[:, None] * _over(moving, slopes.weight)
    return _newton_solve(likelihood, slopes, smoother, pull)
