"""The likelihood's terms from a factor, and their derivatives.

Factors are never differentiated. The cotangent of B has a closed form, which is pulled back through the kernel one
tile at a time: by JAX for a user's `grad`, and by `System.derivatives` for the tuner.
"""

from typing import NamedTuple

from kernax.arrays import Array, dot, safe_sqrt, xp
from kernax.engine import with_reverse_rule
from kernax.linalg.system import outer_tiles
from kernax.linalg.tiles import TileFunction, tile_side
from kernax.solvers.base import Evidence, nan_unless, residual_limit
from kernax.solvers.dual.detrending import Detrended, Scaled, detrend, scaled
from kernax.solvers.dual.factor import Factor, Factoriser, Inverse, relative_norm
from kernax.solvers.problem import Problem


class Solved(NamedTuple):
    """B factored and the trend fitted, and whether those can be trusted."""

    factor: Factor
    fitted: Detrended
    ok: Array

    @staticmethod
    def of(solver: Factoriser, inputs: Scaled) -> Solved:
        """Solve for Y and H."""
        system, Y, H = inputs
        factor, R = solver.factorise(system), xp.hstack([Y, H])
        solved = factor.solve(R)
        # A stable solve leaves a residual near eps·|B||α|, which can be bounded without another pass over K.
        rounding = xp.finfo(system.dtype).eps * relative_norm(system.diagonal()[:, None] * solved, R)
        return Solved(factor, detrend(Y, H, solved), factor.invertible() & (rounding <= residual_limit(system.dtype)))

    def evidence(self, inputs: Scaled) -> Evidence:
        """The terms, with log det B."""
        quadratic = xp.sum((inputs.Y - dot(inputs.H, self.fitted.beta)) * self.fitted.alpha, axis=0)
        return nan_unless(self.ok, Evidence(quadratic, self.factor.logdet()))

    def cotangent(self, inverse: Inverse, slopes: Evidence) -> TileFunction:
        """∂ log det B = B⁻¹ and ∂ rᵀB⁻¹r = −ααᵀ. β is optimal, so its own change does not count."""
        alpha = self.fitted.alpha
        outer = outer_tiles(alpha * slopes.quadratic, alpha, tile_side(len(alpha)))
        return lambda i, j: slopes.logdet * inverse.tile(i, j) - outer(i, j)


def unweighted(terms: Evidence, problem: Problem) -> Evidence:
    """The terms with log det (K + λ / weight) in place of log det B."""
    weight = xp.where(problem.data.weight > 0, problem.data.weight, 1)
    return terms._replace(logdet=terms.logdet - xp.sum(xp.log(weight)).astype(terms.logdet.dtype))


def strongest(shares: Array) -> Array:
    """A mixture (t,) of the outputs that is the one with the largest share, scaled up to stand for them all."""
    best = xp.argmax(shares)
    return xp.where(xp.arange(len(shares)) == best, safe_sqrt(shares.sum() / shares[best]), 0).astype(shares.dtype)


def expand_evidence(solver: Factoriser, problem: Problem, slopes: Evidence) -> tuple[Evidence, Array, Array, Array]:
    """The terms, and the gradient and curvature of their sum weighted by `slopes`, as `System.derivatives` orders them.

    The curvature is the average-information matrix ½ UᵀB⁻¹U / scale, with U[:, i] = (∂B/∂θᵢ) α. It costs O(pn²).
    The last result is its row for log scale, ½ Uᵀα / scale.
    """
    solved = Solved.of(solver, inputs := scaled(problem, for_derivatives=True))
    terms, inverse = solved.evidence(inputs), solved.factor.inverse(solved.ok)
    mixture = strongest(terms.quadratic * slopes.quadratic) * xp.sqrt(slopes.quadratic)
    v = dot(solved.fitted.alpha, mixture)
    gradient, U = inputs.system.derivatives(solved.cotangent(inverse, slopes), v)
    return unweighted(terms, problem), gradient, inverse.gram(U), dot(v, U)


def _forward(inputs: Scaled, solver: Factoriser) -> tuple[Evidence, Solved]:
    solved = Solved.of(solver, inputs)
    return solved.evidence(inputs), solved


def _backward(solved: Solved, slopes: Evidence, wanted: Scaled, inputs: Scaled, _: Factoriser) -> Scaled:
    d_system = inputs.system.pull_back(solved.cotangent(solved.factor.inverse(solved.ok), slopes), wanted.system)
    d_Y = 2 * solved.fitted.alpha * slopes.quadratic
    return nan_unless(solved.ok, Scaled(d_system, d_Y, -dot(d_Y, solved.fitted.beta.T)))


direct_evidence = with_reverse_rule(_forward, _backward)
