"""Error on a validation set."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp

from kernax.checks import as_inputs, column_names, require_same_columns
from kernax.linalg.tiles import map_rows
from kernax.model import Ridge
from kernax.objectives.base import Objective
from kernax.objectives.scoring import Score, Scorer, ValidationLoss, score_field
from kernax.parameters import replace
from kernax.precision import Array, to_numpy
from kernax.solvers import Nystrom
from kernax.solvers.problem import Data


class HoldoutLoss(ValidationLoss):
    """`Holdout` bound to training data."""

    validation: Data

    @property
    def scored(self) -> Data:
        return self.validation

    def residuals(self, model: Ridge, with_variance: bool) -> tuple[Array, Array]:
        solver, problem = self.posed(model)
        # Calibrating `scale` needs variances, even for a model whose fits will give none.
        solver = replace(solver, variances=True) if isinstance(solver, Nystrom) else solver
        posterior, cache, _ = solver.fit(problem)
        Z, weight = self.validation.X, self.validation.weight
        residual = self.validation.y.astype(problem.dtype) - map_rows(posterior.mean, Z, Z.dtype)
        if not with_variance:
            return residual, jnp.ones(len(Z), problem.dtype)
        cache = posterior.build_cache() if cache is None else cache
        noise = (model.lam / jnp.where(weight > 0, weight, 1)).astype(problem.dtype)
        return residual, map_rows(lambda rows: posterior.variance(cache, rows), Z, Z.dtype) + noise


class Holdout(Objective):
    """The mean loss on validation rows of a fit to the training rows.

    Args:
        X_val: (m, d).
        y_val: (m,) or (m, t).
        sample_weight: The validation rows' own weights, a number or (m,).
        score: "squared_error"; "log_density", the negative log predictive density; or a JAX function
            `(predictions, targets)` that returns a loss per row, or without weights one number.

    Example:
        >>> import kernax as kx
        >>> float(kx.Holdout([0.0], [5.0])(kx.Ridge(kx.RBF(), lam=1.0), [0.0], [4.0]).round(6))  # (5 − 2)²
        9.0
    """

    validation: Data
    scorer: Scorer
    column_names: tuple[str, ...] | None = eqx.field(static=True)
    score: Score = score_field()

    def __init__(self, X_val: Any, y_val: Any, sample_weight: Any = None, score: Score = "squared_error"):
        self.validation, output_shape = to_numpy(Data.checked(X_val, y_val, sample_weight, "_val"))
        self.column_names = column_names(X_val)
        self.scorer, self.score = Scorer.of(score, self.validation, output_shape), score

    def check_arguments(self, model: Any, X: Any) -> None:
        super().check_arguments(model, X)
        require_same_columns(column_names(X), self.column_names, "X_val")

    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> HoldoutLoss:
        as_inputs(self.validation.X, "X_val", data.X.shape[1])
        if self.validation.y.shape[1] != data.y.shape[1]:
            raise ValueError(f"y_val has {self.validation.y.shape[1]} outputs, but y has {data.y.shape[1]}.")
        return HoldoutLoss(*model.pose(data, "fit"), self.scorer, self.validation.padded())
