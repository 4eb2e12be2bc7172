"""The likelihood interface. Its defaults need only a log density."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, concrete, stop_gradient, xp
from kernax.likelihoods import laplace, outcomes
from kernax.likelihoods.laplace import Sites, Slopes
from kernax.likelihoods.quadrature import Latent, by_chunks, log_integral
from kernax.parameters import Parametrised
from kernax.snapshots import Snapshot
from kernax.solvers.base import Job, Smoother, Solver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data

# Half steps of Newton's method, which find a peak well enough to place nodes about it.
_PEAK_STEPS = 16

_DIFFERENCE_STEP = 1e-5

# The `most_variance` of a logit or a log rate.
MOST_LOG_VARIANCE = 36.0


class Likelihood(Parametrised):
    """p(y | f). Subclass it, declare parameters with `positive` or `real`, and define `log_density`.

    A fit minimises −Σ weight · log p(y | f) + λ‖f‖²/2, so f has covariance K / λ. Its posterior is Laplace's
    approximation. Expected values and quantiles come from the density, by quadrature over its `support`: "real",
    "positive", "unit" for (0, 1), "counts" or "binary".

    Examples:
        >>> import kernax as kx
        >>> class Exponential(kx.Likelihood):
        ...     support = "positive"
        ...
        ...     def log_density(self, y, f):
        ...         return -f - y * jnp.exp(-f)
        >>> fit = kx.Ridge(1e-9 * kx.RBF(), mean="constant", likelihood=Exponential()).fit([0, 1], [1.0, 3.0])
        >>> np.exp(fit.latent([0.0])).round(4)
        array([2.])
    """

    support: ClassVar[str] = "real"

    # Whether scale · λ is the variance of its noise. Otherwise λ is only the penalty, and `scale` has no part.
    has_noise: ClassVar[bool] = False

    # Whether its sites do not depend on f, so that one solve is exact.
    is_conjugate: ClassVar[bool] = False

    # Whether the expected y is f, and whether y is also the solvers' target at its own weight.
    predicts_latent: ClassVar[bool] = False
    is_plain: ClassVar[bool] = False

    # Whether the weight of each site is the whole curvature of −log p.
    has_exact_sites: ClassVar[bool] = False

    # The most variance of f that predictions allow for. Where the data leave f free to one side, as separable classes
    # or all zeros do, Laplace's approximation makes it free to both, and would predict nothing.
    most_variance: ClassVar[float] = np.inf

    # What the rows measure, if they are stacked.
    channels: ClassVar[Any] = None

    # What `settle` asks of a solver.
    job: ClassVar[Job] = "fit"

    def log_density(self, y: Array, f: Array) -> Array:
        """log p(y | f), entry by entry, in JAX operations. It must be normalised in y."""
        raise NotImplementedError(f"{type(self).__name__} must define log_density(self, y, f).")

    @property
    def core(self) -> Likelihood:
        """The likelihood of the `targets` at their `weights`."""
        return self

    def adapted(self, data: Data) -> Self:
        """This likelihood, with whatever it leaves to the data filled in."""
        return self

    def checked(self, y: Array) -> Array:
        """Observations (n, t) in the form that the other methods take."""
        if y.shape[1] != 1:
            raise ValueError(f"{type(self).__name__} takes one output, but y has {y.shape[1]}. Fit each by itself.")
        if (values := concrete(y)) is not None:
            outcomes.require_inside(self.support, values[:, 0], type(self).__name__)
        return y

    def start(self, y: Array) -> Self:
        """This likelihood with values suited to y, for `tune` to screen."""
        return self

    def priors(self) -> dict[str, tuple[float, float]]:
        """{path: (median, sigma)} of the log-normal priors that `tune` uses unless it is given others."""
        return {}

    def words(self) -> str:
        """What it is, for a summary."""
        return f"the likelihood {type(self).__name__}"

    def is_closed(self) -> bool:
        """Whether it runs no code of the user's."""
        return self.closed_form

    def own_formula(self, X: Array, y: Array) -> Any:
        """The least work that runs the user's code."""
        return () if self.closed_form else self.log_density(y, y)

    def snapshot(self, columns: int) -> Snapshot | None:
        """What the user's code in it now computes."""
        blank = np.zeros((1, columns), np.float32), np.zeros((1, 1), np.float32)
        return None if self.is_closed() else Snapshot(self, type(self).own_formula, self, *blank)

    def targets(self, y: Array) -> Array:
        """The observations (n, t) on the scale of the `core`."""
        return y

    def log_jacobian(self, y: Array) -> Array:
        """The logarithm of the slope of `targets`, (n, t)."""
        return xp.zeros(y.shape, float)

    def weights(self, X: Array, weight: Array) -> Array:
        """The weights (n,) for the `core` at the rows X (n, d), old or new. Zero stays zero."""
        return weight

    def slopes(self, y: Array, f: Array) -> Slopes:
        """The derivatives of log p in f."""
        gradient = jax.grad(lambda f: jnp.sum(self.log_density(y, f)))
        first, second = map(xp.asarray, jax.jvp(gradient, (jnp.asarray(f),), (jnp.ones_like(f),)))
        return Slopes(first, xp.abs(second), lambda v: -second * v)

    def weight_slopes(self, y: Array, f: Array) -> Array:
        """The derivative in f of each site's weight, (n, t)."""
        above, below = (self.slopes(y, f + step).weight for step in (_DIFFERENCE_STEP, -_DIFFERENCE_STEP))
        return (above - below) / (2 * _DIFFERENCE_STEP)

    def guess(self, y: Array) -> Array:
        """A rough f for each observation by itself: the likeliest under the usual links."""
        candidates = xp.stack([xp.zeros_like(y), y, xp.log(xp.abs(y) + 0.5)])
        scores = xp.nan_to_num(xp.asarray(self.log_density(y, candidates)), nan=-np.inf)
        return xp.take_along_axis(candidates, scores.argmax(axis=0)[None], axis=0)[0]

    def rank(self, outputs: int) -> int:
        """How many of the outputs' directions an observation informs."""
        return outputs

    def settle(self, solver: Solver, problem: Problem, scale: Array, start: Array | None, for_evidence: bool) -> Array:
        """The state that fixes the sites: here the mode of f, (N, t). It is NaN if none is found."""
        return laplace.mode(self, solver, problem, start)

    def sites(self, data: Data, state: Any, dtype: Any) -> Sites:
        """The Gaussian observations that stand for these."""
        return laplace.sites(self, data, state, dtype)

    def response(self, data: Data, state: Array, leverage: Array, smoother: Smoother) -> tuple[Array, Array] | None:
        """u and K⁻¹u, by which the state's own movement enters the evidence's gradient; None if it does not."""
        return laplace.response(self, data, state, leverage, smoother)

    def chunk_rows(self) -> int:
        """How many rows' predictive distributions to work on at a time."""
        return 256 if self.core.closed_form else 16

    def inverse_link(self, f: Array) -> Array:
        """A typical y for each f, rising with it."""
        zeros = xp.zeros_like(flat := f.reshape(-1, 1))
        return by_chunks(lambda latent: self.moments(latent)[0], self.chunk_rows(), Latent(flat, zeros, zeros)).reshape(
            f.shape
        )

    def moments(self, latent: Latent) -> tuple[Array, Array]:
        """The mean and variance of a new observation, each (m, t)."""
        return outcomes.moments(self.log_density, self.support, latent)

    def quantile(self, latent: Latent, levels: Array) -> Array:
        """Its quantiles at `levels` (L, 1, 1), as (L, m, t)."""
        return outcomes.quantile(self.log_density, self.support, latent, levels)

    def log_predictive(self, latent: Latent, y: Array) -> Array:
        """Its log density at y, (m, t)."""
        fixed, (mean, variance, _), observed = stop_gradient((self, latent, y))
        peak = fixed.guess(observed)
        for _ in range(_PEAK_STEPS):
            gradient, weight, _ = fixed.slopes(observed, peak)
            peak = peak + (variance * gradient + mean - peak) / (1 + variance * weight) / 2
        density: Callable[[Array], Array] = lambda f: xp.asarray(self.log_density(y, f))  # noqa: E731
        return log_integral(density, latent, peak, xp.sqrt(variance / (1 + variance * weight)))
