"""himalaya, for the RBF kernel: the peer that solves by eigendecomposition."""

from typing import Any

from himalaya.kernel_ridge import KernelRidge, KernelRidgeCV

from benchmarks.jobs import LAMS, Jobs, Task

UNIT_RBF = {"kernel": "rbf", "kernel_params": {"gamma": 0.5}}


class Himalaya(Jobs):
    def _fit(self, estimator: Any) -> Task:
        lengthscale = self.parameters()["terms"][0]["factors"][0]["lengthscale"]
        X, X_test = self.X / lengthscale, self.X_test / lengthscale
        return Task(lambda: estimator.fit(X, self.y), lambda fitted: self.predicted(fitted.predict(X_test)))

    def fit(self) -> Task:
        return self._fit(KernelRidge(self.case.lam, solver="eigenvalues", **UNIT_RBF))

    def choose_lam(self) -> Task:
        return self._fit(KernelRidgeCV(LAMS, cv=5, **UNIT_RBF))
