"""Accuracy and error bars with no options on raw tables, beside CatBoost, a quantile forest and scikit-learn.

    python -m benchmarks.tables                              # R's example tables, with every library
    python -m benchmarks.tables --tabarena FOLDER --libraries kernax

Results are merged into a JSON file after every table and library, so that a peer need not be run twice.
"""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.metrics import log_loss
from tabulate import tabulate

from benchmarks import raw_tables, table_peers
from benchmarks.raw_tables import TableSplit
from benchmarks.table_peers import LEVELS, Forecast
from kernax.estimators import KernelClassifier, KernelRegressor

# {job: {table: {library: {figure: its value on each split}}}}
Results = dict[str, dict[str, dict[str, dict[str, list]]]]


def kernax(split: TableSplit) -> Forecast:
    model = KernelRegressor(progress=False).fit(split.X, split.y)
    quantiles = model.predict_quantiles(split.X_test, LEVELS)
    return Forecast(model.predict(split.X_test), quantiles, float(model.summary().error))


def kernax_means(split: TableSplit) -> Forecast:
    return Forecast(KernelRegressor(progress=False).fit(split.X, split.y).predict(split.X_test))


def kernax_probabilities(split: TableSplit) -> np.ndarray:
    return KernelClassifier(progress=False).fit(split.X, split.y).predict_proba(split.X_test)


def score_forecast(forecast: Forecast, split: TableSplit) -> dict[str, Any]:
    y = split.y_test.to_numpy(float)
    figures: dict[str, Any] = {"rmse": float(np.sqrt(np.mean((forecast.mean - y) ** 2)))}
    if forecast.quantiles is not None:
        gaps = y[:, None] - forecast.quantiles
        inside = (gaps[:, 0] >= 0) & (gaps[:, -1] <= 0)
        figures["crps"] = float(2 * np.mean(gaps * (LEVELS - (gaps < 0))))
        figures["coverage"] = [float(inside[fifth].mean()) for fifth in np.array_split(np.argsort(forecast.mean), 5)]
    return figures | ({} if forecast.claimed_error is None else {"claimed": forecast.claimed_error})


def score_probabilities(probabilities: np.ndarray, split: TableSplit) -> dict[str, Any]:
    return {"log_loss": float(log_loss(split.y_test, probabilities, labels=np.unique(split.y)))}


def measure(predict: Callable, score: Callable, splits: list[TableSplit]) -> dict[str, list]:
    """Each figure on each split. `seconds` covers the fit and the predictions."""
    scored = []
    for split in splits:
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            prediction = predict(split)
        scored.append({"seconds": time.perf_counter() - start} | score(prediction, split))
    return {name: [figures[name] for figures in scored] for name in scored[0]}


def pooled(figures: dict[str, list], name: str) -> float:
    """A figure over all the splits. Errors are pooled as squares."""
    values = np.array(figures.get(name, np.nan))
    return float(np.sqrt(np.mean(values**2)) if name in ("rmse", "claimed") else values.mean())


def over_best(libraries: dict[str, dict[str, list]], name: str, peers: Any = None) -> tuple[float, str]:
    """kernax's figure over the best peer's, and that peer."""
    values = {peer: pooled(own, name) for peer, own in libraries.items() if peer != "kernax" and name in own}
    best = min(values.keys() & (peers or values.keys()), key=values.__getitem__, default="")
    return pooled(libraries["kernax"], name) / values.get(best, np.nan), best


def regression_report(tables: dict[str, dict[str, dict[str, list]]]) -> str:
    rows = []
    for name, libraries in tables.items():
        own, (rmse, peer) = libraries["kernax"], over_best(libraries, "rmse")
        ratios = rmse, over_best(libraries, "crps")[0], pooled(own, "claimed") / pooled(own, "rmse")
        fifths = np.mean(own["coverage"], axis=0)
        rows.append([name, *ratios, fifths.mean(), fifths.min(), max(own["seconds"]), pooled(own, "rmse"), peer])
    fifths = np.mean([np.mean(libraries["kernax"]["coverage"], axis=0) for libraries in tables.values()], axis=0)
    rows.append(["all", *gmean([row[1:4] for row in rows]), fifths.mean(), fifths.min()])
    headers = "table", "RMSE / best", "CRPS / best", "claimed / test", "coverage", "worst fifth", "s", "RMSE", "best"
    return tabulate(rows, headers, "github", floatfmt=".3f")


def classification_report(tables: dict[str, dict[str, dict[str, list]]]) -> str:
    rows = []
    for name, libraries in tables.items():
        ratios = [over_best(libraries, "log_loss", peers)[0] for peers in ({"logistic", "boosting"}, {"catboost"})]
        rows.append([name, *ratios, pooled(libraries["kernax"], "log_loss"), max(libraries["kernax"]["seconds"])])
    rows.append(["all", *gmean([row[1:3] for row in rows])])
    return tabulate(rows, ("table", "/ logistic or boosting", "/ CatBoost", "log loss", "s"), "github", floatfmt=".3f")


def tabarena_report(tables: dict[str, dict[str, dict[str, list]]], folder: Path) -> str:
    published = pd.read_csv(folder / "published_rmse.csv", index_col="table").catboost_default
    own = {name: libraries["kernax"] for name, libraries in tables.items()}
    rows = [[name, f["rmse"][0] / published[name], f["rmse"][0], f["seconds"][0]] for name, f in own.items()]
    rows.append(["all", gmean([row[1] for row in rows])])
    return tabulate(rows, ("table", "/ published CatBoost", "RMSE", "s"), "github", floatfmt=".3f")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tabarena", type=Path, help="a folder of TabArena's tables, with their published errors")
    parser.add_argument("--tables", nargs="+", help="by default, all")
    parser.add_argument("--libraries", nargs="+", help="by default, all")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("results/tables.json"))
    options = parser.parse_args(arguments)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results: Results = json.loads(options.out.read_text()) if options.out.exists() else {}

    def run(job: str, name: str, libraries: dict, score: Callable, splits: list[TableSplit]) -> None:
        for library, predict in libraries.items():
            if name in (options.tables or [name]) and library in (options.libraries or [library]):
                results.setdefault(job, {}).setdefault(name, {})[library] = measure(predict, score, splits)
                options.out.write_text(json.dumps(results) + "\n")

    for source in raw_tables.REGRESSION:
        splits = raw_tables.r_splits(source, options.splits, stratified=False)
        run("regression", source.name, {"kernax": kernax} | table_peers.REGRESSORS, score_forecast, splits)
    for source in raw_tables.CLASSIFICATION:
        libraries = {"kernax": kernax_probabilities} | table_peers.CLASSIFIERS
        run("classes", source.name, libraries, score_probabilities, raw_tables.r_splits(source, options.splits, True))
    for name in raw_tables.TABARENA if options.tabarena else ():
        run(
            "tabarena",
            name,
            {"kernax": kernax_means},
            score_forecast,
            [raw_tables.tabarena_split(options.tabarena, name)],
        )

    reports = {"regression": regression_report, "classes": classification_report}
    reports |= {"tabarena": lambda tables: tabarena_report(tables, options.tabarena)} if options.tabarena else {}
    for job, report in reports.items():
        if tables := {name: found for name, found in results.get(job, {}).items() if "kernax" in found}:
            print(report(tables), end="\n\n")


if __name__ == "__main__":
    main()
