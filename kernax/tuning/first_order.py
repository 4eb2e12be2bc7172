"""Steps by an Optax optimizer."""

from typing import Any

import equinox as eqx
import numpy as np
import optax

from kernax.arrays import Array
from kernax.precision import full_precision
from kernax.snapshots import remember
from kernax.tuning.evaluator import Evaluator, Point, model_at
from kernax.tuning.newton import Descent

DEFAULT = optax.lbfgs()

# Steps without a gain of `tol` after which the loss counts as settled.
_PATIENCE = 30

# Failed evaluations in a row, each at half the step, after which to give up.
_MOST_FAILURES = 20


@eqx.filter_jit
def _update(
    optimizer: Any, target: tuple, state: Any, vector: Array, gradient: Array, slope: Array, loss: Array
) -> tuple:
    space, bound, floor = target

    def value_fn(named: dict[str, Array]) -> Array:
        vector = space.joined(named)
        return (bound(model_at(space, bound, floor, vector)[0]) + space.penalty(vector) / slope).astype(vector.dtype)

    # Line searches, such as L-BFGS's, need these extra arguments; other optimizers ignore them.
    named = space.named(gradient / slope)
    extras = {"value": loss + space.penalty(vector) / slope, "grad": named, "value_fn": value_fn}
    with full_precision():
        updates, state = optax.with_extra_args_support(optimizer).update(named, state, space.named(vector), **extras)
    return space.joined(updates), state


def follow(evaluator: Evaluator, point: Point, tol: float, optimizer: Any) -> Descent:
    """Step until the loss settles. The optimizer sees {path: value}, with logarithms for positive parameters."""
    space = evaluator.space
    remember(optimizer.update)
    state = eqx.filter_jit(optimizer.init)(space.named(point.vector))
    best, waited = point.value, 0
    while waited < _PATIENCE:
        slope = evaluator.loss.in_nats(point.loss, evaluator.reference)[1]
        numbers = np.array(slope, float), np.array(point.loss)
        step, state = _update(
            optimizer, (space, evaluator.loss, evaluator.floor), state, point.vector, point.gradient, *numbers
        )
        for halvings in range(_MOST_FAILURES):
            trial = evaluator(np.clip(point.vector + np.asarray(step) / 2**halvings, space.lower, space.upper))
            if np.isfinite(trial.value):
                break
        else:
            return False, "The optimizer keeps stepping to parameters where K + λI cannot be factored."
        point = trial
        best, waited = (point.value, 0) if point.value < best - tol else (best, waited + 1)
        yield point
    # Too small a learning rate stalls on a slope, and too large a one bounces above its own best.
    blocked = np.where(point.gradient > 0, point.vector <= space.lower, point.vector >= space.upper)
    stalled = np.abs(point.gradient[~blocked]).max(initial=0) > 100 * tol and np.abs(step).max() < 1e-4
    if stalled or point.value > best + 1000 * tol:
        return False, "The optimizer stopped improving short of a minimum. Try another learning rate."
    return True, f"The loss has not improved for {_PATIENCE} steps."
