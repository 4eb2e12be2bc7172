"""A loss as a function of the vector of free parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kernax.model import Ridge
from kernax.objectives.base import Loss
from kernax.objectives.likelihood import LikelihoodLoss
from kernax.parameters import Module, parameters, replace
from kernax.precision import Array, to_numpy
from kernax.solvers.cholesky import least_pivot
from kernax.solvers.dual.solver import DualSolver
from kernax.tuning.space import Space, in_formula


class Point(NamedTuple):
    """One evaluation. `value`, `gradient` and `curvature` are in nats, with priors; `loss` is the objective's.

    A failed evaluation has an infinite `value`. `lam` includes the floor.
    """

    vector: np.ndarray
    loss: float
    value: float
    gradient: np.ndarray
    curvature: np.ndarray | None
    lam: np.ndarray


class Surface(Module):
    """The traceable part: the loss at a vector.

    Attributes:
        floor: λ is raised by this much of the largest k(x, x). Noise-free data then settles where K + λI can still be
            factored, instead of running into failed factorisations.
    """

    space: Space
    loss: Loss
    floor: Array

    def model(self, vector: Array) -> Ridge:
        model, problem = self.space.model(vector), self.loss.problem
        if self.floor is None:
            return model
        largest = jnp.max(model.kernel.diagonal(problem.data.X, problem.dtype) * problem.data.weight)
        lam, highest = model.lam + self.floor * largest, self.space.lam_limits[1]
        return replace(model, lam=lam - jax.lax.stop_gradient(jnp.maximum(lam - highest, 0)))

    @property
    def has_curvature(self) -> bool:
        dual = isinstance(self.loss, LikelihoodLoss) and isinstance(self.loss.solver, DualSolver)
        return dual and all(slot.declared for slot in self.space.slots)


@eqx.filter_jit
def _expand(surface: Surface, vector: Array, curved: bool) -> tuple:
    def loss(vector: Array) -> tuple[Array, tuple]:
        model = surface.model(vector)
        value, curvature = surface.loss.with_curvature(model) if curved else (surface.loss(model), None)  # type: ignore[attr-defined]
        return value, (curvature, model.lam)

    prior = None
    if any(surface.space.priors):
        # Priors act entry by entry, so the Hessian times ones is its diagonal.
        prior = jax.jvp(jax.value_and_grad(surface.space.penalty), (vector,), (jnp.ones_like(vector),))
    return jax.value_and_grad(loss, has_aux=True)(vector), prior


@dataclass
class Landscape:
    """Evaluates a surface from the host.

    Attributes:
        tick: Called after each evaluation.
        curved: Whether to compute the curvature.
        anchor: If given, (centre, sigma) of a weak pull that keeps a subset's optimum off the plateaus.
        reference: A typical loss, which sets the scale of objectives whose units are unknown.
    """

    surface: Surface
    tick: Callable[[], Any]
    curved: bool
    anchor: tuple[np.ndarray, float] | None = None
    reference: float = 1.0

    @staticmethod
    def of(
        space: Space, loss: Loss, tick: Callable[[], Any], curved: bool = True, least_floor: float = 0.0
    ) -> "Landscape":
        """The landscape of `loss`, with its data sent to the device once."""
        limits, floor = space.lam_limits, None
        if limits is not None and limits[0] == 0 and loss.factors_kernel:
            dtype, rows = loss.problem.dtype, len(loss.problem.data.X)
            floor = np.array(max(float(np.finfo(dtype).eps) ** 0.7, 4 * least_pivot(rows, dtype), least_floor))
        arrays, rest = eqx.partition(loss, eqx.is_array)
        surface = Surface(space, eqx.combine(jax.device_put(arrays), rest), floor)
        return Landscape(surface, tick, curved and surface.has_curvature)

    def __post_init__(self) -> None:
        self.space, self.loss = self.surface.space, self.surface.loss
        # The curvature's rows are the kernel's declared leaves, then λ.
        leaves = [leaf for leaf in parameters(self.space.template) if in_formula(leaf) and leaf.path != "scale"]
        self._free = np.concatenate([np.full(np.size(leaf.value), bool(self.space.slot(leaf.path))) for leaf in leaves])
        self._logarithmic = np.zeros(len(self.space.lower), bool)
        for slot in self.space.slots:
            self._logarithmic[slot.span] = slot.logarithmic

    def __call__(self, vector: np.ndarray) -> Point:
        ((loss, (curvature, lam)), gradient), prior = to_numpy(_expand(self.surface, vector, self.curved))
        self.tick()
        value, slope = self.loss.in_nats(float(loss), self.reference)
        gradient, stiffness = slope * gradient, np.zeros(len(vector))
        if prior is not None:
            (penalty, pull), (_, diagonal) = prior
            value, gradient, stiffness = value + penalty, gradient + pull, np.maximum(diagonal, 0)
        if self.anchor is not None:
            offset, sigma = vector - self.anchor[0], self.anchor[1]
            value, gradient = value + offset @ offset / (2 * sigma**2), gradient + offset / sigma**2
            stiffness = stiffness + sigma**-2
        if curvature is not None:
            units = np.exp(np.where(self._logarithmic, vector, 0))
            curvature = np.nan_to_num(
                curvature[np.ix_(self._free, self._free)] * units * units[:, None], posinf=0, neginf=0
            )
            curvature = curvature + np.diag(stiffness)
        failed = not (np.isfinite(value) and np.isfinite(gradient).all())
        return Point(vector, float(loss), np.inf if failed else float(value), gradient, curvature, lam)

    def model(self, point: Point) -> Ridge:
        """The model at a point."""
        model = self.space.model(point.vector)
        return (
            model
            if self.surface.floor is None
            else replace(model, lam=np.asarray(np.clip(point.lam, *self.space.lam_limits)))
        )
