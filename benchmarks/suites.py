"""The cases behind the project's speed targets."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.case import Case, Target
from benchmarks.width import SIMILAR_ERROR, growth, width

GB = 10**9
SKLEARN = ("sklearn",)
GP_LIBRARIES = ("gpytorch", "gpjax", "tinygp", "sklearn")  # likeliest winner first, so that the rest can stop early

speedup = partial(Target, "speedup")
floor = partial(Target, "floor")
seconds = partial(Target, "seconds")
memory = partial(Target, "bytes")

concrete = partial(Case, data="concrete", n=927, d=8, test_rows=103)
kin40k = partial(Case, data="kin40k", n=36_000, d=8, test_rows=4000)
tune_sarcos = partial(
    Case, job="tune", data="sarcos_4k", n=4004, d=21, kernel="matern52", mean="constant", peers=("gpytorch",),
    compare="loss", tolerance=0.1, at_most=-1722.3,
)  # fmt: skip


# (rows, columns) of the tables that a process meets after its first.
LATER_TABLES = ((150, 2), (170, 30), (230, 4), (310, 12), (480, 2), (640, 7), (820, 21), (1000, 5))


def first() -> Iterator[Case]:
    """What a user waits for: tuning, a fit and error bars, with nothing compiled."""
    job = partial(Case, job="tune_error_bars", kernel="matern52", peers=SKLEARN, test_rows=100)
    by_core = partial(job, compare="loss", tolerance=0.1)
    by_regressor = partial(job, estimator="KernelRegressor", raw=True, **SIMILAR_ERROR)
    # The regressor tunes several models, where the peer tunes one.
    for name, case, each, pooled in (("core", by_core, (speedup(1, "first"),), 3), ("regressor", by_regressor, (), 1)):
        yield case(f"first-{name}", n=400, d=9, targets=(speedup(1, "first"),))
        for n, d in LATER_TABLES:
            total = (speedup(pooled, "first", pool=f"later-{name}"),) if (n, d) == LATER_TABLES[-1] else ()
            yield case(f"later-{name}-n{n}-d{d}", n=n, d=d, after="matern52", targets=(*each, *total))
    yield by_core("new-composition", n=400, d=9, kernel="matern52*rbf+linear", after="matern52+rbf+linear", peers=())
    yield by_core("first-own-kernel", n=400, d=9, kernel="user", peers=())
    yield Case("refits", "refits", 599, 8, SKLEARN, (speedup(1, "first"),), estimator="KernelRidge", lengthscale=3)
    process = partial(Case, n=400, d=9, estimator="KernelRegressor")
    yield process("import-process", "import_process")
    yield process("load-process", "load_process", targets=(seconds(1.25, of="import-process"),))


def core() -> Iterator[Case]:
    for kernel in ("rbf", "matern52"):
        for d in (8, 40):
            sizes: list[tuple[str, str, int, tuple[str, ...], tuple[Target, ...]]] = [
                ("likelihood", "gradient", 500, GP_LIBRARIES, (speedup(2),)),
                ("likelihood", "gradient", 2000, GP_LIBRARIES, (speedup(3),)),
                ("likelihood", "gradient", 4000, GP_LIBRARIES, (speedup(4),)),
                ("likelihood", "gradient", 8000, (), (floor(1.3), memory(8 * 8000**2))),
                ("fit", "fit", 2000, SKLEARN, (speedup(2),)),
                ("fit", "fit", 8000, SKLEARN, (speedup(1.5),)),
            ]
            for name, job, n, peers, targets in sizes:
                yield Case(f"{name}-{kernel}-d{d}-n{n}", job, n, d, peers, targets, kernel=kernel)
            yield Case(
                f"predict-{kernel}-d{d}", "predict", 2000, d, GP_LIBRARIES, (speedup(3),), kernel=kernel,
                test_rows=20_000,
            )  # fmt: skip
    yield Case("likelihood-composed", "gradient", 4000, 8, GP_LIBRARIES, (speedup(3),), kernel="rbf+matern52+rq+linear")
    yield tune_sarcos("tune-sarcos", targets=(speedup(15, "first"),), peer_timeout=150)
    yield concrete(
        "tune-concrete", "tune", kernel="matern52", peers=GP_LIBRARIES, compare="loss", tolerance=0.1,
        targets=(speedup(3), speedup(1, "cold", of="sklearn")),
    )  # fmt: skip
    yield Case("fit-rbf-d8-n20000", "fit", 20_000, 8, (), (floor(1.4), memory(2.5 * GB)))


def validation() -> Iterator[Case]:
    yield Case("leave-one-out", "gradient", 4000, 8, ("gpytorch", "gpjax"), (speedup(3),), objective="loo-density")
    yield Case("holdout-plain-fit", "fit", 4000, 8)
    yield Case(
        "holdout", "gradient", 4000, 8, (), (seconds(2, of="holdout-plain-fit"),), objective="holdout", test_rows=1000
    )
    yield Case(
        "choose-lam", "choose_lam", 4000, 8, ("himalaya",), (speedup(6),), test_rows=1000, compare="error",
        tolerance=0.02,
    )  # fmt: skip
    against_grid = partial(
        Case, job="tune_predict", d=8, objective="loo", peers=SKLEARN, targets=(speedup(10),), compare="error",
        tolerance=0, peer_timeout=240,
    )  # fmt: skip
    yield against_grid("grid-concrete", data="concrete", n=927, d=8, test_rows=103)
    yield against_grid("grid-kin8nm", data="kin8nm", n=4000, test_rows=819)
    yield Case("linear-million", "fit", 1_000_000, 50, SKLEARN, (speedup(1),), kernel="linear", mean="constant")
    yield Case(
        "laplacian-qm7", "matrix", 6391, 276, SKLEARN, (speedup(4),), data="qm7", raw=True, kernel="laplacian",
        lengthscale=4000,
    )  # fmt: skip


def estimators() -> Iterator[Case]:
    default_fit = Case(
        "regressor-table", "fit", 1000, 10, SKLEARN, (speedup(1, "first"),), estimator="KernelRegressor",
        raw=True, test_rows=1000, compare="error", tolerance=0.05,
    )  # fmt: skip
    yield default_fit
    yield replace(default_fit, name="regressor-concrete", data="concrete", n=927, d=8, test_rows=103)
    one_row = partial(Case, job="predict", n=1000, d=8, batch=1, peers=SKLEARN, targets=(speedup(1),), lengthscale=3)
    yield one_row("one-row-regressor", estimator="KernelRegressor", compare="error", tolerance=0.05)
    yield one_row("one-row-kernel-ridge", estimator="KernelRidge")


def scale() -> Iterator[Case]:
    exact = partial(kin40k, job="fit_predict", lengthscale=2.5**0.5, lam=0.005)  # γ = 1/2ℓ² = 0.2
    iterative = partial(exact, solver="ConjugateGradient", reference=("kin40k-cholesky", 1e-3))
    yield exact("kin40k-cholesky", solver="Cholesky")
    yield iterative(
        "kin40k-cg", peers=("gpytorch-cg", "pykeops"), targets=(floor(0.2), speedup(2)), compare="error",
        tolerance=0.02, peer_timeout=400,
    )  # fmt: skip
    yield iterative("kin40k-cg-2gb", memory=2 * GB, targets=(memory(2 * GB),))
    yield Case(
        "nystrom-nycflights", "fit_predict", 294_611, 7, SKLEARN, (speedup(5), memory(GB)), data="nycflights",
        test_rows=32_735, solver="Nystrom", centers=2000, lengthscale=2, compare="error", tolerance=0.01,
        peer_timeout=90,
    )  # fmt: skip
    streamed = partial(Case, variances=False, job="fit", d=8, memmap=True, solver="Nystrom", centers=1000)
    yield streamed("memmap-1m", n=1_000_000)
    yield streamed("memmap-10m", n=10_000_000, targets=(seconds(11, of="memmap-1m"), memory(1.2, of="memmap-1m")))


def gpu() -> Iterator[Case]:
    """Quickest first, since the run stops when its ten minutes are spent."""
    case = partial(Case, d=8, timeout=60, peer_timeout=30)
    likelihood = partial(case, job="gradient", peers=("gpytorch", "jax"))
    yield likelihood("gpu-likelihood-n5000", n=5000, targets=(speedup(3, of="gpytorch"),))
    yield likelihood("gpu-likelihood-n20000", n=20_000, targets=(speedup(3, of="gpytorch"), floor(1.6)))
    yield tune_sarcos("gpu-tune-sarcos", targets=(speedup(10),), timeout=60, peer_timeout=30)
    product = partial(case, job="matvec", n=1_000_000, dtype="float32", peers=("pykeops",), tolerance=1e-3)
    yield product("gpu-product-d8", targets=(seconds(1),))  # 1e12 kernel values a second
    yield product("gpu-product-d64", d=64, targets=(seconds(1e12 / 3e11), speedup(2)))
    yield case("gpu-fit-n50000", "fit", 50_000, solver="Cholesky", peers=("torch",))
    yield case(
        "gpu-fit-n50000-float32", "fit", 50_000, solver="Cholesky", dtype="float32", reference=("gpu-fit-n50000", 1e-2)
    )
    yield case("gpu-fit-n100000", "fit", 100_000, solver="Cholesky", targets=(seconds(12),))
    yield kin40k(
        "gpu-kin40k", "tune_predict", kernel="matern52", peers=("gpytorch-cg",), targets=(seconds(10), speedup(5)),
        compare="error", tolerance=0.02, at_most=0.08, timeout=60, peer_timeout=55,
    )  # fmt: skip
    yield case(
        "gpu-nystrom", "fit", 100_000_000, memmap=True, solver="Nystrom", centers=10_000, targets=(seconds(60),),
        variances=False, timeout=80,
    )  # fmt: skip
    yield case("gpu-fit-million", "fit", 1_000_000, solver="ConjugateGradient", targets=(seconds(120),), timeout=150)


SUITES = {suite.__name__: list(suite()) for suite in (first, core, validation, estimators, scale, gpu, width, growth)}
