"""kernax's estimators, apart from its core so that the core's cold times do not include importing scikit-learn."""

from pathlib import Path
from typing import Any

import kernax as kx
from benchmarks.libraries.estimators import EstimatorJobs
from benchmarks.libraries.jax import OnJax
from kernax import estimators


class KernaxEstimators(EstimatorJobs, OnJax):
    def estimator(self) -> Any:
        case = self.case
        if case.estimator == "KernelRidge" and case.lengthscale:
            return estimators.KernelRidge(case.lam, kernel="rbf", gamma=0.5 / case.lengthscale**2)
        return getattr(estimators, str(case.estimator))()

    def write(self, fitted: Any, path: Path) -> None:
        kx.save(fitted, path)

    def read(self, path: Path) -> Any:
        return kx.load(path)
