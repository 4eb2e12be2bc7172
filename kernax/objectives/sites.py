"""The marginal likelihood's derivatives where the solver's targets and weights depend on the model."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, dot, safe_sqrt, transforming, xp
from kernax.likelihoods import Likelihood
from kernax.linalg.system import outer_tiles
from kernax.linalg.tiles import tiles_of
from kernax.model import Ridge
from kernax.objectives.base import Expansion
from kernax.parameters import declared, replace
from kernax.solvers.base import Evidence
from kernax.solvers.dual.detrending import scaled, smooth
from kernax.solvers.dual.evidence import Solved, strongest, unweighted
from kernax.solvers.dual.factor import Factoriser, Inverse
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data

_DIFFERENCE_STEP = 1e-5


def _jacobian(function: Callable[[Likelihood], Array], likelihood: Likelihood) -> Array:
    """A function's slopes in the declared parameters, along a new last axis. The host takes central differences."""
    varied, fixed = eqx.partition(likelihood, declared(likelihood))
    leaves, structure = jax.tree.flatten(varied)
    vector, ends = xp.concatenate([np.empty(0), *map(xp.ravel, leaves)]), np.cumsum([leaf.size for leaf in leaves])

    def at(vector: Array) -> Array:
        parts = (part.reshape(leaf.shape) for part, leaf in zip(xp.split(vector, ends), leaves, strict=False))
        return function(eqx.combine(jax.tree.unflatten(structure, parts), fixed))

    if not leaves:
        return at(vector)[..., None][..., :0]
    if transforming():
        return jax.jacfwd(at)(vector)
    steps = np.diag(_DIFFERENCE_STEP * np.where(vector > 0, vector, 1 - vector))
    return np.stack([(at(vector + step) - at(vector - step)) / (2 * step.sum()) for step in steps], axis=-1)


def expand_at_sites(
    model: Ridge, observed: Data, state: Array, solver: Factoriser, problem: Problem, slopes: Evidence
) -> tuple[Evidence, Array, Array, Array]:
    """`expand_evidence` for a problem of sites, with the likelihood's parameters after λ."""
    solved = Solved.of(solver, inputs := scaled(problem, for_derivatives=True))
    system, terms, whole = inputs.system, solved.evidence(inputs), solved.factor.whole_inverse(solved.ok)
    alpha, lam, active, weight = solved.fitted.alpha, problem.lam, system.active, problem.data.weight[:, None]
    root, inverse = safe_sqrt(weight), Inverse(tiles_of(whole, system.size), lambda R: dot(R.T, dot(whole, R)))
    cotangent, slack = solved.cotangent(inverse, slopes), lam * whole.diagonal()
    d_targets = 2 * root * alpha * slopes.quadratic
    d_log_weights, d_lam = (lam * dot(alpha**2, slopes.quadratic) - slopes.logdet * slack) * active, xp.zeros(())

    smoother = partial(smooth, problem, partial(dot, whole), inputs.H, solved.fitted.solved_basis)
    leverage = ((1 - slack) * active).astype(problem.dtype)
    if response := model.core_at(observed).response(model.working(observed), state, leverage, smoother):
        # The mode moves too, which adds qᵀ dK α and uᵀ dg for the response u, with q = K⁻¹u and g = λSα.
        u, q = response[0], (response[1] / xp.where(root > 0, root, 1)).astype(problem.dtype)
        direct, moved = cotangent, outer_tiles(xp.hstack([q, alpha]) / 2, xp.hstack([alpha, q]), system.size)
        cotangent, d_lam = (lambda i, j: direct(i, j) + moved(i, j)), -xp.sum((root * u + q) * alpha)
        d_targets, d_log_weights = d_targets + weight * u, d_log_weights + xp.sum(u * lam * root * alpha, axis=1)

    def site_columns(likelihood: Likelihood) -> Array:
        (_, targets, weights), remainder = replace(model, likelihood=likelihood).sites(observed, state)
        return xp.vstack([targets.T, xp.log(xp.where(active, weights, 1)), remainder])

    J = _jacobian(site_columns, model.likelihood)
    scores = xp.sum(xp.vstack([d_targets.T, d_log_weights, active])[:, :, None] * J, axis=0)
    mixture = strongest(terms.quadratic * slopes.quadratic) * xp.sqrt(slopes.quadratic)
    gradient, U = system.derivatives(cotangent, v := dot(alpha, mixture))
    gradient = xp.concatenate([gradient[:-1], gradient[-1:] + d_lam, scores.sum(axis=0)])
    # Scaling the targets is like scaling B by the inverse square. What is not Gaussian bends as its rows' scores vary.
    own = -lam * v[:, None] * J[-2] - 2 * root * xp.sum(J[:-2] * mixture[:, None, None], axis=0)
    apart = xp.any(own != 0, axis=0) & model.likelihood.has_noise
    U = xp.hstack([U, (own * apart).astype(U.dtype)])
    bends = xp.pad(dot((scores * ~apart).T, scores * ~apart), (len(gradient) - len(apart), 0))
    return unweighted(terms, problem), gradient, inverse.gram(U) + bends, dot(v, U)


def in_model_order(model: Ridge, expansion: Expansion) -> Expansion:
    """From the order kernel, λ, likelihood, `latent_scale` to that of `expanded_parameters`."""
    own = sum(leaf.size for leaf in jax.tree.leaves(eqx.filter(model.likelihood, declared(model.likelihood))))
    count = len(expansion.gradient)
    rest, identity = count - own - model.latent_scale.size, np.eye(count)
    head, likelihood, scale = np.hsplit(identity, [rest, rest + own])
    if not model.likelihood.has_noise:
        head, scale = head - scale * identity[rest - 1, :rest] / model.lam**2, np.zeros((count, model.scale.size))
    chain = xp.hstack([head, scale, likelihood])
    return Expansion(expansion.value, dot(expansion.gradient, chain), dot(chain.T, dot(expansion.curvature, chain)))
