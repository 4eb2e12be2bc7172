"""What the libraries built on JAX share, and the likelihood as one would write it without any of them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks.jobs import Jobs, Task, differentiated, minimise


class OnJax(Jobs):
    compiles = True

    def __init__(self, *arguments: Any):
        super().__init__(*arguments)
        jax.devices(self.device)  # starts the back end, which belongs to the idle process

    def device_peak(self) -> int:
        return jax.devices(self.device)[0].memory_stats()["peak_bytes_in_use"]


class JaxPeer(OnJax):
    """A subclass supplies `loss`, and gets it differentiated and minimised under `jit`."""

    def __init__(self, *arguments: Any):
        jax.config.update("jax_enable_x64", True)
        super().__init__(*arguments)
        self.X, self.y, self.X_test = jax.device_put((self.X, self.y, self.X_test))

    def loss(self, parameters: dict[str, Any], X: jax.Array, y: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _in_logs(self) -> tuple[Callable[[Any], Any], np.ndarray]:
        start, unravel = ravel_pytree(self.parameters())
        compiled = jax.jit(jax.value_and_grad(lambda logs, X, y: self.loss(unravel(jnp.exp(logs)), X, y)))
        return lambda logs: jax.device_get(compiled(logs, self.X, self.y)), np.log(start)

    def gradient(self) -> Task:
        value_and_gradient, start = self._in_logs()
        return Task(lambda: value_and_gradient(start), lambda result: differentiated(result[0], [result[1]]))

    def tune(self) -> Task:
        value_and_gradient, start = self._in_logs()
        return Task(lambda: minimise(value_and_gradient, start), lambda loss: {"loss": loss})


class PlainJax(JaxPeer):
    """Automatic differentiation through one Cholesky factorisation, for the RBF kernel."""

    def loss(self, parameters: dict[str, Any], X: jax.Array, y: jax.Array) -> jax.Array:
        (term,) = parameters["terms"]
        points = X / term["factors"][0]["lengthscale"]
        half_norms = 0.5 * jnp.sum(points**2, axis=1)
        K = term["amplitude"] * jnp.exp(points @ points.T - half_norms[:, None] - half_norms)
        factor = jnp.linalg.cholesky(K + parameters["lam"] * jnp.eye(len(y)))
        whitened = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return 0.5 * whitened @ whitened + jnp.log(factor.diagonal()).sum() + 0.5 * len(y) * jnp.log(2 * jnp.pi)
