"""Priors for `tune`."""

from typing import ClassVar

import numpy as np

from kernax.arrays import Array, xp
from kernax.parameters import Declared, Parametrised, positive
from kernax.precision import broadcasting


class LogNormal(Parametrised):
    """A normal prior on a parameter's logarithm: log p = −½ (log(value / median) / sigma)² − log(sigma √2π).

    It is the density of the logarithm, in which `tune` steps, so it pulls towards `median`.

    Examples:
        >>> import kernax as kx
        >>> priors = {"*.lengthscale": kx.LogNormal(median=2.0, sigma=1.0)}
    """

    median: Declared = positive(1.0)
    sigma: Declared = positive(1.0)

    closed_form: ClassVar[bool] = True
    logarithmic: ClassVar[bool] = True

    @broadcasting
    def __call__(self, value: Array) -> Array:
        return -0.5 * (xp.log(value / self.median) / self.sigma) ** 2 - xp.log(self.sigma * np.sqrt(2 * np.pi))

    def slopes(self, logarithm: Array) -> tuple[Array, Array]:
        """The first and second derivatives of log p in the parameter's logarithm."""
        return (np.log(self.median) - logarithm) / self.sigma**2, -(self.sigma**-2)


class Normal(Parametrised):
    """A normal prior about 0, for a parameter of either sign."""

    sigma: Declared = positive(1.0)

    closed_form: ClassVar[bool] = True
    logarithmic: ClassVar[bool] = False

    def __call__(self, value: Array) -> Array:
        return -0.5 * (value / self.sigma) ** 2 - xp.log(self.sigma * np.sqrt(2 * np.pi))

    def slopes(self, value: Array) -> tuple[Array, Array]:
        """The first and second derivatives of log p."""
        return -value / self.sigma**2, -(self.sigma**-2)
