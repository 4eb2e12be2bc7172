"""Kalman's filter and smoother for A = K + λ / weight, where K[i, j] = lateᵢ · Tᵢ ⋯ Tⱼ₊₁ · earlyⱼ for i ≥ j.

The rows are cut into lanes that advance in lockstep, so that each operation is on whole vectors. Every lane first runs
from no knowledge, which gives its effect on any state that could enter it. Chaining those effects gives the true state
at each lane's start, and the lanes run again from there.

Arrays hold the lanes on their last axis, and any steps on their first. With s states and r columns R to solve for, a
state is one array (s, s + r, lanes). Going forward, it is the covariance that earlier rows explain, and then the mean.
Going backward, it is PᵀA⁻¹[P, R] over the later rows, where P maps the state to them.

A step works on few arrays, and stores each stage. XLA then compiles the whole loop as one function. Otherwise it hands
each operation to a pool of threads, which takes five times as long.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from kernax.arrays import Array, dot, inverse, materialised, scan, transforming, xp

# Up to this many states, XLA does better with a sum that is written out.
_UNROLLED_STATES = 8

# From so many states, one lane's arrays are long enough for compiled code, and running twice would be a waste.
_LONE_STATES = 20


class Links(NamedTuple):
    """The kernel at each row. Each has a first axis of steps, and then (s, lanes), or (s, 1) if it is constant.

    A state fades by exp(−span) since the row before. Meanwhile it takes up the states that follow it in its chain:
    the j-th of them times spanʲ / j!.
    """

    late: Array
    early: Array
    span: Array


class Rows(NamedTuple):
    """`weight` and `noise` = λ are (steps, 1, lanes), with a noise of 1 at weight 0. R is (steps, r, lanes)."""

    weight: Array
    noise: Array
    targets: Array


class Filtered(NamedTuple):
    """At each row, given the earlier ones: the covariance of the state with it (s, lanes), then its errors (r, lanes).

    The errors have this `precision` (1, lanes). `states` are those after the row before, if they were asked for.
    """

    news: Array
    precision: Array
    states: Any


class Smoothed(NamedTuple):
    """At each row: the later rows' PᵀA⁻¹ towards it (s, lanes), and then its part of A⁻¹R (r, lanes).

    `diagonal` (1, lanes) is that of A⁻¹. `states` are those of the later rows, if they were asked for.
    """

    news: Array
    diagonal: Array
    states: Any


def contract(vector: Array, matrix: Array) -> Array:
    """vectorᵀ · matrix in each lane, for (..., s, lanes) and (..., s, c, lanes)."""
    if not transforming():
        return np.einsum("...il,...ijl->...jl", vector, matrix)
    if (size := vector.shape[-2]) > _UNROLLED_STATES:
        return xp.sum(vector[..., None, :] * matrix, axis=-3)
    return functools.reduce(operator.add, (vector[..., i : i + 1, :] * matrix[..., i, :, :] for i in range(size)))


def inner(left: Array, right: Array) -> Array:
    """The inner product (..., 1, lanes) of `left` (..., s, lanes) and the first s entries of `right`."""
    return contract(left, right[..., : left.shape[-2], None, :])


def _widened(vector: Array, size: int, value: float = 0.0) -> Array:
    extra = xp.full((*vector.shape[:-2], size - vector.shape[-2], vector.shape[-1]), value, vector.dtype)
    return xp.concatenate([vector, extra], axis=-2)


def bands(span: Array, followers: tuple[int, ...], size: int) -> list[Array]:
    """T's diagonals, with the identity's up to `size`. `followers` counts the states after each one in its chain."""
    found, after = [xp.exp(-span)], np.array(followers)[:, None]
    for order in range(1, max(followers) + 1):
        found.append(found[-1] * span * ((after >= order) / order).astype(span.dtype))
    return [_widened(band, size, order == 0) for order, band in enumerate(found)]


def _times(diagonals: list[Array], array: Array, axis: int, backward: bool) -> Array:
    """T, or else Tᵀ, along one axis of an array with which its diagonals broadcast."""
    total: Any = diagonals[0] * array
    after = (slice(None),) * (-axis - 1)
    for order, band in enumerate(diagonals[1:], 1):
        if not transforming():
            early: Any = (..., slice(-order), *after)
            late: Any = (..., slice(order, None), *after)
            source, target = (early, late) if backward else (late, early)
            total[target] += band[early] * array[source]
            continue
        widths = [(0, 0, 0)] * array.ndim
        widths[axis] = (order, -order, 0) if backward else (-order, order, 0)
        shift = functools.partial(lax.pad, padding_value=np.zeros((), array.dtype), padding_config=widths)
        total += shift(band * array) if backward else band * shift(array)
    return materialised(total)


def moved(diagonals: list[Array], state: Array, backward: bool = False) -> Array:
    """The state after T, or else before it."""
    half = _times([band[..., : state.shape[-3], None, :] for band in diagonals], state, -3, backward)
    return _times([band[..., None, :, :] for band in diagonals], half, -2, backward)


def forward(
    links: Links, followers: tuple[int, ...], rows: Rows, state: Array, keep: bool = False
) -> tuple[Array, Filtered]:
    """The state after all the steps, and what each found."""
    size, columns, _ = state.shape

    def precision(late: Array, news: Array, weight: Array, noise: Array) -> Array:
        return weight / (weight * inner(late, news) + noise)

    def step(entering: Array, row: tuple) -> tuple[Array, tuple]:
        late, known, weight, noise, *diagonals = row
        news = materialised(known - contract(late, predicted := moved(diagonals, entering)))
        leaving = predicted + (news[:size] * precision(late, news, weight, noise))[:, None] * news
        return leaving, (news, entering if keep else None)

    known = xp.concatenate([xp.broadcast_to(links.early, links.span.shape), rows.targets], axis=1)
    state, (news, states) = scan(step, state, [links.late, known, *rows[:2], *bands(links.span, followers, columns)])
    return state, Filtered(news, precision(links.late, news, *rows[:2]), states)


def _with_row(late: Array, later: Array, news: Array, diagonal: Array) -> Array:
    """A backward state with one more row, where `late` has been widened to its columns."""
    size = later.shape[-3]
    own = late[..., :size, None, :] * (news + diagonal * late)[..., None, :, :]
    return later + own + news[..., :size, None, :] * late[..., None, :, :]


def backward(
    links: Links, followers: tuple[int, ...], found: Filtered, state: Array, keep: bool = False
) -> tuple[Array, Smoothed]:
    """From the backward state at the lanes' ends: that before their starts, and what each step found."""
    size, columns, _ = state.shape
    weighted = found.news * found.precision
    gain, known = weighted[:, :size], weighted * (np.arange(columns) >= size)[:, None]

    def step(later: Array, row: tuple) -> tuple[Array, tuple]:
        late, gain, known, precision, *diagonals = row
        news = materialised(known - contract(gain, later))
        entering = moved(diagonals, materialised(_with_row(late, later, news, precision - inner(gain, news))), True)
        return entering, (news, later if keep else None)

    given = [_widened(links.late, columns), gain, known, found.precision, *bands(links.span, followers, columns)]
    state, (news, states) = scan(step, state, given, reverse=True)
    return state, Smoothed(news, found.precision - inner(gain, news), states)


