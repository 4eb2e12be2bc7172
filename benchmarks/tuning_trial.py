"""How often `tune`, from default values, ends within 1 nat of a descent from the true parameters, or below it.

    python -m benchmarks.tuning_trial                  # 300 problems
    python -m benchmarks.tuning_trial --first 7 --count 1

scikit-learn's Gaussian process, with five restarts on standardised data, takes the problems that it can express.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from tabulate import tabulate

import kernax as kx
from benchmarks.known_optima import Problem, draw, reference_loss

TARGET, NATS = 0.98, 1.0

# Past this many rows, scikit-learn's six descents take minutes.
MOST_PEER_ROWS = 400


class Outcome(NamedTuple):
    """How many nats above the reference a library ended, and how long it took."""

    gap: float
    seconds: float


def by_kernax(problem: Problem) -> float:
    return kx.tune(problem.default, problem.X, problem.y, problem.weight, progress=False).loss


def by_scikit_learn(problem: Problem) -> float:
    """Its loss, in the problem's own units."""
    y = problem.y - (problem.true.mean == "constant") * problem.y.mean()
    unit, spread = np.sqrt(np.mean(y**2)), problem.X.std(axis=0)
    # A dot product changes with the origin, and with the columns' ratios.
    has_dot_product = "DotProduct" in repr(problem.peer)
    X = problem.X / np.sqrt(np.mean(problem.X**2)) if has_dot_product else (problem.X - problem.X.mean(axis=0)) / spread
    kernel = problem.peer + kernels.WhiteKernel(0.1, (1e-6, 2))
    lengths = (name for name in kernel.get_params() if name.endswith(("length_scale_bounds", "periodicity_bounds")))
    kernel.set_params(**dict.fromkeys(lengths, (1e-3, 1e2)))
    with warnings.catch_warnings(action="ignore"):
        fit = GaussianProcessRegressor(kernel, n_restarts_optimizer=5, random_state=0).fit(X, y / unit)
    return len(y) * np.log(unit) - fit.log_marginal_likelihood_value_


def run(problem: Problem) -> dict[str, Outcome]:
    """Each library's outcome."""
    libraries, outcomes = {"kernax": by_kernax}, {}
    if problem.peer is not None and len(problem.X) <= MOST_PEER_ROWS:
        libraries["scikit-learn"] = by_scikit_learn
    for name, library in libraries.items():
        start = time.perf_counter()
        outcomes[name] = Outcome(library(problem), time.perf_counter() - start)
    reference = reference_loss(problem)
    return {name: outcome._replace(gap=outcome.gap - reference) for name, outcome in outcomes.items()}


def table(results: list[dict[str, Outcome]]) -> str:
    def row(label: str, outcomes: list[Outcome]) -> list:
        gaps, seconds = np.array(outcomes).T
        return [label, len(gaps), f"{np.mean(gaps <= NATS):.1%}", f"{np.median(seconds):.2g}", f"{seconds.sum():.0f}"]

    rows = [row("kernax", [result["kernax"] for result in results])]
    rows[0].append(
        f"{TARGET:.0%}: " + ("met" if np.mean([r["kernax"].gap <= NATS for r in results]) >= TARGET else "MISSED")
    )
    if shared := [result for result in results if "scikit-learn" in result]:
        rows += [row(f"{name}, where both ran", [result[name] for result in shared]) for name in shared[0]]
    return tabulate(rows, ["library", "problems", "within 1 nat", "median s", "total s", "target"], "github")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=10_000, help="the first seed")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--most-rows", type=int, default=3000)
    options, results = parser.parse_args(arguments), []
    for seed in range(options.first, options.first + options.count):
        results.append(run(problem := draw(seed, options.most_rows)))
        if (gap := results[-1]["kernax"].gap) > NATS:
            print(f"seed {seed}: {gap:.1f} nats short on {problem.description}", flush=True)
    print(table(results))


if __name__ == "__main__":
    main()
