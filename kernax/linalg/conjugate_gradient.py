"""Preconditioned conjugate gradients on many right-hand sides, judged by the true residual.

Outside a transform the loops run in Python, one compiled step at a time, so they can show progress and be
interrupted. Under a transform the same steps run in JAX's loops.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from kernax.arrays import Array, cond, repeat, transforming, xp
from kernax.linalg.mesh import agreed
from kernax.linalg.preconditioner import Preconditioner
from kernax.linalg.system import System
from kernax.linalg.tile_cache import TileCache, cached, uncached
from kernax.parameters import replace
from kernax.progress import progress_bar

# goal(R, solution, residual) is the residual's size over what is allowed: at most 1 when the solve is good enough.
Goal = jax.tree_util.Partial

# Up to this many rows, compiling for two precisions takes longer than float32 saves.
_FEWEST_MIXED_ROWS = 1024

# Float32 tiles move the eigenvalues of K by about eps·√n·max(K). They are used where λ is this many times more.
_NARROW_MARGIN = 4

# The true residual is computed each time the running one has fallen by the first factor, or has met a goal that was
# within the second. Early checks correct the drift of float32 tiles while it is still small beside the residual.
_STRETCH, _LAST_STRETCH = 1e3, 2e4

# Iterations whose coefficients are kept, for the log-determinant.
_REMEMBERED = 512


class Iterate(NamedTuple):
    """Conjugate gradients on A · solution = R, a column at a time.

    Attributes:
        image: Ap / pᵀAp for each column's last direction p; zero where the next step starts afresh.
    """

    solution: Array
    residual: Array
    direction: Array
    image: Array


def advance(
    state: Iterate, descent: Array, multiply: Callable[[Array], Array], R: Array
) -> tuple[Iterate, Array, Array]:
    """One step, where `descent` is the preconditioned residual and `multiply` applies A.

    Returns:
        The next iterate; the step length and the direction's weight, (2, columns); and whether to go on, which is
        false if A is not positive definite at this precision, or nothing is left to do.
    """
    residual, inner = state.residual, _inner_product(R)
    # A column solved to the last bit rests while the others go on.
    live = inner(residual, residual) > xp.finfo(R.dtype).eps ** 2 * inner(R, R)
    # The usual ratio of successive rᵀP⁻¹r equals this in exact arithmetic, but jams once the residual is replaced.
    weight = xp.where(live, -inner(descent, state.image), 0)
    direction = descent + weight * state.direction
    image = multiply(direction)
    curvature = inner(direction, image)
    moves = live & (curvature > 0)
    length = xp.where(moves, inner(direction, residual) / curvature, 0)
    moved = Iterate(state.solution + length * direction, residual - length * image, direction, image / curvature)
    state = Iterate(*(xp.where(moves, new, old) for new, old in zip(moved, (*state[:2], 0, 0), strict=True)))
    return state, xp.stack([length, xp.maximum(weight, 0)]), xp.all(moves == live) & xp.any(moves)


class Progress(NamedTuple):
    """The state of a solve of B · solution = R: an `Iterate`, and how it is going.

    Attributes:
        excess: The goal's value at `residual`, which drifts from the true one between checks.
        checked: The goal's value at the last true residual. The solve has succeeded if it is at most 1.
        stalled: Whether the last check showed too little gain to go on.
        coefficients: The step length and the direction's weight, as (iteration, 2, column).
    """

    solution: Array
    residual: Array
    direction: Array
    image: Array
    excess: Array
    checked: Array
    stalled: Array
    iterations: Array
    coefficients: jax.Array


def solve(
    system: System,
    preconditioner: Preconditioner,
    R: Array,
    goal: Goal,
    *,
    max_iterations: int,
    cache_memory: float,
    mesh: Mesh | None,
) -> Progress:
    """Iterate on B · solution = R until the true residual meets `goal`, stops falling, or `max_iterations` is reached.

    Float32 tiles go first where λ allows. Tiles of the system's own dtype take over if those stall.
    """
    state, narrow_suits = _start(system, R, goal)
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    bar = progress_bar("Conjugate gradients", total=1.0, bar_format=layout)
    # A copy, since each step takes over the last state's memory.
    show = partial(_shown, bar, _read(state.excess)[0] + 0)

    def unfinished(state: Progress) -> Array:
        checked, stalled, iterations = _read(state.checked, state.stalled, state.iterations)
        return (checked > 1) & ~stalled & (iterations < max_iterations)

    def descending(state: Progress) -> Array:
        excess, checked, iterations = _read(state.excess, state.checked, state.iterations)
        # Going a little past the goal leaves room for the drift, and a stretch must gain enough to tell a stall.
        target = xp.where(checked > _LAST_STRETCH, checked / _STRETCH, xp.minimum(checked / 4, 0.6))
        return (excess > target) & (iterations < max_iterations)

    def iterate(dtype: Any, state: Progress) -> Progress:
        matrix = cached(system, mesh, dtype, cache_memory)

        def stretch(state: Progress) -> Progress:
            state = repeat(descending, lambda state: show(_step(matrix, preconditioner, R, goal, state)), state)
            return _check(uncached(system, mesh), R, goal, state)

        return repeat(unfinished, stretch, state)

    with bar:
        if len(R) > _FEWEST_MIXED_ROWS and system.dtype != np.float32:
            state = cond(_read(narrow_suits)[0] & unfinished(state), partial(iterate, np.float32, state), lambda: state)
            state = state._replace(stalled=np.array(False))
        return cond(unfinished(state), partial(iterate, system.dtype, state), lambda: state)


def _read(*values: Array) -> tuple:
    """Concrete values as NumPy's, since each operation on a JAX array outside `jit` compiles a program."""
    return values if transforming() else tuple(map(np.asarray, values))


