"""From a problem to the system B, and from its solves to the trend and α."""

from collections.abc import Callable
from typing import NamedTuple

from kernax.arrays import Array, dot, inverse, safe_sqrt, xp
from kernax.linalg.host_system import system_of
from kernax.linalg.system import System
from kernax.solvers.problem import Problem


class Scaled(NamedTuple):
    """The system B, with Y = S(y − offset) and H = S · the trend's basis."""

    system: System
    Y: Array
    H: Array


def scaled(problem: Problem, for_derivatives: bool = False) -> Scaled:
    """The problem with its rows scaled by S."""
    data, dtype = problem.data, problem.dtype
    root = safe_sqrt(data.weight).astype(dtype)
    Y = root[:, None] * (data.y - problem.trend.offset).astype(dtype)
    H = root[:, None] * problem.trend.basis(data.X, dtype)
    system = system_of(problem.kernel, problem.lam, data.X, root)
    return Scaled(system.for_derivatives() if for_derivatives else system, Y, H)


class Detrended(NamedTuple):
    """Generalised least squares: β = G⁻¹HᵀB⁻¹Y with G = HᵀB⁻¹H, and α = B⁻¹(Y − Hβ)."""

    alpha: Array
    beta: Array
    solved_basis: Array
    inverse_gram: Array


def detrend(Y: Array, H: Array, solved: Array, unexplained: Array | None = None) -> Detrended:
    """Estimate the trend from `solved` = B⁻¹[Y, H]."""
    solved_y, solved_basis = solved[:, : Y.shape[1]], solved[:, Y.shape[1] :]
    if H.shape[1] == 0:
        return Detrended(solved_y, Y[:0], solved_basis, H[:0])
    unexplained = xp.zeros_like(H) if unexplained is None else unexplained
    gram = dot(H.T, solved_basis + unexplained)
    # A column of zeros in H gets the coefficient 0.
    gram = gram + xp.diag(xp.all(H == 0, axis=0).astype(gram.dtype))
    inverse_gram = inverse(gram)
    # Hᵀ(B⁻¹Y) rather than (B⁻¹H)ᵀY keeps α orthogonal to H however loosely B was solved.
    beta = dot(inverse_gram, dot(H.T, solved_y) + dot(unexplained.T, Y))
    return Detrended(solved_y - dot(solved_basis, beta), beta, solved_basis, inverse_gram)


def smooth(problem: Problem, solve: Callable[[Array], Array], H: Array, solved_basis: Array, y: Array) -> Array:
    """The fit to the targets y (N, t) at their own rows, y − λS⁻¹α, where `solve` applies B⁻¹. Unused rows get 0."""
    root = safe_sqrt(problem.data.weight)[:, None]
    Y = (root * y).astype(problem.dtype)
    alpha = detrend(Y, H, xp.hstack([solve(Y), solved_basis])).alpha
    return xp.where(root > 0, y - problem.lam * alpha / xp.where(root > 0, root, 1), 0)
