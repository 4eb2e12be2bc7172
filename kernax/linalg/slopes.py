"""What linear algebra needs of a kernel: tiles of it, and their derivatives in its parameters."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, dot
from kernax.parameters import declared

# sums(M, v, mirrored)[a, i] = Σ_b M[a, b] v[b] φ_i(a, b). With `mirrored`, a runs over Z and b over X.
Sums = Callable[[Array, Array, bool], Array]


def plain_sums(matrix: Array, v: Array, mirrored: bool) -> Array:
    """The sums for one parameter with φ = 1."""
    return dot(matrix, v[:, None])


class Slope(NamedTuple):
    """∂k(X, Z)/∂θ_i = weight ∘ φ_i for the entries θ_i of one parameter. Only weighted sums of φ are ever formed."""

    weight: Array
    sums: Sums = plain_sums

    def times(self, factor: Array) -> Slope:
        """The slope of factor ∘ k."""
        if np.ndim(factor) and np.ndim(self.weight):
            return Slope(self.weight * factor, self.sums)
        # A number multiplies the sums instead, which saves a pass over the tile.
        number, weight = sorted((factor, self.weight), key=np.ndim)
        return Slope(weight, lambda *arguments: number * self.sums(*arguments))


class Tile(NamedTuple):
    """k(X, Z), and a slope for each declared parameter in pytree order. A constant matrix may be one number."""

    values: Array
    slopes: list[Slope]


class Blocks(Protocol):
    """A kernel, as `kernels.Kernel` describes it."""

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array: ...

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array: ...

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile: ...

    def host_cost(self, columns: int) -> float: ...

    def pinned(self, columns: int, dtypes: tuple[np.dtype, ...]) -> Blocks: ...

    def runnable(self) -> Blocks: ...


def row_gradients(kernel: Blocks, X: Array, Z: Array, weights: Array) -> Array:
    """Σ_b weights[a, b] ∂k(x_a, z_b)/∂θ for the declared θ, (n, p), by JAX. `weights` is (n, m), or (m,) for all a."""
    varied, fixed = eqx.partition(kernel, declared(kernel))

    def row(varied: Blocks, x: Array, weights: Array) -> Array:
        return jnp.sum(eqx.combine(varied, fixed).block(x[None], Z, weights.dtype)[0] * weights)

    rows = jax.vmap(jax.grad(row), (None, 0, 0 if weights.ndim == 2 else None))(varied, X, weights)
    return jnp.hstack([X[:, :0], *(leaf.reshape(len(X), -1) for leaf in jax.tree.leaves(rows))]).astype(weights.dtype)
