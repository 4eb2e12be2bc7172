"""Turning what users pass into arrays, or into an error that names the cause."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, concrete, namespace, transforming

# Entries scanned at a time, so that checking a memory map never loads it.
_SCAN_ENTRIES = 1 << 20


def as_numbers(value: Any, name: str) -> Array:
    """A finite, real array. Its dtype is left alone, so that a large input is not copied."""
    if hasattr(value, "tocsr"):
        raise ValueError(f"{name} is sparse; pass {name}.toarray(), or use kernax.estimators.KernelRidge.")
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    if hasattr(value, "isna") and np.any(value.isna()):
        # pandas' own missing value does not convert to a float.
        value = np.where(value.isna(), np.nan, value.astype(object))
    try:
        array = value if _checked_on_device(value) else concrete(value)
        if array is None:
            return jnp.asarray(value)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers, with none missing: {error}") from error
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}. kernax.estimators encodes other columns.")
    if isinstance(array, np.ndarray):
        _require_finite(np.atleast_1d(array), name)
    return array


def _checked_on_device(value: Any) -> bool:
    """Whether `value` is finite and on an accelerator, from where only a faulty array need be fetched."""
    on_accelerator = isinstance(value, jax.Array) and not transforming() and jax.default_backend() != "cpu"
    return on_accelerator and bool(jnp.isfinite(value).all())


def _require_finite(array: np.ndarray, name: str) -> None:
    step = max(1, _SCAN_ENTRIES * len(array) // max(array.size, 1))
    for start in range(0, len(array), step):
        finite = np.isfinite(array[start : start + step])
        if not finite.all():
            row, *rest = np.argwhere(~finite)[0]
            bad = "NaN" if np.isnan(array[(start + row, *rest)]) else "infinity"
            column = f", column {rest[0]}" if rest else ""
            raise ValueError(f"{name} contains {bad} at row {start + row}{column}.")


def as_inputs(X: Any, name: str = "X", columns: int | None = None) -> Array:
    """Inputs as (n, d). A one-dimensional array is one column."""
    X = as_numbers(X, name)
    if X.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (rows,) or (rows, columns), got {X.shape}.")
    hint = f" For a single row, pass {name}[None]." if X.ndim == 1 else ""
    X = X[:, None] if X.ndim == 1 else X
    if 0 in X.shape:
        raise ValueError(f"{name} has no {'rows' if len(X) == 0 else 'columns'}: its shape is {X.shape}.")
    if columns is not None and X.shape[1] != columns:
        raise ValueError(f"{name} has {X.shape[1]} columns, but X has {columns}.{hint}")
    return X


def column_names(X: Any) -> tuple[str, ...] | None:
    """A table's column names, if it has any."""
    names = tuple(getattr(X, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def require_same_columns(expected: tuple[str, ...] | None, names: tuple[str, ...] | None, name: str) -> None:
    """Columns are read by position, so two tables must agree on them."""
    if expected and names and expected != names:
        raise ValueError(f"{name} has the columns {list(names)}, but X has {list(expected)}, in that order.")


def as_targets(y: Any, rows: int, name: str = "y", inputs: str = "X") -> Array:
    """Targets as (n,) or (n, t), as given."""
    y = as_numbers(y, name)
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), got {y.shape}.")
    if len(y) != rows:
        raise ValueError(f"{name} has {len(y)} rows, but {inputs} has {rows}.")
    return y


def as_weights(weight: Any, rows: int, name: str = "sample_weight") -> Array:
    """Weights as (n,): ones for None, and a number repeated."""
    weight = as_numbers(1.0 if weight is None else weight, name)
    if weight.shape not in ((), (rows,)):
        raise ValueError(f"{name} must be a number or have shape ({rows},), got {weight.shape}.")
    values = concrete(weight)
    if values is not None and values.min() < 0:
        raise ValueError(f"{name} is negative at row {np.argmax(values < 0)}; weights must be at least 0.")
    if values is not None and values.max() == 0:
        raise ValueError(f"{name} is zero for every row; at least one weight must be positive.")
    return namespace(weight).broadcast_to(weight, (rows,))


def require_finite_result(value: Array, what: str) -> Array:
    """Raise on a concrete NaN or infinity; under a transform it passes through."""
    if not transforming() and not namespace(value).isfinite(value).all():
        raise ValueError(f"{what} is not finite: the kernel overflows or is undefined at these inputs.")
    return value
