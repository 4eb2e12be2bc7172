"""Turning what users pass into arrays, or into an error that names the cause."""

from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from kernax.arrays import Array, concrete, namespace, transforming

# Entries scanned at a time, so that checking a memory map never loads it.
_SCAN_ENTRIES = 1 << 20

# Rounding an integer to a float may move it by this share of the typical gap to the next.
_FAITHFUL = 1e-3


def as_numbers(value: Any, name: str, blanks: bool = False) -> Array:
    """A real array, finite but for any `blanks`. Its dtype is left alone, so that a large input is not copied."""
    if hasattr(value, "tocsr"):
        raise ValueError(f"{name} is sparse; pass {name}.toarray(), or use kernax.estimators.KernelRidge.")
    require_no_times(value, name)
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    if hasattr(value, "isna") and np.any(value.isna()):
        # pandas' own missing value does not convert to a float.
        value = np.where(value.isna(), np.nan, value.astype(object))
    try:
        array = concrete(value)
        if array is None:
            value = jnp.asarray(value)
        elif array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers, with none missing: {error}") from error
    if array is None:
        return _whole(value, name)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}. kernax.estimators encodes other columns.")
    _require_finite(np.atleast_1d(np.where(np.isnan(array), 0, array) if blanks else array), name)
    return array


def _whole(traced: jax.Array, name: str) -> jax.Array:
    """With every row on every device, since any tile may need any row."""
    if not any(jax.typeof(traced).sharding.spec):
        return traced
    if jax.sharding.get_abstract_mesh().empty:
        raise ValueError(f"{name} is sharded over explicit axes. Put `with jax.set_mesh(mesh):` around the transform.")
    return jax.sharding.reshard(traced, jax.P())


def _columns(table: Any) -> list[tuple[Any, nw.Series]]:
    """The named columns of a data frame. Anything else has none."""
    if isinstance(table, np.ndarray | float) or not nw.dependencies.is_into_dataframe(table):
        return []
    names = column_names(table) or ()
    columns = nw.from_native(table, eager_only=True).iter_columns() if len(set(names)) == len(names) else ()
    return [(series.name, series) for series in columns]


def require_no_times(value: Any, name: str) -> None:
    """Refuse a table's times, which converting it would give in whatever unit they are stored in."""
    for column, series in _columns(value):
        if series.dtype.is_temporal():
            raise ValueError(
                f"{name}: column {column!r} holds {series.dtype}, not numbers. Convert it to numbers in a unit of your "
                "choice, or use KernelRegressor or KernelClassifier, which read times."
            )


def require_faithful_integers(value: Any, name: str) -> None:
    """Refuse integers, such as nanoseconds since 1970, that a float64 would move by a real share of their spacing."""
    for label, series in (columns := _columns(value)):
        if series.dtype in (nw.Int64, nw.UInt64):
            require_faithful_integers(series.to_numpy(), f"{name}: column {label!r}")
    if columns or isinstance(value, jax.Array) or hasattr(value, "tocsr") or (array := concrete(value)) is None:
        return
    # Rows that mix integers with anything else make an array in which the integers are already rounded, or objects.
    if array.size and (
        array.dtype == object
        or (array.dtype.kind == "f" and isinstance(value, list | tuple) and np.abs(array).max() > 1 << 53)
    ):
        for index, column in enumerate(np.array(value, object).reshape(len(array), -1)[:_SCAN_ENTRIES].T):
            if all(isinstance(cell, int | np.integer) and abs(int(cell)) < 1 << 63 for cell in column):
                require_faithful_integers(column.astype(np.int64), f"{name}: column {index}")
    value = array
    if value.dtype.kind not in "iu" or value.size < 2:
        return
    if max(int(value.max()), -int(value.min())) <= 1 << 53:
        return
    for index, column in enumerate(value.reshape(len(value), -1)[:_SCAN_ENTRIES].T):
        values = np.unique(column)
        steps = np.spacing(np.abs(values.astype(float))).clip(1)
        moved = len(values) > 1 and np.any(values % steps.astype(values.dtype))
        if moved and np.median(steps) / 2 > _FAITHFUL * np.median(np.diff(values).view(np.uint64)):
            raise ValueError(
                f"{name}{f': column {index}' * (value.ndim > 1)} holds integers near {values[0]:.3g}, which a float64 "
                f"rounds by up to {steps.max() / 2:.0f}, too much for their spacing. Subtract one of them from all, in "
                "training and in prediction alike."
            )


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
    X, given = as_numbers(X, name), X
    # New rows may lie as close together as they like.
    if columns is None:
        require_faithful_integers(given, name)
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
    # pyarrow's `columns` are its data.
    names = own if isinstance(own := getattr(X, "column_names", None), list) else getattr(X, "columns", ())
    return tuple(map(str, names)) or None


