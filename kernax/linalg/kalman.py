"""Kalman's filter and smoother for the matrix A = K + λ / weight, where K[i, j] = lateᵢ · Tᵢ ⋯ Tⱼ₊₁ · earlyⱼ for i ≥ j.

The rows are cut into lanes that advance in lockstep, so that each operation is on whole vectors. Every lane first runs
from no knowledge, which gives its effect on any state that could enter it. Chaining those effects gives the true state
at each lane's start, and the lanes run again from there.

Arrays hold the lanes on their last axis, and any steps on their first. s counts the states, and r the columns solved.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kernax.arrays import Array, dot, inverse, scan, transforming, xp

# Up to this many states, XLA does better with a sum that is written out.
_UNROLLED_STATES = 8


class Links(NamedTuple):
    """The kernel at each row. Each has a first axis of steps, and then (s, lanes), or (s, 1) if it is constant.

    A state fades by exp(−span) since the row before. Meanwhile it takes up the states that follow it in its chain:
    the j-th of them times spanʲ / j!.
    """

    late: Array
    early: Array
    span: Array


class Rows(NamedTuple):
    """`weight` and `noise` = λ are (steps, lanes), with a noise of 1 at weight 0. `targets` is (steps, r, lanes)."""

    weight: Array
    noise: Array
    targets: Array


class State(NamedTuple):
    """A matrix (s, s, lanes) and vectors (s, r, lanes).

    Going forward, they are the covariance that earlier rows explain, and the mean. Going backward, they are the later
    rows' PᵀA⁻¹P and PᵀA⁻¹R, where P maps the state to those rows.
    """

    matrix: Array
    vectors: Array


class Innovation(NamedTuple):
    """A row's `error` (r, lanes) given the earlier rows, its `precision` (lanes,), and the `gain` (s, lanes)."""

    error: Array
    precision: Array
    gain: Array


class Passage(NamedTuple):
    """For each lane, on a first axis: ∂(mean at its end)/∂(mean at its start), and the backward state of its rows."""

    transition: Array
    matrix: Array
    vectors: Array


def contract(vector: Array, array: Array) -> Array:
    """Σᵢ vector[i] · array[i], for (s, lanes) and (s, ..., lanes)."""
    if not transforming():
        return np.einsum("i...,i...->...", vector, array)
    if len(vector) <= _UNROLLED_STATES:
        return functools.reduce(operator.add, map(operator.mul, vector, array, strict=True))
    return xp.sum(vector.reshape(len(vector), *[1] * (array.ndim - 2), -1) * array, axis=0)


def shifted(array: Array, count: int) -> Array:
    """array[i + count], wrapped round."""
    return xp.concatenate([array[count:], array[:count]])


def bands(span: Array, followers: tuple[int, ...]) -> list[Array]:
    """T's diagonals, each like `span`. `followers` counts the states after each one in its chain."""
    found, after = [xp.exp(-span)], np.array(followers)[:, None]
    for order in range(1, max(followers) + 1):
        found.append(found[-1] * span * ((after >= order) / order).astype(span.dtype))
    return found


def _moved(diagonals: list[Array], array: Array, backward: bool) -> Array:
    total = diagonals[0][:, None] * array
    for order, band in enumerate(diagonals[1:], 1):
        total += shifted(band[:, None] * array, -order) if backward else band[:, None] * shifted(array, order)
    return total


def moved(diagonals: list[Array], state: State, backward: bool = False) -> State:
    """The state after T, or else before it."""
    half = _moved(diagonals, state.matrix, backward).swapaxes(0, 1)
    return State(_moved(diagonals, half, backward), _moved(diagonals, state.vectors, backward))


