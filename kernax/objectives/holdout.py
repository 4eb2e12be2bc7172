"""Error on a validation set."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import numpy as np

from kernax.arrays import Array, xp
from kernax.checks import as_inputs, as_numbers, column_names, require_same_columns
from kernax.model import Ridge
from kernax.model.measurements import Measurements
from kernax.model.stacked import Stack
from kernax.objectives.base import Objective
from kernax.objectives.scoring import Score, Scorer, ValidationLoss, score_field, stacked_score
from kernax.precision import to_numpy
from kernax.solvers.base import HeldOut, Job
from kernax.solvers.dual.validation import Derivatives, linearise_holdout
from kernax.solvers.rows import Data
from kernax.solvers.weights import with_slopes_at_zero


class HoldoutLoss(ValidationLoss):
    """`Holdout` bound to training data."""

    validation: Data

    job: ClassVar[Job] = "fit"

    @property
    def scored(self) -> Data:
        return self.validation

    def validated(self, model: Ridge, with_variance: bool) -> tuple[HeldOut, Data]:
        (solver, problem), (Z, y, weight) = self.at(model), (working := model.working(self.validation))
        # Calibrating `scale` needs variances, even for a model whose fits will give none.
        posterior, cache, _ = solver.with_variances().fit(problem)
        y = y.astype(problem.dtype)
        if not with_variance:
            return HeldOut(y - posterior.map_rows(posterior.mean, Z), xp.ones(len(Z), problem.dtype)), working
        cache = posterior.build_cache() if cache is None else cache
        moments = posterior.map_rows(partial(posterior.moments, cache), Z, cache)
        noise = (model.lam / xp.where(weight > 0, weight, 1)).astype(problem.dtype)
        return HeldOut(y - moments[:, :-1], moments[:, -1] + noise), working

    @property
    def expands(self) -> bool:
        # The expansion passes over the kernel of all rows together, most of which would be wasted on a huge set.
        affordable = len(self.validation.X) <= max(len(self.problem.data.X), 1024)
        return super().expands and affordable and not self.scorer.has_variance

    def linearised(self, model: Ridge) -> tuple[HeldOut, Derivatives]:
        residual, derivatives = linearise_holdout(*self.factoriser_at(model), model.working(self.validation))
        return HeldOut(residual, xp.ones(len(residual), residual.dtype)), derivatives


class Holdout(Objective):
    """The mean loss on validation rows of a fit to the training rows.

    Args:
        X_val: (m, d).
        y_val: (m,) or (m, t).
        sample_weight: The validation rows' own weights, a number or (m,).
        score: "squared_error"; "log_density", the negative log predictive density; or a JAX function
            `(predictions, targets)` that returns a loss per row, or without weights one number.
        gradients: (m, d), their slopes, if the training rows have some. Then, or with `Correlated` outputs, NaN marks
            what was not measured.

    Examples:
        >>> import kernax as kx
        >>> float(kx.Holdout([0.0], [5.0])(kx.Ridge(kx.RBF(), lam=1.0), [0.0], [4.0]).round(6))  # (5 − 2)²
        9.0
    """

    validation: Data
    output_shape: tuple[int, ...] = eqx.field(static=True)
    column_names: tuple[str, ...] | None = eqx.field(static=True)
    score: Score = score_field()
    gradients: Array | None = None

    def __init__(
        self,
        X_val: Any,
        y_val: Any = None,
        sample_weight: Any = None,
        score: Score = "squared_error",
        *,
        gradients: Any = None,
    ):
        if y_val is None and gradients is not None:
            y_val = np.full(len(X_val), np.nan)
        validation, self.output_shape = Data.checked(X_val, y_val, sample_weight, "_val", blanks=True)
        self.validation = Data(*(array.copy() for array in to_numpy(validation)))
        self.column_names, self.score = column_names(X_val), score
        self.gradients = None if gradients is None else as_numbers(gradients, "gradients", blanks=True).copy()

    def for_stack(self, stack: Stack) -> Objective:
        X = as_inputs(self.validation.X, "X_val", stack.measured.X.shape[1])
        measured = Measurements.checked(X, *self.validation[1:], self.gradients, stack.given.outputs is None, "_val")
        return Holdout(
            *measured.nonempty("y_val").stacked(stack.model.likelihood.channels)[0], stacked_score(self.score)
        )

    @property
    def pairs_copies(self) -> bool:
        return False

    def map_validation(self, function: Callable[[Data, tuple[str, ...] | None], Data]) -> Holdout:
        X, y, weight = function(self.validation, self.column_names)
        return Holdout(X, y, weight, self.score)

    def hold_out(self, data: Data, count: int, rng: np.random.Generator) -> tuple[Data, Array]:
        return self.validation, data.weight

    def check_arguments(self, model: Any, X: Any) -> None:
        super().check_arguments(model, X)
        require_same_columns(column_names(X), self.column_names, "X_val")

    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> HoldoutLoss:
        as_inputs(self.validation.X, "X_val", data.X.shape[1])
        if self.gradients is not None:
            raise ValueError("Holdout has gradients, so the training rows need them too.")
        validation = self.validation._replace(y=model.likelihood.checked(as_numbers(self.validation.y, "y_val")))
        if validation.y.shape[1] != data.y.shape[1]:
            raise ValueError(f"y_val has {validation.y.shape[1]} outputs, but y has {data.y.shape[1]}.")
        shape = self.output_shape if validation.y.shape == self.validation.y.shape else output_shape
        scorer = Scorer.of(self.score, validation, shape)
        return HoldoutLoss.of(model, data, scorer, with_slopes_at_zero(validation, np.ones(())).padded())
