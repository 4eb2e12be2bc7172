import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import kernax as kx
from kernax import checks
from kernax.estimators import KernelRegressor, KernelRidge

RNG = np.random.default_rng(0)
X, Y = RNG.integers(0, 2, (12, 3)).astype(float), RNG.integers(0, 2, (12, 2)).astype(float)
MODEL = kx.Ridge(1.5 * kx.RBF([1.0, 2.0, 3.0]), 0.05, "linear", scale=[0.7, 1.9])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


FORMS = {
    "list": np.ndarray.tolist,
    **{
        name: lambda a, name=name: a.astype(name) for name in ("int64", "uint8", "bool", "float16", "float32", "object")
    },
    "big-endian": lambda a: a.astype(">f8"),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a[::-1], 2, axis=0)[::-2],
    "read-only": read_only,
    "masked": np.ma.masked_invalid,
    "pandas": lambda a: (pd.DataFrame if a.ndim == 2 else pd.Series)(a, index=np.arange(len(a))[::-1]),
    "pandas nullable": lambda a: (pd.DataFrame if a.ndim == 2 else pd.Series)(a).astype("Int64"),
    "pandas mixed": lambda a: pd.DataFrame(a).astype({0: bool, 1: int}) if a.ndim == 2 else a,
    "polars": lambda a: (pl.DataFrame if a.ndim == 2 else pl.Series)(a),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_of_the_data_gives_the_same_answer(form):
    weight = changed(np.ones(12), 4, 0)
    clean, fit = MODEL.fit(X, Y, weight), MODEL.fit(form(X), form(Y), form(weight))
    assert_array_equal(fit.predict(form(X)), clean.predict(X))
    assert_array_equal(fit.variance(form(X)), clean.variance(X))
    assert_array_equal(MODEL.kernel(form(X), form(X)), MODEL.kernel(X, X))
    assert kx.MarginalLikelihood()(MODEL, form(X), form(Y)) == kx.MarginalLikelihood()(MODEL, X, Y)


