"""Posterior draws as functions."""

from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, dot, transforming, xp
from kernax.checks import require_finite_result
from kernax.engine import engine, host_computes, program, resident
from kernax.kernels import Kernel
from kernax.kernels.base import positive_integer
from kernax.kernels.waves import Frequencies
from kernax.linalg.sampling import as_key, require_room_for_draws
from kernax.linalg.tiles import map_rows
from kernax.parameters import Module, Struct, replace
from kernax.precision import deliver, entry_point, to_numpy, widest
from kernax.solvers.base import Posterior

_MOST_FREQUENCIES, _ANCHORS = 1 << 16, 8


class _Prior(Struct):
    """Functions Φ(z) · coefficients with the kernel's covariance."""

    kernel: Kernel
    anchors: Array
    coefficients: Array
    frequencies: int = eqx.field(static=True)

    def __call__(self, Z: Array) -> Array:
        with engine(self.kernel.is_closed() and host_computes(self.kernel, len(Z), self.coefficients[:1024])):
            return map_rows(partial(_values, self if len(Z) <= 512 else resident(self)), Z, widest())


@program
def _values(prior: _Prior, Z: Array) -> Array:
    blocks = Frequencies(prior.frequencies).blocks(prior.kernel, Z, prior.anchors)
    ends = np.cumsum([block.shape[1] for block in blocks])[:-1]
    return sum(map(dot, blocks, xp.split(prior.coefficients, ends), strict=True))  # type: ignore[return-value]


def _width(kernel: Kernel, anchors: Array, frequencies: int) -> int:
    def features(anchors: Array) -> Array:
        return Frequencies(frequencies).matrix(kernel, anchors[:1], anchors)

    return (
        features(anchors) if kernel.is_closed() and not transforming() else jax.eval_shape(features, anchors)
    ).shape[1]


@partial(jax.jit, static_argnums=(1, 2))
def _normal(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return jax.random.normal(key, shape, dtype)


class Paths(Module):
    """Functions drawn from a fit's posterior, as a pytree. Called on Z (m, d), it gives (count, m) or (count, m, t).

    Each is the fit's mean, plus a draw from the prior less the model's own fit to noisy observations of that draw.
    """

    fit: Any
    prior: _Prior | None
    explained: Posterior

    FREQUENCIES: ClassVar[int] = 512

    @staticmethod
    def of(fit: Any, key: Any, count: int, frequencies: int) -> Paths:
        """For a fit to unstacked rows."""
        frequencies = positive_integer("frequencies", _MOST_FREQUENCIES)(frequencies)
        posterior, kernel, prior = fit._pinned_posterior(), fit._pinned_model().kernel, None
        require_room_for_draws((count, *fit.output_shape), 2 * frequencies + posterior.size)
        keys, columns = jax.random.split(as_key(key)), count * int(np.prod(fit.output_shape))

        def normal(rows: int, which: int = 1) -> Array:
            return to_numpy(_normal(keys[which], (rows, columns), widest()))

        if not posterior.has_own_features:
            points = to_numpy(posterior.points)
            anchors = points[np.linspace(0, len(points) - 1, _ANCHORS).astype(int)]
            prior = _Prior(kernel, anchors, normal(_width(kernel, anchors, frequencies), 0), frequencies)
        with fit._with_cache(np.empty((1, 0))) as (laid_out, cache):
            explained = to_numpy(laid_out.of_prior_draws(cache, prior, normal))
        return Paths(replace(fit, posterior=posterior, cache=None), prior, explained)

    @entry_point
    def __call__(self, Z: Any) -> Array:
        fit, Z = self.fit, self.fit._checked(Z)
        draws = self.explained.outputs // int(np.prod(fit.output_shape))
        require_room_for_draws((draws, *fit.output_shape), len(Z))
        errors = (0 if self.prior is None else to_numpy(self.prior(Z))) - to_numpy(fit._mean_of(self.explained, Z))
        errors = errors.reshape(len(Z), draws, *fit.output_shape).swapaxes(0, 1)
        values = to_numpy(fit.latent(Z)) + errors * to_numpy(fit.model.latent_scale**0.5).squeeze()
        return deliver(require_finite_result(values.astype(fit.model.dtype), "A draw"))
