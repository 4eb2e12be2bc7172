"""What `tune` returns, and the record that it keeps on the way."""

from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np

from kernax.model import Ridge
from kernax.parameters import DECLARED, parameters
from kernax.progress import progress_bar


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TuneResult:
    """The outcome of `tune`, as a pytree.

    Attributes:
        model: The best model found, of the same structure as the one given.
        loss: The objective at `model`, without priors.
        loss_name: What `loss` is, in words. Past `max_rows` it is not the objective on all rows.
        rows: How many rows the fit behind `loss` used.
        converged: Whether tuning stopped at a minimum.
        message: Why it stopped.
        history: (steps,), the objective at the given values and then after each step. Under a JAX transform, only at
            the given values and at the end.
        trajectory: {path: (steps, ...)}, the declared parameters along `history`.
        evaluations: How many losses were computed, on subsets too.
    """

    model: Ridge
    loss: float
    loss_name: str = field(metadata={"static": True})
    rows: int
    converged: bool
    message: str = field(metadata={"static": True})
    history: np.ndarray = field(repr=False)
    trajectory: dict[str, np.ndarray] = field(repr=False)
    evaluations: int


class TuningInterrupted(KeyboardInterrupt):
    """Ctrl-C during `tune` or `search`. `result` holds the best model so far.

    At a prompt, it is `sys.last_value.result`.
    """

    def __init__(self, result: Any):
        super().__init__("Tuning was interrupted. The best model so far is in this exception's `result.model`.")
        self.result = result


class Record:
    """The best model so far and the steps to it, with a progress bar that appears on long runs."""

    def __init__(self, model: Ridge):
        self.bar = progress_bar("Tuning", unit=" evaluations")
        self.evaluations = 0
        self.steps: list[tuple[Ridge, float]] = []
        self.best(model, np.nan, "not evaluated", 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()

    def tick(self) -> None:
        self.evaluations += 1
        self.bar.update()

    def best(self, model: Ridge, loss: float, loss_name: str, rows: int) -> None:
        """Note the model to return if tuning ended now."""
        self.model, self.loss, self.loss_name, self.rows = model, loss, loss_name, rows
        if rows:
            self.bar.set_postfix_str(f"loss {loss:.6g} on {rows:,} rows", refresh=False)

    def result(self, converged: bool, message: str) -> TuneResult:
        columns: list[Any] = list(zip(*(jax.tree.leaves(model) for model, _ in self.steps), strict=True))
        leaves = zip(parameters(self.model), columns, strict=False)
        trajectory = {leaf.path: np.stack(column) for leaf, column in leaves if leaf.domain in DECLARED}
        history = np.array([loss for _, loss in self.steps])
        return TuneResult(
            self.model, self.loss, self.loss_name, self.rows, converged, message, history, trajectory, self.evaluations
        )
