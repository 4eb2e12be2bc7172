"""What a benchmark case is: a problem, a job, the peers that also do it, and the targets to meet."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

DEGREE = 3  # of the polynomial kernel
REFITS = 300  # fits, each with one more row than the last
TUNING_EVALUATIONS = 20  # what the floor allows a whole tuning run


@dataclass(frozen=True)
class Target:
    """A figure for kernax to reach.

    `speedup` is a least multiple of the fastest peer's speed. The others are upper limits: `floor` a multiple of the
    floor, `seconds` and `bytes` absolute, or multiples of the case named by `of`. `width` is the sweep's rule: never
    behind a peer, and above 0.1 s either twice as fast or within 1.3 times the floor.
    With `pool`, times are summed over the cases whose names start so.
    """

    kind: Literal["speedup", "floor", "seconds", "bytes", "width"]
    value: float = 1.0
    clock: Literal["cold", "first", "warm"] = "warm"
    of: str | None = None
    pool: str | None = None


@dataclass(frozen=True)
class Case:
    name: str
    job: str  # a method of each library's class of jobs
    n: int
    d: int
    peers: tuple[str, ...] = ()
    targets: tuple[Target, ...] = ()

    # The data
    data: str | None = None  # a data set: its first split, first output and first n training rows
    test_rows: int = 200
    outputs: int = 1
    raw: bool = False  # in the data's own units instead of z-scored
    memmap: bool = False

    # The model
    kernel: str = "rbf"  # a sum of products, such as "rbf+rbf*periodic"
    lengthscale: float | None = None  # by default one per column, near √d
    lam: float = 0.1
    mean: str = "zero"
    dtype: str = "float64"
    solver: str = "Auto"
    centers: int | None = None
    variances: bool | None = None  # False lets Nystrom iterate
    memory: int | None = None  # the solver's budget, in bytes
    objective: str = "likelihood"
    estimator: str | None = None  # go through this estimator instead of the core
    batch: int | None = None  # predict only this many of the test rows
    after: str | None = None  # a kernel with which the process has already done this job, on a table of another shape

    # The check: equal answers, or a loss or test error no worse than each peer's
    compare: Literal["answers", "loss", "error"] = "answers"
    tolerance: float = 1e-6  # for a loss, in nats; for an error, a fraction of the peer's
    at_most: float | None = None  # a known loss or error on the real data
    reference: tuple[str, float] | None = None  # a case whose predictions kernax must match, and how closely

    timeout: float = 300  # seconds for one call by kernax
    peer_timeout: float = 60

    def small(self) -> Case:
        """The same job at a toy size."""
        return replace(
            self,
            n=min(self.n, 150),
            test_rows=min(self.test_rows, 50),
            centers=self.centers and min(self.centers, 100),
            at_most=None,
        )

    def earlier(self) -> Case:
        """The job that came before this one."""
        return replace(self, n=min(self.n + 37, 400), d=self.d + 1, kernel=str(self.after), data=None, after=None)

    def generated(self) -> Case:
        """The same job on generated data of the same shape."""
        return replace(self, data=None, at_most=None)

    def problem(self) -> dict[str, Any]:
        """The fields that decide what is computed. Saved measurements are reused only while these stay the same."""
        judging = {"peers", "targets", "compare", "tolerance", "at_most", "reference", "timeout", "peer_timeout"}
        return {field: value for field, value in asdict(self).items() if field not in judging}

    def flops(self) -> float:
        """The arithmetic that no exact direct method avoids, leading terms only."""
        n, d, t, m = self.n, self.d, self.outputs, self.batch or self.test_rows
        own = {"linear": d, "polynomial": math.comb(d + DEGREE, DEGREE)}.get(self.kernel, n)
        features = self.centers or (own if own < n else None)
        size = features or n
        if features:
            fit = n * size * (size + 2 * t) + (2 * n * size * d if self.centers else 0) + size**3 / 3
            gradient = 3 * fit
        else:
            # An eigendecomposition costs about ten factorisations. Scores built on K⁻¹ need K⁻¹DK⁻¹ for their gradient.
            fit = n**3 * (10 if self.solver == "Eigen" else 1) / 3 + n**2 * (d + 2 * t)
            gradient = n**3 * {"likelihood": 1, "holdout": 1 / 3}.get(self.objective, 2) + 3 * n**2 * (d + t)
        predict = 2 * m * size * (d + t)
        tune = TUNING_EVALUATIONS * gradient
        if self.estimator in ("KernelRegressor", "KernelClassifier"):
            fit += tune
        return {
            "gradient": gradient,
            "tune": tune,
            "tune_predict": tune + fit + predict,
            "tune_error_bars": tune + fit + predict + m * size**2,
            "refits": REFITS * (fit + predict),
            "import_process": 0,
            "load_process": 0,
            "choose_lam": 10 * n**3 / 3,
            "fit": fit,
            "fit_predict": fit + predict,
            "predict": predict,
            "variance": predict + m * size**2,
            "sample": predict + m * size * (size + m) + m**3 / 3,
            "matrix": n**2 * d,
            "matvec": 2 * n**2 * (d + t),
            "save": 0,
            "load": 0,
        }[self.job]
