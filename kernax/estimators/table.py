"""Reading arrays and data frames as numbers: times become days, and categories become codes."""

import contextlib
import datetime
import numbers
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import check_array

from kernax.checks import require_faithful_integers

UNSEEN = -1

# Text with at least this many distinct numbers or dates, and ten for every other value, is a spoiled column of them.
_SPOILED_COUNT = 10

_DAY = np.timedelta64(1, "D")


class Column(NamedTuple):
    """How one column was read in training.

    Attributes:
        kind: "numbers", "categories", "durations", "times", or "times with a zone".
        levels: The categories, each at the position of its code.
        origin: The earliest time, in microseconds since 1970. Times are read as days after it.
    """

    name: str
    kind: str = "numbers"
    levels: tuple = ()
    origin: int = 0


class _Cells(NamedTuple):
    """A column's values, and its kind if its type declares one that the values do not show."""

    name: str
    values: np.ndarray
    kind: str | None = None


def as_table(X: Any) -> Any:
    """A data frame as it is, and anything else as a two-dimensional array."""
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return X
    if not nw.dependencies.is_into_dataframe(X):
        X = X.astype(object).filled(np.nan) if np.ma.is_masked(X) else X
        X = check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=0, input_name="X")
    if 0 in X.shape:
        raise ValueError(f"X has no {'rows' if len(X) == 0 else 'columns'}: its shape is {X.shape}.")
    return X


def read_table(X: Any, known: tuple[Column, ...] | None = None) -> tuple[np.ndarray, tuple[Column, ...]]:
    """The result of `as_table` as a finite float64 matrix (n, d), read as the `known` columns were if there are any."""
    plain = isinstance(X, np.ndarray) and X.dtype.kind in "biuf"
    if plain and all(column.kind == "numbers" for column in known or ()):
        require_faithful_integers(None if known else X, "X")
        matrix = X.astype(np.float64, copy=False)
        columns = known or tuple(Column(f"x{index}") for index in range(X.shape[1]))
    else:
        read = [_read(cells, known[index] if known else None) for index, cells in enumerate(_split(X))]
        matrix, columns = np.column_stack([values for values, _ in read]), tuple(column for _, column in read)
    if not np.isfinite(matrix).all():
        row, index = np.argwhere(~np.isfinite(matrix))[0]
        bad = "NaN or a missing value" if np.isnan(matrix[row, index]) else "infinity"
        raise ValueError(f"X contains {bad} at row {row}, column {index} ({columns[index].name!r}).")
    return matrix, columns


def _split(X: Any) -> list[_Cells]:
    if isinstance(X, np.ndarray):
        return [_Cells(f"x{index}", values) for index, values in enumerate(X.T)]
    return [_cells(series) for series in nw.from_native(X, eager_only=True).iter_columns()]


def _cells(series: nw.Series) -> _Cells:
    name, dtype = str(series.name), series.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return _Cells(
            name, series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy(), "times with a zone"
        )
    if isinstance(dtype, nw.Categorical | nw.Enum):
        return _Cells(name, np.fromiter(series.to_list(), object), "categories")
    return _Cells(name, series.to_numpy())


def _read(cells: _Cells, known: Column | None) -> tuple[np.ndarray, Column]:
    """One column as floats, with NaN where a value is missing."""
    if cells.values.ndim != 1 or cells.values.dtype.kind in "cV":
        raise ValueError(f"X: column {cells.name!r} must hold real numbers, text, times or categories, one to a row.")
    if (known or cells).kind == "categories":
        return _read_categories(cells, known)
    if cells.values.dtype.kind in "biufmM":
        values = cells.values
        kind = cells.kind if values.dtype.kind == "M" else None
        kind = kind or {"M": "times", "m": "durations"}.get(values.dtype.kind, "numbers")
    elif parsed := _parse_column(cells, known):
        kind, values = parsed
    else:
        return _read_categories(cells, known)
    if known and kind != known.kind:
        raise ValueError(f"X: column {known.name!r} holds {kind}, but in training it held {known.kind}.")
    if kind == "numbers":
        require_faithful_integers(None if known else values, f"X: column {cells.name!r}")
        return values.astype(np.float64), Column(cells.name)
    if kind == "durations":
        return values / _DAY, Column(cells.name, kind)
    origin = known.origin if known else int(np.fmin.reduce(values).astype("datetime64[us]").astype(np.int64))
    return (values - np.datetime64(origin, "us")) / _DAY, Column(cells.name, kind, origin=origin)


