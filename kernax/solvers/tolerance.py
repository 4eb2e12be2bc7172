"""The size against which an iteration judges its error."""

import jax
import jax.numpy as jnp

from kernax.arrays import Array

# An entry counts for at most this many times the size that nine in ten stay below.
_MOST_RATIO = 10


@jax.jit
def typical_norm(columns: Array, root_weight: Array) -> Array:
    """The norm (t,) of each weighted column (N, t), less what a common level or a few wild entries add to it."""
    root = jnp.where(root_weight > 0, root_weight, jnp.nan)[:, None]
    sizes = jnp.abs(columns - root * jnp.nanmedian(columns / root, axis=0))
    # Leaving out exact zeros keeps the rare entries of an indicator from counting as wild.
    most = _MOST_RATIO * jnp.nanquantile(jnp.where(sizes > 0, sizes, jnp.nan), 0.9, axis=0)
    return jnp.nan_to_num(most * jnp.sqrt(jnp.nansum(jnp.minimum(sizes / most, 1) ** 2, axis=0)))