def with_rows(links: Links, smoothed: Smoothed) -> Array:
    """At each row, the backward state that includes it."""
    return _with_row(_widened(links.late, smoothed.news.shape[1]), smoothed.states, *smoothed[:2])


def join_forward(links: Links, followers: tuple[int, ...], rows: Rows, state: Array) -> tuple[Array, Array, tuple]:
    """From the `state` (s, s + r) that enters the first lane: that which leaves the last, and each lane's own.

    Last come the passages for `join_backward`: each lane's ∂(mean at its end)/∂(mean at its start), and the backward
    state of its own rows. These results have the lanes first.
    """
    (size, columns), (steps, _, lanes), dtype = state.shape, rows.weight.shape, state.dtype
    # s more columns, which start as the identity and observe nothing, trace the effect of the entering mean.
    traced = rows._replace(targets=xp.concatenate([xp.zeros((steps, size, lanes), dtype), rows.targets], axis=1))
    blank = np.broadcast_to(np.eye(size, size + columns, size, dtype)[..., None], (size, size + columns, lanes))
    ends, (news, precision, _) = forward(links, followers, traced, blank)
    errors, identity = news[:, size:], np.eye(size, dtype=dtype)
    gram = _summed_products(errors[:, :size] * precision, errors)

    def chain(entering: Array, lane: tuple[Array, Array]) -> tuple[Array, tuple]:
        explained, mean, (end, gram) = entering[:, :size], entering[:, size:], lane
        transition, information = end[:, size : 2 * size], gram[:, :size]
        # The lane's rows vary less than they would alone, by what the earlier ones explain.
        undo, pull = inverse(identity - dot(explained, information)), gram[:, size:] + dot(information, mean)
        spread = dot(closed := dot(transition, undo), explained)
        explained = end[:, :size] + dot(spread, transition.T)
        mean = end[:, 2 * size :] + dot(transition, mean) + dot(spread, pull)
        own = dot(undo.T, xp.hstack([information, -pull]))
        return xp.hstack([(explained + explained.T) / 2, mean]), (entering, (closed, own))

    state, (starts, passages) = scan(chain, state, (xp.moveaxis(ends, -1, 0), gram))
    return state, starts, passages


