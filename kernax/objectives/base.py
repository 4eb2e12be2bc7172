"""The interface of a loss."""

import abc
from typing import Any

import jax
import numpy as np

from kernax.model import Ridge
from kernax.parameters import Module, replace
from kernax.precision import Array, deliver, entry_point, transforming
from kernax.solvers import Auto, Solver, SolverError
from kernax.solvers.dual.solver import DualSolver
from kernax.solvers.problem import Data, Problem


def random_rows(data: Data, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `count` rows of positive weight, in random order."""
    rows: Any = len(data.X) if data.weight.min() > 0 else np.flatnonzero(data.weight)
    return rng.choice(rows, min(count, int(np.count_nonzero(data.weight))), replace=False)


class Loss(Module):
    """An objective bound to data that is checked and laid out once. It is a pytree, and traceable in the model."""

    solver: Solver
    problem: Problem

    @abc.abstractmethod
    def __call__(self, model: Ridge) -> Array:
        """The loss, or NaN if the solver fails."""

    def posed(self, model: Ridge) -> tuple[Solver, Problem]:
        """The solver and the problem at this model's parameters."""
        # A solver that the model names may hold parameters of its own, such as centres.
        structures = {jax.tree.structure(solver) for solver in (model.solver, self.solver)}
        solver = model.solver if len(structures) == 1 else self.solver
        return solver, replace(self.problem, kernel=model.kernel, lam=model.lam)

    def calibrated_scale(self, model: Ridge) -> Array:
        """For each output, the `scale` that fits error bars to the errors, where the loss does not judge them."""
        raise NotImplementedError

    @property
    def factors_kernel(self) -> bool:
        """Whether the n × n system is solved, whose conditioning limits how small λ can be."""
        return isinstance(self.solver, DualSolver | Auto)

    @property
    def has_natural_units(self) -> bool:
        """Whether `in_nats` can do without its `reference`."""
        return False

    def in_nats(self, value: float, reference: float) -> tuple[float, float]:
        """The loss on the scale of a log likelihood, where tolerances and priors have a meaning, and its slope.

        A loss of unknown units is read like a mean squared error near `reference`.
        """
        slope = len(self.problem.data.X) / (2 * reference)
        return slope * value, slope

    def tolerance_factor(self) -> float:
        """How far to widen the tuner's tolerance: here, to a fixed share of a mean loss."""
        return max(1.0, len(self.problem.data.X) / 100)


class Objective(Module):
    """A loss `(model, X, y, sample_weight=None) -> scalar`, differentiable in the model. Lower is better."""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def judges_scale(self) -> bool:
        """Whether the loss depends on the size of the error bars."""
        return getattr(self, "score", None) == "log_density"

    def check_arguments(self, model: Any, X: Any) -> None:
        """Raise if the user's arguments do not suit this objective."""
        if not isinstance(model, Ridge):
            raise ValueError(f"model must be a Ridge, such as Ridge(kernel), got {type(model).__name__}.")

    def subset(self, index: np.ndarray) -> "Objective":
        """The same objective for these rows of the data."""
        return self

    def rows_to_hold_out(self, data: Data, count: int, rng: np.random.Generator) -> np.ndarray:
        """About `count` rows for a validation set in the spirit of this objective."""
        return np.sort(random_rows(data, count, rng))

    @abc.abstractmethod
    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> Loss:
        """Fix the data, for models of the same structure as `model`."""

    @entry_point
    def __call__(self, model: Ridge, X: Any, y: Any, sample_weight: Any = None) -> Array:
        self.check_arguments(model, X)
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
