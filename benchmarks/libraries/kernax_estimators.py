"""kernax's estimators, apart from its core so that the core's cold times do not include importing scikit-learn."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import kernax as kx
from benchmarks.jobs import Task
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

    def _process(self, code: str) -> Task:
        command = [sys.executable, "-c", f"import kernax, kernax.estimators; {code}"]
        return Task(lambda: subprocess.run(command, check=True), lambda _: {})

    def import_process(self) -> Task:
        return self._process("")

    def load_process(self) -> Task:
        self.write(self.fitted(), path := self.scratch / "model")
        return self._process(f"kernax.load({str(path)!r}).predict({self.X_test[:1].tolist()})")
