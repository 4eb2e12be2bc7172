"""The features k(x, C) of a set of centres, and their whitening."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.arrays import Array, concrete, dot, namespace
from kernax.linalg.gram import inverse_root, whiten
from kernax.precision import widest
from kernax.solvers.features.equations import Basis, Design
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data

# Repeated centres make k(C, C) singular, so its diagonal is raised by (_JITTER + 4m)·eps of itself. Q then still
# lies below K, and the likelihood's bound holds. The constant covers the rounding of one kernel value.
_JITTER = {8: 2048, 4: 32}

_SCAN_ROWS = 1 << 16


class CenterFeatures(Design):
    """k(x, C), whose weights have the penalty k(C, C), with its diagonal raised by the share `jitter`."""

    centers: Array
    dtype: str = eqx.field(static=True)
    jitter: float = eqx.field(static=True)

    @staticmethod
    def of(problem: Problem, centers: Array) -> CenterFeatures:
        """The features of these centres."""
        summed, computed = np.finfo(widest()), np.finfo(problem.dtype)
        jitter = 4 * len(centers) * float(summed.eps) + _JITTER[problem.dtype.itemsize] * float(computed.eps)
        return CenterFeatures(problem.kernel, problem.trend, centers.astype(widest()), problem.dtype.name, jitter)

    def features(self, X: Array) -> Array:
        return self.kernel.runnable().block(X, self.centers, np.dtype(self.dtype))

    def whitened(self, whitening: Array, X: Array) -> tuple[list[Array], Array]:
        """The strips of L⁻¹k(C, X), (m, n), whose Gram matrix is Q, and the diagonal of K − Q."""
        strips = whiten(whitening.astype(self.dtype), self.features(X))
        captured = sum(dot(jnp.ones(len(strip), strip.dtype), strip**2) for strip in strips)
        return strips, jnp.maximum(self.kernel.diagonal(X, np.dtype(self.dtype)) - captured, 0)


@jax.jit
def whitening(design: CenterFeatures) -> Array:
    """L⁻¹, where k(C, C) = LLᵀ."""
    matrix = design.kernel.block(design.centers, design.centers, design.centers.dtype)
    diagonal = jnp.diagonal(matrix)
    # A centre where the kernel is 0 has a feature of zeros, and any positive pivot will do.
    return inverse_root(matrix + jnp.diag(jnp.where(diagonal == 0, 1, design.jitter * diagonal)))


class CenterBasis(Basis):
    """P = L⁻ᵀ on the features, which makes their penalty the identity.

    Attributes:
        least_lam: Below this λ, rounding in the whitened features would be fitted to the noise.
        rank: How many eigenvalues of k(C, C) exceed its jitter, plus the trend's columns.
    """

    design: CenterFeatures
    whitening: Array
    least_lam: Array
    rank: Array

    def strips(self, X: Array) -> tuple[list[Array], Array]:
        strips, left_out = self.design.whitened(self.whitening, X)
        return [*strips, self.design.trend.basis(X, left_out.dtype).T], left_out

    def penalty(self) -> Array:
        ones = jnp.ones_like(self.whitening[0])
        return jnp.diag(jnp.append(ones, 1 - self.design.unpenalised(ones.dtype)))

    def expand(self, u: Array) -> Array:
        features, trend = jnp.split(u, [len(self.whitening)])
        return jnp.vstack([dot(features.T, self.whitening).T, trend])

    def reduce(self, sums: Array) -> Array:
        features, trend = jnp.split(sums, [len(self.whitening)])
        return jnp.vstack([dot(self.whitening, features), trend])


expand = jax.jit(CenterBasis.expand)


def prior_variance(design: CenterFeatures, chunk: Data) -> tuple[Array, None]:
    """A chunk's share of tr(S²K)."""
    return jnp.sum(chunk.weight * design.kernel.diagonal(chunk.X, chunk.X.dtype)), None


def center_basis(design: CenterFeatures, whitening: Array, lam: Array, trace: Array) -> CenterBasis:
    """The basis at λ, or at the least λ that rounding allows where tr(S²K) = `trace`."""
    lam, least, rank = _limits(design, whitening, lam, trace)
    return CenterBasis(design, lam, whitening, least, rank)


@jax.jit
def _limits(design: CenterFeatures, whitening: Array, lam: Array, trace: Array) -> tuple[Array, Array, Array]:
    limits = jnp.finfo(trace.dtype)
    least = lax.stop_gradient(trace) * (16 * float(limits.eps) / len(whitening) ** 0.5) + limits.tiny**0.5
    jitter = design.jitter * design.kernel.diagonal(design.centers, trace.dtype)
    shares = jnp.where(jitter > 0, 1 - jitter * jnp.sum(whitening**2, axis=0), 0)
    rank = jnp.round(shares.sum()).astype(int) + design.unpenalised(int).sum()
    return jnp.maximum(lam.astype(trace.dtype), least), least, rank


def draw_rows(data: Data, count: int) -> Array:
    """The number of one row from each of `count` equal runs of the rows of positive weight. It never varies."""
    weight = concrete(data.weight)
    if weight is None:
        seen = jnp.cumsum(data.weight > 0)
        return jnp.searchsorted(seen, _ranks(seen[-1], min(count, len(seen))), side="right")
    starts = range(0, len(weight), _SCAN_ROWS)
    before = np.cumsum([0, *(np.count_nonzero(weight[start : start + _SCAN_ROWS]) for start in starts)])
    ranks = np.split(drawn := _ranks(before[-1], min(count, before[-1])), np.searchsorted(drawn, before[1:-1]))
    index = [
        start + np.flatnonzero(weight[start : start + _SCAN_ROWS])[rank - skipped]
        for start, skipped, rank in zip(starts, before, ranks, strict=False)
    ]
    return np.concatenate(index)


def _ranks(total: Array, count: int) -> Array:
    steps = np.arange(count + 1)
    edges = steps * (total // count) + steps * (total % count) // count
    return edges[:-1] + np.random.RandomState(0).randint(1 << 30, size=count) % namespace(edges).maximum(
        edges[1:] - edges[:-1], 1
    )
