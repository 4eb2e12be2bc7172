"""A sparse inverse Cholesky factor that predicts each row from the few earlier rows most like it (Vecchia)."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from kernax.arrays import Array, dot
from kernax.device import on_cpu
from kernax.linalg.system import System
from kernax.linalg.tiles import row_tile
from kernax.parameters import Module

# Entries in a row of the factor: the row itself and its neighbours.
GROUP = 16

# The most rows that a solve takes in one step.
_SOLVED_ROWS = 512


class SparseRoot(Module):
    """The lower-triangular G with G[i, members[i]] = values[i], both (N, GROUP). Row i is its own last member."""

    members: Array
    values: Array

    def times(self, V: Array) -> Array:
        """G · V, for V of shape (N, t)."""
        return functools.reduce(jnp.add, (self.values[:, k, None] * _rows(V, self.members[:, k]) for k in range(GROUP)))

    def transposed_times(self, V: Array) -> Array:
        """Gᵀ · V."""

        def add(total: jax.Array, entry: tuple[Array, Array]) -> tuple[jax.Array, None]:
            return total.at[entry[0]].add(entry[1][:, None] * V, mode="promise_in_bounds"), None

        return lax.scan(add, jnp.zeros_like(V), (self.members.T, self.values.T))[0]

    def solve(self, V: Array) -> Array:
        """G⁻¹ · V, a block of rows at a time."""
        size = math.gcd(len(V), _SOLVED_ROWS)

        def substitute(index: Array, solved: Array) -> Array:
            members, values = (row_tile(array, index, size) for array in (self.members, self.values))
            places = members - index * size
            known = jnp.sum(jnp.where(places < 0, values, 0)[..., None] * _rows(solved, members), axis=1)
            block = jnp.sum(values[..., None] * (places[..., None] == jnp.arange(size)), axis=1)
            rest = row_tile(solved, index, size) - known
            found = lax.linalg.triangular_solve(block, rest, left_side=True, lower=True)
            return lax.dynamic_update_slice_in_dim(solved, found, index * size, 0, allow_negative_indices=False)

        return lax.fori_loop(0, len(V) // size, substitute, V)


def _rows(array: Array, index: Array) -> Array:
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def nearest_earlier(system: System) -> Array:
    """For each row, the earlier rows most correlated with it and then itself, (N, GROUP). It fills any gaps too."""
    size = system.size
    strength = (system.root_weight * lax.rsqrt(system.diagonal())).astype(jnp.float32)
    within = jnp.arange(size, dtype=jnp.int32)

    def search(i: Array) -> Array:
        own = i * size + within[:, None]

        # Only the best tile at each place in a tile is remembered, which rarely loses a neighbour and needs no sort.
        def compare(j: Array, best: Array) -> Array:
            block = system.kernel.block(row_tile(system.X, i, size), row_tile(system.X, j, size), jnp.float32)
            score = jnp.where(j * size + within < own, jnp.abs(block) * row_tile(strength, j, size), 0)
            # Positive floats order as their bits do, so the tile's number can ride in the lowest bits.
            return jnp.maximum(best, lax.bitcast_convert_type(score, jnp.int32) & ~low_bits | j)

        best = lax.fori_loop(0, i + 1, compare, jnp.zeros((size, size), jnp.int32))
        places = lax.top_k(lax.bitcast_convert_type(best, jnp.float32), GROUP - 1)[1]
        found = jnp.take_along_axis(best, places, axis=1)
        return jnp.hstack([jnp.where(found > low_bits, (found & low_bits) * size + places, own), own])

    count = len(system.X) // size
    low_bits = (1 << count.bit_length()) - 1
    return lax.map(search, jnp.arange(count, dtype=jnp.int32)).reshape(-1, GROUP)


def whiten(system: System, L: Array, members: Array, noise: Array, share: float) -> tuple[SparseRoot, Array]:
    """G with GᵀG ≈ (share · (S K S − LLᵀ) + diag(noise))⁻¹, and G · L, which under `jit` takes over L's memory."""
    # On the CPU, the rows gathered for a batch must stay in cache.
    dtype, batch = system.dtype, 8 if on_cpu() else 256
    last = jnp.arange(GROUP) == GROUP - 1

    def row(group: Array, L_group: Array) -> Array:
        used = (group != group[-1]) | last
        X, root = _rows(system.X, group), _rows(system.root_weight, group)
        covariance = root[:, None] * system.kernel.block(X, X, dtype) * root - dot(L_group, L_group.T)
        covariance = jnp.where(used[:, None] & used, share * covariance, 0) + jnp.diag(_rows(noise, group))
        values = lax.linalg.triangular_solve(lax.linalg.cholesky(covariance), last.astype(dtype)[None], lower=True)[0]
        # A row whose group rounding made indefinite stands alone.
        alone = last * lax.rsqrt(jnp.maximum(covariance[-1, -1], noise[group[-1]]))
        return jnp.where(jnp.all(jnp.isfinite(values)), values, alone)

    def overwrite(L: Array, index: Array) -> tuple[Array, Array]:
        groups = row_tile(members, index, batch)
        gathered = _rows(L, groups)
        values = jax.vmap(row)(groups, gathered)
        return lax.dynamic_update_slice_in_dim(L, dot(values[:, None], gathered)[:, 0], index * batch, 0), values

    # Backwards, since a row needs the earlier rows of L as they were.
    whitened, values = lax.scan(overwrite, L, jnp.arange(len(L) // batch), reverse=True)
    return SparseRoot(members, values.reshape(-1, GROUP)), whitened
