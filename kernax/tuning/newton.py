"""Trust-region Newton steps inside a box."""

from collections.abc import Generator

import numpy as np

from kernax.tuning.evaluator import Evaluator, Point
from kernax.tuning.space import Space

# The most that a logarithm may move in one step, at first and at any time.
_FIRST_RADIUS, _LARGEST_RADIUS, _SMALLEST_RADIUS = 1.5, 3.0, 1e-4

# How many past steps correct the likelihood's approximate curvature, and how short they must be to be relevant.
_MEMORY, _LOCAL_STEP = 2, 0.7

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
    radius, gained = _FIRST_RADIUS, 0.0
    secants: list[tuple[np.ndarray, np.ndarray]] = []
    while True:
        if point.curvature is not None:
            base, secants = point.curvature, [s for s in secants[-_MEMORY:] if np.abs(s[0]).max() < _LOCAL_STEP]
        hessian = _corrected(base, secants)

        def propose(radius: float, point: Point = point, hessian: np.ndarray = hessian) -> tuple[np.ndarray, float]:
            low, high = np.maximum(lower - point.vector, -radius), np.minimum(upper - point.vector, radius)
            step = _box_minimum(hessian, point.gradient, low, high)
            return step, -step @ (point.gradient + hessian @ step / 2)

        step, expected = propose(radius)
        if expected <= 0 or (max(expected, gained / 10) < tol and propose(max(radius, 1.0))[1] < tol):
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
        gain, length = point.value - trial.value, np.abs(step).max()
        if gain < 0.25 * expected:
            radius = length * (0.5 if gain > 0 else 0.3)
        elif gain > 0.6 * expected:
            radius = min(max(radius, 2 * length), _LARGEST_RADIUS)
        if np.isfinite(gain) and (gain > 0 or point.curvature is None):
            secants.append((step, trial.gradient - point.gradient))
        gained = max(gain, 0.0)
        if gain > 0:
            point = trial
            yield point
        if np.isfinite(gain) and max(abs(gain), expected) < tol / 10:
            return True, "No step improves the loss."
        if radius < _SMALLEST_RADIUS:
            if np.isfinite(gain):
                return True, "No step improves the loss beyond its rounding."
            return False, "The loss still falls, but towards parameters where K + λI cannot be factored."


def promised_gain(space: Space, point: Point) -> float:
    """The nats that a point's curvature expects of one long step."""
    assert point.curvature is not None
    low, high = (np.clip(end - point.vector, -_LARGEST_RADIUS, _LARGEST_RADIUS) for end in (space.lower, space.upper))
    step = _box_minimum(hessian := _corrected(point.curvature, []), point.gradient, low, high)
    return float(-step @ (point.gradient + hessian @ step / 2))


def _search_beyond(evaluator: Evaluator, point: Point, step: np.ndarray, tol: float) -> Point | None:
    """A clearly better point along `step`. On a shoulder or in a valley, Gauss-Newton's curvature is too high."""
    best, space = point, evaluator.space
    while 0 < np.abs(step := _STRETCH * step).max() <= _STRETCH * _FIRST_RADIUS:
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


def _corrected(hessian: np.ndarray, secants: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Make `hessian` positive definite, then apply Powell's damped BFGS update for each (step, change of gradient)."""
    hessian = hessian + np.diag(1e-9 * np.abs(np.diagonal(hessian)) + 1e-6)
    for step, change in secants:
        predicted = hessian @ step
        modelled, observed = step @ predicted, step @ change
        if modelled > 0:
            if observed < 0.2 * modelled:
                change = predicted + 0.8 * modelled / (modelled - observed) * (change - predicted)
            hessian = hessian + np.outer(change, change) / (step @ change) - np.outer(predicted, predicted) / modelled
    return hessian


def _box_minimum(hessian: np.ndarray, gradient: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Minimise g·s + ½ sᵀHs over low ≤ s ≤ high, by projected Newton steps."""
    step, value = np.zeros_like(gradient), 0.0
    lengths = 0.5 ** np.arange(30)[:, None]
    for _ in range(30):
        slope = gradient + hessian @ step
        free = ~(((step <= low) & (slope > 0)) | ((step >= high) & (slope < 0)))
        direction = np.zeros_like(step)
        direction[free] = -np.linalg.solve(hessian[np.ix_(free, free)], slope[free])
        trials = np.clip(step + lengths * direction, low, high)
        values = np.sum(trials * (gradient + trials @ hessian / 2), axis=1)
        best = np.argmin(values)
        if values[best] >= value * (1 + 1e-6):
            break
        step, value = trials[best], values[best]
        if best == 0 and free.all() and np.all((low < step) & (step < high)):
            break
    return step
