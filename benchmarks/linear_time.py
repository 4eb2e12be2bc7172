"""Long series and large maps, beside tinygp, celerite2 and GPBoost.

    python -m benchmarks.linear_time series longest
    python -m benchmarks.linear_time map --data FOLDER

Each figure comes from a process of its own, so a first call has nothing compiled.
"""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from scipy.signal import lfilter
from tabulate import tabulate

import kernax as kx
from benchmarks import command
from benchmarks.forecasts import timed
from kernax.estimators import KernelRegressor

# The logarithms of two variances, two lengthscales and the noise, from which every library starts.
START = np.log([1.0, 0.1, 100.0, 10.0, 0.1])

NEIGHBOURS = 20


def alone(function: Callable, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def long_series(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Uneven times, and two smooth processes with noise."""
    rng = np.random.default_rng(0)

    def smooth(length: float) -> np.ndarray:
        decay = np.exp(-(3**0.5) / length)
        values = lfilter([1], [1, -2 * decay, decay**2], rng.normal(size=rows))
        return values / values.std()

    return np.cumsum(rng.uniform(0.5, 1.5, rows)), smooth(200) + 0.3 * smooth(5) + 0.1 * rng.normal(size=rows)


def two_materns(values: Any) -> kx.Ridge:
    return kx.Ridge(values[0] * kx.Matern(values[2], 1.5) + values[1] * kx.Matern(values[3], 1.5), values[4])


def kernax_loss(logs: jax.Array, x: jax.Array, y: jax.Array) -> Any:
    return kx.MarginalLikelihood()(two_materns(jnp.exp(logs)), x, y)


def tinygp_loss(logs: jax.Array, x: jax.Array, y: jax.Array) -> Any:
    from tinygp import GaussianProcess
    from tinygp.kernels.quasisep import Matern32

    values = jnp.exp(logs)
    kernel = values[0] * Matern32(values[2]) + values[1] * Matern32(values[3])
    return -GaussianProcess(kernel, x, diag=values[4], assume_sorted=True).log_probability(y)


def celerite2_loss(logs: jax.Array, x: jax.Array, y: jax.Array) -> Any:
    from celerite2.jax import GaussianProcess
    from celerite2.jax.terms import Matern32Term

    # Its Matérn is an approximation, which the default `eps` leaves hundreds of nats out.
    values = jnp.exp(logs)
    first, second = (Matern32Term(sigma=values[i] ** 0.5, rho=values[2 + i], eps=1e-5) for i in (0, 1))
    (process := GaussianProcess(first + second)).compute(x, diag=values[4], check_sorted=False)
    return -process.log_likelihood(y)


LOSSES = {"kernax": kernax_loss, "tinygp": tinygp_loss, "celerite2": celerite2_loss}


def gradient(library: str, rows: int) -> tuple[float, float]:
    """The loss at the start, and the median seconds for it and its gradient once compiled."""
    jax.config.update("jax_enable_x64", True)
    data, both = jax.device_put(long_series(rows)), jax.jit(jax.value_and_grad(LOSSES[library]))
    runs = [timed(lambda: float(jax.block_until_ready(both(START, *data))[0])) for _ in range(6)]
    return runs[0][0], float(np.median([seconds for _, seconds in runs[1:]]))


def tuning(library: str, rows: int) -> tuple[float, float]:
    """The least loss, and the seconds to reach it, compilation included."""
    x, y = long_series(rows)
    if library == "kernax":
        return timed(lambda: kx.tune(two_materns(np.exp(START)), x, y, progress=False).loss)
    jax.config.update("jax_enable_x64", True)
    data, both = jax.device_put((x, y)), jax.jit(jax.value_and_grad(LOSSES[library]))

    def per_row(logs: np.ndarray) -> tuple:
        return tuple(np.asarray(part) / rows for part in both(logs, *data))

    # It stops at about the nats left that kernax does.
    return timed(lambda: rows * minimize(per_row, START, jac=True, method="L-BFGS-B", options={"ftol": 1e-6}).fun)


def series(options: argparse.Namespace) -> str:
    table = []
    for job in (gradient, tuning):
        for rows in options.rows:
            losses, times = zip(*(alone(job, library, rows) for library in options.libraries), strict=True)
            table.append([job.__name__, rows, *times, min(times[1:], default=np.nan) / times[0]])
            table[-1] += [losses[0] - min(losses[1:], default=np.nan)]
    headers = "job", "rows", *(f"{name}, s" for name in options.libraries), "speed-up", "nats above the peers"
    return tabulate(table, headers, "github", floatfmt=".3g")


def fit_with_error_bars(rows: int) -> list[float]:
    x, y = long_series(rows)
    fit, fitting = timed(two_materns(np.exp(START)).fit, x, y)
    return [rows, fitting, timed(fit.variance, x)[1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6]


def longest(options: argparse.Namespace) -> str:
    table = [alone(fit_with_error_bars, factor * max(options.rows)) for factor in (1, 10)]
    return tabulate(table, ("rows", "fit, s", "every row's variance, s", "peak GB"), "github", floatfmt=".3g")


def by_vecchia(X: np.ndarray, y: np.ndarray, Z: np.ndarray) -> tuple:
    model = kx.Ridge(1.0 * kx.Matern(nu=0.5), mean="constant", solver=kx.Vecchia(NEIGHBOURS))
    fit = kx.tune(model, X, y, progress=False).model.fit(X, y)
    low, mean, high = fit.quantile(Z, [0.025, 0.5, 0.975]).T
    return mean, low, high


def by_regressor(X: np.ndarray, y: np.ndarray, Z: np.ndarray) -> tuple:
    model = KernelRegressor(progress=False).fit(X, y)
    return model.predict(Z), *model.predict_interval(Z)


def by_gpboost(X: np.ndarray, y: np.ndarray, Z: np.ndarray) -> tuple:
    from gpboost import GPModel

    model = GPModel(gp_coords=X, cov_function="exponential", gp_approx="vecchia", num_neighbors=NEIGHBOURS)
    model.fit(y=y, X=np.ones((len(X), 1)))
    found = model.predict(gp_coords_pred=Z, X_pred=np.ones((len(Z), 1)), predict_var=True)
    return found["mu"], *(found["mu"] + sign * 1.96 * np.sqrt(found["var"]) for sign in (-1, 1))


def on_satellite(predict: Callable, folder: Path) -> list[float]:
    stored = np.load(folder / "heaton_satellite.npz")
    X, y, Z, truth = (stored[name].astype(float) for name in ("X_train", "y_train", "X_test", "y_test"))
    start = time.perf_counter()
    mean, low, high = predict(X, y, Z)
    return [time.perf_counter() - start, np.mean((mean - truth) ** 2) ** 0.5, np.mean((low <= truth) & (truth <= high))]


def satellite(options: argparse.Namespace) -> str:
    ways = {"Vecchia": by_vecchia, "KernelRegressor": by_regressor, "GPBoost": by_gpboost}
    table = [[name, *alone(on_satellite, predict, options.data)] for name, predict in ways.items()]
    table = [[*row, table[-1][1] / row[1]] for row in table]
    return tabulate(table, ("by", "s", "RMSE", "coverage", "speed-up"), "github", floatfmt=".3f")


JOBS = {"series": series, "longest": longest, "map": satellite}


def main(arguments: list[str] | None = None) -> None:
    parser = command.parser_for(JOBS, __doc__, "heaton_satellite.npz")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000], help="of the series")
    parser.add_argument("--peers", nargs="*", choices=[*LOSSES][1:], default=[*LOSSES][1:], help="for the series")
    options = parser.parse_args(arguments)
    options.libraries = ["kernax", *options.peers]
    if options.data is None and "map" in options.jobs:
        parser.error("map needs --data.")
    command.run(JOBS, options)


if __name__ == "__main__":
    main()
