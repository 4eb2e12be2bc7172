"""The spectral mixture kernel."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.typing import DTypeLike

from kernax.arrays import Array, dot
from kernax.kernels.base import Kernel, positive_integer
from kernax.kernels.distance import squared_distance
from kernax.kernels.guess import Guess
from kernax.kernels.waves import Frequencies, Waves
from kernax.parameters import Declared, nonnegative, positive, replace

# Columns that are fused into one pass over a tile. More would only lengthen compilation.
_FUSED = 4

_MOST_COMPONENTS, _MOST_COLUMNS = 1000, 10_000


class SpectralMixture(Kernel):
    """Σ_q w_q Π_c exp(−τ_c² / 2ℓ_qc²) cos(2π f_qc τ_c), with τ = x − z: waves that lose their phase over a distance ℓ.

    Its spectrum is a mixture of Gaussians, so it is positive definite in any dimension. `tune` starts it from the
    peaks of the data's spectrum, so the number of components is all that need be given.

    Args:
        components: Q. By default the length of the other arguments, or 3.
        columns: d, for a frequency and a lengthscale per column. By default the columns share them.
        weight: w, (Q,), each component's variance.
        frequency: f, (Q,) or (Q, d), in cycles per unit of x. An exact 0 makes an RBF, and `tune` leaves it.
        lengthscale: ℓ, (Q,) or (Q, d).

    Examples:
        >>> SpectralMixture(weight=[2.0], frequency=[0.5], lengthscale=[1.0])([0.0], [1.0]).round(4)
        array([[-1.2131]])
    """

    weight: Declared = positive(role="amplitude")
    frequency: Declared = nonnegative(column_axis=1)
    lengthscale: Declared = positive(column_axis=1)

    multimodal: ClassVar[bool] = True

    def __init__(
        self,
        components: int | None = None,
        *,
        columns: int | None = None,
        weight: Any = None,
        frequency: Any = None,
        lengthscale: Any = None,
    ):
        given = [_as_array(value) for value in (weight, frequency, lengthscale)]
        lengths = [len(value) for value in given if value is not None and value.ndim]
        count = [*lengths, 3][0] if components is None else components
        count = positive_integer("SpectralMixture: components", _MOST_COMPONENTS)(count)
        width = () if columns is None else (positive_integer("SpectralMixture: columns", _MOST_COLUMNS)(columns),)
        ones = np.ones((count, *width))
        defaults = np.full(count, 1 / count), np.cumsum(ones, axis=0) / count, ones
        self.weight, self.frequency, self.lengthscale = (
            default if value is None else value if value.ndim else value * np.ones_like(default)
            for value, default in zip(given, defaults, strict=True)
        )
        shapes = [value.shape for value in (self.weight, self.frequency, self.lengthscale)]
        if shapes[0] != (count,) or any(shape[0] != count or len(shape) > 2 for shape in shapes):
            raise ValueError(
                f"SpectralMixture: with {count} components, weight must have shape ({count},), and frequency and "
                f"lengthscale ({count},) or ({count}, columns). Got {shapes[0]}, {shapes[1]} and {shapes[2]}."
            )

    def pinned(self, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        return self if type(self) is SpectralMixture else super().pinned(columns, dtypes)

    def _per_column(self, X: Array) -> tuple[Array, Array]:
        """The frequencies and the lengthscales, each (Q, 1) or (Q, d)."""
        for name in ("frequency", "lengthscale"):
            if (shape := jnp.shape(getattr(self, name)))[1:] not in ((), X.shape[1:]):
                raise ValueError(
                    f"SpectralMixture: {name} has shape {shape}, but its inputs have {X.shape[1]} columns."
                )
        count = len(self.weight)
        return self.frequency.reshape(count, -1).astype(X.dtype), self.lengthscale.reshape(count, -1).astype(X.dtype)

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        frequency, lengthscale = self._per_column(X)
        origin = lax.stop_gradient(Z[0])

        def phases(inputs: Array) -> Array:
            angle = 2 * np.pi * frequency[:, :, None] * (inputs - origin).T
            return jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=-1).astype(dtype)

        def times_wave(product: Array, column: tuple) -> tuple[Array, None]:
            # cos(a − b) = cos a cos b + sin a sin b takes n + m sines instead of n·m.
            return product * dot(column[0], column[1].T), None

        def add(total: Array, component: tuple) -> tuple[Array, None]:
            weight, lengthscale, waves = component
            envelope = weight * jnp.exp(-0.5 * squared_distance(X, Z, lengthscale**-2, dtype))
            return total + lax.scan(times_wave, envelope, waves, unroll=min(X.shape[1], _FUSED))[0], None

        components = self.weight.astype(dtype), lengthscale, (phases(X), phases(Z))
        return lax.scan(jax.checkpoint(add), jnp.zeros((len(X), len(Z)), dtype), components)[0]

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        self._per_column(X)
        return jnp.full(len(X), jnp.sum(self.weight).astype(dtype))

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        def component(weight: Array, frequency: Array, lengthscale: Array) -> Waves:
            centred, signs = X - anchors[0], np.sign(frequencies.next(X.shape[1]).directions.T)
            turning = Waves.at(dot(2 * np.pi * frequency * centred, signs.astype(X.dtype)), weight / frequencies.count)
            return turning.times(frequencies.radial(centred / lengthscale, scipy.special.chdtri))

        return list(map(component, self.weight, *self._per_column(X), strict=True))

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        count, columns = len(self.weight), guess.X.shape[1]
        spread = guess.spread((columns,))
        frequency, shares = guess.waves(count)
        # Along a column with no wave, a component hardly turns within the data.
        frequency = np.maximum(frequency, 0.02 / spread)
        shares = np.maximum(shares, 1e-3) * [guess.factor(0.3, 3) for _ in range(count)]
        lengthscale = np.outer([guess.factor(0.1, 2) for _ in range(count)], 2 * np.sqrt(columns) * spread)
        frequency = frequency if self.frequency.ndim == 2 else frequency.max(axis=1)
        return replace(
            self,
            weight=guess.variance * shares / shares.sum() / (10 if guess.fine else 1),
            frequency=np.where(self.frequency > 0, frequency, 0.0),
            lengthscale=lengthscale if self.lengthscale.ndim == 2 else np.sqrt(np.mean(lengthscale**2, axis=1)),
        ), guess.variance


def _as_array(value: Any) -> Declared:
    return value if value is None or isinstance(value, jax.Array) else np.asarray(value)
