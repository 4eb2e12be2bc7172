"""What every library's jobs share: the same data, the same parameters and the same form of answer."""

import operator
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.case import Case

LAMS = np.logspace(-4, 2, 30)
SAMPLES = 10
NU = {"matern12": 0.5, "matern32": 1.5, "matern52": 2.5}
# Peers stop iterating at GPyTorch's default residual for prediction; their test error is checked instead.
PEER_CG_TOLERANCE = 1e-2

Answer = dict[str, Any]


class Task(NamedTuple):
    """`run` is timed, and returns only when its work is done. `read` turns what it returned into an answer, untimed."""

    run: Callable[[], Any]
    read: Callable[[Any], Answer]


def data_for(case: Case, folder: Path | None, scratch: Path) -> datasets.Split:
    if case.data and folder:
        X, y, X_test, y_test = datasets.load(folder, case.data)[0]
        y, y_test = (values if values.ndim == 1 else values[:, 0] for values in (y, y_test))
        split = datasets.Split(X[: case.n], y[: case.n], X_test[: case.test_rows], y_test[: case.test_rows])
        return split if case.raw else split.z_scored()
    X, y, X_test, y_test = datasets.generate(
        case.n, case.d, case.outputs, case.test_rows, scratch if case.memmap else None
    )
    if case.estimator == "KernelClassifier":
        y, y_test = y.argmax(axis=1), y_test.argmax(axis=1)
    elif case.raw and case.estimator:
        units = np.logspace(-4, 6, case.d)
        X, y, X_test, y_test = (X + 3) * units, 5000 + 100 * y, (X_test + 3) * units, 5000 + 100 * y_test
    return datasets.Split(X, y, X_test, y_test)


class Jobs:
    """One library's way of doing each job. A job is a method that sets up, untimed, and returns a `Task`.

    A subclass that supplies `factor` and `scaled` gets every sum of products from `kernel`.
    """

    compiles = False  # whether a second call is expected to be quicker than the first

    def __init__(self, case: Case, data: datasets.Split, device: str, scratch: Path):
        self.case, self.device, self.scratch = case, device, scratch
        self.X, self.y, self.X_test, self.y_test = data
        self.terms = [term.split("*") for term in case.kernel.split("+")]

    def parameters(self) -> dict[str, Any]:
        """The positive values that are differentiated or tuned, as a tree."""
        terms: list[dict[str, Any]] = [{"factors": [self._values(name) for name in term]} for term in self.terms]
        if len(terms) > 1 or self.case.job in ("gradient", "tune", "tune_predict", "tune_error_bars"):
            for index, term in enumerate(terms):
                term["amplitude"] = 0.5**index
        return {"terms": terms, "lam": self.case.lam}

    def _values(self, name: str) -> dict[str, Any]:
        d = self.case.d
        lengthscale = self.case.lengthscale or d**0.5
        if name == "rq":
            return {"lengthscale": lengthscale, "alpha": 1.5}
        if name == "periodic":
            return {"lengthscale": 1.3, "period": 2.1}
        if name == "laplacian":
            return {"lengthscale": self.case.lengthscale or float(d)}
        if name == "rbf" or name in NU:
            return {"lengthscale": lengthscale * (1.0 if self.case.lengthscale else np.linspace(0.7, 1.4, d))}
        return {}

    def kernel(self, parameters: dict[str, Any]) -> Any:
        terms = []
        for names, term in zip(self.terms, parameters["terms"], strict=True):
            factors = (self.factor(name, **values) for name, values in zip(names, term["factors"], strict=True))
            product = reduce(operator.mul, factors)
            terms.append(self.scaled(product, term["amplitude"]) if "amplitude" in term else product)
        return reduce(operator.add, terms)

    def factor(self, name: str, **values: Any) -> Any:
        raise NotImplementedError

    def scaled(self, kernel: Any, amplitude: Any) -> Any:
        return kernel * amplitude

    def device_peak(self) -> int:
        """The most bytes held on the GPU so far."""
        raise NotImplementedError

    def predicted(self, predictions: Any) -> Answer:
        predictions = np.asarray(predictions).reshape(self.y_test.shape)
        if self.case.estimator == "KernelClassifier":
            return {"error": np.mean(predictions != self.y_test)}
        return {"predictions": predictions, "error": np.sqrt(np.mean((predictions - self.y_test) ** 2))}


def differentiated(loss: Any, log_gradients: list[Any]) -> Answer:
    """Derivatives are by the logs of the parameters, and sorted because each library has its own order."""
    return {"loss": loss, "gradient": np.sort(np.concatenate([np.ravel(part) for part in log_gradients]))}


def minimise(value_and_gradient: Callable[[np.ndarray], tuple[Any, Any]], log_start: np.ndarray) -> float:
    """The loss that L-BFGS-B reaches, with scikit-learn's settings and bounds: how the peers' users tune."""
    from scipy.optimize import minimize  # here, so that it counts towards the cold time only of those who use it

    bounds = [(np.log(1e-5), np.log(1e5))] * len(log_start)
    return minimize(value_and_gradient, log_start, jac=True, method="L-BFGS-B", bounds=bounds).fun
