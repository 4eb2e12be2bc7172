"""The accuracy benchmark, on a generated table."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtri

from benchmarks import accuracy
from benchmarks.raw_tables import TableSplit
from benchmarks.table_peers import LEVELS, Forecast
from benchmarks.tables import score_forecast
from kernax.estimators import KernelRegressor
from tests import problems


def test_runs_are_scored_and_merged(tmp_path, capsys):
    X, y, _ = problems.table(60)
    y, test = y[:, 0], np.arange(60)[:, None] % 6 == [0, 1]
    np.savez(tmp_path / "yacht.npz", X=X, y=y, test=test)
    for libraries in (["kernax", "svc"], ["boosting"]):
        where = ["--data", str(tmp_path), "--out", str(tmp_path / "out.json")]
        accuracy.main([*where, "--sets", "yacht", "--splits", "1", "--libraries", *libraries])
    ours, theirs = json.loads((tmp_path / "out.json").read_text())
    held = test[:, 0]
    errors = KernelRegressor().fit(X[~held], y[~held]).predict(X[held]) - y[held]
    assert ours["scores"] == pytest.approx([np.sqrt(np.mean(errors**2))])
    assert theirs["library"] == "boosting" and "too few splits" in capsys.readouterr().out


def test_the_score_of_quantiles_is_the_crps():
    y = pd.Series(np.random.default_rng(0).normal(size=20_000))
    forecast = Forecast(np.linspace(0, 1e-9, len(y)), np.tile(ndtri(LEVELS), (len(y), 1)))
    figures = score_forecast(forecast, TableSplit(None, None, None, y))
    np.testing.assert_allclose(
        [figures["rmse"], figures["crps"], *figures["coverage"]], [1, np.pi**-0.5, *[0.95] * 5], rtol=0.015
    )
