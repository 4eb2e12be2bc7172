"""How an observation scatters about the function."""

import abc

from kernax.arrays import Array
from kernax.parameters import Parametrised


class Likelihood(Parametrised):
    """The noise, as solvers see it: they fit working targets, whose variances are λ over the working weights.

    Declared fields are parameters of the model, at paths that start with `likelihood.`.
    """

    @abc.abstractmethod
    def targets(self, y: Array) -> Array:
        """The working targets (n, t) of the observations y (n, t)."""

    @abc.abstractmethod
    def weights(self, X: Array, weight: Array) -> Array:
        """The working weights (n,) at the rows X (n, d), old or new, whose own weights are (n,). Zero stays zero."""


class Gaussian(Likelihood):
    """y = f(x) + ε, where ε is normal with variance λ / weight.

    Example:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF()).likelihood
        Gaussian()
    """

    def targets(self, y: Array) -> Array:
        return y

    def weights(self, X: Array, weight: Array) -> Array:
        return weight
