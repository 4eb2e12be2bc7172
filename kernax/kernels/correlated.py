"""Outputs that inform one another."""

from typing import ClassVar

import equinox as eqx
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, dot, safe_sqrt, xp
from kernax.kernels.base import Kernel, positive_integer
from kernax.kernels.channels import Stacked, indicators
from kernax.kernels.guess import Guess
from kernax.kernels.waves import Frequencies, Waves
from kernax.linalg.slopes import Slope, Tile
from kernax.parameters import Declared, Parametrised, fixed, nonnegative, positive, real, replace, show

# The share of the outputs' observed correlation that the loadings start with.
_SHARED = 0.7


class Correlated(Parametrised):
    """Outputs that are mixtures of `rank` shared functions, each with a function and a noise of its own besides.

    cov(fᵢ(x), fⱼ(z)) = uᵢ uⱼ (WWᵀ + diag(own))ᵢⱼ k(x, z), and output i has the noise variance λ · noiseᵢ · uᵢ².
    y is (n, t), with NaN where an output was not measured. `tune` sets all but the units, under the path `outputs`.

    Attributes:
        rank: At most t.
        loadings: W, (t, rank). By default they start from the correlations of y.
        own: (t,). By default, what the default loadings leave of 1, or else 1.
        noise: (t,), by default 1.
        unit: u, (t,). By default each output's spread, or 1 if the loadings are given.

    Examples:
        >>> import kernax as kx
        >>> outputs = kx.Correlated(loadings=[[1.0], [2.0]], own=0.0)
        >>> kx.Ridge(kx.RBF(), lam=1.0, outputs=outputs).fit([0.0, 9.0], [[4.0, np.nan], [0.0, 0.0]]).predict([0.0])
        array([[2., 4.]])
    """

    rank: int = eqx.field(default=1, static=True, converter=positive_integer("Correlated: rank"))
    loadings: Declared = real(None)
    own: Declared = nonnegative(None)
    noise: Declared = positive(None)
    unit: Declared = fixed(None)

    def adapted(self, deviations: Array, counts: Array) -> Correlated:
        """With every value filled in, from y less its level (n, t), which is 0 at blanks, and its measured counts."""
        ones, loadings = xp.ones(count := len(counts)), self.loadings
        if self.rank > count or (loadings is not None and loadings.shape != (count, self.rank)):
            shape = "" if loadings is None else f" and loadings of shape {loadings.shape}"
            raise ValueError(f"Correlated has rank {self.rank}{shape}, but y has {count} outputs.")
        defaults = {"own": ones, "noise": ones, "unit": ones}
        if loadings is None:
            sizes = xp.linalg.norm(deviations, axis=0)
            directions = deviations / xp.where(sizes > 0, sizes, 1)
            values, vectors = xp.linalg.eigh(dot(directions.T, directions))
            loadings = (vectors * safe_sqrt(_SHARED * values))[:, ::-1][:, : self.rank]
            defaults |= {"own": 1 - xp.sum(loadings**2, axis=1), "unit": xp.where(sizes > 0, sizes / counts**0.5, 1)}
        for name in defaults:
            if (given := getattr(self, name)) is not None:
                if given.shape not in ((), (count,)):
                    raise ValueError(f"Correlated: {name} has shape {given.shape}, but y has {count} outputs.")
                defaults[name] = given * ones
        return replace(self, loadings=loadings, **defaults)

    @property
    def covariance(self) -> Array:
        """What multiplies k(x, z) for each pair of outputs, (t, t)."""
        if self.loadings is None or self.own is None or self.unit is None:
            raise ValueError("Correlated takes its values from y. Ask the outputs of `fit.model` or of a tuned model.")
        return self.unit[..., None] * _mixing(self.loadings, self.own) * self.unit

    def __repr__(self) -> str:
        values = (f", {name}={show(value)}" for name, value in vars(self).items() if eqx.is_array(value))
        return f"Correlated(rank={self.rank}{''.join(values)})"


def _mixing(loadings: Array, own: Array) -> Array:
    return dot(loadings, loadings.T) + own * xp.eye(len(loadings))


class Coregional(Stacked):
    """The kernel of rows that are outputs."""

    kernel: Kernel = eqx.field(metadata={"path": "kernel"})
    loadings: Array = eqx.field(metadata={"domain": "real", "path": "outputs.loadings"})
    own: Array = eqx.field(metadata={"domain": "non-negative", "path": "outputs.own"})

    closed_form: ClassVar[bool] = True

    @property
    def mixing(self) -> Array:
        """WWᵀ + diag(own)."""
        return _mixing(self.loadings, self.own)

    def _between(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        left = dot(indicators(X, len(self.own)), self.mixing)
        return dot(left.astype(dtype), indicators(Z, len(self.own)).astype(dtype).T)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return self._between(X, Z, dtype) * self.kernel.block(X[:, :-1], Z[:, :-1], dtype)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        sizes = dot(indicators(X, len(self.own)), self.mixing.diagonal())
        return sizes.astype(dtype) * self.kernel.diagonal(X[:, :-1], dtype)

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        tile, between = self.kernel.linearised(X[:, :-1], Z[:, :-1], dtype), self._between(X, Z, dtype)
        outputs = [indicators(rows, len(self.own)) for rows in (X, Z)]

        def sums(matrix: Array, v: Array, mirrored: bool) -> Array:
            own, totals = outputs[mirrored], dot(matrix, outputs[not mirrored] * v[:, None])
            first, second = (a[:, :, None] * dot(b, self.loadings)[:, None] for a, b in ((own, totals), (totals, own)))
            return np.hstack([(first + second).reshape(len(own), -1), own * totals])

        return Tile(tile.values * between, [*(slope.times(between) for slope in tile.slopes), Slope(tile.values, sums)])

    def host_cost(self, columns: int) -> float:
        return self.kernel.host_cost(columns - 1)

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        root = xp.hstack([self.loadings, xp.diag(safe_sqrt(self.own))])
        mixture = Waves(dot(indicators(X, len(self.own)), root))
        return [mixture.times(term) for term in frequencies.of(self.kernel, X[:, :-1], anchors[:, :-1])]

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        return self.started(guess, float(self.mixing.diagonal().mean()) or 1.0)
