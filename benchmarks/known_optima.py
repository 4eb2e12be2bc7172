"""Seeded tuning problems whose y is drawn from a known model, in awkward units."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
from sklearn.gaussian_process import kernels as gp

import kernax as kx

RADIAL = ("rbf", "matern52", "matern32", "matern12", "rq", "laplacian")
DOT_PRODUCT = ("linear", "polynomial")
KINDS = (*RADIAL, *DOT_PRODUCT, "periodic", "periodic", "spectral", "constant", "precomputed")
# The number of factors in each term.
STRUCTURES = ((1,), (1,), (1,), (1,), (1, 1), (1, 1), (1, 1), (2,), (2,), (2, 1))


class Part(NamedTuple):
    """A kernel of size about 1 at its true values, at its default ones, and as scikit-learn's, if it has it."""

    true: kx.Kernel
    default: kx.Kernel
    peer: Any


class Problem(NamedTuple):
    """Data, the model that made it, the same model at default values, and scikit-learn's kernel or None."""

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    true: kx.Ridge
    default: kx.Ridge
    peer: Any
    description: str


def log_uniform(rng: np.random.Generator, low: float, high: float, size: Any = None) -> Any:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def part(kind: str, X: np.ndarray, most_cycles: float, rng: np.random.Generator) -> Part:
    """A kernel with from one to `most_cycles` cycles or lengthscales across the data."""
    columns, span = X.shape[1], np.ptp(X, axis=0)
    ones, square = np.ones(columns).squeeze(), np.mean(np.sum(X**2, axis=1))
    scale = (span / log_uniform(rng, 1, max(most_cycles ** (1 / columns), 2), columns)).squeeze()
    period = span[0] / log_uniform(rng, 1, most_cycles)
    match kind:
        case "rbf":
            return Part(kx.RBF(scale), kx.RBF(ones), gp.RBF(ones))
        case "matern52" | "matern32" | "matern12":
            nu = int(kind[-2]) / 2
            return Part(kx.Matern(scale, nu), kx.Matern(ones, nu), gp.Matern(ones, nu=nu))
        case "rq":
            true = kx.RationalQuadratic(scale, log_uniform(rng, 0.3, 5))
            return Part(true, kx.RationalQuadratic(ones), gp.RationalQuadratic() if columns == 1 else None)
        case "laplacian":
            return Part(kx.Laplacian(scale), kx.Laplacian(ones), gp.Matern(nu=0.5) if columns == 1 else None)
        case "periodic":
            true = kx.Periodic(log_uniform(rng, 0.5, 3), period)
            return Part(true.on(0), kx.Periodic().on(0), gp.ExpSineSquared() if columns == 1 else None)
        case "spectral":
            periods = np.array([period, span[0] / log_uniform(rng, 1, most_cycles)])
            lengths = np.minimum(periods * log_uniform(rng, 1, 30, 2), 2 * span[0])
            true = kx.SpectralMixture(weight=rng.dirichlet([2, 2]), frequency=1 / periods, lengthscale=lengths)
            return Part(true.on(0), kx.SpectralMixture(2).on(0), None)
        case "linear":
            return Part(1 / square * kx.Linear(square), kx.Linear(1.0), gp.DotProduct())
        case "polynomial":
            degree = int(rng.integers(2, 4))
            true = kx.Polynomial(degree, 0.5 / square, 0.5)
            return Part(true, kx.Polynomial(degree), gp.DotProduct() ** degree)
        case "constant":
            return Part(kx.Constant(), kx.Constant(), gp.ConstantKernel())
    given = kx.Precomputed(kx.Matern(scale)(X))
    return Part(given, given, None)


def inputs(rows: int, shared_unit: bool, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
    """X, and whether it is one evenly spaced column."""
    columns = int(rng.choice([1, 1, 1, 1, 2, 3, 5]))
    even = columns == 1 and rng.random() < 0.5
    X = np.linspace(0, 1, rows)[:, None] if even else rng.random((rows, columns))
    if not even and rng.random() < 0.3:
        X = X**2
    # A dot product adds its columns, so they need one unit, and its draws hardly vary far from 0.
    offset = rng.choice([0, 1]) * log_uniform(rng, 0.1, 10 if shared_unit else 1e4)
    return (X + offset) * log_uniform(rng, 1e-6, 1e6, 1 if shared_unit else columns), even


def draw(seed: int, most_rows: int = 3000) -> Problem:
    """One problem, of 20 to `most_rows` rows."""
    rng = np.random.default_rng(seed)
    terms = [[str(kind) for kind in rng.choice(KINDS, count)] for count in STRUCTURES[rng.integers(len(STRUCTURES))]]
    kinds = {kind for term in terms for kind in term}
    if "precomputed" in kinds:
        terms = [["precomputed"]]
    rows = int(log_uniform(rng, 20, most_rows + 1))
    X, even = inputs(rows, not kinds.isdisjoint(DOT_PRODUCT), rng)
    y_unit, weight_unit = log_uniform(rng, 1e-6, 1e6), log_uniform(rng, 1e-3, 1e3)

    def term(kinds: list[str]) -> Part:
        # Even spacing shows no cycle of under two steps.
        true, default, peer = zip(*(part(kind, X, rows * (0.45 if even else 1), rng) for kind in kinds), strict=True)
        return Part(
            functools.reduce(operator.mul, true, y_unit**2 * log_uniform(rng, 0.1, 1)),
            functools.reduce(operator.mul, default, 1.0),
            None if any(factor is None for factor in peer) else functools.reduce(operator.mul, peer, 1.0),
        )

    true, default, peer = zip(*map(term, terms), strict=True)
    X = np.arange(rows, dtype=float)[:, None] if "precomputed" in kinds else X
    weight = weight_unit * rng.lognormal(size=rows) if rng.random() < 0.3 else None
    noise, kernel = y_unit * log_uniform(rng, 0.02, 0.5), sum(true)
    lam = noise**2 * (1 if weight is None else weight_unit)
    covariance = kernel(X) + np.diag(lam / (np.ones(rows) if weight is None else weight))
    y = np.linalg.cholesky(covariance) @ rng.normal(size=rows)
    mean = str(rng.choice(["zero", "constant"]))
    y += (mean == "constant") * y_unit * log_uniform(rng, 1, 1e6)
    # scikit-learn's tuned noise is the same in every row.
    peer = None if weight is not None or any(term is None for term in peer) else functools.reduce(operator.add, peer)
    formula = " + ".join(" * ".join(term) for term in terms)
    description = f"{formula}, {rows} × {X.shape[1]}" + ", even" * even + ", weighted" * (weight is not None)
    return Problem(X, y, weight, kx.Ridge(kernel, lam, mean), kx.Ridge(sum(default), mean=mean), peer, description)


def reference_loss(problem: Problem) -> float:
    """Where a descent from the true parameters ends."""
    return kx.tune(problem.true, problem.X, problem.y, problem.weight, starts=0, tol=1e-3, progress=False).loss