BAD_DATA = [
    ({"X": changed(X, (7, 2), np.nan)}, "X contains NaN at row 7, column 2"),
    ({"X": changed(X, (0, 1), -np.inf)}, "X contains infinity at row 0, column 1"),
    ({"X": np.ma.masked_array(X, changed(X * 0, (5, 1), 1))}, "X contains NaN at row 5, column 1"),
    ({"X": changed(X.astype(object), (3, 0), None)}, "X contains NaN at row 3, column 0"),
    ({"X": pd.DataFrame(changed(X, (2, 1), np.nan)).astype("Int64")}, "X contains NaN at row 2, column 1"),
    ({"X": pl.DataFrame(changed(X, (2, 1), np.nan)).fill_nan(None)}, "X contains NaN at row 2, column 1"),
    ({"y": changed(Y, (11, 1), np.inf)}, "y contains infinity at row 11, column 1"),
    ({"y": Y[:11]}, "y has 11 rows, but X has 12"),
    ({"y": Y[:, :, None]}, "y must have shape"),
    ({"y": Y[:, :0]}, "y must have shape"),
    ({"y": None}, "^y "),
    ({"y": Y[:, :1]}, "scale has shape"),
    ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
    ({"X": X[:, :0]}, "X has no columns"),
    ({"X": X[:, :2]}, r"lengthscale has shape \(3,\), but its inputs have 2 columns"),
    ({"X": X[:, :, None]}, "X must have shape"),
    ({"X": [[1, 2, 3], [1, 2]]}, "X must be a rectangular"),
    ({"X": X.astype(str)}, "X must hold real numbers"),
    ({"X": X + 1j}, "X must hold real numbers"),
    ({"X": X.astype("datetime64[s]")}, "X must hold real numbers"),
    ({"X": X.astype("timedelta64[s]")}, "X must hold real numbers"),
    ({"X": pd.DataFrame(X).assign(name="a")}, "^X must"),
    ({"X": scipy.sparse.csr_array(X)}, "X is sparse"),
    ({"sample_weight": changed(np.ones(12), 9, -1)}, "sample_weight is negative at row 9"),
    ({"sample_weight": changed(np.ones(12), 9, np.nan)}, "sample_weight contains NaN at row 9"),
    ({"sample_weight": np.ones(11)}, r"sample_weight must be a number or have shape \(12,\)"),
    ({"sample_weight": 0}, "sample_weight is zero for every row"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_DATA)
def test_bad_data_is_named(changes, message):
    data = {"X": X, "y": Y} | changes
    with pytest.raises(ValueError, match=message):
        MODEL.fit(**data)
    with pytest.raises(ValueError, match=message):
        kx.LeaveOneOut()(MODEL, **data)


@pytest.mark.parametrize("method", ["predict", "variance", "covariance"])
@pytest.mark.parametrize(
    ("Z", "message"),
    [(changed(X, (1, 2), np.nan), "Z contains NaN at row 1, column 2"), (X[0], "single row"), (X[:0], "Z has no rows")],
)
def test_bad_rows_to_predict_are_named(method, Z, message):
    with pytest.raises(ValueError, match=message):
        getattr(MODEL.fit(X, Y), method)(Z)


def test_a_fault_far_into_a_large_array_is_located():
    with pytest.raises(ValueError, match="row 599999, column 1"):
        checks.as_inputs(changed(np.zeros((600_000, 2), np.float32), (-1, 1), np.nan))


@pytest.mark.parametrize("rows", [12, 64])
def test_a_fit_does_not_follow_later_changes_to_the_arrays(rows):
    inputs, targets = np.resize(X, (rows, 3)), np.resize(Y, (rows, 2))
    fit = MODEL.fit(inputs, targets)
    before = fit.predict(X)
    inputs[:], targets[:] = 7, 7
    assert_array_equal(fit.predict(X), before)


def test_tables_must_agree_on_their_columns():
    table, targets = pd.DataFrame({"a": [0.0, 1.0], "b": [5.0, 3.0]}), [1.0, 2.0]
    model, swapped = kx.Ridge(kx.RBF()), table[["b", "a"]]
    for call in (
        lambda: model.fit(table, targets).predict(swapped),
        lambda: model.kernel(table, swapped),
        lambda: kx.Holdout(swapped, targets)(model, table, targets),
        lambda: kx.tune(model, table, targets, objective=kx.Holdout(swapped, targets)),
    ):
        with pytest.raises(ValueError, match=r"has the columns \['b', 'a'\], but X has \['a', 'b'\]"):
            call()


@pytest.mark.parametrize("table", [pa.table, pa.record_batch, pd.DataFrame, pl.DataFrame])
def test_every_kind_of_table_keeps_its_columns_in_order(table):
    columns = {"a": [0.0, 1.0, 2.0], "b": [5.0, 3.0, 4.0]}
    fit = kx.Ridge(kx.RBF()).fit(table(columns), [1.0, 2.0, 3.0])
    with pytest.raises(ValueError, match=r"Z has the columns \['b', 'a'\]"):
        fit.predict(table(dict(reversed(columns.items()))))


def test_numbered_columns_count_only_if_they_are_reordered():
    frame = pd.DataFrame(np.eye(3))
    fit = kx.Ridge(kx.RBF()).fit(frame[[1, 2]], [1.0, 2.0, 3.0])
    assert np.array_equal(fit.predict(pd.DataFrame(np.eye(3)[:, 1:])), fit.predict(frame[[1, 2]]))
    with pytest.raises(ValueError, match="in that order"):
        fit.predict(frame[[2, 1]])
    with pytest.raises(ValueError, match="in that order"):
        fit.predict(frame[[0, 2]])


@pytest.mark.parametrize("table", [pa.table, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("dtype", ["datetime64[us]", "datetime64[ns]", "timedelta64[ms]"])
def test_times_are_not_read_in_whatever_unit_they_are_stored(table, dtype):
    for model in (kx.Ridge(kx.RBF()), KernelRidge()):
        with pytest.raises(ValueError, match=r"column 'when' holds .*Convert it"):
            model.fit(table({"size": [1.0, 2.0], "when": np.array([1, 2], dtype)}), [1.0, 2.0])


@pytest.mark.parametrize(
    "estimator", [kx.Ridge(kx.RBF()), KernelRegressor(), KernelRidge()], ids=lambda value: type(value).__name__
)
def test_integers_that_a_float_would_merge_are_refused(estimator):
    steps = np.arange(20)
    stamps = 1_700_000_000_000_000_001 + steps[:, None] * [10**9, 50]
    assert len(estimator.fit(stamps[:, :1], np.sin(steps)).predict(stamps[:, 1:])) == 20
    with pytest.raises(ValueError, match=r"column 1 holds integers near 1\.7e\+18"):
        estimator.fit(stamps, np.sin(steps))
    with pytest.raises(ValueError, match="column 'ns' holds integers"):
        estimator.fit(pd.DataFrame({"size": steps / 2, "ns": stamps[:, 1]}), np.sin(steps))
