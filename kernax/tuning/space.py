"""The vector that optimisers step in: the free parameters, as logarithms where they are positive."""

import math
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, transforming, xp
from kernax.engine import nearby
from kernax.model import Ridge
from kernax.parameters import DECLARED, Module, Parameter, parameters, replace
from kernax.precision import to_numpy
from kernax.snapshots import Snapshot
from kernax.solvers.rows import Data
from kernax.tuning.priors import LogNormal

# A positive parameter stays within e^±this, so that its square and its inverse's are finite.
_LOG_LIMIT = 340.0


class Slot(NamedTuple):
    """Where one free leaf lies among the model's leaves and in the vector."""

    path: str
    leaf: int
    start: int
    shape: tuple[int, ...]
    logarithmic: bool

    @property
    def field(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


class Space(Module):
    """Converts between models and vectors. Frozen leaves are not in the vector, so nothing can move them.

    Attributes:
        template: The model that supplies the frozen values.
        lower, upper: Bounds on the vector.
        units: What a step of 1 in each entry of the vector is worth, where that is no logarithm.
        limits: For each slot, its bounds in natural units, which a logarithm would round.
        priors: For each slot, the log densities that apply to it.
        snapshot: Of the priors, if any is the user's own.
    """

    template: Ridge
    lower: Array
    upper: Array
    units: Array
    limits: tuple[tuple[Array, Array], ...]
    priors: tuple[tuple[Callable, ...], ...]
    slots: tuple[Slot, ...] = eqx.field(static=True)
    scale_limits: tuple[Array, Array]
    snapshot: Snapshot | None = eqx.field(static=True, default=None)

    @staticmethod
    def of(
        model: Ridge,
        data: Data,
        frozen: Iterable[str],
        bounds: Mapping,
        priors: Mapping,
        scale: bool,
        declared_only: bool = False,
    ) -> Space:
        """The space of `model`'s floating-point leaves, less frozen ones, exact zeros and, unless asked, `scale`."""
        leaves = parameters(model)
        tunable = [leaf for leaf in leaves if eqx.is_inexact_array(leaf.value) and leaf.domain != "data"]
        held = {path for pattern in frozen for path in _matching(pattern, tunable, "frozen")}
        bounded, weighed = _by_path(bounds, tunable, "bounds"), _by_path(priors, tunable, "priors")
        for path, (median, sigma) in model.likelihood.priors().items():
            weighed[f"likelihood.{path}"] = weighed[f"likelihood.{path}"] or [LogNormal(median, sigma)]
        free = {leaf.path for leaf in tunable if in_formula(leaf) or not declared_only} - held
        free -= set() if scale else {"scale"}
        slots: list[Slot] = []
        limits = []
        for index, leaf in enumerate(leaves):
            logarithmic = leaf.domain in ("positive", "non-negative")
            if leaf.domain == "non-negative" and leaf.path in free:
                # Raises if the bounds exclude a 0 that will stay.
                _limits(leaf, bounded[leaf.path], logarithmic)
            if leaf.path in free and not (logarithmic and np.all(leaf.value == 0)):
                start = slots[-1].span.stop if slots else 0
                slots.append(Slot(leaf.path, index, start, leaf.value.shape, logarithmic))
                limits.append(_limits(leaf, bounded[leaf.path], logarithmic))
        units = _units(model, data, leaves, slots)
        lower, upper = (_flatten(slots, [pair[side] for pair in limits]) / units for side in (0, 1))
        if weighed["scale"] and not scale:
            raise ValueError("priors: scale is not tuned here, so it takes no prior.")
        scale_limits = _limits(Parameter("scale", model.scale, "positive"), bounded["scale"], True)
        scale_limits = (model.scale, model.scale) if "scale" in held else scale_limits
        densities = tuple(tuple(weighed[slot.path]) for slot in slots)
        space = Space(model, lower, upper, units, tuple(limits), densities, tuple(slots), scale_limits)
        if all(getattr(prior, "closed_form", False) for priors in densities for prior in priors):
            return space
        return replace(space, snapshot=Snapshot(densities, Space.penalty, space, lower))

    def with_scale(self, model: Ridge, per_output: Array) -> Ridge:
        """The model with this scale for each output, pooled if its `scale` is one number. NaN or 0 changes nothing."""
        scale = per_output if model.scale.size > 1 else per_output.mean()
        scale = xp.asarray(scale, model.scale.dtype).reshape(model.scale.shape)
        scale = xp.where(xp.isfinite(scale) & (scale > 0), scale, model.scale)
        return replace(model, scale=xp.asarray(xp.clip(scale, *self.scale_limits)))

    def vector(self, model: Ridge) -> Any:
        """The free values of a model like the template, moved inside the bounds."""
        leaves = jax.tree.leaves(model)
        vector = _flatten(self.slots, [leaves[slot.leaf] for slot in self.slots]) / self.units
        return xp.clip(vector, self.lower, self.upper)

    def values(self, vector: Array) -> list[Array]:
        """Each slot's value in natural units."""
        values, vector = [], vector * self.units
        for slot, (low, high) in zip(self.slots, self.limits, strict=True):
            value = vector[slot.span].reshape(slot.shape)
            value = xp.exp(value) * (high > 0) if slot.logarithmic else value
            if not transforming():
                # In two steps, since the type checker takes minutes over NumPy's overloads when they are nested.
                raised: np.ndarray = np.maximum(value, low)
                value = np.asarray(np.minimum(raised, high))
            values.append(value)
        return values

    def model(self, vector: Array) -> Ridge:
        """The template with these free values."""
        leaves, structure = jax.tree.flatten(self.template)
        for slot, value in zip(self.slots, self.values(vector), strict=True):
            leaves[slot.leaf] = value.astype(leaves[slot.leaf].dtype)
        return jax.tree.unflatten(structure, leaves)

    def penalty(self, vector: Array) -> Array:
        """−log prior."""
        pairs = zip(self.priors, self.values(vector), strict=True)
        return -sum((xp.sum(prior(value)) for priors, value in pairs for prior in priors), xp.zeros(()))

    def _placed(self) -> list[tuple[Slot, Any]]:
        return [(slot, prior) for slot, priors in zip(self.slots, self.priors, strict=True) for prior in priors]

    @property
    def has_quadratic_penalty(self) -> bool:
        """Whether every prior is normal in the vector."""
        return all(getattr(p, "closed_form", False) and p.logarithmic == slot.logarithmic for slot, p in self._placed())

    def expand_penalty(self, vector: np.ndarray) -> tuple[Array, Array, Array]:
        """The penalty, its gradient, and its curvature, which is diagonal since priors act entry by entry."""
        placed = self._placed()
        if not self.has_quadratic_penalty:
            (penalty, gradient), (_, curvature) = to_numpy(_penalty_by_jax(self, vector))
            return penalty, gradient, np.maximum(curvature, 0)
        slopes = np.zeros((2, len(vector)))
        for slot, prior in placed:
            # A prior with more entries than its parameter applies each of them.
            entries = np.arange(len(vector))[slot.span].reshape(slot.shape)
            entries, *parts = np.broadcast_arrays(entries, *prior.slopes((vector * self.units)[entries]))
            slopes -= [np.bincount(entries.ravel(), part.ravel(), len(vector)) for part in parts]
        return self.penalty(vector) if placed else np.zeros(()), slopes[0] * self.units, slopes[1] * self.units**2

    def named(self, vector: Array) -> dict[str, Array]:
        """The vector as {path: array}, the form that an Optax optimizer sees."""
        return {slot.path: vector[slot.span].reshape(slot.shape) for slot in self.slots}

    def joined(self, named: dict[str, Array]) -> Array:
        """The inverse of `named`."""
        return jnp.concatenate([named[slot.path].ravel() for slot in self.slots])

    @property
    def lam_limits(self) -> Any:
        """λ's bounds (low, high), or None if it is not free."""
        return next((limits for slot, limits in zip(self.slots, self.limits, strict=True) if slot.path == "lam"), None)

    def slot(self, path: str) -> Slot | None:
        """The slot of a free leaf."""
        return next((slot for slot in self.slots if slot.path == path), None)


@nearby
@eqx.filter_jit
def _penalty_by_jax(space: Space, vector: Array) -> tuple:
    return jax.jvp(jax.value_and_grad(space.penalty), (vector,), (jnp.ones_like(vector),))


def in_formula(leaf: Parameter) -> bool:
    """Whether a leaf is a declared parameter of the model, rather than a network's weights or centres."""
    return leaf.domain in DECLARED and not leaf.path.startswith("solver.")


def _units(model: Ridge, data: Data, leaves: list[Parameter], slots: list[Slot]) -> np.ndarray:
    paths = [leaf.path for leaf in leaves if leaf.role == "position"]
    spreads = model.kernel.position_units(np.asarray(data.sample(256).X, float)) if paths else []
    known = dict(zip(paths, spreads, strict=False))
    return np.array([known.get(slot.path, 1.0) for slot in slots for _ in range(math.prod(slot.shape))])


def _flatten(slots: Iterable[Slot], values: list[Array]) -> Any:
    def coordinates(slot: Slot, value: Array) -> Array:
        return xp.log(xp.clip(value, np.exp(-_LOG_LIMIT), np.exp(_LOG_LIMIT))) if slot.logarithmic else value

    parts = (coordinates(slot, xp.asarray(value, float)).ravel() for slot, value in zip(slots, values, strict=True))
    return xp.concatenate([np.empty(0), *parts])


def _matching(pattern: str, leaves: list[Parameter], argument: str) -> list[str]:
    """The paths that a pattern matches, or that lie under one that it matches."""
    if pattern in (paths := [leaf.path for leaf in leaves]):
        return [pattern]
    matched = [path for path in paths if fnmatchcase(path, pattern) or fnmatchcase(path, pattern + ".*")]
    if not matched:
        raise ValueError(f"{argument}: {pattern!r} matches no parameter. The model has {', '.join(paths)}.")
    return matched


def _by_path(settings: Mapping, leaves: list[Parameter], argument: str) -> dict[str, list]:
    if not isinstance(settings, Mapping):
        raise ValueError(f"{argument} must be a dict from path patterns, such as 'lam', got {settings!r}.")
    found: dict[str, list] = {leaf.path: [] for leaf in leaves}
    for pattern, setting in settings.items():
        if argument == "priors" and not callable(setting):
            raise ValueError(f"priors[{pattern!r}] must be a function that gives a log density, such as LogNormal().")
        for path in _matching(pattern, leaves, argument):
            found[path].append(setting)
    return found


def _limits(leaf: Parameter, pairs: list[Any], logarithmic: bool) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.full(leaf.value.shape, 0.0 if logarithmic else -np.inf), np.full(leaf.value.shape, np.inf)
    if not pairs and np.all(leaf.value):
        return low, high
    for pair in pairs:
        try:
            least, most = pair
            low = low if least is None else np.maximum(low, np.broadcast_to(least, low.shape))
            high = high if most is None else np.minimum(high, np.broadcast_to(most, high.shape))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"bounds for {leaf.path} must be (low, high), each None, a number or of shape {low.shape}."
            ) from error
    if not np.all(low <= high) or (logarithmic and np.any(high == 0)):
        raise ValueError(f"bounds for {leaf.path} allow no value: low is {low} and high is {high}.")
    zero = logarithmic & (np.asarray(leaf.value) == 0)
    if np.any(zero & (low > 0)):
        raise ValueError(f"bounds for {leaf.path} exclude 0, but it is exactly 0, where tune leaves it. Start above 0.")
    return np.where(zero, 0.0, low), np.where(zero, 0.0, high)
