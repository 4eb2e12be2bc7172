"""GPJax, without its jitter, so that it solves the same problem."""

from typing import Any

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp

from benchmarks.jobs import Task
from benchmarks.libraries.jax import JaxPeer

KERNELS = {
    "rbf": gpx.kernels.RBF,
    "matern52": gpx.kernels.Matern52,
    "rq": gpx.kernels.RationalQuadratic,
    "linear": gpx.kernels.Linear,
}


class GPJax(JaxPeer):
    def factor(self, name: str, **values: Any) -> Any:
        return KERNELS[name](**{key: jnp.asarray(value) for key, value in values.items()})

    def scaled(self, kernel: Any, amplitude: Any) -> Any:
        return eqx.tree_at(lambda kernel: kernel.variance, kernel, amplitude)

    def _model(self, parameters: dict[str, Any]) -> Any:
        prior = gpx.gps.Prior(self.kernel(parameters), gpx.mean_functions.Zero(), jitter=0.0)
        return prior * gpx.likelihoods.Gaussian(obs_stddev=jnp.sqrt(parameters["lam"]))

    def loss(self, parameters: dict[str, Any], X: jax.Array, y: jax.Array) -> jax.Array:
        model, data = self._model(parameters), gpx.Dataset(X, y[:, None])
        if self.case.objective == "loo-density":
            return -gpx.objectives.conjugate_loocv(model, data) / len(y)
        return -gpx.objectives.conjugate_mll(model, data)

    def predict(self) -> Task:
        posterior = self._model(self.parameters()).condition(gpx.Dataset(self.X, self.y[:, None]))
        jax.block_until_ready(posterior)
        mean = eqx.filter_jit(lambda posterior, Z: posterior(Z, covariance="diagonal").mean)  # jit drops the variance
        return Task(lambda: mean(posterior, self.X_test).block_until_ready(), self.predicted)
