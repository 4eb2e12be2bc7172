"""A loss as a function of the vector of free parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, dot, stop_gradient, xp
from kernax.engine import engine
from kernax.linalg.host_system import system_of
from kernax.linalg.lapack import least_pivot
from kernax.linalg.tiles import pad_rows
from kernax.model import Ridge
from kernax.objectives.base import Loss, expanded_parameters
from kernax.objectives.likelihood import LikelihoodLoss
from kernax.parameters import replace
from kernax.precision import to_numpy
from kernax.solvers.problem import least_noise
from kernax.solvers.weights import HEAVY_RATIO, light_weight
from kernax.tuning.differences import expand_by_differences, sample_for_curvature
from kernax.tuning.space import Space

# A floor below this share of λ does not count in the derivatives.
_NEGLIGIBLE_FLOOR = 1e-7


class Point(NamedTuple):
    """One evaluation. `value`, `gradient` and `curvature` are in nats, with priors; `loss` is the objective's.

    A failed evaluation has an infinite `value`.
    """

    vector: np.ndarray
    model: Ridge
    loss: float
    value: float
    gradient: np.ndarray
    curvature: np.ndarray | None


def noise_floor(space: Space, loss: Loss, least: float) -> np.ndarray | None:
    """The floor (N,) of `model_at`, where λ is free to fall and the n × n system is solved."""
    if space.lam_limits is None or space.lam_limits[0] > 0 or not loss.solver.solves_kernel:
        return None
    dtype, weight = loss.problem.dtype, np.asarray(loss.problem.data.weight)
    # Every row needs a pivot above rounding. The wider margin is not worth raising the noise of far lighter rows.
    pivot, light = 4 * float(least_pivot(len(weight), dtype)), light_weight(weight)
    margin = max(least_noise(dtype), least) * np.minimum(weight, HEAVY_RATIO**0.5 * light)
    return np.maximum(margin, pivot * np.minimum(weight, HEAVY_RATIO * light))


def model_at(space: Space, loss: Loss, floor: Array | None, vector: Array) -> tuple[Ridge, Any]:
    """The model with λ raised by the largest `floor` times k(x, x), and the row where that is.

    Noise-free data then settles where K + λI can still be factored, instead of running into failed factorisations.
    """
    model = space.model(vector)
    if floor is None:
        return model, None
    kernel, X = loss.kernel_at(model), loss.problem.data.X
    sizes = kernel.runnable().diagonal(X[:1] if kernel.is_stationary() else X, model.dtype) * floor
    sizes = model.likelihood.weights(X, sizes)
    lam = model.lam + sizes.max()
    # The upper bound holds the value and not the slope, so that a step can leave it.
    lam = xp.minimum(stop_gradient(lam), space.lam_limits[1]) + (lam - stop_gradient(lam))
    return replace(model, lam=xp.asarray(lam)), sizes.argmax()


@eqx.filter_jit
def _by_jax(space: Space, loss: Loss, floor: Array | None, vector: Array) -> tuple:
    def value(vector: Array) -> tuple[Array, Array]:
        model = model_at(space, loss, floor, vector)[0]
        return loss(model), model.lam

    return jax.value_and_grad(value, has_aux=True)(vector)


class Evaluator:
    """Gives the `Point` at a vector: from the loss's own expansion if that covers the free parameters, or else by JAX.

    Args:
        tick: Called after each evaluation.
        curved: Whether the caller has a use for curvature.
        least_floor: The floor of `model_at` is at least this.
        capacity: The rows of a compiled program to share.

    Attributes:
        anchor: If set, (centre, sigma) of a weak pull that keeps a subset's optimum off the plateaus.
        reference: A typical loss, which sets the scale of objectives whose units are unknown.
    """

    def __init__(
        self,
        space: Space,
        loss: Loss,
        tick: Callable[[], Any],
        curved: bool = True,
        least_floor: float = 0.0,
        capacity: int = 0,
    ):
        self.space, self.tick, self.reference = space, tick, 1.0
        self.anchor: tuple[np.ndarray, float] | None = None
        self._expanded: tuple | None = None
        self._as_given, self._floor_as_given = loss, noise_floor(space, loss, least_floor)
        leaves = expanded_parameters(space.template)
        self._differs = loss.solver.is_sequential and loss.has_innovations(space.template)
        self._sample = sample_for_curvature(loss, space) if self._differs and curved else None
        self.curved = curved and (loss.expands or self._differs)
        self.curved &= {slot.path for slot in space.slots} <= {leaf.path for leaf in leaves}
        # Which of the expansion's entries are free, and which of the vector's are logarithms.
        self._free = np.array([bool(space.slot(leaf.path)) for leaf in leaves for _ in np.ravel(leaf.value)])
        self._logarithmic = np.array([slot.logarithmic for slot in space.slots for _ in np.ndindex(slot.shape)], bool)
        if not (self.curved and loss.problem.on_host):
            arrays, rest = eqx.partition(loss.for_xla(capacity), eqx.is_array)
            loss = eqx.combine(jax.device_put(arrays), rest)
        self.loss, floor = loss, self._floor_as_given
        self.floor = None if floor is None else pad_rows(floor, len(loss.problem.data.X))

    def __call__(self, vector: np.ndarray, rival: float = np.inf) -> Point:
        """The point at a vector. Its derivatives may be left at zero if its value is above a `rival`'s."""
        # For XLA, the loss alone would be one more program to compile.
        if rival < np.inf and self.loss.problem.on_host and (point := self._point(self._value, vector)).value > rival:
            return point
        expand = self._by_differences if self._differs else self._expand
        return self._point(expand if self.curved else self._differentiate, vector)

    def floor_share(self, vector: np.ndarray, model: Ridge) -> float:
        """The share of the model's λ that the floor has added."""
        slot = self.space.slot("lam")
        return 0.0 if slot is None else float(1 - np.exp(vector[slot.start]) / model.lam)

    def chain(self, vector: np.ndarray) -> np.ndarray:
        """How the expansion's parameters change with the vector."""
        return np.eye(len(self._free))[:, self._free] * (np.exp(vector * self._logarithmic) * self.space.units)

    def _penalty(self, vector: np.ndarray) -> tuple[Array, Array, Array]:
        """A quadratic penalty is expanded once, which is exact everywhere."""
        if self._expanded is None:
            found = self.space.expand_penalty(vector)
            self._expanded = (vector, *found) if self.space.has_quadratic_penalty and xp.isfinite(found[0]) else None
            return found
        origin, penalty, pull, stiffness = self._expanded
        change = stiffness * (step := vector - origin)
        return penalty + step @ (pull + change / 2), pull + change, stiffness

    def _value(self, vector: np.ndarray) -> tuple[Ridge, tuple]:
        model = model_at(self.space, self._as_given, self._floor_as_given, vector)[0]
        return model, (self.loss.run(type(self.loss).__call__, model), np.zeros_like(vector), None)

    def _point(self, evaluate: Callable[[np.ndarray], tuple[Ridge, tuple]], vector: np.ndarray) -> Point:
        with engine(host=True):
            model, (loss, gradient, curvature) = evaluate(vector)
            self.tick()
            value, slope = self.loss.in_nats(float(loss), self.reference)
            penalty, pull, stiffness = self._penalty(vector)
            value, gradient = value + float(penalty), slope * gradient + pull
            if self.anchor is not None:
                offset, sigma = vector - self.anchor[0], self.anchor[1]
                value, gradient = value + offset @ offset / (2 * sigma**2), gradient + offset / sigma**2
                stiffness = stiffness + sigma**-2
            if curvature is not None:
                curvature = np.where(np.isfinite(curvature), slope * curvature, 0) + np.diag(stiffness)
        failed = not (np.isfinite(value) and np.isfinite(gradient).all())
        return Point(vector, model, float(loss), np.inf if failed else float(value), gradient, curvature)

    def _differentiate(self, vector: np.ndarray) -> tuple[Ridge, tuple]:
        (loss, lam), gradient = to_numpy(_by_jax(self.space, self.loss, self.floor, vector))
        model = self.space.model(vector)
        return model if self.floor is None else replace(model, lam=lam), (loss, gradient, None)

    def _by_differences(self, vector: np.ndarray) -> tuple[Ridge, tuple]:
        def at(vector: np.ndarray) -> Ridge:
            return model_at(self.space, self._as_given, self._floor_as_given, vector)[0]

        if self._sample is not None:
            model, (loss, gradient, _) = self._differentiate(vector)
            curvature = expand_by_differences(cast(LikelihoodLoss, self._sample[0]), self.space, at, vector)[2]
            return model, (loss, gradient, self._sample[1] * curvature)
        value, gradient, curvature, state = expand_by_differences(
            cast(LikelihoodLoss, self.loss), self.space, at, vector
        )
        if state is not None and np.isfinite(value):
            self.loss = self.loss.started(state)
        return at(vector), (value, gradient, curvature)

    def _expand(self, vector: np.ndarray) -> tuple[Ridge, tuple]:
        model, row = model_at(self.space, self._as_given, self._floor_as_given, vector)
        loss, gradient, curvature, state = self.loss.run(type(self.loss).expand, model)
        if state is not None and xp.isfinite(loss):
            self.loss = self.loss.started(state)
        chain = self.chain(vector)
        if self.floor is not None and self.floor_share(vector, model) > _NEGLIGIBLE_FLOOR:
            X = self._as_given.problem.data.X[row : row + 1]
            alone = system_of(self.loss.kernel_at(model), model.lam, X, np.ones(1))
            slopes = alone.derivatives(lambda i, j: np.ones((1, 1)), np.ones(1))[0][:-1]
            # λ follows the kernel's parameters.
            chain[len(slopes)] += model.likelihood.weights(X, self.floor[row : row + 1]) * slopes @ chain[: len(slopes)]
        return model, (loss, gradient @ chain, dot(chain.T, dot(curvature, chain)))
