"""`tune` under jit and vmap: Newton's steps in a compiled loop, from each start."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernax.arrays import Array, concrete, nonzero_or, xp
from kernax.engine import call_on_host
from kernax.model import Ridge
from kernax.objectives import Objective
from kernax.objectives.base import Loss, expanded_parameters
from kernax.parameters import DECLARED, parameters, replace
from kernax.precision import entry_point, full_precision, widest
from kernax.solvers import Cholesky
from kernax.solvers.rows import Data
from kernax.tuning import newton
from kernax.tuning.evaluator import model_at, noise_floor
from kernax.tuning.result import TuneResult
from kernax.tuning.size import frees_scale, idle_parameters
from kernax.tuning.space import Space
from kernax.tuning.starts import Guesser, default_starts, has_rival_optima

_MAX_STEPS = 200

_GOING, _CONVERGED, _STUCK = range(3)


class _Point(NamedTuple):
    """As `evaluator.Point`. Without a curvature of its own, it has the one that BFGS has learned."""

    vector: Array
    loss: Array
    value: Array
    gradient: Array
    curvature: Array


class _State(NamedTuple):
    """`trial` is evaluated next, and should gain `expected`. `secants` are (MEMORY, 2, p), with zeros for none."""

    point: _Point
    trial: Array
    expected: Array
    radius: Array
    secants: Array
    evaluations: Array
    status: Array


def _stand_in[T](tree: T) -> T:
    """With ones for what is traced, which is enough to lay out the parameters."""
    return jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype) if concrete(leaf) is None else leaf, tree)


def _space(model: Ridge, data: Data, objective: Objective, settings: dict) -> Space:
    like, rows = _stand_in((model, data))
    with jax.ensure_compile_time_eval():
        settings = settings | {"frozen": settings["frozen"] + idle_parameters(like, rows)}
        lam_is_free = Space.of(like, rows, scale=True, **settings).slot("lam") is not None
        space = Space.of(like, rows, scale=frees_scale(like, objective, rows, lam_is_free)[0], **settings)
    # An exact 0 stays 0, and a frozen scale as it is.
    leaves, is_held = jax.tree.leaves(model), np.all(space.scale_limits[0] == space.scale_limits[1])
    limits = tuple(
        (low, jnp.where(slot.logarithmic & (leaves[slot.leaf] == 0), 0, high))
        for slot, (low, high) in zip(space.slots, space.limits, strict=True)
    )
    scale_limits = (model.scale,) * 2 if is_held and concrete(model.scale) is None else space.scale_limits
    if concrete(data.X) is None:
        roles = [leaf.role for leaf in parameters(model)]
        is_position = np.array([roles[slot.leaf] == "position" for slot in space.slots for _ in np.ndindex(slot.shape)])
        spread = nonzero_or(jnp.sqrt(jnp.mean(lax.stop_gradient(data.X - data.X[0]).var(axis=0))), 1.0)
        units = jnp.where(is_position, spread, 1.0)
        space = replace(space, units=units, lower=space.lower / units, upper=space.upper / units)
    return replace(space, template=model, limits=limits, scale_limits=scale_limits)


def _guesses(space: Space, data: Data, count: int, seed: int) -> Array:
    """Starts from the data, (count, p), which the host works out as the program runs."""
    result = jax.ShapeDtypeStruct((count, len(space.lower)), widest())

    @entry_point
    def guess(space: Space, data: Data) -> np.ndarray:
        if not (data.weight.all() and xp.isfinite(data.X).all() and xp.isfinite(data.y).all()):
            return np.full(result.shape, np.nan)
        return np.array(Guesser(space, data, len(data.X), np.random.default_rng(seed)).guesses(count))

    return call_on_host(guess, result, *lax.stop_gradient((replace(space, priors=(), snapshot=None), data)))


class _Descent:
    """The loss as a function of the vector, and the steps down it."""

    def __init__(self, space: Space, loss: Loss, tol: float, max_steps: int):
        self.space, self.loss, self.tol, self.max_steps = space, loss, tol * loss.tolerance_factor(), max_steps
        weight = loss.problem.data.weight
        even = replace(
            loss, problem=replace(loss.problem, data=loss.problem.data._replace(weight=np.ones(len(weight))))
        )
        self.floor = None if (floor := noise_floor(space, even, 0.0)) is None else floor * weight
        expanded = {leaf.path for leaf in expanded_parameters(space.template)}
        self.curved = loss.expands and {slot.path for slot in space.slots} <= expanded
        self.reference = 1.0 if loss.has_natural_units else jnp.abs(loss(space.template))

    def model(self, vector: Array) -> Ridge:
        return model_at(self.space, self.loss, self.floor, vector)[0]

    def value(self, vector: Array) -> Array:
        return self.loss.in_nats(self.loss(self.model(vector)), self.reference)[0] + self.space.penalty(vector)

    def __call__(self, vector: Array) -> _Point:
        def expanded(vector: Array) -> Array:
            return jnp.concatenate([jnp.ravel(leaf.value) for leaf in expanded_parameters(self.model(vector))])

        if self.curved:
            (loss, gradient, curvature, _), chain = self.loss.expand(self.model(vector)), jax.jacfwd(expanded)(vector)
            gradient, curvature = gradient @ chain, chain.T @ jnp.nan_to_num(curvature, posinf=0, neginf=0) @ chain
        else:
            loss, gradient = jax.value_and_grad(lambda vector: self.loss(self.model(vector)))(vector)
        value, slope = self.loss.in_nats(loss := loss.astype(vector.dtype), self.reference)
        (penalty, pull), (_, bends) = jax.jvp(jax.value_and_grad(self.space.penalty), (vector,), (0 * vector + 1,))
        value, gradient = value + penalty, slope * gradient + pull
        curvature = slope * curvature if self.curved else jnp.eye(len(vector)) * jnp.abs(gradient).max()
        value = jnp.where(jnp.isfinite(value) & jnp.isfinite(gradient).all(), value, np.inf)
        return _Point(vector, loss, value, gradient, curvature + jnp.diag(jnp.maximum(bends, 0)))

    def step(self, state: _State) -> _State:
        """Judge the trial, and propose the next. The first trial is the start, which gains without end."""
        old, trial, is_first = state.point, self(state.trial), state.evaluations == 0
        gain, step = old.value - trial.value, trial.vector - old.vector
        radius = jnp.where(is_first, state.radius, newton.resized(state.radius, step, gain, state.expected))
        secant = jnp.where(jnp.isfinite(gain), jnp.stack([step, trial.gradient - old.gradient]), 0)
        point, secants = jax.tree.map(partial(jnp.where, (gain > 0) | is_first), trial, old), state.secants
        if self.curved:
            secant = secant * (jnp.abs(step).max() < newton.LOCAL_STEP)
            secants = jnp.where(gain > 0, jnp.concatenate([secants[1:], secant[None]]), secants)
            hessian = newton.corrected(point.curvature, list(secants))
        else:
            hessian = newton.corrected(jnp.where(is_first, trial.curvature, old.curvature), [secant])
            point = point._replace(curvature=hessian)
        low, high = self.space.lower - point.vector, self.space.upper - point.vector
        propose = partial(newton.proposed_step, hessian, point.gradient, low, high)
        steps, expected = jax.vmap(propose)(jnp.stack([radius, jnp.maximum(radius, 1)]))
        slowed = newton.has_slowed(expected.max(), jnp.where(is_first, 0, jnp.maximum(gain, 0)), self.tol)
        is_tiny = radius < newton.SMALLEST_RADIUS
        settled = slowed | (expected[0] <= 0) | newton.is_flat(gain, state.expected, self.tol)
        settled = (settled | (is_tiny & jnp.isfinite(gain))) & jnp.isfinite(point.value)
        is_stuck = is_tiny | jnp.isinf(point.value) | (state.evaluations >= self.max_steps)
        status = jnp.where(settled, _CONVERGED, jnp.where(is_stuck, _STUCK, _GOING)).astype(int)
        return _State(point, point.vector + steps[0], expected[0], radius, secants, state.evaluations + 1, status)

    def follow(self, start: Array) -> _State:
        """To the end of the descent from a vector."""
        zero, count = jnp.zeros((), start.dtype), jnp.zeros((), int)
        nowhere = _Point(start, zero, zero + np.inf, 0 * start, jnp.diag(0 * start))
        secants = jnp.zeros((newton.MEMORY, 2, len(start)), start.dtype)
        state = _State(nowhere, start, zero, zero + newton.FIRST_RADIUS, secants, count, count + _GOING)
        return lax.while_loop(lambda state: state.status == _GOING, self.step, state)


def _starts(descent: _Descent, data: Data, count: int | None, seed: int) -> Array:
    """The vectors to follow, (starts, p)."""
    space, model = descent.space, descent.space.template
    given, rows = space.vector(model)[None], len(data.X)
    # Guesses take every row at its word, so copies of the others stand in for those of weight zero.
    index = jnp.argsort(data.weight == 0)[jnp.arange(rows) % jnp.count_nonzero(data.weight)]
    data = lax.stop_gradient(Data(*(jnp.asarray(array)[index] for array in data)))
    has_cycles = any(kernel.multimodal for kernel in model.kernel.nested_kernels())
    if count is None and model.likelihood.is_plain and not (has_cycles or has_rival_optima(space)):
        guesser = Guesser(space, data, rows, np.random.default_rng(seed))
        both = jnp.vstack([given, guesser.vector(guesser.guess)])
        return both[jnp.nan_to_num(lax.map(descent.value, both), nan=np.inf).argmin()][None]
    # The host must not call back into JAX, as a user's code would.
    (kernel,) = (model.kernel,) if model.likelihood.channels is None else model.kernel.child_kernels()
    if count == 0 or not (kernel.is_closed() and model.likelihood.is_closed()) or callable(model.mean):
        return given
    return jnp.vstack([given, _guesses(space, data, count or default_starts(space), seed)])


def tune(
    model: Ridge,
    data: Data,
    output_shape: tuple[int, ...],
    objective: Objective,
    settings: dict,
    starts: int | None,
    max_steps: int | None,
    tol: float,
    seed: int,
) -> TuneResult:
    """`tune` for checked arguments. `settings` are those of `Space.of`."""
    space = _space(model, data, objective, settings)
    loss = objective.bind(replace(model, solver=Cholesky()) if model.solver.iterates else model, data, output_shape)
    tuned, first, converged, evaluations = model, loss(model), jnp.ones((), bool), jnp.ones((), int)
    last = first
    if space.slots:
        descent = _Descent(space, loss, tol, _MAX_STEPS if max_steps is None else max_steps)
        with full_precision():
            ends = lax.map(descent.follow, _starts(descent, data, starts, seed))
        best = jax.tree.map(lambda leaf: leaf[ends.point.value.argmin()], ends)
        tuned, last = descent.model(best.point.vector), best.point.loss
        converged, evaluations = best.status == _CONVERGED, ends.evaluations.sum()
    if not objective.judges_scale:
        tuned = space.with_scale(tuned, loss.calibrated_scale(tuned))
    pairs = zip(parameters(model), jax.tree.leaves(tuned), strict=True)
    trajectory = {leaf.path: jnp.stack([leaf.value, value]) for leaf, value in pairs if leaf.domain in DECLARED}
    given = objective.name, jnp.count_nonzero(data.weight), converged, "See `converged`.", jnp.stack([first, last])
    return TuneResult(tuned, last, *given, trajectory, evaluations)  # type: ignore[arg-type]
