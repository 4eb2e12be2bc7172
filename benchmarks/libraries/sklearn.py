"""scikit-learn: for each job, the quickest of its estimators that does it."""

from typing import Any

import numpy as np
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.case import DEGREE
from benchmarks.jobs import NU, SAMPLES, Task, differentiated
from benchmarks.libraries.estimators import EstimatorJobs


class ScikitLearn(EstimatorJobs):
    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        case = self.case
        self.tunes_itself = case.estimator == "KernelRegressor" and not case.batch
        self.values = self.parameters()["terms"][0]["factors"][0]
        if (
            case.kernel == "rbf"
            and case.job in ("fit", "fit_predict", "predict", "save", "load")
            and not case.estimator
        ):
            # Its named RBF kernel uses a matrix product, but has one lengthscale: divide the columns beforehand.
            self.X, self.X_test = self.X / self.values["lengthscale"], self.X_test / self.values["lengthscale"]
            self.values = {"lengthscale": 1.0}

    def factor(self, name: str, **values: Any) -> kernels.Kernel:
        match name:
            case "rbf":
                return kernels.RBF(values["lengthscale"])
            case "rq":
                return kernels.RationalQuadratic(values["lengthscale"], values["alpha"])
            case "periodic":
                return kernels.ExpSineSquared(values["lengthscale"], values["period"])
            case "linear":
                return kernels.DotProduct(0.0, "fixed")
            case "constant":
                return kernels.ConstantKernel(1.0, "fixed")
        return kernels.Matern(values["lengthscale"], nu=NU[name])

    def _pairwise(self) -> tuple[Any, dict[str, Any]]:
        """The kernel as `pairwise_kernels` takes it."""
        match self.case.kernel:
            case "rbf":
                return "rbf", {"gamma": 0.5 / self.values["lengthscale"] ** 2}
            case "laplacian":
                return "laplacian", {"gamma": 1 / self.values["lengthscale"]}
            case "polynomial":
                return "polynomial", {"gamma": 1 / self.case.d, "degree": DEGREE, "coef0": 1.0}
        return self.kernel(self.parameters()), {}

    def _process(self, **options: Any) -> GaussianProcessRegressor:
        noisy = self.kernel(self.parameters()) + kernels.WhiteKernel(self.case.lam)
        return GaussianProcessRegressor(noisy, alpha=0.0, copy_X_train=False, **options)

    def estimator(self) -> Any:
        case = self.case
        if self.tunes_itself:
            kernel = 1.0 * kernels.Matern(np.ones(case.d), nu=2.5) + kernels.WhiteKernel(0.1)
            return make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
        if case.estimator == "KernelClassifier":
            return make_pipeline(StandardScaler(), GaussianProcessClassifier(1.0 * kernels.RBF(case.d**0.5)))
        if case.job in ("variance", "sample"):
            return GaussianProcessRegressor(self.kernel(self.parameters()), alpha=case.lam, optimizer=None)
        if case.kernel == "linear":
            return Ridge(case.lam, fit_intercept=case.mean == "constant")
        kernel, options = self._pairwise()
        if case.centers:
            features = Nystroem(kernel, n_components=case.centers, random_state=0, **options)
            return make_pipeline(features, Ridge(case.lam, fit_intercept=False, copy_X=False))
        return KernelRidge(case.lam, kernel=kernel, **options)

    def gradient(self) -> Task:
        process = self._process(optimizer=None).fit(self.X, self.y)
        logs = process.kernel_.theta
        return Task(
            lambda: process.log_marginal_likelihood(logs, eval_gradient=True, clone_kernel=False),
            lambda result: differentiated(-result[0], [-result[1]]),
        )

    def tune(self) -> Task:
        return Task(
            lambda: self._process().fit(self.X, self.y),
            lambda process: {"loss": -process.log_marginal_likelihood_value_},
        )

    def tune_error_bars(self) -> Task:
        if self.tunes_itself:
            return super().tune_error_bars()

        def run() -> Any:
            process = self._process().fit(self.X, self.y)
            return process, process.predict(self.X_test, return_std=True)

        return Task(run, lambda result: {"loss": -result[0].log_marginal_likelihood_value_})

    def tune_predict(self) -> Task:
        grid = {"alpha": np.logspace(-6, 0, 10), "gamma": np.logspace(-3, 0, 10)}
        search = GridSearchCV(KernelRidge(kernel="rbf"), grid, scoring="neg_mean_squared_error", cv=5, n_jobs=-1)
        return Task(lambda: search.fit(self.X, self.y).predict(self.X_test), self.predicted)

    def sample(self) -> Task:
        fitted = self.fitted()
        return Task(lambda: fitted.sample_y(self.X_test, SAMPLES), lambda _: self.scored(fitted))

    def matrix(self) -> Task:
        kernel, options = self._pairwise()
        return Task(lambda: pairwise_kernels(self.X, metric=kernel, **options), lambda matrix: {"matrix": matrix})
