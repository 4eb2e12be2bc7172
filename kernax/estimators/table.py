"""Reading arrays and data frames as numbers: times become days, and categories become codes."""

import contextlib
import datetime
import numbers
import re
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import check_array

from kernax.checks import require_faithful_integers
from kernax.estimators import text

UNSEEN = -1

# Text with this many distinct numbers or dates for every other value is a spoiled column of them: if its values repeat
# often enough to be learnt as labels, and if they do not.
_SPOILED_COUNTS = 10, 4

# The names under which a table's row index is saved, and names that may be an identifier's.
_SAVED_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|level_0|rownames|__index_level_\d+__|\.\.\.1|_duplicated_\d+")
_IDENTIFIER = re.compile(r"no\.?|#|(.*[ _.])?(id|idx|index|row|row_?nr|row_?number)", re.IGNORECASE)

_ROWS_TO_TELL_ORDER = 20

_LABELLED = ("categories", "ordered categories")

_DAY = np.timedelta64(1, "D")


class Column(NamedTuple):
    """How one column was read in training.

    Attributes:
        kind: "numbers", "categories", "ordered categories", "durations", "times", "times with a zone", or "row index"
            or "empty" for a column that is left out.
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
    order: tuple = ()


def as_table(X: Any, training: bool = False) -> Any:
    """A data frame as it is, and anything else as a two-dimensional array."""
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return X
    if not nw.dependencies.is_into_dataframe(X):
        X = X.astype(object).filled(np.nan) if np.ma.is_masked(X) else X
        if isinstance(X, list | tuple) and any(
            isinstance(cell, str) for row in X if isinstance(row, list | tuple) for cell in row
        ):
            # NumPy would turn every cell into text, and a NaN into the label "nan".
            X = np.array(X, object)
        X, given = check_array(X, dtype=None, ensure_all_finite=False, ensure_min_samples=0, input_name="X"), X
        if training and isinstance(given, list | tuple):
            require_faithful_integers(given, "X")
    if 0 in X.shape:
        raise ValueError(f"X has no {'rows' if len(X) == 0 else 'columns'}: its shape is {X.shape}.")
    return X


def read_table(X: Any, known: tuple[Column, ...] | None = None) -> tuple[np.ndarray, tuple[Column, ...]]:
    """The result of `as_table` as float64 (n, d) with NaN for a blank, read as any `known` columns were."""
    plain = isinstance(X, np.ndarray) and X.dtype.kind in "biuf"
    if plain and all(column.kind == "numbers" for column in known or ()):
        if not known:
            require_faithful_integers(X, "X")
        matrix = X.astype(np.float64, copy=False)
        columns = known or tuple(Column(f"x{index}") for index in range(X.shape[1]))
    else:
        read = [_read(cells, known[index] if known else None) for index, cells in enumerate(_split(X))]
        matrix, columns = np.column_stack([values for values, _ in read]), tuple(column for _, column in read)
    if np.isinf(matrix).any():
        row, index = np.argwhere(np.isinf(matrix))[0]
        raise ValueError(f"X contains infinity at row {row}, column {index} ({columns[index].name!r}).")
    return matrix, columns


def without_row_index(table: np.ndarray, columns: tuple[Column, ...], y: np.ndarray) -> tuple[np.ndarray, tuple]:
    """The table with 0 in place of a saved row index, or of an identifier that only records that y (n,) was sorted."""

    def is_index(column: Column, values: np.ndarray) -> bool:
        if not (saved := _SAVED_INDEX.fullmatch(column.name)) and not _IDENTIFIER.fullmatch(column.name):
            return False
        if column.kind != "numbers" or np.any(values != np.round(values)) or len(np.unique(values)) < len(values):
            return False
        steps = np.diff(y[np.argsort(values)])
        return bool(saved or (len(y) > _ROWS_TO_TELL_ORDER and (np.all(steps >= 0) or np.all(steps <= 0))))

    found = list(map(is_index, columns, table.T, strict=True))
    if all(found) or not any(found):
        return table, columns
    marked = (
        column._replace(kind="row index") if is_found else column
        for column, is_found in zip(columns, found, strict=True)
    )
    return np.where(found, 0.0, table), tuple(marked)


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
        values = np.fromiter(series.to_list(), object)
        if not nw.is_ordered_categorical(series):
            return _Cells(name, values, "categories")
        order = dtype.categories if isinstance(dtype, nw.Enum) else series.cat.get_categories().to_list()
        return _Cells(name, values, "ordered categories", tuple(map(_label, order)))
    if dtype in (nw.Int128, nw.UInt128):
        return _Cells(name, np.fromiter(series.to_list(), object))
    return _Cells(name, series.to_numpy())


def _read(cells: _Cells, known: Column | None) -> tuple[np.ndarray, Column]:
    """One column as floats, with NaN where a value is missing."""
    if known and known.kind in ("row index", "empty"):
        return np.zeros(len(cells.values)), known
    if cells.values.ndim != 1 or cells.values.dtype.kind in "cV":
        raise ValueError(f"X: column {cells.name!r} must hold real numbers, text, times or categories, one to a row.")
    if (known or cells).kind in _LABELLED:
        return _read_categories(cells, known)
    if not known:
        require_faithful_integers(cells.values, f"X: column {cells.name!r}")
    # A column of nothing but blanks has no kind of its own.
    if is_missing(cells.values[0]) and all(map(is_missing, cells.values)):
        return np.full(len(cells.values), np.nan), known or Column(cells.name, "empty")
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
        return values.astype(np.float64), Column(cells.name)
    if kind == "durations":
        return values / _DAY, Column(cells.name, kind)
    origin = known.origin if known else int(np.fmin.reduce(values).astype("datetime64[us]").astype(np.int64))
    return (values - np.datetime64(origin, "us")) / _DAY, Column(cells.name, kind, origin=origin)


def _distinct(cells: _Cells, known: Column | None) -> tuple[list, np.ndarray]:
    """The distinct values with None for a missing one, and each row's position among them."""
    positions: dict = {}
    levels = known.levels if known else ()
    try:
        index = np.array([positions.setdefault(value, len(positions)) for value in cells.values.tolist()])
    except TypeError as error:
        raise TypeError(
            f"X: in column {cells.name!r}, each argument must be a string, time or number: {error}"
        ) from None
    return [
        None if is_missing(value) or (isinstance(value, str) and not value.strip() and value not in levels) else value
        for value in positions
    ], index


