"""From a problem to the system B, and from its solves to the trend and α."""

from typing import NamedTuple

import jax.numpy as jnp

from kernax.linalg.system import System
from kernax.precision import Array, dot, full_precision, safe_sqrt
from kernax.solvers.problem import Problem


def scaled(problem: Problem) -> tuple[System, Array, Array]:
    """The system B, with S(y − offset) and SH."""
    data, dtype = problem.data, problem.dtype
    root = safe_sqrt(data.weight).astype(dtype)
    Y = root[:, None] * (data.y - problem.trend.offset).astype(dtype)
    return (
        System(problem.kernel, problem.lam, data.X, root, data.rows),
        Y,
        root[:, None] * problem.trend.basis(data.X, dtype),
    )


class Detrended(NamedTuple):
    """Generalised least squares: β = G⁻¹HᵀB⁻¹Y with G = HᵀB⁻¹H, and α = B⁻¹(Y − Hβ)."""

    alpha: Array
    beta: Array
    solved_basis: Array
    inverse_gram: Array


def detrend(Y: Array, H: Array, solved: Array, unexplained: Array = None) -> Detrended:
    """Estimate the trend from `solved` = B⁻¹[Y, H]."""
    solved_y, solved_basis = solved[:, : Y.shape[1]], solved[:, Y.shape[1] :]
    unexplained = jnp.zeros_like(H) if unexplained is None else unexplained
    gram = dot(H.T, solved_basis + unexplained)
    # A column of zeros in H gets the coefficient 0.
    gram = gram + jnp.diag(jnp.all(H == 0, axis=0).astype(gram.dtype))
    with full_precision():
        inverse_gram = 1 / gram if H.shape[1] <= 1 else jnp.linalg.inv(gram)
    # Hᵀ(B⁻¹Y) rather than (B⁻¹H)ᵀY keeps α orthogonal to H however loosely B was solved.
    beta = dot(inverse_gram, dot(H.T, solved_y) + dot(unexplained.T, Y))
    return Detrended(solved_y - dot(solved_basis, beta), beta, solved_basis, inverse_gram)
