"""The likelihood's gradient and curvature from a sequential solver's innovations, by differences of whole passes.

One pass for each parameter reuses one program, where JAX's gradient would compile another and give no curvature.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from kernax.arrays import Array, dot
from kernax.model import Ridge
from kernax.objectives.base import Loss
from kernax.objectives.likelihood import LikelihoodLoss
from kernax.parameters import parameters, replace
from kernax.solvers.innovations import SequentialSolver
from kernax.tuning.space import Space

# The step in a logarithm. That in a period is multiplied by the number of cycles.
_STEP, _PERIOD_STEP = 1e-5, 1e-8

_FEW_PARAMETERS, _SAMPLED_ROWS = 5, 2048


def sample_for_curvature(loss: Loss, space: Space) -> tuple[Loss, float] | None:
    """The loss on a few rows and how many times more there are, if so many passes would outlast JAX's gradient."""
    rows = np.count_nonzero(loss.problem.data.weight)
    if len(space.lower) <= _FEW_PARAMETERS or rows < 4 * _SAMPLED_ROWS or not space.template.likelihood.is_plain:
        return None
    sampled = cast(SequentialSolver, loss.solver).sampled(loss.problem, _SAMPLED_ROWS)
    return None if sampled is None else (replace(loss, problem=sampled), int(rows) / len(sampled.layout.rows))


def expand_by_differences(
    loss: LikelihoodLoss, space: Space, at: Callable[[np.ndarray], Ridge], vector: np.ndarray
) -> tuple[float, Array, Array, Any]:
    """The loss, its gradient, Fisher's information, and the likelihood's state.

    With Jacobians Z of the standardised errors and V of their log variances, the information is ZᵀZ + ¼ VᵀV.
    """
    base, count, leaves = loss.terms(at(vector)), len(vector), parameters(space.template)
    gradient, from_rest = np.zeros(count), np.zeros(count)
    if not np.isfinite(base.value):
        return base.value, gradient, np.zeros((count, count)), None
    roles = [leaves[slot.leaf].role for slot in space.slots for _ in np.ndindex(slot.shape)]
    # Curvature needs few digits.
    Z, V = (np.empty((count, part.size), np.float32) for part in (base.errors, base.logs))
    for index, role in enumerate(roles):
        step = _PERIOD_STEP if role == "period" else _STEP
        step = step if vector[index] + step <= space.upper[index] else -step
        moved = loss.terms(at(vector + step * np.eye(count)[index]), base.state)
        change = (moved.errors - base.errors).ravel()
        # Less the second-order part of the squares, which would bias a sharp optimum.
        gradient[index] = (moved.value - base.value - change @ change / 2) / step
        Z[index], V[index] = change / step, (moved.logs - base.logs).ravel() / step
        if moved.remainder is not None and base.remainder is not None and not Z[index].any():
            from_rest[index] = np.sum(((moved.remainder - base.remainder) / step) ** 2)
    outputs = base.errors.size / base.logs.size
    curvature = dot(Z, Z.T).astype(float) + dot(V, V.T) * (outputs / 4) + np.diag(from_rest)
    return base.value, gradient, (curvature + curvature.T) / 2, base.state
