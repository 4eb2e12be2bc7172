"""What the libraries built on JAX share, and the objectives as one would write it without any of them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import solve_triangular

from benchmarks.jobs import NU, Jobs, Task, differentiated, minimise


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


def network(columns: int) -> eqx.nn.MLP:
    return eqx.nn.MLP(columns, 4, 32, 2, key=jax.random.key(0))


class PlainJax(JaxPeer):
    """Automatic differentiation through one dense Cholesky factorisation, for a kernel of one factor."""

    def _matrix(self, term: dict[str, Any], rows: jax.Array, X: jax.Array) -> jax.Array:
        name, (values,) = self.case.kernel, term["factors"]
        if name == "laplacian":
            return term["amplitude"] * jnp.exp(-jnp.abs(rows[:, None] - X).sum(axis=2) / values["lengthscale"])
        # A network's weights are not differentiated here, so this is less work than kernax does.
        transform = jax.vmap(network(self.case.d)) if name == "network" else lambda a: a / values["lengthscale"]
        left, right = transform(rows), transform(X)
        r2 = jnp.sum(left**2, axis=1)[:, None] + jnp.sum(right**2, axis=1) - 2 * left @ right.T
        if name == "rq":
            return term["amplitude"] * (1 + r2 / (2 * values["alpha"])) ** -values["alpha"]
        if name in NU:
            s = jnp.sqrt(2 * NU[name] * jnp.maximum(r2, 1e-30))
            return term["amplitude"] * {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s * s / 3}[NU[name]] * jnp.exp(-s)
        return term["amplitude"] * jnp.exp(-0.5 * r2)

    def loss(self, parameters: dict[str, Any], X: jax.Array, y: jax.Array) -> jax.Array:
        (term,), rows, objective = parameters["terms"], len(y), self.case.objective
        factor = jnp.linalg.cholesky(self._matrix(term, X, X) + parameters["lam"] * jnp.eye(rows))
        whitened = solve_triangular(factor, y, lower=True)
        if objective == "likelihood":
            return 0.5 * whitened @ whitened + jnp.log(factor.diagonal()).sum() + 0.5 * rows * jnp.log(2 * jnp.pi)
        alpha = solve_triangular(factor, whitened, lower=True, trans="T")
        if objective == "holdout":
            return jnp.mean((self._matrix(term, self.X_test, X) @ alpha - self.y_test) ** 2)
        inverse_root = solve_triangular(factor, jnp.eye(rows), lower=True)
        if objective == "kfold":
            labels = np.random.RandomState(0).permutation(rows) % 5
            parts = [(inverse_root[:, labels == fold], alpha[labels == fold]) for fold in range(5)]
            return sum(jnp.sum(jnp.linalg.solve(root.T @ root, part) ** 2) for root, part in parts) / y.size
        precision = jnp.sum(inverse_root**2, axis=0)
        return jnp.mean((alpha.T / (precision.mean() if objective == "gcv" else precision)) ** 2)
