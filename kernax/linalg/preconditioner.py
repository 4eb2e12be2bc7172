"""An approximation of B that is cheap to invert.

P = LLᵀ + (GᵀG)⁻¹. The low-rank L holds what is smooth in the kernel, and the sparse G what is left between near rows.
Either alone fails on common data: L on rough kernels and short lengthscales, G on smooth kernels of many columns.
"""

import jax
import jax.numpy as jnp
from jax import lax

from kernax.linalg import cholesky
from kernax.linalg.low_rank import column_panel, panel_width, pivoted_cholesky
from kernax.linalg.neighbours import SparseRoot, nearest_earlier, whiten
from kernax.linalg.system import System
from kernax.linalg.tiles import transposed
from kernax.parameters import Module
from kernax.precision import Array, dot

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

    def core_tile(i: Array, j: Array) -> Array:
        def add(k: Array, total: Array) -> Array:
            left, right = (column_panel(W, panel, width, k * size, size) for panel in (i, j))
            return total + dot(transposed(left), right)

        return lax.fori_loop(0, system.count.astype(int), add, jnp.eye(width, dtype=W.dtype) * (i == j))

    return Preconditioner(root, W, *cholesky.factorise(core_tile, rank // width, rank // width, width, W.dtype))
