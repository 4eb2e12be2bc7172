"""The jobs that are the same for anything with scikit-learn's interface."""

import pickle
from pathlib import Path
from typing import Any

from benchmarks.case import REFITS
from benchmarks.jobs import Answer, Jobs, Task


class EstimatorJobs(Jobs):
    def estimator(self) -> Any:
        raise NotImplementedError

    def write(self, fitted: Any, path: Path) -> None:
        with path.open("wb") as file:
            pickle.dump(fitted, file, pickle.HIGHEST_PROTOCOL)

    def read(self, path: Path) -> Any:
        with path.open("rb") as file:
            return pickle.load(file)

    def fitted(self) -> Any:
        return self.estimator().fit(self.X, self.y)

    def scored(self, fitted: Any) -> Answer:
        return self.predicted(fitted.predict(self.X_test))

    def fit(self) -> Task:
        return Task(self.fitted, self.scored)

    def fit_predict(self) -> Task:
        return Task(lambda: self.fitted().predict(self.X_test), self.predicted)

    def predict(self) -> Task:
        fitted, rows = self.fitted(), self.X_test[: self.case.batch]
        return Task(
            lambda: fitted.predict(rows), (lambda _: self.scored(fitted)) if self.case.batch else self.predicted
        )

    def variance(self) -> Task:
        fitted = self.fitted()
        return Task(
            lambda: fitted.predict(self.X_test, return_std=True),
            lambda result: self.predicted(result[0]) | {"variances": result[1] ** 2},
        )

    def tune_error_bars(self) -> Task:
        return Task(lambda: self.fitted().predict(self.X_test, return_std=True), lambda both: self.predicted(both[0]))

    def refits(self) -> Task:
        def run() -> Any:
            sizes = range(max(len(self.X) - REFITS + 1, 1), len(self.X) + 1)
            return [self.estimator().fit(self.X[:n], self.y[:n]).predict(self.X_test) for n in sizes][-1]

        return Task(run, self.predicted)

    def save(self) -> Task:
        fitted, path = self.fitted(), self.scratch / "model"
        return Task(lambda: self.write(fitted, path), lambda _: self.scored(self.read(path)))

    def load(self) -> Task:
        path = self.scratch / "model"
        self.write(self.fitted(), path)
        return Task(lambda: self.read(path), self.scored)
