"""A model's mean: one of the named trends, or a function of the user's."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from kernax.arrays import Array, transforming
from kernax.engine import engine
from kernax.kernels.input_maps import split_function, whole_function
from kernax.linalg.tiles import map_rows
from kernax.parameters import Module
from kernax.precision import widest
from kernax.solvers.problem import MEANS


@jax.tree_util.register_static
class Named(str):
    """A trend's name, which as part of a pytree has no leaves."""


class MeanFunction(Module):
    """A function with parts that are not arrays, in a form that plain `jax.jit` takes. `function` is the whole."""

    arrays: Any = eqx.field(metadata={"path": "mean"})
    rest: tuple[tuple, Any] = eqx.field(static=True)

    @property
    def function(self) -> Callable[[Array], Array]:
        return whole_function(self.arrays, self.rest)

    def __call__(self, x: Array) -> Array:
        return self.function(x)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def as_mean(mean: Any) -> Any:
    """The `mean` argument, checked."""
    if isinstance(mean, str) and mean in MEANS:
        return Named(mean)
    if isinstance(mean, type) or not callable(mean):
        raise ValueError(f"mean must be one of {MEANS} or a function of one point, got {mean!r}.")
    return mean if all(map(eqx.is_array, jax.tree.leaves(mean))) else MeanFunction(*split_function(mean))


def function_at(function: Callable[[Array], Array], X: Array) -> Array:
    """A JAX function of rows. Concrete ones go in chunks of a few sizes, since each size compiles its operations."""
    if transforming():
        return function(X.astype(widest()))
    with engine(host=False):
        return map_rows(function, X, widest(), light=True)