def require_same_columns(expected: tuple[str, ...] | None, names: tuple[str, ...] | None, name: str) -> None:
    """Columns are read by position, so two tables must agree on them."""
    if not expected or not names or expected == names:
        return
    # The numbers that pandas gives an array's columns are no names, unless they show a change of order.
    if sorted(expected) == sorted(names) or tuple(map(str, range(len(names)))) not in (expected, names):
        raise ValueError(f"{name} has the columns {list(names)}, but X has {list(expected)}, in that order.")


def require_same_index(X: Any, **others: Any) -> None:
    """Rows are matched by position, so a pandas object must not hold X's labels in another order."""
    index: Any = getattr(X, "index", None)
    if not hasattr(index, "equals"):
        return
    for name, other in others.items():
        own: Any = getattr(other, "index", None)
        if (
            hasattr(own, "equals")
            and len(own) == len(index)
            and not own.equals(index)
            and own.isin(index).all()
            and index.isin(own).all()
        ):
            raise ValueError(
                f"{name} has the index of X in another order, but rows are matched by position. Pass "
                f"{name}.loc[X.index] to match them by label, or {name}.to_numpy() if the order is right."
            )


def as_targets(y: Any, rows: int, name: str = "y", inputs: str = "X", blanks: bool = False) -> Array:
    """Targets as (n,) or (n, t), as given."""
    if y is None:
        raise ValueError(f"{name} is needed, unless there are gradients.")
    y = as_numbers(y, name, blanks)
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), got {y.shape}.")
    if len(y) != rows:
        raise ValueError(f"{name} has {len(y)} rows, but {inputs} has {rows}.")
    return y


def as_weights(weight: Any, rows: int, name: str = "sample_weight", are_all: bool = True) -> Array:
    """Weights as (n,): ones for None, and a number repeated. If they `are_all` of a fit's, one must be positive."""
    weight = as_numbers(1.0 if weight is None else weight, name)
    if weight.shape not in ((), (rows,)):
        raise ValueError(f"{name} must be a number or have shape ({rows},), got {weight.shape}.")
    values = concrete(weight)
    if values is not None and values.min() < 0:
        raise ValueError(f"{name} is negative at row {np.argmax(values < 0)}; weights must be at least 0.")
    if are_all and values is not None and values.max() == 0:
        raise ValueError(f"{name} is zero for every row; at least one weight must be positive.")
    return namespace(weight).broadcast_to(weight, (rows,))


def as_levels(levels: Any) -> Array:
    """Probabilities, as () or (L,)."""
    levels = as_numbers(levels, "levels")
    values = concrete(levels)
    if levels.ndim > 1 or levels.size == 0 or (values is not None and not np.all((values > 0) & (values < 1))):
        raise ValueError(f"levels must be one or more numbers between 0 and 1, such as [0.05, 0.95], got {levels}.")
    return levels


def require_finite_result(value: Array, what: str) -> Array:
    """Raise on a concrete NaN or infinity; under a transform it passes through."""
    if not transforming() and not namespace(value).isfinite(value).all():
        raise ValueError(f"{what} is not finite: the kernel overflows or is undefined at these inputs.")
    return value


def require_at_most(count: float, most: int, what: str) -> None:
    """Refuse a count past one of the manual's limits."""
    if count > most:
        raise ValueError(f"{what} is limited to {most:,}, got {count:,}.")