def is_missing(value: Any) -> bool:
    """Whether one cell is None, NaN, NaT or pandas' NA."""
    # NaN and NaT differ from themselves, and comparing NA gives NA.
    same = value == value
    return value is None or not (isinstance(same, bool | np.bool_) and same)


def _parse_column(cells: _Cells, known: Column | None) -> tuple[str, np.ndarray] | None:
    """The kind and values of objects or text that stand for numbers or times, as in a CSV file; None for categories."""
    distinct, index = _distinct(cells, known)
    parsed = [(None, None) if value is None else _parse(value) for value in distinct]
    kinds = [kind for kind, _ in parsed if kind]
    measured = [kind for kind in kinds if kind != "categories"]
    kind = known.kind if known else measured[0] if measured else "numbers"
    strays = [position for position, (own, _) in enumerate(parsed) if own not in (kind, None)]
    # A stray with no letter or digit, such as "-" or "?", is no label.
    marks = all(not any(map(str.isalnum, str(distinct[position]))) for position in strays)
    needed = 2 if marks else max(1, len(kinds) - len(measured)) * _SPOILED_COUNTS[4 * len(distinct) > len(index)]
    if strays and not known and len(measured) < needed:
        labels = [
            value.strip() for value, (own, _) in zip(distinct, parsed, strict=True) if own and isinstance(value, str)
        ]
        if conversion := text.disguise(labels, len(index)):
            raise ValueError(
                f"X: column {cells.name!r} holds text such as {labels[0]!r}, which looks like {conversion}. If the "
                "values are labels, give it a categorical type."
            )
        return None
    if strays:
        raise ValueError(
            f"X: column {cells.name!r} holds {kind}, but row {np.argmax(index == strays[0])} is "
            f"{distinct[strays[0]]!r}. Correct it, or train with a categorical type if the values are labels."
        )
    dtype = {"numbers": "float64", "durations": "timedelta64[us]"}.get(kind, "datetime64[us]")
    return kind, np.array([value for _, value in parsed], dtype)[index]


def _parse(value: Any) -> tuple[str | None, Any]:
    if isinstance(value, str):
        if (value := value.strip()).casefold() in text.BLANK_WORDS:
            return None, None
        # Python would read the label 1_11 as 111.
        with contextlib.suppress(ValueError):
            return "numbers", float(value.replace("_", "?"))
        with contextlib.suppress(ValueError):
            value = datetime.datetime.fromisoformat(value)
    # A pandas Period is read as its start.
    value = getattr(value, "start_time", value)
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
    distinct, index = _distinct(cells, known)
    labels = [None if value is None else _label(value) for value in distinct]
    present = {label for label in labels if label is not None}
    column = known or _labelled_column(cells, present)
    kinds = {type(level) is str for level in column.levels}
    if present and kinds and kinds.isdisjoint(type(label) is str for label in present):
        raise ValueError(
            f"X: column {column.name!r} holds values like {min(present, key=repr)!r}, but in training it held "
            f"categories like {column.levels[0]!r}."
        )
    codes = {level: code for code, level in enumerate(column.levels)}
    spellings = _spellings(column.levels) if (new := present - codes.keys()) else {}
    for label in new:
        if isinstance(label, str) and (alike := spellings.get(text.folded(label))):
            if len(alike := [level for level in alike if level.strip() == label.strip()] or alike) > 1:
                raise ValueError(f"X: in column {column.name!r}, {label!r} could be any of {alike}.")
            codes[label] = codes[alike[0]]
    # An ordered category that is new has no place in the order, and counts as a blank.
    unseen = UNSEEN if column.kind == "categories" else np.nan
    return np.array([np.nan if label is None else codes.get(label, unseen) for label in labels], float)[index], column


def _labelled_column(cells: _Cells, present: set) -> Column:
    if cells.kind == "ordered categories":
        return Column(cells.name, cells.kind, cells.order)
    levels = sorted({label.strip() if isinstance(label, str) else label for label in present}, key=repr)
    slips: set[str] = set()
    # The labels of a categorical type differ because the user says so.
    for first, *others in _spellings(tuple(levels)).values() if cells.kind is None else ():
        if others and not text.are_slips([first, *others]) and 2 * len(levels) < max(len(cells.values), 20):
            raise ValueError(
                f"X: column {cells.name!r} holds both {first!r} and {others[0]!r}. Spell them alike, as with "
                ".str.lower(), or give the column a categorical type if they differ."
            )
        slips.update(others)
    return Column(cells.name, "categories", tuple(level for level in levels if level not in slips))


def _spellings(levels: tuple) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for level in filter(lambda level: isinstance(level, str), levels):
        found.setdefault(text.folded(level), []).append(level)
    return found


def _label(value: Any) -> str | int | float:
    """A category as a plain value that can be saved. 1, 1.0 and True are the same one."""
    if isinstance(value, numbers.Real | np.bool_):
        return int(value) if float(value).is_integer() else float(value)  # type: ignore[arg-type]
    return str(value)
