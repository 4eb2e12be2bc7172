"""The marginal likelihood."""

import jax.numpy as jnp
import numpy as np

from kernax.model import Ridge
from kernax.objectives.base import Loss, Objective
from kernax.precision import Array
from kernax.solvers.dual.solver import DualSolver
from kernax.solvers.problem import Data


def negative_log_likelihood(quadratic: Array, logdet: Array, rows: Array, scale: Array) -> Array:
    """−log p(y) for each output, from rᵀA⁻¹r, log det A and the number of rows with positive weight."""
    scale = scale.astype(quadratic.dtype)
    return (quadratic / scale + logdet + rows.astype(quadratic.dtype) * jnp.log(2 * np.pi * scale)) / 2


class LikelihoodLoss(Loss):
    """`MarginalLikelihood` bound to data."""

    def __call__(self, model: Ridge) -> Array:
        solver, problem = self.posed(model)
        return self._total(model, *solver.evidence(problem))

    def with_curvature(self, model: Ridge) -> tuple[Array, Array]:
        """The loss, and an approximate Hessian in the kernel's leaves and λ. For dual solvers."""
        solver, problem = self.posed(model)
        assert isinstance(solver, DualSolver)
        quadratic, logdet, curvature = solver.evidence_with_curvature(problem, model.scale.astype(problem.dtype))
        return self._total(model, quadratic, logdet), curvature

    @property
    def has_natural_units(self) -> bool:
        return True

    def in_nats(self, value: float, reference: float) -> tuple[float, float]:
        return value, 1.0

    def tolerance_factor(self) -> float:
        return float(np.clip(self.problem.data.y.size / 512, 0.1, max(1.0, self.problem.data.y.size / 4096)))

    def _total(self, model: Ridge, quadratic: Array, logdet: Array) -> Array:
        return jnp.sum(negative_log_likelihood(quadratic, logdet, jnp.sum(self.problem.data.weight > 0), model.scale))


class MarginalLikelihood(Objective):
    """−log p(y) = ½ (rᵀC⁻¹r + log det C + n log 2π), summed over outputs.

    C = scale · (K + λ / weight), and r is y less the mean that fits it best. Rows of weight zero do not count.

    Example:
        >>> import kernax as kx
        >>> float(kx.MarginalLikelihood()(kx.Ridge(kx.RBF(), lam=1.0), [0.0], [0.0]).round(4))  # ½ log 4π
        1.2655
    """

    @property
    def judges_scale(self) -> bool:
        return True

    def bind(self, model: Ridge, data: Data, output_shape: tuple[int, ...]) -> LikelihoodLoss:
        return LikelihoodLoss(*model.pose(data, "evidence"))
