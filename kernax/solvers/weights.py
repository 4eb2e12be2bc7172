"""Sample weights at their extremes: zero, and far above the others."""

import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, concrete, transforming
from kernax.precision import broadcasting, widest
from kernax.solvers.rows import Data

# A row is heavy from this many times the weight of a light one.
HEAVY_RATIO = 1e6


def light_weight(weight: np.ndarray) -> float:
    """A weight that nine in ten of the positive ones reach."""
    return float(np.quantile(weight[weight > 0], 0.1, method="lower"))


def heavy_threshold(weight: Array) -> np.ndarray | None:
    """The weight past which a row is heavy, or None if none is, or if the weights are traced."""
    values = concrete(weight)
    if values is None or values.strides == (0,):
        return None
    if float(values.max()) <= HEAVY_RATIO * float(values.min(where=values > 0, initial=values.max())):
        return None
    return np.array(threshold) if float(values.max()) > (threshold := HEAVY_RATIO * light_weight(values)) else None


def with_slopes_at_zero(data: Data, lam: Array) -> Data:
    """The data, such that a weight of 0 has its one-sided derivative. At λ = 0 the fit jumps there, and has none."""
    if not transforming() or concrete(data.weight) is not None or data.weight.dtype.kind != "f":
        return data
    return data._replace(weight=_revived(data.weight.astype(widest()), jnp.asarray(lam) > 0))


@jax.custom_jvp
def _revived(weight: Array, smooth: Array) -> Array:
    return weight


@_revived.defjvp
@broadcasting
def _revived_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Solvers scale rows by √weight, which has no slope at 0. This much weight changes no value, and has one.
    weight, smooth = primals
    least = jax.lax.stop_gradient(weight.mean()) * float(jnp.finfo(weight.dtype).eps) ** 1.25
    return weight + jnp.where(smooth & (weight == 0), least, 0), tangents[0]
