"""himalaya."""

from himalaya.kernel_ridge import KernelRidgeCV

from benchmarks.jobs import LAMS, Jobs, Task


class Himalaya(Jobs):
    def choose_lam(self) -> Task:
        lengthscale = self.parameters()["terms"][0]["factors"][0]["lengthscale"]
        X, X_test = self.X / lengthscale, self.X_test / lengthscale
        search = KernelRidgeCV(LAMS, kernel="rbf", kernel_params={"gamma": 0.5}, cv=5)
        return Task(lambda: search.fit(X, self.y), lambda fitted: self.predicted(fitted.predict(X_test)))
