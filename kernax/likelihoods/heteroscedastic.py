"""Noise whose size depends on x."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np

from kernax.arrays import Array, dot, stop_gradient, xp
from kernax.kernels.input_maps import map_points, split_function, whole_function
from kernax.kernels.pieces import Pieces
from kernax.likelihoods.base import Likelihood
from kernax.likelihoods.gaussian import Gaussian, Layered
from kernax.parameters import Declared, Parametrised, replace
from kernax.solvers.rows import Data

# The default function's pieces: about this many in all, and at most this many for a column.
_PIECES, _MOST_PER_COLUMN = 24, 8


class Ramps(Parametrised):
    """Σ_j log(ratios[j]) · (the share of piece j that x has passed − ½)."""

    ratios: Declared = eqx.field(converter=np.asarray, metadata={"domain": "positive"})
    pieces: Pieces

    closed_form: ClassVar[bool] = True

    @staticmethod
    def along(X: Array, columns: Any) -> Ramps:
        """The function 0, with pieces between the quantiles of some columns of X."""
        pieces = Pieces.between_quantiles(X, columns, int(np.clip(_PIECES // len(columns), 1, _MOST_PER_COLUMN)), 0.02)
        return Ramps(np.ones(len(pieces.columns)), pieces)

    def typical_step(self) -> float:
        """The width of a prior on each log ratio. The more columns there are, the less each is expected to matter."""
        return 1.5 / len(set(self.pieces.columns)) ** 0.5

    def __call__(self, x: Array) -> Array:
        return dot((self.pieces.shares(x) - 0.5) * (self.pieces.high > self.pieces.low), xp.log(self.ratios))


class Heteroscedastic(Layered):
    """y = f(x) + ε, where the variance of ε is multiplied by exp(log_noise(x)).

    Args:
        log_noise: A function from one point (d,) to a number. An Equinox module's arrays are tuned, under the path
            `likelihood.fn`. The default is a sum of piecewise-linear functions of the columns, which starts at 0.
        base: The shape of the noise: `Gaussian()` or `StudentT()`.

    Examples:
        >>> import kernax as kx
        >>> fit = kx.Ridge(1e-9 * kx.RBF(), likelihood=kx.Heteroscedastic(lambda x: x[0])).fit([0.0], [0.0])
        >>> np.log(fit.variance([2.0], noise=True)).round(6)
        array([2.])
    """

    fn: Any
    rest: tuple[tuple, Any] = eqx.field(static=True)
    base: Likelihood

    closed_form: ClassVar[bool] = True

    def __init__(self, log_noise: Callable[[Array], Array] | None = None, base: Likelihood = Gaussian()):
        if not (log_noise is None or callable(log_noise)):
            raise ValueError(f"Heteroscedastic: log_noise must be a function of x, got {log_noise!r}.")
        (self.fn, self.rest), self.base = split_function(log_noise), base

    @property
    def log_noise(self) -> Any:
        """The function, with its current parameters."""
        return whole_function(self.fn, self.rest)

    @property
    def predicts_latent(self) -> bool:  # type: ignore[override]
        return self.base.predicts_latent

    @property
    def _is_built_in(self) -> bool:
        return getattr(self.fn, "closed_form", False)

    def adapted(self, data: Data) -> Self:
        if self.log_noise is not None:
            return super().adapted(data)
        X = stop_gradient(xp.where(data.weight[:, None] > 0, data.X, np.nan)).astype(float)
        fn, rest = split_function(Ramps.along(X, range(X.shape[1])))
        return replace(super().adapted(data), fn=fn, rest=rest)

    def priors(self) -> dict[str, tuple[float, float]]:
        return super().priors() | ({"fn.ratios": (1.0, self.fn.typical_step())} if self._is_built_in else {})

    def words(self) -> str:
        return f"{self.base.words()} whose size depends on the row"

    def is_closed(self) -> bool:
        return super().is_closed() and self._is_built_in

    def weights(self, X: Array, weight: Array) -> Array:
        logs = self.fn(X) if self._is_built_in else xp.asarray(map_points(self.log_noise, X.astype(float)))
        if logs.size != len(X):
            raise ValueError(f"Heteroscedastic: log_noise must return one number, got shape {logs.shape[1:]}.")
        return super().weights(X, weight) * xp.exp(-logs.ravel())

    def __repr__(self) -> str:
        function = self.log_noise
        return f"Heteroscedastic({function and getattr(function, '__name__', type(function).__name__)}, {self.base})"
