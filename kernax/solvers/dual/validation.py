"""Held-out residuals from a factor, and their derivatives.

With P = B⁻¹ less the trend's share and α = PY, the residuals of fold f under a fit to the other folds are
P[f, f]⁻¹ α[f], and P[f, f]⁻¹ is their covariance. Every derivative follows from dP = −P dB P.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kernax.arrays import Array, dot, xp
from kernax.engine import on_host, with_reverse_rule
from kernax.linalg.cross import multiply
from kernax.linalg.system import System, outer_tiles
from kernax.linalg.tiles import TileFunction, map_rows, pad_rows, padded_size, tile_side
from kernax.parameters import replace
from kernax.solvers.base import Folds, HeldOut, nan_unless
from kernax.solvers.dual.detrending import Detrended, Scaled, detrend, scaled
from kernax.solvers.dual.evidence import Solved
from kernax.solvers.dual.factor import Factoriser
from kernax.solvers.folds import block_cotangents, block_diagonal, fold_blocks, fold_covariances, times_blocks
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data

# From the cotangents of the residuals and variances, and a mixture (t,) of the outputs, to the gradient (p,) and the
# Jacobian (N, p) of the mixed residuals. Parameters are ordered as in `System.derivatives`.
Derivatives = Callable[[HeldOut, Array], tuple[Array, Array]]


class CrossValidation(NamedTuple):
    """P, and the held-out residuals and variances of the scaled rows, with the `covariances` of the folds."""

    precision: Array
    fitted: Detrended
    covariances: Any
    held_out: HeldOut
    ok: Array

    @staticmethod
    def of(solver: Factoriser, inputs: Scaled, folds: Folds) -> CrossValidation:
        """Hold out each fold in turn, from one factorisation."""
        factor, fitted, ok = Solved.of(solver, inputs)
        whole, left = factor.whole_inverse(ok), dot(fitted.solved_basis, fitted.inverse_gram)
        blocks = fold_blocks(folds, whole)
        covariances = fold_covariances(folds, blocks, left, fitted.solved_basis, inputs.system.active)
        held_out = HeldOut(
            times_blocks(folds, covariances, fitted.alpha), block_diagonal(folds, covariances, len(left))
        )
        precision = whole - dot(left, fitted.solved_basis.T) if left.size else whole
        return CrossValidation(precision, fitted, covariances, nan_unless(ok, held_out), ok)

    def cotangents(self, folds: Folds, slopes: HeldOut) -> tuple[TileFunction, Array, Array]:
        """B's cotangent −PDP − (uαᵀ + αuᵀ)/2, with those of Y (u) and of H. D is the cotangent of P's blocks."""
        P, (alpha, beta, solved_basis, inverse_gram) = self.precision, self.fitted
        d_alpha, size = times_blocks(folds, self.covariances, slopes.residual), tile_side(len(P))
        blocks = block_cotangents(folds, self.covariances, self.held_out.residual, d_alpha, slopes.variance)
        PD, u, left = times_blocks(folds, blocks, P, symmetric=True), dot(P, d_alpha), dot(solved_basis, inverse_gram)
        sandwich, low_rank = (
            outer_tiles(PD, P, size),
            outer_tiles(xp.hstack([u, alpha]) / 2, xp.hstack([alpha, u]), size),
        )
        d_H = -2 * dot(PD, left) - dot(u, beta.T) - dot(alpha, dot(d_alpha.T, left))
        return lambda i, j: -sandwich(i, j) - low_rank(i, j), u, d_H


def unscaled(system: System, held_out: HeldOut) -> HeldOut:
    """Residuals and variances of the rows as they were given. The map is its own transpose."""
    root = xp.where(system.active, system.root_weight, 1)
    return HeldOut(held_out.residual / root[:, None], held_out.variance / root**2)


def linearise_folds(solver: Factoriser, problem: Problem, folds: Folds) -> tuple[HeldOut, Derivatives]:
    """Cross-validation with its derivatives. The Jacobian holds the folds' covariances fixed, and so costs O(pn²)."""
    inputs = scaled(problem, for_derivatives=True)
    system, state = inputs.system, CrossValidation.of(solver, inputs, folds)

    def derivatives(slopes: HeldOut, mixture: Array) -> tuple[Array, Array]:
        cotangent = state.cotangents(folds, unscaled(system, slopes))[0]
        gradient, U = system.derivatives(cotangent, dot(state.fitted.alpha, mixture))
        jacobian = -times_blocks(folds, state.covariances, dot(state.precision, U))
        return gradient, unscaled(system, HeldOut(jacobian, slopes.variance)).residual

    return unscaled(system, state.held_out), derivatives


def linearise_holdout(solver: Factoriser, problem: Problem, validation: Data) -> tuple[Array, Derivatives]:
    """The residuals of validation rows with their derivatives, from the system of all rows together.

    With A the matrix that maps Y to the predictions, a residual changes by [A, −I] dB [α; 0].
    """
    inputs, dtype = scaled(problem), problem.dtype
    system, (factor, fitted, ok) = inputs.system, Solved.of(solver, inputs)
    X, basis, root = validation.X, problem.trend.basis(validation.X, dtype), system.root_weight[:, None]

    def across(rows: Array, columns: Array, V: Array) -> Array:
        return map_rows(lambda chunk: multiply(system.kernel, chunk, columns, V), rows, X.dtype, light=True)

    def predict(fitted: Detrended) -> Array:
        return across(X, system.X, root * fitted.alpha) + dot(basis, fitted.beta)

    def refit(Y: Array) -> Detrended:
        return detrend(Y, inputs.H, xp.hstack([factor.solve(Y), fitted.solved_basis]))

    def derivatives(slopes: HeldOut, mixture: Array) -> tuple[Array, Array]:
        u = refit(root * across(system.X, X, slopes.residual)).alpha
        u += dot(fitted.solved_basis, dot(fitted.inverse_gram, dot(basis.T, slopes.residual)))
        start, rows = len(root), len(root) + len(X)
        total = rows if on_host() else padded_size(rows)
        roots = pad_rows(xp.append(system.root_weight, (validation.weight > 0).astype(dtype)), total)
        joint = replace(system, X=pad_rows(xp.vstack([system.X, X]), total, "edge"), root_weight=roots)
        left, alpha = pad_rows(xp.vstack([u, -slopes.residual]), total), pad_rows(fitted.alpha, total)
        cotangent = outer_tiles(xp.hstack([left, alpha]) / 2, xp.hstack([alpha, left]), joint.size)
        gradient, U = joint.derivatives(cotangent, dot(alpha, mixture))
        return gradient, predict(refit(U[:start])) - U[start:rows]

    return nan_unless(ok, (validation.y - problem.trend.offset).astype(dtype) - predict(fitted)), derivatives


def _forward(inputs: Scaled, solver: Factoriser, folds: Folds) -> tuple[tuple, CrossValidation]:
    state = CrossValidation.of(solver, inputs, folds)
    return state.held_out[:2], state


def _backward(state: CrossValidation, slopes: tuple, wanted: Scaled, inputs: Scaled, _: Any, folds: Folds) -> Scaled:
    cotangent, d_Y, d_H = state.cotangents(folds, HeldOut(*slopes))
    return nan_unless(state.ok, Scaled(inputs.system.pull_back(cotangent, wanted.system), d_Y, d_H))


direct_folds = with_reverse_rule(_forward, _backward)
