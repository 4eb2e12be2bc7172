"""Trust-region Newton steps inside a box."""

from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

import numpy as np

from kernax.arrays import Array, repeat, xp
from kernax.tuning.evaluator import Evaluator, Point
from kernax.tuning.space import Space

# The most that a logarithm may move in one step, at first and at any time.
FIRST_RADIUS, _LARGEST_RADIUS, SMALLEST_RADIUS = 1.5, 3.0, 1e-4

# How many past steps correct the likelihood's approximate curvature, and how short they must be to be relevant.
MEMORY, LOCAL_STEP = 2, 0.7

# The factor by which a step is lengthened to test a minimum.
_STRETCH = 3.0

# A descent may gain this many times what its curvature foretells.
_OPTIMISM = 3.0

# Points this many nats apart, by the curvature at each, are on their way to one optimum.
_SAME_OPTIMUM = 2.0

# Yields each accepted point, and returns whether it converged, with the reason in words.
Descent = Generator[Point, None, tuple[bool, str]]


def descend(
    evaluator: Evaluator, point: Point, tol: float, curvature: np.ndarray | None = None, rival: Point | None = None
) -> Descent:
    """Step until less than `tol` nats are left to gain, or until there is no hope of beating a `rival`.

    The Hessian is each point's own curvature corrected by recent steps or, without one, BFGS started from `curvature`.
    A step to where the solver fails is rejected like any other that does not help.
    """
    lower, upper = evaluator.space.lower, evaluator.space.upper
    base = np.eye(len(point.vector)) * np.abs(point.gradient).max() if curvature is None else curvature
    radius, gained = FIRST_RADIUS, 0.0
    secants: list[tuple[np.ndarray, np.ndarray]] = []
    while True:
        if point.curvature is not None:
            base, secants = point.curvature, [s for s in secants[-MEMORY:] if np.abs(s[0]).max() < LOCAL_STEP]
        hessian = corrected(base, secants)

        propose = partial(proposed_step, hessian, point.gradient, lower - point.vector, upper - point.vector)
        step, expected = propose(radius)
        if expected <= 0 or (has_slowed(expected, gained, tol) and propose(max(radius, 1.0))[1] < tol):
            if evaluator.loss.has_sure_curvature or not (further := _search_beyond(evaluator, point, step, tol)):
                return True, "The loss is at a minimum."
            secants.append((further.vector - point.vector, further.gradient - point.gradient))
            gained, point = point.value - further.value, further
            yield point
            continue
        if rival is not None and point.value > rival.value:
            hope = _OPTIMISM * (1 + max(gained, propose(_LARGEST_RADIUS)[1]))
            if same_optimum(point, rival) or (point.curvature is not None and point.value - hope > rival.value):
                return False, "Another start leads further."
        trial = evaluator(np.clip(point.vector + step, lower, upper))
        gain = point.value - trial.value
        radius = float(resized(radius, step, gain, expected))
        if np.isfinite(gain) and (gain > 0 or point.curvature is None):
            secants.append((step, trial.gradient - point.gradient))
        gained = max(gain, 0.0)
        if gain > 0:
            point = trial
            yield point
        if is_flat(gain, expected, tol):
            return True, "No step improves the loss."
        if radius < SMALLEST_RADIUS:
            if np.isfinite(gain):
                return True, "No step improves the loss beyond its rounding."
            return False, "The loss still falls, but towards parameters where K + λI cannot be factored."


def proposed_step(hessian: Array, gradient: Array, low: Array, high: Array, radius: Any) -> tuple[Any, Any]:
    """The best step between `low` and `high` and within the radius, and the nats that it should gain."""
    step = _box_minimum(hessian, gradient, xp.maximum(low, -radius), xp.minimum(high, radius))
    return step, -step @ (gradient + hessian @ step / 2)


def resized(radius: Any, step: Array, gain: Any, expected: Any) -> Array:
    """The radius after a step that gained so much. A failed one gains minus infinity."""
    length = xp.abs(step).max()
    grown = xp.where(gain > 0.6 * expected, xp.minimum(xp.maximum(radius, 2 * length), _LARGEST_RADIUS), radius)
    return xp.where(gain < 0.25 * expected, length * xp.where(gain > 0, 0.5, 0.3), grown)


