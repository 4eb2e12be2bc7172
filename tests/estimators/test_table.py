"""Reading tables, merging repeats and choosing lengthscales: the parts that compile nothing."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import kernax as kx
from kernax.estimators import given_kernel
from kernax.estimators.rows import Rows, merge_repeats, moments
from kernax.estimators.screening import own_lengthscales
from kernax.estimators.table import UNSEEN, as_table, read_table
from tests import oracles

DAYS = [datetime.datetime(2024, 3, day, 12) for day in (2, 1, 5)]
CELLS = {
    "size": [1.5, 2.0, -3.0],
    "count": [1, 2, 3],
    "open": [True, False, True],
    "city": ["Oslo", "Lima", "Oslo"],
    "when": DAYS,
    "date": [day.date() for day in DAYS],
    "wait": [datetime.timedelta(hours=hours) for hours in (6, 12, 48)],
    "clock": [datetime.time(hour) for hour in (6, 12, 18)],
    "price": [decimal.Decimal(text) for text in ("0.5", "1.5", "2.5")],
    "digits": ["1.5", "2", "30"],
    "stamp": [day.isoformat() for day in DAYS],
}
EXPECTED = np.transpose(
    [[1.5, 2, -3], [1, 2, 3], [1, 0, 1], [1, 0, 1], [1, 0, 4], [1, 0, 4], [0.25, 0.5, 2], [0.25, 0.5, 0.75],
     [0.5, 1.5, 2.5], [1.5, 2, 30], [1, 0, 4]]
)  # fmt: skip
TABLES = {
    "pandas": pd.DataFrame(CELLS),
    "nullable": pd.DataFrame(CELLS).convert_dtypes().astype({"city": "category"}),
    "objects": pd.DataFrame(CELLS).astype(object),
    "polars": pl.DataFrame(CELLS),
    "enum": pl.DataFrame(CELLS, schema_overrides={"city": pl.Enum(["Lima", "Oslo", "Rome"])}),
    "lists": [list(row) for row in zip(*CELLS.values(), strict=True)],
}


def read(X, known=None):
    return read_table(as_table(X), known)


@pytest.mark.parametrize("name", TABLES)
def test_every_kind_of_table_reads_alike(name):
    matrix, columns = read(TABLES[name])
    assert_array_equal(matrix, EXPECTED)
    for other in TABLES.values():
        assert_array_equal(read(other[2:], columns)[0], EXPECTED[2:])


def test_categories_match_by_value_and_a_new_one_is_marked():
    columns = read(pd.DataFrame({"floor": pd.Categorical([3, 1, 3]), "band": pd.cut([1, 5, 9], 2)}))[1]
    later = pd.DataFrame({"floor": [1.0, 2.0], "band": pd.cut([9, 1], 2)})
    assert_array_equal(read(later, columns)[0], [[0, 1], [UNSEEN, 0]])
    with pytest.raises(ValueError, match="'floor' holds values like '1', but in training it held categories like 1"):
        read(later.assign(floor="1"), columns)


def test_time_zones_are_respected():
    times = pd.DataFrame({"t": pd.to_datetime(DAYS, utc=True)})
    columns = read(times)[1]
    assert_array_equal(read(times.assign(t=times.t.dt.tz_convert("Asia/Tokyo")), columns)[0].ravel(), [1, 0, 4])
    for other, kind in ((DAYS, "times"), ([1, 2, 3], "numbers")):
        with pytest.raises(ValueError, match=f"holds {kind}, but in training it held times with a zone"):
            read(pd.DataFrame({"t": other}), columns)


@pytest.mark.parametrize("frame", [pd.DataFrame, lambda cells: pd.DataFrame(cells).convert_dtypes(), pl.DataFrame])
@pytest.mark.parametrize("name", CELLS)
def test_a_missing_value_is_a_blank(frame, name):
    cells, blank = CELLS | {name: [CELLS[name][0], CELLS[name][1], None]}, np.zeros(EXPECTED.shape, bool)
    blank[2, list(CELLS).index(name)] = True
    for known in (None, read(frame(CELLS))[1]):
        assert_array_equal(read(frame(cells), known)[0], np.where(blank, np.nan, EXPECTED))
    assert np.isnan(read(frame(CELLS | {name: [None] * 3}), known)[0]).any(axis=0).tolist() == blank[2].tolist()


def test_masks_empty_text_and_words_for_nothing_are_blanks():
    assert np.isnan(read(np.ma.masked_equal([[1, 2], [-999, 3]], -999))[0]).tolist() == [[False, False], [True, False]]
    found = read(pd.DataFrame({"size": ["1", " ", "N/A", "2.5 "], "city": ["Oslo", "", "NA", "Oslo"]}))[0]
    assert_array_equal(found.T, [[1, np.nan, np.nan, 2.5], [1, np.nan, 0, 1]])


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        *(
            (form, "numbers")
            for form in ("{0},25", "{0}.25%", "$1,2{0:02}", "{0} kg", "€ {0}", "USD {0}", "({0}.5)", "{0} m2")
        ),
        *(
            (form, "dates")
            for form in (
                "{0:02}/01/2008",
                "{0}-Jan-08",
                "2008-{0:02}",
                "19{0:02} Jan",
                "19{0:02}Q1",
                "March {0}, 2008",
                "{0}:30",
            )
        ),
    ],
)
def test_text_that_looks_like_numbers_or_dates_is_refused_by_name(form, kind):
    with pytest.raises(ValueError, match=f"column 'given' holds text such as .* looks like {kind}"):
        read(pd.DataFrame({"given": [form.format(index) for index in range(1, 13)] * 3}))


@pytest.mark.parametrize("form", ["A{0}", "store {0}", "{0}_1", "1_{0}", "{0}-{0}5", "Market {0}"])
def test_labels_with_digits_stay_labels(form):
    assert len(read(pd.DataFrame({"given": [form.format(index) for index in range(1, 21)]}))[1][0].levels) == 20


def test_other_types_are_read_for_what_they_are():
    sizes = pd.Categorical(["large", "small", "medium"], ["small", "medium", "large"], ordered=True)
    table = pd.DataFrame(
        {"month": pd.period_range("2008-01", periods=3, freq="M"), "size": sizes, "day": [" 2008-01-03"] * 3}
    )
    matrix, columns = read(table)
    assert [column.kind for column in columns] == ["times", "ordered categories", "times"]
    assert_array_equal(matrix.T[:2], [[0, 31, 60], [2, 0, 1]])
    assert_array_equal(
        read(pl.DataFrame({"big": pl.Series([1, 2**70, None], dtype=pl.Int128)}))[0].T, [[1, 2.0**70, np.nan]]
    )


def test_slips_of_spelling_are_one_label_and_doubtful_ones_are_named():
    matrix, columns = read(pd.DataFrame({"city": ["Austin", "AUSTIN", "austin ", "El  Paso", "El Paso", "a", "A"]}))
    assert len(columns[0].levels) == 4 and len(set(matrix[:3, 0])) == len(set(matrix[3:5, 0])) == 1
    assert_array_equal(read(pd.DataFrame({"city": [" Austin", "el paso"]}), columns)[0], matrix[[0, 3]])
    with pytest.raises(ValueError, match="holds both 'AABB' and 'AaBb'"):
        read(pd.DataFrame({"genes": ["AaBb", "AABB"]}))
    assert len(read(pd.DataFrame({"genes": pd.Categorical(["AaBb", "AABB"])}))[1][0].levels) == 2


def test_huge_integers_beside_floats_are_not_rounded_in_silence():
    rows = [[1_700_000_000_000_000_000 + 50 * index, 0.5] for index in range(9)]
    for call in (lambda: as_table(rows, training=True), lambda: kx.Ridge(kx.RBF()).fit(rows, range(9))):
        with pytest.raises(ValueError, match="column 0 holds integers near"):
            call()


def test_numbers_spoiled_by_text_are_not_taken_for_categories():
    with pytest.raises(ValueError, match=r"'age' holds numbers, but row 30 is '\?'"):
        read(pd.DataFrame({"age": [*map(str, range(30)), "?"]}))
    with pytest.raises(ValueError, match="'age' holds numbers, but row 6 is '-'"):
        read(pd.DataFrame({"age": [*"123456-"] * 20}))
    assert read(pd.DataFrame({"rooms": ["1", "2", "3+"]}))[1][0].levels == ("1", "2", "3+")


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 4), min_size=1).filter(lambda rows: any(row[3] for row in rows)))
def test_merging_sums_the_weights_of_identical_rows(listed):
    table, totals = np.array(listed, float), {}
    for *key, weight in listed:
        totals[tuple(key)] = totals.get(tuple(key), 0) + weight
    rows = merge_repeats(table[:, :2], table[:, 2:3], table[:, 3])
    assert np.column_stack(rows[:3]).tolist() == sorted([*key, total] for key, total in totals.items() if total)
    assert_array_equal(table[rows.position, :3], np.hstack([rows.X, rows.y]))
    by_input = merge_repeats(table[:, :2], table[:, 2:3], table[:, 3], same_y=False)
    assert len(by_input.X) == len(np.unique(rows.X, axis=0))
    assert_allclose(by_input.mean(by_input.y), np.average(table[:, 2], weights=table[:, 3]))


def test_moments_neither_overflow_nor_count_rounding():
    mean, spread = moments(np.array([[1e300, 1e-300, 0.3], [3e300, 3e-300, 0.1 + 0.2]]))
    assert_allclose([mean, spread], [[2e300, 2e-300, 0.3], [1e300, 1e-300, 0]])


@pytest.mark.parametrize(
    ("rows", "columns", "signal", "expected"),
    [
        (100, 10, lambda X: 0, range(10)),
        (100, 300, lambda X: 0, []),
        (100, 300, lambda X: 2 * X[:, 5] + X[:, 7] ** 2 + np.sin(X[:, 9]), [5, 7, 9]),
        (2000, 200, lambda X: X[:, :80].sum(axis=1), []),
    ],
    ids=["narrow", "noise", "sparse", "dense"],
)
def test_in_a_wide_table_only_columns_that_stand_out_get_a_lengthscale(rows, columns, signal, expected):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    y = signal(X) + 0.3 * rng.normal(size=rows)
    own = own_lengthscales(Rows(X, y[:, None], np.ones(rows), np.arange(rows)), 0)
    assert np.flatnonzero(own).tolist() == list(expected)


def test_a_given_kernel_keeps_its_column_positions_beside_categories():
    table, columns = read([["a", 1.0, "u"], ["b", 2.0, "v"], ["c", 4.0, "u"], ["a", 7.0, "v"]])
    kernel = 1.0 * kx.RBF([2.0, 3.0]).on([-1, 0]) * kx.RBF(5.0).on([1]) * kx.RBF([7.0, 8.0, 9.0])
    inputs, widened = given_kernel.adapt(kernel, merge_repeats(table, table[:, :1], None), columns, 1.0)
    gaps = table[:, None] - table
    squares = np.stack([2 * (gaps[..., 0] != 0), gaps[..., 1] ** 2, 2 * (gaps[..., 2] != 0)], axis=-1)
    expected = np.exp(-squares @ [3**-2 + 7**-2, 5**-2 + 8**-2, 2**-2 + 9**-2] / 2)
    assert_allclose(oracles.gram(widened, inputs.encode(table)), expected)
