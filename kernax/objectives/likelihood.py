"""The marginal likelihood."""

from typing import Any, ClassVar, NamedTuple, cast

import jax
import numpy as np

from kernax.arrays import Array, transforming, xp
from kernax.model import Ridge
from kernax.model.stacked import Stack
from kernax.objectives.base import Expansion, Loss, Objective
from kernax.objectives.sites import expand_at_sites, in_model_order
from kernax.parameters import replace
from kernax.solvers.base import Evidence, Job
from kernax.solvers.dual.evidence import expand_evidence
from kernax.solvers.dual.factor import Factoriser
from kernax.solvers.dual.forward_mode import weighted_evidence
from kernax.solvers.innovations import SequentialSolver
from kernax.solvers.problem import Problem
from kernax.solvers.rows import Data


def negative_log_likelihood(quadratic: Array, logdet: Array, rows: Array, scale: Array) -> Array:
    """−log p(y) for each output, from rᵀA⁻¹r, log det A and the number of rows with positive weight."""
    scale = scale.astype(quadratic.dtype)
    return (quadratic / scale + logdet + rows.astype(quadratic.dtype) * xp.log(2 * np.pi * scale)) / 2


class Terms(NamedTuple):
    """−log p(y) = ½ Σ (errors² + logs + log 2π) + Σ remainder.

    `errors` (N, t) are standardised, and `logs` (N, t) or (N, 1) are of their variances.
    """

    value: float
    errors: Array
    logs: Array
    remainder: Array | None
    state: Array | None


class LikelihoodLoss(Loss):
    """`MarginalLikelihood` bound to data."""

    job: ClassVar[Job] = "evidence"

    @property
    def has_sure_curvature(self) -> bool:
        return True

    def __call__(self, model: Ridge) -> Array:
        solver, problem, state = self.settled(model, for_evidence=True)
        problem, remainder = self._at_sites(model, problem, state)
        if not (transforming() and solver.factors_kernel):
            return self._total(model, solver.evidence(problem), remainder)
        # The loss is linear in the terms.
        slopes = self._slopes(model, problem)
        rest = self._total(model, jax.tree.map(xp.zeros_like, slopes), remainder)
        return rest + weighted_evidence(solver, problem, slopes, model.likelihood.core.is_conjugate)

    def _slopes(self, model: Ridge, problem: Problem) -> Evidence:
        """The loss's derivatives in its terms."""
        halves = xp.full(outputs := problem.data.y.shape[1], 0.5, problem.dtype)
        rank = model.likelihood.core.rank(outputs)
        return Evidence(halves / model.latent_scale.astype(halves.dtype), xp.asarray(rank / 2, halves.dtype))

    def _at_sites(self, model: Ridge, problem: Problem, state: Array) -> tuple[Problem, Array | None]:
        if self.is_plain:
            return problem, None
        data = model.core_at(problem.data).sites(problem.data, state, problem.dtype).data
        return replace(problem, data=data), model.sites(self.problem.data, state).remainder.sum()

    def expand(self, model: Ridge) -> Expansion:
        solver, problem, state = self.settled(model, for_evidence=True)
        problem, remainder = self._at_sites(model, problem, state)
        outputs, scale = problem.data.y.shape[1], model.latent_scale
        slopes, rank = self._slopes(model, problem), model.likelihood.core.rank(outputs)
        if self.is_plain:
            terms, gradient, curvature, coupling = expand_evidence(cast(Factoriser, solver), problem, slopes)
        else:
            found = expand_at_sites(model, self.problem.data, state, cast(Factoriser, solver), problem, slopes)
            terms, gradient, curvature, coupling = found
        misfit, rows = terms.quadratic * slopes.quadratic, xp.sum(self.problem.data.weight > 0)
        expansion = Expansion(self._total(model, terms, remainder), gradient, curvature)
        expansion = expansion.with_scale(scale, rows * rank / outputs / 2 - misfit, misfit, coupling)
        return expansion if self.is_plain else in_model_order(model, expansion)._replace(state=state)

    def terms(self, model: Ridge, state: Array | None = None) -> Terms:
        """The loss row by row, by a sequential solver, with the likelihood in its own state or else in this one."""
        if state is None:
            solver, problem, state = self.settled(model, for_evidence=True)
        else:
            solver, problem = self.posed(model)
        problem, remainder = self._at_sites(model, problem, state)
        fitted, scale = cast(SequentialSolver, solver).detrended(problem)[1], np.atleast_1d(model.scale)
        errors, logs = fitted.errors * np.sqrt(fitted.precision[:, None] / scale), fitted.log_variances()[:, None]
        logs = logs + np.log(scale) * (fitted.precision[:, None] > 0)
        rest = None if self.is_plain else model.sites(self.problem.data, state).remainder
        return Terms(float(self._total(model, fitted.evidence(), remainder)), errors, logs, rest, state)

    def coefficients(self, model: Ridge) -> Array:
        """α, (N, t): what the model leaves unexplained."""
        solver, problem = self.at(model)
        return solver.fit(problem).posterior.coefficients()

    @property
    def has_natural_units(self) -> bool:
        return True

    def in_nats(self, value: Any, reference: Any) -> tuple[Any, Any]:
        return value, 1.0

    def tolerance_factor(self) -> float:
        return float(np.clip(self.problem.data.y.size / 512, 0.1, max(1.0, self.problem.data.y.size / 4096)))

    def _total(self, model: Ridge, terms: Evidence, remainder: Array | None) -> Array:
        rows, outputs = xp.sum(self.problem.data.weight > 0), len(terms.quadratic)
        if remainder is None:
            return xp.sum(negative_log_likelihood(*terms, rows, model.scale))
        share = model.likelihood.core.rank(outputs) / outputs
        losses = negative_log_likelihood(terms.quadratic, terms.logdet * share, rows * share, model.latent_scale)
        return xp.sum(losses) + remainder.astype(losses.dtype)


class MarginalLikelihood(Objective):
    """−log p(y) = ½ (rᵀC⁻¹r + log det C + n log 2π), summed over outputs.

    C = scale · (K + λ / weight), and r is y less the mean that fits it best. Rows of weight zero do not count.
    Under another likelihood it is that likelihood's own: exact, Laplace's approximation, or a bound.

    Examples:
        >>> import kernax as kx
        >>> float(kx.MarginalLikelihood()(kx.Ridge(kx.RBF(), lam=1.0), [0.0], [0.0]).round(4))  # ½ log 4π
        1.2655
    """

    is_likelihood: ClassVar[bool] = True

    def for_stack(self, stack: Stack) -> Objective:
        return self

    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> LikelihoodLoss:
        return LikelihoodLoss.of(model, data)
