"""The interface of a loss."""

import abc
from typing import Any

import equinox as eqx
import jax
import numpy as np

from kernax.model import Ridge
from kernax.parameters import replace
from kernax.precision import Array, deliver, entry_point, transforming
from kernax.solvers import Solver, SolverError
from kernax.solvers.problem import Data, Problem


class Loss(eqx.Module):
    """An objective bound to data that is checked and laid out once. It is a pytree, and traceable in the model."""

    solver: Solver
    problem: Problem

    @abc.abstractmethod
    def __call__(self, model: Ridge) -> Array:
        """The loss, or NaN if the solver fails."""

    def posed(self, model: Ridge) -> tuple[Solver, Problem]:
        """The solver and the problem at this model's parameters."""
        # A solver that the model names may hold parameters of its own, such as centres.
        solver = model.solver if jax.tree.structure(model.solver) == jax.tree.structure(self.solver) else self.solver
        return solver, replace(self.problem, kernel=model.kernel, lam=model.lam)

    def calibrated_scale(self, model: Ridge) -> Array | None:
        """For each output, the `scale` that fits error bars to the errors; None if the loss judges them itself."""
        return None

    def in_nats(self, value: float) -> tuple[float, float]:
        """The loss on the scale of a log likelihood summed over rows, where tolerances have a meaning, and the slope."""
        return value, 1.0


class Objective(eqx.Module):
    """A loss `(model, X, y, sample_weight=None) -> scalar`, differentiable in the model. Lower is better."""

    @abc.abstractmethod
    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> Loss:
        """Fix the data, for models of the same structure as `model`."""

    @entry_point
    def __call__(self, model: Ridge, X: Any, y: Any, sample_weight: Any = None) -> Array:
        value = deliver(_evaluate(self.bind(model, *Data.checked(X, y, sample_weight)), model))
        if not transforming() and not np.isfinite(value):
            raise SolverError(
                f"{type(self).__name__} is not finite at lam={model.lam}: K + λI is singular or indefinite to working "
                "precision, or a fold leaves too few rows to fit the mean. Raise lam, or check the kernel."
            )
        return value


@jax.jit
def _evaluate(loss: Loss, model: Ridge) -> Array:
    return loss(model)