def _shown(bar: Any, first: Array, state: Progress) -> Progress:
    """Show the share of the way from the first residual to the goal, on a log scale."""
    if not bar.disable:
        now = float(state.excess)
        done = 1 - np.log(max(now, 1)) / np.log(float(first)) if now < first else 0
        bar.set_postfix_str(f"iteration {state.iterations}", refresh=False)
        bar.update(max(done - bar.n, 0))
    return state


def _inner_product(R: Array) -> Callable[[Array, Array], Array]:
    """Column by column, in units of R's size, so that squares of very large or small targets stay in range."""
    size = xp.max(xp.abs(R), axis=0)
    unit = xp.where(size > 0, size, 1)
    return lambda left, right: xp.sum((left / unit) * (right / unit), axis=0)


@jax.jit
def _start(system: System, R: Array, goal: Goal) -> tuple[Progress, Array]:
    zeros, columns = jnp.zeros_like(R), R.shape[1]
    excess = goal(R, zeros, R)
    coefficients = jnp.zeros((_REMEMBERED, 2, columns), R.dtype)
    state = Progress(zeros, R, zeros, zeros, excess, excess, jnp.array(False), jnp.zeros((), int), coefficients)
    signal = replace(system, lam=jnp.zeros_like(system.lam)).diagonal()
    rounding = jnp.finfo(jnp.float32).eps * jnp.sqrt(system.active.sum()) * jnp.max(signal * system.active)
    unweighted = jnp.max(system.kernel.diagonal(system.X, system.dtype))
    return state, (system.lam > _NARROW_MARGIN * rounding) & (unweighted > 1e-20) & (unweighted < 1e20)


@partial(jax.jit, donate_argnums=4)
def _step(matrix: TileCache, preconditioner: Preconditioner, R: Array, goal: Goal, state: Progress) -> Progress:
    descent = agreed(preconditioner.solve(state.residual), matrix.mesh)
    moved, coefficients, going = advance(Iterate(*state[:4]), descent, matrix.matvec, R)
    return state._replace(
        **moved._asdict(),
        # NaN ends the stretch.
        excess=jnp.where(going, goal(R, moved.solution, moved.residual), jnp.nan),
        iterations=state.iterations + 1,
        coefficients=state.coefficients.at[state.iterations].set(coefficients, mode="drop"),
    )


@partial(jax.jit, donate_argnums=3)
def _check(exact: TileCache, R: Array, goal: Goal, state: Progress) -> Progress:
    """Replace the running residual by the true one. A column keeps its direction if the two were close."""
    residual, inner = R - exact.matvec(state.solution), _inner_product(R)
    excess, drift = goal(R, state.solution, residual), residual - state.residual
    close = inner(drift, drift) < 0.3**2 * inner(residual, residual)
    return state._replace(
        residual=residual,
        image=jnp.where(close, state.image, 0),
        excess=excess,
        checked=excess,
        stalled=~(excess < state.checked / 2),
    )


def log_quadrature(coefficients: Array) -> Array:
    """For each column, uᵀ log(P^-½ B P^-½) u with u the unit vector along P^-½ r₀, from a solve's `coefficients`.

    They define the Lanczos matrix T, and e₁ᵀ log(T) e₁ = ∫ (1 / (1 + s) − e₁ᵀ(T + s)⁻¹e₁) ds over s > 0.
    """
    # The trapezoid rule in log s, with steps of 1, errs by exp(−2π²).
    shifts = jnp.exp(jnp.arange(-40, 60, dtype=coefficients.dtype))[:, None]
    length, weight = coefficients[:, 0], jnp.roll(coefficients[:, 1], -1, axis=0).at[-1].set(0)
    # A weight of zero marks a fresh start, which cuts off all that follows.
    inverse = 1 / jnp.where(length > 0, length, 1)

    # Eliminating T + s from the bottom up is the continued fraction cₖ = s + (1/αₖ) · cₖ₊₁ / (cₖ₊₁ + βₖ/αₖ).
    def climb(below: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        inverse, weight = row
        return shifts + inverse * below / (below + weight * inverse), None

    top = lax.scan(climb, shifts * jnp.ones_like(inverse[0]), (inverse, weight), reverse=True)[0]
    return jnp.sum(shifts * (1 / (1 + shifts) - 1 / top), axis=0)
