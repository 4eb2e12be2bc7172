"""Priors for `tune`."""

import jax.numpy as jnp
import numpy as np

from kernax.parameters import Parametrised, positive
from kernax.precision import Array


class LogNormal(Parametrised):
    """A normal prior on a parameter's logarithm: log p = −½ (log(value / median) / sigma)² − log(sigma √2π).

    It is the density of the logarithm, in which `tune` steps, so it pulls towards `median`.

    Example:
        >>> import kernax as kx
        >>> priors = {"*.lengthscale": kx.LogNormal(median=2.0, sigma=1.0)}
    """

    median: Array = positive(1.0)
    sigma: Array = positive(1.0)

    def __call__(self, value: Array) -> Array:
        return -0.5 * (jnp.log(value / self.median) / self.sigma) ** 2 - jnp.log(self.sigma * np.sqrt(2 * np.pi))