def forward(
    links: Links, followers: tuple[int, ...], rows: Rows, state: State, keep: Callable[[State, State, Innovation], Any]
) -> tuple[State, Any]:
    """The state after every step, and keep(the state before T, that after T, the innovation) at each."""

    def step(entering: State, row: tuple) -> tuple[State, Any]:
        late, early, diagonals, (weight, noise, targets) = row
        matrix, vectors = predicted = moved(diagonals, entering)
        unexplained, error = early - contract(late, matrix), targets - contract(late, vectors)
        precision = weight / (weight * contract(late, unexplained) + noise)
        gain = unexplained * precision
        leaving = State(matrix + gain[:, None] * unexplained, vectors + gain[:, None] * error)
        return leaving, keep(entering, predicted, Innovation(error, precision, gain))

    return scan(step, state, (links.late, links.early, bands(links.span, followers), rows))


class Solved(NamedTuple):
    """At one row: its part of A⁻¹R (r, lanes), its entry of diag(A⁻¹), and what the later rows have.

    That is the backward `state` of the later rows, its matrix times the gain, and the state `with_row` too.
    """

    solution: Array
    diagonal: Array
    state: State
    pull: Array
    with_row: State


def backward(
    links: Links, followers: tuple[int, ...], innovations: Innovation, state: State, keep: Callable, given: Any = None
) -> Any:
    """keep(the row as `Solved`, its entry of `given`) at each step, from the backward state at the lanes' ends."""

    def step(later: State, row: tuple) -> tuple[State, Any]:
        late, diagonals, (error, precision, gain), own = row
        pull, solution = contract(gain, later.matrix), error * precision - contract(gain, later.vectors)
        diagonal = precision + contract(gain, pull)
        matrix = later.matrix + late[:, None] * (diagonal * late - pull) - pull[:, None] * late
        with_row = State(matrix, later.vectors + late[:, None] * solution)
        return moved(diagonals, with_row, True), keep(Solved(solution, diagonal, later, pull, with_row), own)

    return scan(step, state, (links.late, bands(links.span, followers), innovations, given), reverse=True)[1]


def lanes_first[T](state: T) -> T:
    return type(state)(*(xp.moveaxis(array, -1, 0) for array in state))  # type: ignore[attr-defined]


def lanes_last[T](state: T) -> T:
    return type(state)(*(xp.moveaxis(array, 0, -1).copy() for array in state))  # type: ignore[attr-defined]


def join_forward(links: Links, followers: tuple[int, ...], rows: Rows, state: State) -> tuple[State, State, Passage]:
    """From the `state` (s, ...) that enters the first lane: that which leaves the last, and each lane's own.

    The lanes' states and passages have the lanes first.
    """
    (size, columns), (steps, lanes), dtype = state.vectors.shape, rows.weight.shape, state.matrix.dtype
    # s more columns, which start as the identity and observe nothing, trace the effect of the entering mean.
    traced = rows._replace(targets=xp.concatenate([xp.zeros((steps, size, lanes), dtype), rows.targets], axis=1))
    blank = State(np.zeros((size, size), dtype), np.eye(size, size + columns, dtype=dtype))
    blank = State(*(xp.broadcast_to(array[..., None], (*array.shape, lanes)) for array in blank))
    ends, (errors, precision) = forward(links, followers, traced, blank, lambda _, __, found: found[:2])
    errors, (explained, vectors) = errors.transpose(2, 0, 1), lanes_first(ends)
    gram = xp.matmul((errors[..., :size] * precision.T[..., None]).swapaxes(1, 2), errors, **_exactly())
    information, transition, identity = gram[..., :size], vectors[..., :size], np.eye(size, dtype=dtype)

    def chain(entering: State, lane: tuple) -> tuple[State, tuple]:
        (matrix, mean), (explained, transition, offset, information, pull) = entering, lane
        # The lane's rows vary less than they would alone, by what the earlier ones explain.
        undo, pull = inverse(identity - dot(matrix, information)), pull + dot(information, mean)
        spread = dot(closed := dot(transition, undo), matrix)
        matrix = explained + dot(spread, transition.T)
        leaving = State((matrix + matrix.T) / 2, offset + dot(transition, mean) + dot(spread, pull))
        return leaving, (entering, Passage(closed, dot(information, undo), -dot(undo.T, pull)))

    state, (starts, passages) = scan(
        chain, state, (explained, transition, vectors[..., size:], information, gram[..., size:])
    )
    return state, starts, passages