def _distinct(cells: _Cells) -> tuple[list, np.ndarray]:
    """The distinct values with None for a missing one, and each row's position among them."""
    positions: dict = {}
    try:
        index = np.array([positions.setdefault(value, len(positions)) for value in cells.values.tolist()])
    except TypeError as error:
        raise TypeError(
            f"X: in column {cells.name!r}, each argument must be a string, time or number: {error}"
        ) from None
    return [None if is_missing(value) else value for value in positions], index


def is_missing(value: Any) -> bool:
    """Whether one cell is None, NaN, NaT or pandas' NA."""
    # NaN and NaT differ from themselves, and comparing NA gives NA.
    same = value == value
    return value is None or not (isinstance(same, bool | np.bool_) and same)


def _parse_column(cells: _Cells, known: Column | None) -> tuple[str, np.ndarray] | None:
    """The kind and values of objects or text that stand for numbers or times, as in a CSV file; None for categories."""
    distinct, index = _distinct(cells)
    parsed = [(None, None) if value is None else _parse(value) for value in distinct]
    kinds = [kind for kind, _ in parsed if kind]
    measured = [kind for kind in kinds if kind != "categories"]
    kind = known.kind if known else measured[0] if measured else "numbers"
    strays = [position for position, (own, _) in enumerate(parsed) if own not in (kind, None)]
    if strays and not known and len(measured) < _SPOILED_COUNT * max(1, len(kinds) - len(measured)):
        return None
    if strays:
        raise ValueError(
            f"X: column {cells.name!r} holds {kind}, but row {np.argmax(index == strays[0])} is "
            f"{distinct[strays[0]]!r}. Correct it, or train with a categorical type if the values are labels."
        )
    dtype = {"numbers": "float64", "durations": "timedelta64[us]"}.get(kind, "datetime64[us]")
    return kind, np.array([value for _, value in parsed], dtype)[index]


def _parse(value: Any) -> tuple[str, Any]:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return "numbers", float(value)
        with contextlib.suppress(ValueError):
            value = datetime.datetime.fromisoformat(value)
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return "times with a zone", value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, datetime.date | np.datetime64):
        return "times", value
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return "durations", value
    return ("numbers", float(value)) if isinstance(value, numbers.Number | np.bool_) else ("categories", value)  # type: ignore[arg-type]


def _read_categories(cells: _Cells, known: Column | None) -> tuple[np.ndarray, Column]:
    distinct, index = _distinct(cells)
    labels = [None if value is None else _label(value) for value in distinct]
    present = {label for label in labels if label is not None}
    column = known or Column(cells.name, "categories", tuple(sorted(present, key=repr)))
    if present and {type(label) is str for label in present}.isdisjoint(type(level) is str for level in column.levels):
        raise ValueError(
            f"X: column {column.name!r} holds values like {min(present, key=repr)!r}, but in training it held "
            f"categories like {column.levels[0]!r}."
        )
    codes = {level: code for code, level in enumerate(column.levels)}
    return np.array([np.nan if label is None else codes.get(label, UNSEEN) for label in labels], float)[index], column


def _label(value: Any) -> str | int | float:
    """A category as a plain value that can be saved. 1, 1.0 and True are the same one."""
    if isinstance(value, numbers.Real | np.bool_):
        return int(value) if float(value).is_integer() else float(value)  # type: ignore[arg-type]
    return str(value)
