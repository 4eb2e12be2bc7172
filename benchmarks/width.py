"""The width sweep: a covering selection of kernels, solvers, objectives, jobs and shapes, at sizes used nowhere else.

Each value of each axis appears at least once, beside the peer that is usually fastest at that job, or else the floor.
The growth cases repeat a job at ten times the rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.case import Case, Target

NEAR_LOSS = {"compare": "loss", "tolerance": 0.1}
NEAR_ERROR = {"compare": "error", "tolerance": 0.05}
SIMILAR_ERROR = {"compare": "error", "tolerance": 0.25}  # the peer is a different model
REGRESSOR = {"estimator": "KernelRegressor"}

# job, kernel, n, d, peer, and any other fields of the case
SWEEP: list[tuple[str, str, int, int, str | None, dict[str, Any]]] = [
    ("fit", "rbf", 50, 1, "sklearn", {}),
    ("fit", "matern32", 3100, 3, "sklearn", {}),
    ("fit", "rbf", 2300, 800, "sklearn", {}),
    ("fit", "rq", 1700, 12, "sklearn", {"outputs": 1000}),
    ("fit", "laplacian", 1900, 120, "sklearn", {"solver": "Cholesky"}),
    ("fit", "polynomial", 2700, 30, "sklearn", {"outputs": 10}),
    ("fit", "rbf", 1300, 5, "himalaya", {"solver": "Eigen"}),
    ("fit", "linear", 20_000, 800, "sklearn", {"solver": "Primal", "mean": "constant"}),
    ("fit", "rbf", 13_000, 4, None, {"solver": "ConjugateGradient"}),
    ("fit_predict", "rbf", 20_000, 6, "sklearn", {"solver": "Nystrom", "centers": 700, "test_rows": 3000} | NEAR_ERROR),
    ("predict", "periodic", 900, 1, "sklearn", {"test_rows": 9000}),
    ("predict", "rbf", 1100, 800, "sklearn", {"test_rows": 5000, "outputs": 100}),
    ("predict", "matern52", 130, 2, "sklearn", {"test_rows": 7}),
    ("predict", "user", 1500, 9, None, {"test_rows": 11_000}),
    ("variance", "matern52", 2100, 17, "sklearn", {"test_rows": 5000}),
    ("variance", "rbf+constant", 70, 1, "sklearn", {"test_rows": 300}),
    ("sample", "rbf*periodic", 600, 1, "sklearn", {"test_rows": 900}),
    ("gradient", "rbf", 90, 2, "tinygp", {}),
    ("gradient", "matern32", 1400, 300, "gpytorch", {}),
    ("gradient", "rbf+rbf*periodic+rq", 1200, 1, "tinygp", {}),
    ("gradient", "rbf", 1100, 6, "sklearn", {"outputs": 10}),
    ("gradient", "spectral", 1300, 1, None, {}),
    ("gradient", "network", 2500, 20, "jax", {}),
    ("gradient", "matern52", 1500, 11, "gpytorch", {"objective": "loo-density"}),
    ("gradient", "laplacian", 2200, 25, "jax", {"objective": "kfold"}),
    ("gradient", "rq", 2200, 7, "jax", {"objective": "gcv", "outputs": 30}),
    ("gradient", "matern12", 3300, 14, "jax", {"objective": "holdout", "test_rows": 700}),
    ("tune", "rbf", 330, 5, "sklearn", NEAR_LOSS),
    ("tune", "matern32", 800, 3, "jax", {"objective": "loo", "compare": "loss", "tolerance": 1e-5}),
    ("save", "rbf", 2900, 200, "sklearn", {}),
    ("load", "rbf", 2900, 200, "sklearn", {}),
    ("fit", "rbf", 3700, 60, "sklearn", {"estimator": "KernelRidge", "lengthscale": 8, "outputs": 5}),
    ("fit", "rbf", 270, 13, "sklearn", REGRESSOR | SIMILAR_ERROR | {"raw": True}),
    ("variance", "rbf", 450, 4, "sklearn", REGRESSOR | SIMILAR_ERROR | {"test_rows": 20_000}),
    ("load", "rbf", 350, 4, "sklearn", REGRESSOR | SIMILAR_ERROR),
    ("fit", "rbf", 700, 10, "sklearn", {"estimator": "KernelClassifier", "outputs": 4} | SIMILAR_ERROR),
]

# name, the smaller case, the field that grows tenfold, and the powers of it with which time and memory should grow
GROWTH: list[tuple[str, dict[str, Any], str, int, int]] = [
    ("cholesky", {"job": "fit", "n": 1500, "solver": "Cholesky"}, "n", 3, 2),
    ("likelihood", {"job": "gradient", "n": 1100}, "n", 3, 2),
    ("conjugate-gradient", {"job": "fit", "n": 3000, "solver": "ConjugateGradient", "memory": 4 * 10**8}, "n", 2, 1),
    ("primal", {"job": "fit", "n": 200_000, "kernel": "polynomial", "solver": "Primal", "memmap": True}, "n", 1, 0),
    ("nystrom", {"job": "fit", "n": 100_000, "solver": "Nystrom", "centers": 400, "memmap": True}, "n", 1, 0),
    ("variance", {"job": "variance", "n": 1000, "test_rows": 30_000}, "test_rows", 1, 0),
]

# What a growth may exceed its power of ten by.
SLACK = 1.3


def growth() -> Iterator[Case]:
    for name, fields, grown, time_power, memory_power in GROWTH:
        small = Case(f"growth-{name}", d=5, **fields)
        limits = {"seconds": SLACK * 10**time_power, "bytes": SLACK * 10**memory_power}
        targets = tuple(Target(kind, limit, of=small.name) for kind, limit in limits.items())
        yield small
        yield replace(small, name=f"{small.name}-tenfold", targets=targets, **{grown: 10 * fields[grown]})


def width() -> Iterator[Case]:
    yield Case("width-cold-start", "tune", 50, 1, (), (Target("seconds", 3, "cold"),), kernel="rbf+periodic*linear")
    for job, kernel, n, d, peer, fields in SWEEP:
        variant = [fields[field] for field in ("estimator", "solver", "objective") if field in fields]
        name = "-".join(["width", job, *variant, kernel, f"n{n}-d{d}"]).lower()
        peers = (peer,) if peer else ()
        yield Case(name, job, n, d, peers, (Target("width"),), kernel=kernel, timeout=40, peer_timeout=20, **fields)
