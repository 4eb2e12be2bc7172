"""kernax's core. Calls on concrete arrays return NumPy, so their work is done when they return."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kernax as kx
from benchmarks.case import DEGREE
from benchmarks.jobs import LAMS, NU, SAMPLES, Answer, Task, differentiated
from benchmarks.libraries.jax import OnJax, network


class Cauchy(kx.Kernel):
    """A kernel as a user would write it, on two points, with no fast path."""

    width: Any = kx.positive(3.0)

    def evaluate(self, x: Any, z: Any) -> Any:
        return 1 / (1 + jnp.sum((x - z) ** 2) / self.width**2)


class Kernax(OnJax):
    def factor(self, name: str, **values: Any) -> kx.Kernel:
        match name:
            case "polynomial":
                return kx.Polynomial(DEGREE, 1 / self.case.d, 1.0)
            case "network":
                return kx.RBF().after(network(self.case.d))
            case _ if name in NU:
                return kx.Matern(nu=NU[name], **values)
        return {
            "rbf": kx.RBF,
            "rq": kx.RationalQuadratic,
            "laplacian": kx.Laplacian,
            "periodic": kx.Periodic,
            "linear": kx.Linear,
            "constant": kx.Constant,
            "spectral": kx.SpectralMixture,
            "user": Cauchy,
        }[name](**values)

    def _model(self, parameters: dict[str, Any] | None = None) -> kx.Ridge:
        case, parameters = self.case, parameters or self.parameters()
        options = {
            name: value for name in ("centers", "memory", "variances") if (value := getattr(case, name)) is not None
        }
        solver = getattr(kx, case.solver)(**options)
        kernel = self.kernel(parameters)
        return kx.Ridge(kernel, parameters["lam"], mean=case.mean, solver=solver, dtype=np.dtype(case.dtype))

    def _objective(self) -> Any:
        return {
            "likelihood": kx.MarginalLikelihood,
            "loo": kx.LeaveOneOut,
            "loo-density": lambda: kx.LeaveOneOut(score="log_density"),
            "kfold": lambda: kx.KFold(5),
            "gcv": kx.GCV,
            "holdout": lambda: kx.Holdout(self.X_test, self.y_test),
        }[self.case.objective]()

    def _fitted(self) -> kx.Fit:
        return jax.block_until_ready(self._model().fit(self.X, self.y))

    def _tuned(self) -> kx.TuneResult:
        return kx.tune(self._model(), self.X, self.y, objective=self._objective(), progress=False)

    def _scored(self, fit: kx.Fit) -> Answer:
        return self.predicted(fit.predict(self.X_test))

    def gradient(self) -> Task:
        jax.config.update("jax_enable_x64", True)
        model, X, y = jax.device_put((self._model(), self.X, self.y))
        value_and_gradient = jax.jit(jax.value_and_grad(self._objective()))

        def read(result: Any) -> Answer:
            # Pull the model's gradient back to the parameters that every library has.
            values = jax.tree.map(jnp.asarray, self.parameters())
            leaves, pull_back = jax.vjp(lambda values: jax.tree.leaves(self._model(values)), values)
            parts = zip(jax.tree.leaves(result[1]), leaves, strict=True)
            (gradient,) = pull_back([part.astype(leaf.dtype) for part, leaf in parts])
            return differentiated(result[0], jax.tree.leaves(jax.tree.map(jnp.multiply, values, gradient)))

        return Task(lambda: jax.block_until_ready(value_and_gradient(model, X, y)), read)

    def tune(self) -> Task:
        return Task(self._tuned, lambda result: {"loss": result.loss})

    def tune_predict(self) -> Task:
        return Task(lambda: self._tuned().model.fit(self.X, self.y).predict(self.X_test), self.predicted)

    def tune_error_bars(self) -> Task:
        def run() -> Any:
            fit = (result := self._tuned()).model.fit(self.X, self.y)
            return result, fit.predict(self.X_test), fit.variance(self.X_test, noise=True)

        return Task(run, lambda results: {"loss": results[0].loss})

    def choose_lam(self) -> Task:
        def run() -> kx.Fit:
            best = kx.lam_path(self._model(), self.X, self.y, LAMS).best_lam
            return jax.block_until_ready(self._model(self.parameters() | {"lam": best}).fit(self.X, self.y))

        return Task(run, self._scored)

    def fit(self) -> Task:
        return Task(self._fitted, self._scored)

    def fit_predict(self) -> Task:
        return Task(lambda: self._fitted().predict(self.X_test), self.predicted)

    def predict(self) -> Task:
        fit = self._fitted()
        return Task(lambda: fit.predict(self.X_test), self.predicted)

    def variance(self) -> Task:
        fit = self._fitted()
        return Task(
            lambda: (fit.predict(self.X_test), fit.variance(self.X_test)),
            lambda result: self.predicted(result[0]) | {"variances": result[1]},
        )

    def sample(self) -> Task:
        fit, key = self._fitted(), jax.random.key(0)
        return Task(lambda: fit.sample(key, self.X_test, SAMPLES), lambda _: self._scored(fit))

    def matrix(self) -> Task:
        kernel = self.kernel(self.parameters())
        return Task(lambda: kernel(self.X), lambda matrix: {"matrix": matrix})

    def matvec(self) -> Task:
        kernel, dtype = self.kernel(self.parameters()), np.dtype(self.case.dtype)
        return Task(lambda: kernel.matvec(self.X, self.X, self.y, dtype=dtype), lambda product: {"product": product})

    def save(self) -> Task:
        fit, path = self._fitted(), self.scratch / "model"
        return Task(lambda: kx.save(fit, path), lambda _: self._scored(kx.load(path)))

    def load(self) -> Task:
        path = self.scratch / "model"
        kx.save(self._fitted(), path)
        return Task(lambda: kx.load(path), self._scored)
