"""The likelihood's terms and the blocks of B⁻¹, with their derivatives.

Factors are never differentiated. Each rule gives the cotangent of B in closed form, which is then pulled back through
the kernel one tile at a time.
"""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp

from kernax.linalg.system import System, outer_tiles
from kernax.linalg.tiles import dense
from kernax.precision import Array, dot, safe_sqrt
from kernax.solvers.base import Folds, nan_unless, residual_limit
from kernax.solvers.dual.detrending import detrend
from kernax.solvers.dual.factor import Factor, relative_norm
from kernax.solvers.folds import fold_blocks, times_blocks

if TYPE_CHECKING:
    from kernax.solvers.dual.solver import DualSolver


def _trustworthy(system: System, factor: Factor, solved: Array, R: Array) -> Array:
    """A stable solve leaves a residual near eps·|B||α|, which can be bounded without another pass over K."""
    rounding = jnp.finfo(system.dtype).eps * relative_norm(system.diagonal()[:, None] * solved, R)
    return factor.invertible() & (rounding <= residual_limit(system.dtype))


def average_information(system: System, factor: Factor, alpha: Array, quadratic: Array, scale: Array) -> Array:
    """The curvature that `evidence_with_curvature` describes."""
    if scale is None:
        return None
    # Each output estimates the same information, so the strongest stands in for all.
    strongest = jnp.argmax(quadratic / scale)
    column = alpha[:, strongest] * safe_sqrt(jnp.sum(quadratic / scale) / quadratic[strongest]).astype(alpha.dtype)
    slopes = jax.tree.leaves(system.sensitivities(column))
    return factor.gram(jnp.hstack([leaf.reshape(len(alpha), -1).astype(alpha.dtype) for leaf in slopes])) / 2


def _evidence_forward(_: Any, inputs: tuple, solver: "DualSolver", scale: Array) -> tuple[tuple, tuple]:
    system, Y, H = inputs
    factor, R = solver.factorise(system), jnp.hstack([Y, H])
    solved = factor.solve(R)
    fitted = detrend(Y, H, solved)
    quadratic = jnp.sum((Y - dot(H, fitted.beta)) * fitted.alpha, axis=0)
    ok = _trustworthy(system, factor, solved, R)
    curvature = average_information(system, factor, fitted.alpha, quadratic, scale)
    solves_done = ok if curvature is None else ok | jnp.isnan(curvature[0, 0])
    return (*nan_unless(ok, (quadratic, factor.logdet())), curvature), (factor.only_if(solves_done), fitted, ok)


@eqx.filter_custom_vjp
def direct_evidence(inputs: tuple, solver: "DualSolver", scale: Array) -> tuple:
    return _evidence_forward(None, inputs, solver, scale)[0]


direct_evidence.def_fwd(_evidence_forward)


@direct_evidence.def_bwd
def _evidence_backward(saved: tuple, cotangents: tuple, wanted: tuple, inputs: tuple, *_: Any) -> tuple:
    # ∂ log det B = B⁻¹ and ∂ rᵀB⁻¹r = −ααᵀ. β is optimal, so its own change does not count.
    (factor, fitted, ok), system = saved, inputs[0]
    d_quadratic, d_logdet = (jnp.zeros((), system.dtype) if d is None else d for d in cotangents[:2])
    weighted = fitted.alpha * d_quadratic
    inverse, outer = factor.inverse_tiles(), outer_tiles(weighted, fitted.alpha, system.size)
    d_system = system.pull_back(lambda i, j: d_logdet * inverse(i, j) - outer(i, j), wanted[0])
    return nan_unless(ok, (d_system, 2 * weighted, -2 * dot(weighted, fitted.beta.T)))


def _solve_with_blocks_forward(_: Any, inputs: tuple, solver: "DualSolver", folds: Folds) -> tuple[tuple, tuple]:
    system, R = inputs
    factor = solver.factorise(system)
    solved = factor.solve(R)
    ok = _trustworthy(system, factor, solved, R)
    inverse = dense(factor.only_if(ok).inverse_tiles(), len(R), system.size, system.dtype)
    return (nan_unless(ok, solved), fold_blocks(folds, inverse)), (inverse, solved, ok)


@eqx.filter_custom_vjp
def solve_with_blocks(inputs: tuple, solver: "DualSolver", folds: Folds) -> tuple:
    """B⁻¹R, and the diagonal blocks of B⁻¹ that belong to the folds."""
    return _solve_with_blocks_forward(None, inputs, solver, folds)[0]


solve_with_blocks.def_fwd(_solve_with_blocks_forward)


@solve_with_blocks.def_bwd
def _solve_with_blocks_backward(
    saved: tuple, cotangents: tuple, wanted: tuple, inputs: tuple, _: Any, folds: Folds
) -> tuple:
    # With D the blocks' cotangent and u = B⁻¹ · (the solve's), B's is −B⁻¹DB⁻¹ − (uαᵀ + αuᵀ)/2.
    (inverse, solved, ok), system = saved, inputs[0]
    d_solved, d_blocks = cotangents
    u = jnp.zeros_like(solved) if d_solved is None else dot(inverse, d_solved)
    low_rank = outer_tiles(jnp.hstack([u, solved]) / 2, jnp.hstack([solved, u]), system.size)
    sandwich = outer_tiles(times_blocks(folds, inverse, d_blocks), inverse, system.size)
    return nan_unless(ok, (system.pull_back(lambda i, j: -sandwich(i, j) - low_rank(i, j), wanted[0]), u))
