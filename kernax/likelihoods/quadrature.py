"""Integrals over a normal f, and quantiles from a distribution function."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import lax

from kernax.arrays import Array, repeat, special, stop_gradient, transforming, xp
from kernax.precision import entry_point

_NODES = 64

# Standard deviations that the nodes reach.
_REACH = 8.0

_HALVINGS = 48


class Latent(NamedTuple):
    """The mean and variance of f at some rows, and the variance of a new observation's noise there, each (m, t)."""

    mean: Array
    variance: Array
    noise: Array


def deviation(variance: Array, mean: Array) -> Array:
    """A standard deviation that is wide enough to be added to its mean."""
    limits = xp.finfo(variance.dtype)
    return xp.sqrt(variance + float(limits.eps) ** 1.25 * mean**2 + float(limits.tiny) ** 0.25)


def normal_nodes(latent: Latent, count: int = _NODES) -> tuple[Array, Array]:
    """Even nodes (count, m, t) and their weights (count, 1, 1), for a function that is smooth on the scale of f."""
    z = np.linspace(-_REACH, _REACH, count).astype(latent.mean.dtype)[:, None, None]
    return latent.mean + deviation(latent.variance, latent.mean) * z, np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum()


def log_integral(log_function: Callable[[Array], Array], latent: Latent, centre: Array, width: Array) -> Array:
    """log E[exp(log_function(f))], for a function with a peak or a step of this `width` at `centre`.

    It is the trapezoid rule in u = asinh((f − mean) / sd) + asinh((f − centre) / width), whose nodes gather at both.
    """
    spread = deviation(latent.variance, latent.mean)
    mean, sd, centre, width = stop_gradient((latent.mean, spread, centre, width))
    width = xp.minimum(deviation(width**2, centre), sd)
    ratio, gap = sd / width, (mean - centre) / width
    ends = xp.minimum(-_REACH, (-gap - _REACH) / ratio), xp.maximum(_REACH, (-gap + _REACH) / ratio)
    low, high = (xp.arcsinh(z) + xp.arcsinh(ratio * z + gap) for z in ends)
    step = (high - low) / (_NODES - 1)
    u = low + step * np.arange(_NODES, dtype=mean.dtype).reshape(-1, *[1] * low.ndim)
    # u is inverted by the root of a quadratic in z = (f − mean) / sd.
    lead = 1 + 2 * ratio * xp.cosh(u) + ratio**2
    z = (xp.sinh(u) * xp.sqrt(gap**2 + lead) - (xp.cosh(u) + ratio) * gap) / lead
    f, weight = mean + sd * z, sd * step / (1 / xp.hypot(1, z) + ratio / xp.hypot(1, ratio * z + gap))
    prior = -(((f - latent.mean) / spread) ** 2) / 2 + xp.log(weight / spread / (2 * np.pi) ** 0.5)
    return special.logsumexp(log_function(f) + prior, axis=0)


def invert(cdf: Callable[[Array], Array], levels: Array, low: Array, high: Array, whole: bool = False) -> Array:
    """The least y in (low, high] at which `cdf` reaches each level, by bisection. It has no derivative."""
    low, high = stop_gradient(xp.broadcast_arrays(low, high, levels)[:2])

    def halve(state: tuple) -> tuple:
        count, low, high = state
        # Counts span many orders of magnitude.
        middle = xp.clip(xp.floor(xp.sqrt((low + 2) * (high + 2))) - 2, low + 1, high) if whole else (low + high) / 2
        reached = stop_gradient(cdf(middle)) >= levels
        return count + 1, xp.where(reached, low, middle), xp.where(reached, middle, high)

    def going(state: tuple) -> Array:
        return (state[0] < _HALVINGS) & xp.any(state[2] - state[1] > whole)

    return repeat(going, halve, (xp.zeros((), int), low, high))[2]


@entry_point
def by_chunks(function: Callable[..., Array], size: int, latent: Latent, *rows: Array) -> Array:
    """A row-wise function(latent, *rows), for `size` rows at a time."""
    parts = (*latent, *rows)
    joined, count = xp.stack(parts, axis=1), len(latent.mean)

    def on_chunk(chunk: Array) -> Array:
        mean, variance, noise, *others = chunk.swapaxes(0, 1)
        return function(Latent(mean, variance, noise), *others)

    if transforming():
        return lax.map(lambda row: on_chunk(row[None])[0], joined, batch_size=size)
    with np.errstate(all="ignore"):
        return np.concatenate([on_chunk(joined[start : start + size]) for start in range(0, count, size)])
