"""An approximation of B that is cheap to invert.

P = LLᵀ + (GᵀG)⁻¹. The low-rank L holds what is smooth in the kernel, and the sparse G what is left between near rows.
Either alone fails on common data: L on rough kernels and short lengthscales, G on smooth kernels of many columns.
"""

import jax
import jax.numpy as jnp
from jax import lax

from kernax.arrays import Array, dot
from kernax.linalg import cholesky
from kernax.linalg.gram import as_strips, assemble, gram_blocks
from kernax.linalg.low_rank import panel_width, pivoted_cholesky
from kernax.linalg.neighbours import SparseRoot, nearest_earlier, whiten
from kernax.linalg.system import System
from kernax.linalg.tiles import row_tile, tiles_of, transposed
from kernax.parameters import Module

# The share of what L leaves that G models. With all of it, G spreads the many eigenvalues of P⁻¹B that L alone gathers
# at 1, and smooth kernels take four times the steps. With none, rough kernels do.
_SHARE = 0.05


def rounding_level(system: System) -> Array:
    """The eigenvalues of B that its rounding hides."""
    return 16 * jnp.finfo(system.dtype).eps * jnp.sum(system.diagonal(), where=system.active)


class Preconditioner(Module):
    """P⁻¹ = Gᵀ (I + WWᵀ)⁻¹ G with W = GL of shape (N, rank), and the tiled Cholesky factor of I + WᵀW."""

    root: SparseRoot
    whitened: Array
    core: cholesky.Triangular
    pivots: Array

    @property
    def rank(self) -> int:
        return len(self.pivots)

    def solve(self, V: Array) -> Array:
        """P⁻¹ · V, for V of shape (N, t)."""
        V, count = self.root.times(V), self.rank // panel_width(self.rank)
        small = transposed(dot(transposed(V), self.whitened))
        small = cholesky.solve_upper(self.core, count, cholesky.solve_lower(self.core, count, small))
        return self.root.transposed_times(V - dot(self.whitened, small))

    def logdet(self) -> Array:
        """log det P."""
        return 2 * (jnp.sum(jnp.log(self.pivots)) - jnp.sum(jnp.log(self.root.values[:, -1])))

    def probes(self, active: Array, count: int) -> Array:
        """Columns (N, count) with mean 0 and covariance P, from the same random signs on every call."""
        rank = self.rank
        signs = jax.random.rademacher(jax.random.key(1), (rank + len(active), count), jnp.int32).astype(
            self.pivots.dtype
        )
        return self.root.solve(dot(self.whitened, signs[:rank]) + signs[rank:] * active[:, None])


def precondition(system: System, rank: int) -> Preconditioner:
    """Build P in about 2·N·rank² operations and one pass over K."""
    size, width, rounding = system.size, panel_width(rank), rounding_level(system)
    noise = jnp.where(system.active, jnp.maximum(system.noise, rounding), 1)
    root, W = whiten(system, pivoted_cholesky(system, rank, rounding), nearest_earlier(system), noise, _SHARE)

    def share(k: Array) -> list:
        return gram_blocks(as_strips(transposed(row_tile(W, k, size))))

    def add(k: Array, total: list) -> list:
        return jax.tree.map(jnp.add, total, share(k))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(share, 0))
    core = assemble(lax.fori_loop(0, system.count.astype(int), add, zeros)) + jnp.eye(rank, dtype=W.dtype)
    count = rank // width
    return Preconditioner(root, W, *cholesky.factorise(tiles_of(core, width), count, count, width, W.dtype))
