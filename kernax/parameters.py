"""Declaring parameters, and finding them by path."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, dataclass_transform

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, concrete

# The domains of the fields that `positive`, `nonnegative` and `real` declare.
DECLARED = ("positive", "non-negative", "real")

# A declared field takes anything array-like and holds an `Array`, which type checkers cannot express.
type Declared = Any

Role = Literal["amplitude", "period", "position"] | None


def positive(default: Any = dataclasses.MISSING, *, role: Role = None, column_axis: int = 0) -> Any:
    """Declare a field that holds positive numbers, in natural units. `tune` steps in their logarithms.

    Args:
        default: Its value if none is given.
        role: "amplitude" if the kernel is proportional to it, or "period" if it sets the length of a cycle.
        column_axis: The axis that has an entry for each input column, where the value has that axis.

    Examples:
        >>> import kernax as kx
        >>> class Cauchy(kx.Kernel):
        ...     width: jax.Array = kx.positive(1.0)
        ...
        ...     def evaluate(self, x, z):
        ...         return 1 / (1 + jnp.sum((x - z) ** 2) / self.width**2)
    """
    return _parameter(default, "positive", role, column_axis)


def nonnegative(default: Any = dataclasses.MISSING, *, role: Role = None, column_axis: int = 0) -> Any:
    """Declare a field like `positive` that may also be exactly 0, where `tune` leaves it."""
    return _parameter(default, "non-negative", role, column_axis)


def real(default: Any = dataclasses.MISSING, *, role: Role = None) -> Any:
    """Declare a field that holds numbers of either sign. `tune` steps in them directly.

    With the role "position", it is a place along an input column, and steps are in units of that column's spread.
    """
    return _parameter(default, "real", role, 0)


def fixed(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of numbers that `tune` leaves alone."""
    return _parameter(default, "data", None, 0)


def _parameter(default: Any, domain: str, role: Role, column_axis: int) -> Any:
    if role not in (roles := ("position", None) if domain == "real" else ("amplitude", "period", None)):
        raise ValueError(f"role must be {', '.join(map(repr, roles[:-1]))} or None, got {role!r}.")
    metadata = {"domain": domain, "role": role, "column_axis": column_axis}
    return eqx.field(default=default, converter=_if_given if default is None else _as_parameter, metadata=metadata)


def _if_given(value: Any) -> Array | None:
    return None if value is None else _as_parameter(value)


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


@dataclass_transform(field_specifiers=(eqx.field,))
class Struct:
    """An internal pytree, with fields as in a `Module`. It skips Equinox's checks, which would outlast a small fit."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(cls, eq=False))


class Parametrised(Module):
    """A module whose declared fields are checked on construction. Gradients and batches bypass the check."""

    # Whether its formulas are written in `xp`, with derivatives. A subclass may change them, so it is not inherited.
    closed_form: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.closed_form = vars(cls).get("closed_form", False)

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            domain = field.metadata.get("domain")
            # `fixed` fields are checked as real ones.
            domain = "real" if domain == "data" and "role" in field.metadata else domain
            value = concrete(getattr(self, field.name)) if domain in DECLARED else None
            if value is None or getattr(self, field.name) is None:
                continue
            allowed = value > 0 if domain == "positive" else (value >= 0) | (domain == "real")
            if value.size == 0 or not np.all(allowed & np.isfinite(value)):
                raise ValueError(f"{type(self).__name__}: {field.name} must be finite and {domain}, got {value}.")


class Parameter(NamedTuple):
    """One leaf of a model. `domain` is None where no kernax field declares it, as in a network."""

    path: str
    value: Any
    domain: str | None
    role: Role = None


def parameters(tree: Any) -> list[Parameter]:
    """Every leaf of `tree` in pytree order, with a path such as `kernel.terms.0.lengthscale`.

    A field that only holds a part of the user's model has that part's "path" in its metadata.
    """

    def walk(node: Any, prefix: str) -> Iterator[Parameter]:
        fields = {f.name: f.metadata for f in dataclasses.fields(node)} if dataclasses.is_dataclass(node) else {}
        for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node):
            field: Mapping = fields.get(name := jax.tree_util.keystr(keys, simple=True), {})
            path = field.get("path", prefix + name)
            if jax.tree_util.all_leaves([child]):
                yield Parameter(path, child, field.get("domain"), field.get("role"))
            else:
                yield from walk(child, f"{path}.")

    return list(walk(tree, ""))


def declared(tree: Any) -> Any:
    """The same pytree, holding whether each leaf is a declared parameter."""
    return jax.tree.unflatten(jax.tree.structure(tree), [leaf.domain in DECLARED for leaf in parameters(tree)])


def replace[T](module: T, **values: Any) -> T:
    """A copy of `module` with some fields changed, past its constructor and checks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **values)
    return copy


def show(value: Any, digits: int = 4) -> str:
    """A parameter's value to so many digits."""
    array = concrete(value)
    if array is None or array.dtype.kind not in "fiu" or array.size > 32:
        return eqx.tree_pformat(value)
    return "[" + ", ".join(show(entry, digits) for entry in array) + "]" if array.ndim else f"{array:.{digits}g}"
