"""A user's function as an objective."""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp

from kernax.arrays import Array
from kernax.model import Ridge
from kernax.objectives.base import Loss, Objective
from kernax.parameters import replace
from kernax.precision import full_precision, widest
from kernax.snapshots import Snapshot
from kernax.solvers.base import Job
from kernax.solvers.rows import Data


class CustomLoss(Loss):
    """A user's function bound to data."""

    function: Callable
    arguments: tuple[Array, Array]
    options: dict[str, Array]
    snapshot: Snapshot = eqx.field(static=True)

    job: ClassVar[Job] = "evidence"

    def __call__(self, model: Ridge) -> Array:
        with full_precision():
            value = jnp.asarray(self.function(model, *self.arguments, **self.options), float)
        if value.shape != ():
            raise ValueError(f"objective must return a scalar, got shape {value.shape}.")
        return value

    @property
    def expands(self) -> bool:
        return False

    def calibrated_scale(self, model: Ridge) -> Array:
        # A function that ignores `scale` scores predictions only, and the most likely scale is set in its place.
        ignored = jnp.all(jax.grad(lambda scale: self(replace(model, scale=scale)))(model.scale) == 0)
        solver, problem = self.at(model)
        return jnp.where(ignored, solver.evidence(problem).quadratic / jnp.sum(problem.data.weight > 0), jnp.nan)


class Custom(Objective):
    """Wraps `function(model, X, y)`, which is given `sample_weight` only if the user passed one."""

    function: Any
    weighted: bool = eqx.field(static=True)
    flat_inputs: bool = eqx.field(static=True)

    takes_subsets: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> CustomLoss:
        X, y, weight = (array.astype(widest()) for array in (data.X, data.y, data.weight))
        arguments = X[:, 0] if self.flat_inputs else X, y.reshape(len(y), *output_shape)
        options = {"sample_weight": weight} if self.weighted else {}
        snapshot = Snapshot(
            self.function, lambda *given: self.function(*given[:3], **given[3]), model, *arguments, options
        )
        return CustomLoss.of(model, data, self.function, arguments, options, snapshot).for_xla()
