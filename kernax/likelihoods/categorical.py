"""Any number of classes."""

from typing import ClassVar, Self

import equinox as eqx
import numpy as np

from kernax.arrays import Array, concrete, special, xp
from kernax.checks import require_at_most
from kernax.likelihoods.base import MOST_LOG_VARIANCE, Likelihood
from kernax.likelihoods.laplace import Slopes
from kernax.likelihoods.quadrature import Latent
from kernax.parameters import replace
from kernax.solvers.rows import Data

MOST_CLASSES = 10_000


class Categorical(Likelihood):
    """y is class c with probability softmax(f)_c, where each class has its own f of covariance K / λ.

    y is (n,) labels from 0 up, or (n, k) shares that add up to 1. `predict` gives the probabilities, (m, k).
    The fit is the exact mode. The doubt about it takes each row's curvature as the same in every direction, which is
    exact for two classes, and lets all the classes share one factorisation.

    Attributes:
        classes: k; by default, from y. Traced labels need it.

    Examples:
        >>> import kernax as kx
        >>> fit = kx.Ridge(9.0 * kx.RBF(), likelihood=kx.Categorical()).fit([0.0, 4.0, 8.0], [0, 1, 2])
        >>> fit.predict([0.0, 8.0]).argmax(axis=1)
        array([0, 2])
    """

    classes: int | None = eqx.field(default=None, static=True)

    closed_form: ClassVar[bool] = True
    most_variance: ClassVar[float] = MOST_LOG_VARIANCE

    def adapted(self, data: Data) -> Self:
        if self.classes is not None or data.y.shape[1] > 1:
            return replace(self, classes=self.classes or data.y.shape[1])
        if (labels := concrete(data.y)) is None:
            raise ValueError("Categorical cannot count the classes of a traced y. Use Categorical(classes).")
        return replace(self, classes=max(int(labels.max()) + 1, 2))

    def checked(self, y: Array) -> Array:
        classes, values = self.classes or 0, concrete(y)
        require_at_most(classes, MOST_CLASSES, "The number of classes")
        if y.shape[1] not in (1, classes):
            raise ValueError(f"y has {y.shape[1]} columns, but there are {classes} classes.")
        if values is not None:
            shares = (values.min(axis=1) >= 0) & np.isclose(values.sum(axis=1), 1, atol=1e-4)
            if not (valid := shares if y.shape[1] > 1 else np.isin(values[:, 0], range(classes))).all():
                raise ValueError(
                    f"Categorical needs labels from 0 to {classes - 1}, or shares that add up to 1, but row "
                    f"{valid.argmin()} is {values[valid.argmin()]}."
                )
        return y if y.shape[1] > 1 else (y == np.arange(classes)).astype(float)

    def words(self) -> str:
        return "softmax"

    def log_density(self, y: Array, f: Array) -> Array:
        return xp.sum(y * special.log_softmax(f, axis=-1), axis=-1, keepdims=True)

    def slopes(self, y: Array, f: Array) -> Slopes:
        p = special.softmax(f, axis=1)
        weight = xp.sum(p * (1 - p), axis=1, keepdims=True) / self.rank(f.shape[1])

        def curvature(v: Array) -> Array:
            # No step moves all the classes together, but an unpenalised mean needs some curvature that way.
            return p * (v - xp.sum(p * v, axis=1, keepdims=True)) + weight * v.mean(axis=1, keepdims=True)

        return Slopes(y - p, weight, curvature)

    def weight_slopes(self, y: Array, f: Array) -> Array:
        p = special.softmax(f, axis=1)
        return 2 * p * (xp.sum(p**2, axis=1, keepdims=True) - p) / self.rank(f.shape[1])

    def guess(self, y: Array) -> Array:
        return 3 * (y - 1 / y.shape[1])

    def rank(self, outputs: int) -> int:
        return outputs - 1

    def _logits(self, latent: Latent) -> Array:
        # MacKay's approximation, for the difference of two classes.
        return latent.mean / xp.sqrt(1 + np.pi / 4 * latent.variance)

    def inverse_link(self, f: Array) -> Array:
        raise ValueError("A class's probability depends on every class's f. Use level=None, or KernelClassifier.")

    def moments(self, latent: Latent) -> tuple[Array, Array]:
        return (p := special.softmax(self._logits(latent), axis=1)), p * (1 - p)

    def quantile(self, latent: Latent, levels: Array) -> Array:
        raise ValueError("Classes have no order, and so no quantiles. `predict` gives their probabilities.")

    def log_predictive(self, latent: Latent, y: Array) -> Array:
        return self.log_density(y, self._logits(latent))
