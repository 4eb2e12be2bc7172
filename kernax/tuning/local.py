"""What a loss's slope and curvature at one model say: how far tuning has flattered it, and what more it could gain."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from kernax.arrays import Array, dot, xp
from kernax.model import Ridge
from kernax.objectives import KFold, LeaveOneOut, MarginalLikelihood, Objective
from kernax.objectives.cross_validation import CrossValidationLoss
from kernax.precision import entry_point
from kernax.solvers.base import HeldOut
from kernax.solvers.dual.validation import linearise_folds
from kernax.solvers.rows import Data
from kernax.tuning.evaluator import Evaluator, Point
from kernax.tuning.size import idle_parameters
from kernax.tuning.space import Space

# One linear step cannot be trusted past this much of a row's own influence on the parameters.
_MOST_INFLUENCE = 0.6

# The parameters' influence on a row's log variance, over that on its standardised residual, as it typically is.
_VARIANCE_SHARE = 0.1

# The curvature given to a parameter that neither the data nor a prior holds.
_LEAST_CURVATURE = 1e-2


class LeftOut(NamedTuple):
    """f at each row, from the other rows: its mean (n, t) and its variance at scale 1 (n,). `fitted` is from all."""

    mean: np.ndarray
    variance: np.ndarray
    fitted: np.ndarray

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self)


class Local:
    """An objective's second-order expansion in the free parameters, about a model that `Ridge.observing` gave."""

    @entry_point
    def __init__(
        self,
        model: Ridge,
        data: Data,
        priors: Mapping,
        frozen: Sequence[str],
        objective: Objective = MarginalLikelihood(),
        tick: Callable[[], Any] = lambda: None,
    ):
        held = [*frozen, *idle_parameters(model, data)]
        self.space = Space.of(model, data, held, {}, priors, False, declared_only=True)
        self.evaluator = Evaluator(self.space, objective.bind(model, data, data.y.shape[1:]), tick)
        self.move_to(self.evaluator(self.space.vector(model)))

    def move_to(self, point: Point) -> None:
        """Expand about another of the evaluator's points."""
        self.point, identity = point, np.eye(len(point.vector))
        self.covariance = 0 * identity
        if point.curvature is not None and np.isfinite(point.value):
            self.covariance = np.linalg.inv(point.curvature + _LEAST_CURVATURE * identity)

    @property
    def log_evidence(self) -> float:
        """log p(y) with the parameters integrated out, by Laplace's approximation. Each must have a prior.

        A changepoint's location is not integrated: its optimum is a gap between rows, which has no curvature.
        """
        kept = [i for slot in self.space.slots if slot.field != "location" for i in range(slot.start, slot.span.stop)]
        return float(np.linalg.slogdet(2 * np.pi * self.covariance[np.ix_(kept, kept)])[1] / 2 - self.point.value)

    def promises(self, pattern: str) -> bool:
        """A score test: whether tuning the parameters that match should gain clearly more than it would by chance."""
        matched = [fnmatchcase(slot.path, pattern) for slot in self.space.slots for _ in np.ndindex(slot.shape)]
        # A direction that nothing holds can gain nothing by chance.
        stiffness = np.maximum(self.space.expand_penalty(self.point.vector)[2], _LEAST_CURVATURE)
        chance = max(np.sum(1 - stiffness * self.covariance.diagonal(), where=matched), 0) / 2
        return bool(self.point.gradient @ self.covariance @ self.point.gradient / 2 > chance + 3 * chance**0.5 + 1)

    def influence(self, jacobian: np.ndarray) -> np.ndarray:
        """JᵢH⁻¹Jᵢᵀ for each row of a Jacobian (n, p) in the kernel's parameters and λ."""
        J = dot(jacobian, self.evaluator.chain(self.point.vector)[: jacobian.shape[1]])
        return np.sum(dot(J, self.covariance) * J, axis=1)


@entry_point
def leave_out(model: Ridge, data: Data, groups: np.ndarray | None, tuned: Local | None) -> LeftOut:
    """Each row, or each group of rows, as the others predict it. It is not finite if the system is singular.

    log p(y) = log p(the others) + log p(yᵢ | the others). So had row i been left out of tuning too, the parameters
    would lie one Newton step away, which turns its residual r into r / (1 − JᵢH⁻¹Jᵢᵀ), for the slopes J of the
    standardised residuals and the curvature H at the `tuned` optimum.
    """
    loss = (LeaveOneOut() if groups is None else KFold(groups=groups)).bind(model, data, data.y.shape[1:])
    start = None if tuned is None or not loss.problem.on_host else tuned.evaluator.loss.start
    linearise = tuned is not None and loss.solver.factors_kernel
    found = cast(CrossValidationLoss, loss.started(start)).run(_with_slopes if linearise else _without_slopes, model)
    (residual, variance, unexplained), sites, J = _unpadded(found, len(data.X))
    noise = model.lam / sites.weight
    inflation = np.ones(len(residual))
    if tuned is not None and J is not None:
        with np.errstate(all="ignore"):
            z, J = residual / np.sqrt(variance)[:, None], J / np.sqrt(variance * model.latent_scale.mean())[:, None]
            # The part along the residuals is a change of their variances, which moves no prediction.
            along = z[:, np.argmax(np.sum(z**2, axis=0))]
            J = np.nan_to_num(J - np.outer(along, along @ J / (along @ along)))
            # The same change inflates each row's slopes, in proportion to its residual.
            spurious = _VARIANCE_SHARE * along**2 / model.scale.mean() * model.likelihood.has_noise
            inflation = 1 / (1 - np.minimum(tuned.influence(J) / (1 + spurious), _MOST_INFLUENCE))
    fitted = sites.y - residual * (noise / variance)[:, None]
    return LeftOut(sites.y - inflation[:, None] * residual, np.maximum(variance - noise, 0) + unexplained, fitted)


def _unpadded(found: tuple, rows: int) -> tuple:
    return jax.tree.map(lambda array: np.asarray(array, float)[:rows] if np.ndim(array) else array, found)


def _without_slopes(loss: CrossValidationLoss, model: Ridge) -> tuple[HeldOut, Data, None]:
    return *loss.validated(model, True), None


def _with_slopes(loss: CrossValidationLoss, model: Ridge) -> tuple[HeldOut, Data, Array]:
    solver, problem = loss.factoriser_at(model)
    held_out, derivatives = linearise_folds(solver, problem, loss.folds)
    sizes = xp.sum(held_out.residual**2 / held_out.variance[:, None], axis=0)
    mixture = (xp.arange(len(sizes)) == sizes.argmax()).astype(sizes.dtype)
    return held_out, problem.data, derivatives(HeldOut(0 * held_out.residual, 0 * held_out.variance), mixture)[1]
