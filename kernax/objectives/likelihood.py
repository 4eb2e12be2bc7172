"""The marginal likelihood."""

from typing import ClassVar

import numpy as np

from kernax.arrays import Array, xp
from kernax.model import Ridge
from kernax.objectives.base import Expansion, Loss, Objective
from kernax.solvers.base import Evidence, Job
from kernax.solvers.dual.evidence import expand_evidence
from kernax.solvers.rows import Data


def negative_log_likelihood(quadratic: Array, logdet: Array, rows: Array, scale: Array) -> Array:
    """−log p(y) for each output, from rᵀA⁻¹r, log det A and the number of rows with positive weight."""
    scale = scale.astype(quadratic.dtype)
    return (quadratic / scale + logdet + rows.astype(quadratic.dtype) * xp.log(2 * np.pi * scale)) / 2


class LikelihoodLoss(Loss):
    """`MarginalLikelihood` bound to data."""

    job: ClassVar[Job] = "evidence"
    has_sure_curvature: ClassVar[bool] = True

    def __call__(self, model: Ridge) -> Array:
        solver, problem = self.at(model)
        return self._total(model, solver.evidence(problem))

    def expand(self, model: Ridge) -> Expansion:
        halves = xp.full(self.problem.data.y.shape[1], 0.5, self.problem.dtype)
        slopes = Evidence(halves / model.scale.astype(halves.dtype), halves.sum())
        terms, gradient, curvature, coupling = expand_evidence(*self.factoriser_at(model), slopes)
        misfit, rows = terms.quadratic * slopes.quadratic, xp.sum(self.problem.data.weight > 0)
        expansion = Expansion(self._total(model, terms), gradient, curvature)
        return expansion.with_scale(model.scale, rows / 2 - misfit, misfit, coupling)

    def coefficients(self, model: Ridge) -> Array:
        """α, (N, t): what the model leaves unexplained."""
        solver, problem = self.at(model)
        return solver.fit(problem).posterior.coefficients()

    @property
    def has_natural_units(self) -> bool:
        return True

    def in_nats(self, value: float, reference: float) -> tuple[float, float]:
        return value, 1.0

    def tolerance_factor(self) -> float:
        return float(np.clip(self.problem.data.y.size / 512, 0.1, max(1.0, self.problem.data.y.size / 4096)))

    def _total(self, model: Ridge, terms: Evidence) -> Array:
        return xp.sum(negative_log_likelihood(*terms, xp.sum(self.problem.data.weight > 0), model.scale))


class MarginalLikelihood(Objective):
    """−log p(y) = ½ (rᵀC⁻¹r + log det C + n log 2π), summed over outputs.

    C = scale · (K + λ / weight), and r is y less the mean that fits it best. Rows of weight zero do not count.

    Example:
        >>> import kernax as kx
        >>> float(kx.MarginalLikelihood()(kx.Ridge(kx.RBF(), lam=1.0), [0.0], [0.0]).round(4))  # ½ log 4π
        1.2655
    """

    is_likelihood: ClassVar[bool] = True

    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> LikelihoodLoss:
        return LikelihoodLoss.of(model, data)
