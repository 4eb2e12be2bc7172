"""Forecasts with no options, beside exponential smoothing, seasonal naive forecasts, ABCD and true structures.

python -m benchmarks.forecasts classics drawn
python -m benchmarks.forecasts m3 abcd --data FOLDER
"""

import argparse
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import gmean
from tabulate import tabulate

import kernax as kx
from benchmarks import command, series
from benchmarks.series import Series
from kernax.estimators import KernelRegressor


class Forecast(NamedTuple):
    """The prediction, and the ends of its 95% interval."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def rmse(self, one: Series) -> float:
        return float(np.sqrt(np.mean((self.mean - one.y[one.future]) ** 2)))

    def covers(self, one: Series) -> np.ndarray:
        return (self.low <= one.y[one.future]) & (one.y[one.future] <= self.high)

    def scaled_scores(self, one: Series) -> tuple[float, float]:
        """MASE and MSIS, both over the seasonal naive forecast's mean error in the past."""
        past, y, lag = one.y[one.past], one.y[one.future], one.seasons[0]
        outside = np.maximum(self.low - y, 0) + np.maximum(y - self.high, 0)
        unit = np.mean(np.abs(past[lag:] - past[:-lag]))
        return np.mean(np.abs(self.mean - y)) / unit, np.mean(self.high - self.low + 2 / 0.05 * outside) / unit


def timed(function: Callable, *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def by_regressor(one: Series) -> Forecast:
    table = pd.DataFrame({"date": one.times})
    model = KernelRegressor(progress=False).fit(table[one.past], one.y[one.past])
    return Forecast(model.predict(table[one.future]), *model.predict_interval(table[one.future]))


def by_model(model: kx.Ridge, one: Series) -> Forecast:
    fit, future = model.fit(one.times[one.past], one.y[one.past]), one.times[one.future]
    return Forecast(fit.predict(future), *fit.quantile(future, [0.025, 0.975]).T)


def by_peer(name: str, one: Series, season: int) -> Forecast:
    from statsforecast import models

    found = getattr(models, name)(season_length=season).forecast(one.y[one.past], one.held, level=[95])
    return Forecast(found["mean"], found["lo-95"], found["hi-95"])


def classical_errors(one: Series) -> list[float]:
    """The RMSE of AutoETS, of seasonal naive forecasts, and of four Holt–Winters models."""
    from statsmodels.tsa.holtwinters import ExponentialSmoothing

    errors = [by_peer("SeasonalNaive", one, season).rmse(one) for season in one.seasons]
    for trend, seasonal in itertools.product((None, "add"), ("add", "mul")):
        smoother = ExponentialSmoothing(one.y[one.past], trend, seasonal=seasonal, seasonal_periods=one.seasons[0])
        with warnings.catch_warnings(action="ignore"):
            errors.append(Forecast(*[smoother.fit().forecast(one.held)] * 3).rmse(one))
    return [*errors, by_peer("AutoETS", one, one.seasons[0]).rmse(one)]


def classics(_: argparse.Namespace) -> str:
    rows, covered = [], []
    for one in series.classics():
        peers = classical_errors(one)
        forecast, seconds = timed(by_regressor, one)
        covered += forecast.covers(one).tolist()
        error = forecast.rmse(one)
        rows.append([one.name, error / min(peers), forecast.covers(one).mean(), error, min(peers), seconds])
    rows.append(["all", gmean([row[1] for row in rows]), np.mean(covered)])
    return tabulate(rows, ("series", "/ best peer", "coverage", "RMSE", "best peer's", "s"), "github", floatfmt=".3f")


def m3(options: argparse.Namespace) -> str:
    chosen, rows = series.m3_monthly(options.data)[:: options.every], []
    for name, forecaster in {"kernax": by_regressor, "AutoETS": lambda one: by_peer("AutoETS", one, 12)}.items():
        forecaster(chosen[0])
        runs = [(one, *timed(forecaster, one)) for one in chosen]
        figures = [
            (*forecast.scaled_scores(one), forecast.covers(one).mean(), seconds) for one, forecast, seconds in runs
        ]
        rows.append([name, *np.mean(figures, axis=0)])
    rows.append(["ratio", *np.divide(rows[0][1:], rows[1][1:])])
    return tabulate(rows, ("library", "MASE", "MSIS", "coverage", "s a series"), "github", floatfmt=".3f")


def abcd(options: argparse.Namespace) -> str:
    rows = []
    four_terms = (
        1.0 * kx.RBF() + 1.0 * kx.RBF() * kx.Periodic() + 1.0 * kx.RationalQuadratic() + 1.0 * kx.Matern(nu=0.5)
    )
    for one, published in list(series.abcd(options.data))[:: options.every]:
        past = one.times[one.past], one.y[one.past]
        found, seconds = timed(kx.search, *past, progress=False)
        tuning = timed(kx.tune, kx.Ridge(four_terms, mean="constant"), *past, progress=False)[1]
        forecast = by_model(found.model, one)
        rows.append([one.name, forecast.rmse(one) / published, seconds / tuning, forecast.covers(one).mean(), seconds])
    rows.append(
        ["all", gmean([row[1] for row in rows]), max(row[2] for row in rows), np.mean([row[3] for row in rows])]
    )
    return tabulate(rows, ("series", "/ ABCD-accuracy", "time / one tune", "coverage", "s"), "github", floatfmt=".3f")


def drawn(options: argparse.Namespace) -> str:
    ratios, claims, times = [], [], []
    for seed in range(options.seed, options.seed + 100, options.every):
        one, true = series.drawn(seed)
        past = one.times[one.past], one.y[one.past]
        found, seconds = timed(kx.search, *past, progress=False)
        tuned = kx.tune(true, *past, starts=0, progress=False).model
        ratios.append(by_model(found.model, one).rmse(one) / by_model(tuned, one).rmse(one))
        claims += ["cycle" in found.describe()] * (seed % 5 == 0)
        times.append(seconds)
    figures = gmean(ratios), np.mean(ratios), np.mean(np.array(ratios) <= 1.2), 1 - np.mean(claims), np.median(times)
    headers = "RMSE / true structure's", "its plain mean", "within 1.2", "noise with no cycle", "median s"
    return tabulate([figures], headers, "github", floatfmt=".3f")


JOBS = {job.__name__: job for job in (classics, m3, abcd, drawn)}


def main(arguments: list[str] | None = None) -> None:
    parser = command.parser_for(JOBS, __doc__, "m3_monthly.npz, abcd_13.npz and abcd_13_rmse.csv")
    parser.add_argument("--every", type=int, default=1, help="take one series in so many")
    parser.add_argument("--seed", type=int, default=10_000, help="that of the first drawn series")
    options = parser.parse_args(arguments)
    if options.data is None and {"m3", "abcd"} & set(options.jobs):
        parser.error("m3 and abcd need --data.")
    command.run(JOBS, options)


if __name__ == "__main__":
    main()
