"""Normal noise, and the base of the likelihoods that build on a noise."""

from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np

from kernax.arrays import Array, safe_sqrt, special, xp
from kernax.likelihoods.base import Likelihood
from kernax.likelihoods.laplace import Sites
from kernax.likelihoods.quadrature import Latent
from kernax.parameters import replace
from kernax.solvers.base import Smoother, Solver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data


class Noise(Likelihood):
    """y = f + ε, where ε has the size √(scale · λ / weight)."""

    has_noise: ClassVar[bool] = True
    predicts_latent: ClassVar[bool] = True

    def guess(self, y: Array) -> Array:
        return y

    def inverse_link(self, f: Array) -> Array:
        return f

    def response(self, data: Data, state: Array, leverage: Array, smoother: Smoother) -> None:
        return None


class Gaussian(Noise):
    """y = f(x) + ε, where ε is normal with variance scale · λ / weight.

    Examples:
        >>> import kernax as kx
        >>> kx.Ridge(kx.RBF()).likelihood
        Gaussian()
    """

    closed_form: ClassVar[bool] = True
    is_conjugate: ClassVar[bool] = True
    is_plain: ClassVar[bool] = True

    def words(self) -> str:
        return "normal noise"

    def checked(self, y: Array) -> Array:
        return y

    def settle(self, solver: Solver, problem: Problem, scale: Array, start: Array | None, for_evidence: bool) -> Any:
        return None

    def sites(self, data: Data, state: Any, dtype: Any) -> Sites:
        return Sites(data, xp.zeros(len(data.y)))

    def moments(self, latent: Latent) -> tuple[Array, Array]:
        return latent.mean, latent.variance + latent.noise

    def quantile(self, latent: Latent, levels: Array) -> Array:
        return latent.mean + safe_sqrt(latent.variance + latent.noise) * special.ndtri(levels)

    def log_predictive(self, latent: Latent, y: Array) -> Array:
        variance = latent.variance + latent.noise
        return -((y - latent.mean) ** 2 / variance + xp.log(2 * np.pi * variance)) / 2


class Layered(Likelihood):
    """A change to the targets or weights of a `base` likelihood, which does all that a subclass leaves alone."""

    base: eqx.AbstractVar[Likelihood]

    has_noise: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if not getattr(self.base, "has_noise", False):
            raise ValueError(f"{type(self).__name__}: base must have a noise, as Gaussian() does, got {self.base!r}.")

    @property
    def core(self) -> Likelihood:
        return self.base.core

    def adapted(self, data: Data) -> Self:
        return replace(self, base=self.base.adapted(data))

    def checked(self, y: Array) -> Array:
        return self.base.checked(y)

    def start(self, y: Array) -> Self:
        return replace(self, base=self.base.start(y))

    def priors(self) -> dict[str, tuple[float, float]]:
        return {f"base.{path}": prior for path, prior in self.base.priors().items()}

    def is_closed(self) -> bool:
        return self.closed_form and self.base.is_closed()

    def own_formula(self, X: Array, y: Array) -> Any:
        return self.targets(y), self.weights(X, y[:, 0])

    def targets(self, y: Array) -> Array:
        return self.base.targets(y)

    def log_jacobian(self, y: Array) -> Array:
        return self.base.log_jacobian(y)

    def weights(self, X: Array, weight: Array) -> Array:
        return self.base.weights(X, weight)

    def inverse_link(self, f: Array) -> Array:
        return self.base.inverse_link(f)

    def moments(self, latent: Latent) -> tuple[Array, Array]:
        return self.base.moments(latent)

    def quantile(self, latent: Latent, levels: Array) -> Array:
        return self.base.quantile(latent, levels)

    def log_predictive(self, latent: Latent, y: Array) -> Array:
        return self.core.log_predictive(latent, self.targets(y)) + self.log_jacobian(y)
