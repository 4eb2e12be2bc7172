"""Accuracy with defaults on raw inputs, beside scikit-learn's Gaussian process, gradient boosting and SVC.

    python -m benchmarks.accuracy --data FOLDER                                  # every set and library
    python -m benchmarks.accuracy --data FOLDER --sets yacht qm7 --libraries kernax --splits 3

Results are merged into a JSON file after every set and library, and the whole table is printed at the end. `seconds` is
the median time of a fit, tuning included; the first split's includes compilation. `coverage` is the share of test rows
inside their 95% intervals. On large sets that takes a factorisation that the fit did not need, so it is measured there
only with --all-intervals.
"""

import argparse
import json
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from tabulate import tabulate

import kernax as kx
from benchmarks.datasets import Split, load
from kernax.estimators import KernelClassifier, KernelRegressor


class Problem(NamedTuple):
    """How a set is scored, and the figure to reach: at least for accuracy, at most for an error."""

    metric: str
    splits: int
    target: float | None


SETS = {
    "yacht": Problem("RMSE", 20, 0.31),
    "energy": Problem("RMSE", 20, 0.46),
    "concrete": Problem("RMSE", 20, 4.95),
    "sarcos_4k": Problem("RMSE", 1, None),
    "qm7": Problem("MAE", 1, 3.15),
    "letter": Problem("accuracy", 1, 0.968),
    "mnist_5k": Problem("accuracy", 1, 0.960),
    "pol": Problem("z-scored RMSE", 1, 0.085),
    "kin40k": Problem("z-scored RMSE", 1, 0.08),
    "protein": Problem("z-scored RMSE", 1, 0.50),
    "keggdirected": Problem("z-scored RMSE", 1, 0.09),
    "california": Problem("RMSE", 1, None),
    "nycflights": Problem("RMSE", 1, None),
}

# The likelihood that `tune` must reach on sarcos_4k, for an ARD Matérn-5/2 on z-scored data.
LIKELIHOOD_TARGET = -1722.3

LIBRARIES = ("kernax", "sklearn-gp", "boosting", "svc")

# scikit-learn's Gaussian process holds n² numbers per parameter, and takes hours past this many rows.
MOST_GP_ROWS = 2000

MOST_INTERVAL_ROWS = 25_000


def estimator(library: str, name: str, X: np.ndarray) -> Any:
    """The library's estimator for this set, or None if it has none that suits."""
    classes = SETS[name].metric == "accuracy"
    if library == "kernax":
        kernel = kx.Laplacian() if name == "qm7" else None
        return (KernelClassifier if classes else KernelRegressor)(kernel, progress=False)
    if library == "boosting":
        return (HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor)(random_state=0)
    if library == "svc":
        return SVC(C=10) if classes else None
    if classes or len(X) > MOST_GP_ROWS:
        return None
    kernel = 1.0 * kernels.Matern(np.ones(X.shape[1]), nu=2.5) + kernels.WhiteKernel(0.1, (1e-10, 10))
    return make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))


def score(metric: str, predicted: np.ndarray, split: Split) -> float:
    if metric == "accuracy":
        return float(np.mean(predicted == split.y_test))
    errors = np.abs(predicted - split.y_test)
    if metric == "MAE":
        return float(errors.mean())
    return float(np.sqrt(np.mean(errors**2)) / (1 if metric == "RMSE" else split.y.std()))


def run(library: str, name: str, splits: list[Split], all_intervals: bool) -> dict[str, Any] | None:
    """One library's figures on each split of one set."""
    metric = SETS[name].metric
    result: dict[str, Any] = {"set": name, "library": library, "metric": metric, "target": SETS[name].target}
    result |= {"scores": [], "seconds": [], "coverage": []}
    for split in splits:
        if (model := estimator(library, name, split.X)) is None:
            return None
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(split.X, split.y)
        result["seconds"].append(time.perf_counter() - start)
        result["scores"].append(score(metric, model.predict(split.X_test), split))
        has_intervals = metric != "accuracy" and library in ("kernax", "sklearn-gp")
        if has_intervals and (all_intervals or len(split.X) <= MOST_INTERVAL_ROWS):
            mean, std = model.predict(split.X_test, return_std=True)
            result["coverage"].append(float(np.mean(np.abs(split.y_test - mean) <= ndtri(0.975) * std)))
    return result | ({"solver": model.fit_.report.solver} if library == "kernax" else {})


def run_likelihood(name: str, split: Split) -> dict[str, Any]:
    """The loss that the core's `tune` reaches."""
    X, y, *_ = split.z_scored()
    start = time.perf_counter()
    loss = kx.tune(kx.Ridge(1.0 * kx.Matern(np.ones(X.shape[1]))), X, y, progress=False).loss
    figures = {"scores": [loss], "seconds": [time.perf_counter() - start], "coverage": []}
    return {"set": name, "library": "kernax.tune", "metric": "−log likelihood", "target": LIKELIHOOD_TARGET} | figures


def table(results: list[dict[str, Any]]) -> str:
    def row(result: dict[str, Any]) -> list:
        value, target, verdict = np.mean(result["scores"]), result["target"], ""
        if target is not None and result["library"].startswith("kernax"):
            met = value >= target if result["metric"] == "accuracy" else value <= target
            partial = len(result["scores"]) < SETS[result["set"]].splits
            verdict = f"{target:g}: " + ("too few splits" if partial else "met" if met else "MISSED")
        coverage = f"{np.mean(result['coverage']):.1%}" if result["coverage"] else ""
        names = [result[key] for key in ("set", "library", "metric")]
        return [*names, len(result["scores"]), f"{value:.6g}", verdict, coverage, f"{np.median(result['seconds']):.1f}"]

    ordered = sorted(results, key=lambda result: list(SETS).index(result["set"]))
    headers = ["set", "library", "metric", "splits", "value", "target", "coverage", "seconds"]
    return tabulate(map(row, ordered), headers, "github", disable_numparse=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a folder of .npz files")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--splits", type=int, help="how many splits of each set; by default as its target needs")
    parser.add_argument("--all-intervals", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("results/accuracy.json"))
    options = parser.parse_args(arguments)
    if missing := [name for name in options.sets if not (options.data / f"{name}.npz").exists()]:
        parser.error(f"{options.data} has no .npz file for {', '.join(missing)}; choose others with --sets")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    saved = json.loads(options.out.read_text()) if options.out.exists() else []
    results = {(result["set"], result["library"]): result for result in saved}

    def record(result: dict[str, Any] | None) -> None:
        if result is not None:
            results[result["set"], result["library"]] = result
            options.out.write_text(json.dumps(list(results.values()), indent=1) + "\n")
            print(table([result]).splitlines()[-1], flush=True)

    for name in options.sets:
        splits = load(options.data, name)[: options.splits or SETS[name].splits]
        if name == "sarcos_4k":
            splits = [split._replace(y=split.y[:, 0], y_test=split.y_test[:, 0]) for split in splits]
            record(run_likelihood(name, splits[0]) if "kernax" in options.libraries else None)
        for library in options.libraries:
            record(run(library, name, splits, options.all_intervals))
    print("\n" + table(list(results.values())))


if __name__ == "__main__":
    main()
