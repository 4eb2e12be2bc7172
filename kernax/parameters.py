"""Declaring parameters, and finding them by path."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kernax.precision import Array, concrete

# The domains of the fields that `positive`, `nonnegative` and `real` declare.
DECLARED = ("positive", "non-negative", "real")


def positive(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that holds positive numbers, in natural units. `tune` steps in their logarithms.

    Example:
        >>> import kernax as kx
        >>> class Cauchy(kx.Kernel):
        ...     width: jax.Array = kx.positive(1.0)
        ...
        ...     def evaluate(self, x, z):
        ...         return 1 / (1 + jnp.sum((x - z) ** 2) / self.width**2)
    """
    return _parameter(default, "positive")


def nonnegative(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field like `positive` that may also be exactly 0, where `tune` leaves it."""
    return _parameter(default, "non-negative")


def real(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that holds numbers of either sign. `tune` steps in them directly."""
    return _parameter(default, "real")


def _parameter(default: Any, domain: str) -> Any:
    return eqx.field(default=default, converter=_as_parameter, metadata={"domain": domain})


def _as_parameter(value: Any) -> Array:
    if concrete(value) is None:
        return jnp.asarray(value, float)
    return np.array(value, np.float64)


class Module(eqx.Module):
    """An Equinox module with ordinary methods."""

    # Equinox makes a pytree of each method that is looked up, which would take half the time of a small call.
    __getattribute__ = object.__getattribute__

    # `jax.jit(kernel)` hashes the kernel, and arrays cannot be hashed by value.
    __hash__ = object.__hash__


class Parametrised(Module):
    """A module whose declared fields are checked on construction. Gradients and batches bypass the check."""

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            domain = field.metadata.get("domain")
            value = concrete(getattr(self, field.name)) if domain in DECLARED else None
            if value is None:
                continue
            allowed = value > 0 if domain == "positive" else (value >= 0) | (domain == "real")
            if value.size == 0 or not np.all(allowed & np.isfinite(value)):
                raise ValueError(f"{type(self).__name__}: {field.name} must be finite and {domain}, got {value}.")


class Parameter(NamedTuple):
    """One leaf of a model. `domain` is None where no kernax field declares it, as in a network."""

    path: str
    value: Any
    domain: str | None


def parameters(tree: Any) -> list[Parameter]:
    """Every leaf of `tree` in pytree order, with a path such as `kernel.terms.0.lengthscale`."""
    leaves = jax.tree.leaves_with_path(tree)
    return [Parameter(jax.tree_util.keystr(keys, simple=True, separator="."), leaf, _domain(tree, keys))
            for keys, leaf in leaves]  # fmt: skip


def _domain(tree: Any, keys: tuple) -> str | None:
    def child(node: Any, key: Any) -> Any:
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda other: other is not node)
        return dict(children)[(key,)]

    owner = functools.reduce(child, keys[:-1], tree)
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return next((f.metadata.get("domain") for f in fields if f.name == getattr(keys[-1], "name", None)), None)


def replace(module: Any, **values: Any) -> Any:
    """A copy of `module` with some fields changed, past its constructor and checks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **values)
    return copy


def show(value: Any) -> str:
    """A parameter's value to four digits."""
    array = concrete(value)
    if array is None or array.dtype.kind not in "fiu" or array.size > 32:
        return eqx.tree_pformat(value)
    return "[" + ", ".join(map(show, array)) + "]" if array.ndim else f"{array:.4g}"