def _summed_products(left: Array, right: Array) -> Array:
    """Σ over the steps of left · rightᵀ, with the lanes first."""
    if transforming() and left.shape[1] <= _UNROLLED_STATES:
        return xp.moveaxis(xp.sum(left[:, :, None] * right[:, None], axis=0), -1, 0)
    return dot(left.transpose(2, 1, 0).copy(), right.transpose(2, 0, 1).copy())


def join_backward(passages: tuple[Array, Array], state: Array) -> tuple[Array, Array]:
    """From the backward `state` (s, s + r) after the last lane: that before the first, and that after each."""

    def chain(later: Array, lane: tuple[Array, Array]) -> tuple[Array, Array]:
        (transition, own), size = lane, len(later)
        matrix = own[:, :size] + dot((half := dot(transition.T, later))[:, :size], transition)
        return xp.hstack([(matrix + matrix.T) / 2, own[:, size:] + half[:, size:]]), later

    return scan(chain, state, passages, reverse=True)


def cotangents(
    links: Links, followers: tuple[int, ...], rows: Rows, ends: tuple[Array, Array], squares: Array, logdet: Array
) -> tuple[Links, Array, Array]:
    """The gradient of Σ squares[c] · R[:, c]ᵀA⁻¹R[:, c] + logdet · log det A: in the links, A's diagonal, and R.

    `ends` are the forward state at the lanes' starts and the backward one at their ends. With the cotangent
    C = logdet · A⁻¹ − α diag(squares) αᵀ, each result is a sum of C over the pairs of rows that pass through a link.
    """
    size, columns, _ = ends[0].shape
    filtered = forward(links, followers, rows, ends[0], True)[1]
    smoothed = backward(links, followers, filtered, ends[1], True)[1]
    predicted, after = moved(bands(links.span, followers, columns), filtered.states), with_rows(links, smoothed)
    explained, pull, alpha = predicted[:, :, :size], smoothed.news[:, :size], smoothed.news[:, size:]
    weighted, vectors = squares[:, None] * alpha, after[:, :, size:].swapaxes(1, 2)
    own = logdet * smoothed.diagonal - inner(weighted, alpha)
    # Σ early · α over the earlier rows, as (r, s, lanes).
    past = predicted[:, :, size:].swapaxes(1, 2) - contract(vectors, explained[:, None])
    d_late = logdet * contract(smoothed.diagonal * links.late + pull, explained) + contract(weighted, past)
    d_early = contract(weighted, vectors) - inner(weighted, alpha) * links.late - logdet * pull
    # ∂T/∂span is T times −1 on the diagonal, and 1 beside it.
    chain: list[Array] = [
        np.ones((1, size, 1), logdet.dtype),
        -(np.array(followers)[None, :, None] > 0).astype(logdet.dtype),
    ]
    pairs = (xp.full(size, logdet), after[:, :, :size], explained), (squares, vectors, past)
    by_matrix, by_vectors = (
        contract(gains[:, None], left * _times(chain[: max(followers) + 1], right, -2, False))
        for gains, left, right in pairs
    )
    d_span = by_matrix + by_vectors
    return Links(own * links.early - 2 * d_late, own * links.late - 2 * d_early, 2 * d_span), own, 2 * weighted


def between(late: Array, early: Array, before: Array, after: Array) -> tuple[Array, Array]:
    """The mean (r, lanes) and the variance of f at a point, from the forward and the backward state there."""
    earlier, size = contract(late, before), len(late)
    later = contract(unexplained := early - earlier[:size], after)
    return earlier[size:] + later[size:], inner(unexplained, late - later[:size])[0]


def lockstep(rows: int, states: int, compiled: bool) -> tuple[int, int]:
    """The steps in a lane, and the lanes that advance together: as many as keep their states in the cache."""
    if compiled and states >= _LONE_STATES:
        return min(rows, 128), 1
    lanes = 1 << int(math.log2(np.clip((2048 if compiled else 8192) // states**2, 16, 128 if compiled else 512)))
    if compiled and not transforming():
        return 128, lanes
    steps = min(1 << (rows.bit_length() // 2), 128)
    return steps, min(lanes, -(-rows // steps))