def _exactly() -> dict[str, str]:
    return {"precision": "highest"} if transforming() else {}


def join_backward(passages: Passage, state: State) -> tuple[State, State]:
    """From the backward `state` (s, ...) after the last lane: that before the first, and that after each."""

    def chain(later: State, lane: Passage) -> tuple[State, State]:
        back = lane.transition.T
        matrix = lane.matrix + dot(back, dot(later.matrix, lane.transition))
        return State((matrix + matrix.T) / 2, lane.vectors + dot(back, later.vectors)), later

    return scan(chain, state, passages, reverse=True)


def cotangents(
    links: Links, followers: tuple[int, ...], rows: Rows, ends: tuple[State, State], squares: Array, logdet: Array
) -> tuple[Links, Array, Array]:
    """The gradient of Σ squares[c] · R[:, c]ᵀA⁻¹R[:, c] + logdet · log det A: in the links, A's diagonal, and R.

    `ends` are the forward state at the lanes' starts and the backward one at their ends. With the cotangent
    C = logdet · A⁻¹ − α diag(squares) αᵀ, each is a sum of C over the pairs of rows that pass through one link.
    """
    predicted, innovations = forward(links, followers, rows, ends[0], lambda _, *found: found)[1]
    feeds = (np.array(followers)[:, None] > 0).astype(logdet.dtype)

    def keep(row: Solved, given: tuple) -> tuple[Links, Array, Array]:
        late, early, (explained, mean) = given
        weighted, (matrix, vectors) = squares[:, None] * row.solution, row.with_row
        own = logdet * row.diagonal - contract(weighted, row.solution)
        # Σ early · α over the earlier rows, as (r, s, lanes).
        past = mean.swapaxes(0, 1) - xp.stack([contract(column, explained) for column in vectors.swapaxes(0, 1)])
        d_late = logdet * contract(row.diagonal * late - row.pull, explained) + contract(weighted, past)
        d_early = logdet * row.pull + contract(weighted, row.state.vectors.swapaxes(0, 1))
        # ∂T/∂span is T times −1 on the diagonal, and 1 beside it.
        d_explained, d_past = (
            a - feeds * shifted(a.swapaxes(0, 1), 1).swapaxes(0, 1) if feeds.any() else a for a in (explained, past)
        )
        d_span = logdet * xp.sum(matrix * d_explained, axis=0)
        d_span += xp.sum(squares[:, None, None] * vectors.swapaxes(0, 1) * d_past, axis=0)
        return Links(own * early - 2 * d_late, own * late - 2 * d_early, 2 * d_span), own, 2 * weighted

    return backward(links, followers, innovations, ends[1], keep, (links.late, links.early, predicted))


def between(late: Array, early: Array, before: State, after: State) -> tuple[Array, Array]:
    """The mean (r, lanes) and the variance of f at a point, from the forward and the backward state there."""
    unexplained = early - contract(late, before.matrix)
    mean = contract(late, before.vectors) + contract(unexplained, after.vectors)
    return mean, contract(unexplained, late - contract(unexplained, after.matrix))


def lockstep(rows: int, states: int, compiled: bool) -> tuple[int, int]:
    """The steps in a lane, and the lanes that advance together: as many as keep their states in the cache."""
    steps = min(1 << (rows.bit_length() // 2), 128) if not compiled or transforming() else 128
    lanes = max((1024 if compiled else 8192) // states**2, 16)
    lanes = min(1 << int(math.log2(lanes)), 512)
    return steps, lanes if compiled and not transforming() else min(lanes, -(-rows // steps))
