"""tinygp."""

from typing import Any

import jax
from tinygp import GaussianProcess, kernels, transforms

from benchmarks.jobs import Task
from benchmarks.libraries.jax import JaxPeer


class TinyGP(JaxPeer):
    def factor(self, name: str, **values: Any) -> kernels.Kernel:
        euclidean = kernels.L2Distance()
        if name == "linear":
            return kernels.DotProduct()
        if name == "periodic":
            return kernels.ExpSineSquared(values["period"], gamma=2 / values["lengthscale"] ** 2)
        if name == "rq":
            return kernels.RationalQuadratic(values["lengthscale"], euclidean, alpha=values["alpha"])
        radial = {"rbf": kernels.ExpSquared, "matern32": kernels.Matern32, "matern52": kernels.Matern52}[name]
        return transforms.Linear(1 / values["lengthscale"], radial(distance=euclidean))

    def loss(self, parameters: dict[str, Any], X: jax.Array, y: jax.Array) -> jax.Array:
        return -GaussianProcess(self.kernel(parameters), X, diag=parameters["lam"]).log_probability(y)

    def predict(self) -> Task:
        # GaussianProcess.predict would repeat the triangular solves on every call.
        kernel = self.kernel(self.parameters())
        solver = GaussianProcess(kernel, self.X, diag=self.case.lam).solver
        weights = solver.solve_triangular(solver.solve_triangular(self.y), transpose=True).block_until_ready()
        product = jax.jit(lambda Z, X, weights: kernel.matmul(Z, X, weights))
        return Task(lambda: product(self.X_test, self.X, weights).block_until_ready(), self.predicted)