def has_slowed(expected: Any, gained: Any, tol: Any) -> Array:
    """Whether the next step promises little, and the last gave little more."""
    return xp.maximum(expected, gained / 10) < tol


def is_flat(gain: Any, expected: Any, tol: Any) -> Array:
    """Whether a step neither promised nor changed anything."""
    return xp.maximum(xp.abs(gain), expected) < tol / 10


def promised_gain(space: Space, point: Point) -> float:
    """The nats that a point's curvature expects of one long step."""
    assert point.curvature is not None
    low, high = (end - point.vector for end in (space.lower, space.upper))
    return float(proposed_step(corrected(point.curvature, []), point.gradient, low, high, _LARGEST_RADIUS)[1])


def _search_beyond(evaluator: Evaluator, point: Point, step: np.ndarray, tol: float) -> Point | None:
    """A clearly better point along `step`. On a shoulder or in a valley, Gauss-Newton's curvature is too high."""
    best, space = point, evaluator.space
    while 0 < np.abs(step := _STRETCH * step).max() <= _STRETCH * FIRST_RADIUS:
        trial = evaluator(np.clip(point.vector + step, space.lower, space.upper), best.value)
        if not trial.value < best.value:
            break
        best = trial
    return best if best.value < point.value - tol / 3 else None


def same_optimum(first: Point, second: Point) -> bool:
    """Whether two points lie in one hollow of the loss."""
    gap = first.vector - second.vector
    bends = (np.eye(len(gap)) * 100 if point.curvature is None else point.curvature for point in (first, second))
    return abs(first.value - second.value) < _SAME_OPTIMUM and all(gap @ H @ gap < 2 * _SAME_OPTIMUM for H in bends)


def corrected(hessian: Array, secants: Iterable[Any]) -> Array:
    """Make `hessian` positive definite, then apply Powell's damped BFGS update for each (step, change of gradient)."""
    hessian = hessian + xp.diag(1e-9 * xp.abs(xp.diagonal(hessian)) + 1e-6)
    for step, change in secants:
        predicted = hessian @ step
        modelled, observed = step @ predicted, step @ change
        is_damped = observed < 0.2 * modelled
        share = 0.8 * modelled / xp.where(is_damped, modelled - observed, 1)
        change = xp.where(is_damped, predicted + share * (change - predicted), change)
        # A step of zero says nothing.
        observed, modelled = (xp.where(modelled > 0, value, np.inf) for value in (step @ change, modelled))
        hessian = hessian + xp.outer(change, change) / observed - xp.outer(predicted, predicted) / modelled
    return hessian


def _box_minimum(hessian: Array, gradient: Array, low: Array, high: Array) -> Array:
    """Minimise g·s + ½ sᵀHs over low ≤ s ≤ high, by projected Newton steps."""
    lengths = (0.5 ** np.arange(30)[:, None]).astype(gradient.dtype)

    def improve(state: tuple) -> tuple:
        step, value, left = state
        slope = gradient + hessian @ step
        free = ~(((step <= low) & (slope > 0)) | ((step >= high) & (slope < 0)))
        direction = -xp.linalg.solve(xp.where(free[:, None] & free, hessian, xp.diag(~free)), slope * free)
        trials = xp.clip(step + lengths * direction, low, high)
        values = xp.sum(trials * (gradient + trials @ hessian / 2), axis=1)
        helps = values[best := values.argmin()] < value * (1 + 1e-6)
        is_inside = (best == 0) & xp.all(free & (low < trials[best]) & (trials[best] < high))
        return xp.where(helps, trials[best], step), values[best], (left - 1) * (helps & ~is_inside)

    start = xp.zeros_like(gradient), xp.zeros((), gradient.dtype), xp.asarray(30, int)
    return repeat(lambda state: state[2] > 0, improve, start)[0]
