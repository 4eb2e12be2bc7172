"""The rows of one column in order, as lanes for Kalman's filter, and the passes over them a block at a time."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, dot, safe_sqrt, scan, transforming, xp
from kernax.engine import engine
from kernax.kernels import Kernel
from kernax.kernels.modes import Harmonics
from kernax.linalg import kalman
from kernax.linalg.kalman import Links, Rows
from kernax.linalg.tiles import pad_rows, split_rows
from kernax.parameters import Struct, replace
from kernax.solvers.innovations import Chain, Innovations

# The values of the kernel between all the rows and some new ones that a component takes at a time.
_DENSE_VALUES = 1 << 22

# The new points that are placed between their rows at a time.
_POINTS = 4096


class Process(Struct):
    """The kernel in state-space form, and the noise. `origin`, `tol` and `counts` are as in `Harmonics`."""

    kernel: Kernel
    lam: Array
    origin: Array
    tol: float = eqx.field(static=True)
    counts: tuple[int, ...] = eqx.field(static=True)

    def links(self, x: Array, gap: Array) -> tuple[Links, tuple[int, ...]]:
        """At points (steps, lanes) that lie a `gap` after the one before, with each state's count of followers."""
        late, early, rates, followers = [], [], [], list[int]()
        for mode in Harmonics(self.tol, self.origin, self.counts).of(self.kernel, x.ravel()):
            count, features = len(mode.powers), len(mode.late)
            powers = xp.stack([xp.asarray(power * math.factorial(j), x.dtype) for j, power in enumerate(mode.powers)])
            late.append(mode.late[:, None] * np.eye(count, 1, dtype=x.dtype))
            early.append(mode.early[:, None] * powers[:, None])
            rates.append(xp.full(mode.states, 0 if mode.rate is None else mode.rate, x.dtype))
            followers += [*range(count)][::-1] * features

        def stacked(parts: list[Array]) -> Array:
            points = max(part.shape[-1] for part in parts)
            whole = xp.concatenate([xp.broadcast_to(p, (*p.shape[:2], points)).reshape(-1, points) for p in parts])
            if points < x.size:
                return xp.broadcast_to(whole, (len(x), *whole.shape))
            return whole.reshape(-1, *x.shape).swapaxes(0, 1)

        return Links(stacked(late), stacked(early), gap[:, None] * xp.concatenate(rates)[:, None]), tuple(followers)


class Lanes(NamedTuple):
    """Sorted rows: x, the gap before it and the weight, each (lanes, steps), and R (lanes, steps, r)."""

    x: Array
    gap: Array
    weight: Array
    targets: Array

    def in_lockstep(self, process: Process) -> tuple[Links, tuple[int, ...], Rows]:
        weight = self.weight.T.copy()[:, None]
        rows = Rows(weight, xp.where(weight > 0, process.lam, 1), self.targets.transpose(1, 2, 0).copy())
        return *process.links(self.x.T.copy(), self.gap.T.copy()), rows


# Some lanes, with the forward states at their starts and the backward ones at their ends.
type Block = tuple[Lanes, Array, Array]


def _lanes_first(array: Array) -> Array:
    return xp.moveaxis(array, -1, 0)


def _lanes_last(array: Array) -> Array:
    return xp.moveaxis(array, 0, -1).copy()


def _filter(process: Process, state: Array, lanes: Lanes) -> tuple[Array, tuple]:
    links, followers, rows = lanes.in_lockstep(process)
    passages: tuple | None = None
    if len(lanes.x) == 1:
        starts = state[None]
        end, (news, precision, _) = kalman.forward(links, followers, rows, state[..., None])
        state = end[..., 0]
    else:
        state, starts, passages = kalman.join_forward(links, followers, rows, state)
        news, precision, _ = kalman.forward(links, followers, rows, _lanes_last(starts))[1]
    prior = xp.broadcast_to(kalman.inner(links.late, links.early), precision.shape)
    return state, (starts, passages, Innovations(_lanes_first(news[:, len(state) :]), precision[:, 0].T, prior[:, 0].T))


def _smooth(process: Process, block: Block, keep: bool) -> tuple[Links, kalman.Filtered, Array, kalman.Smoothed]:
    links, followers, rows = block[0].in_lockstep(process)
    filtered = kalman.forward(links, followers, rows, _lanes_last(block[1]), keep)[1]
    return links, filtered, *kalman.backward(links, followers, filtered, _lanes_last(block[2]), keep)


def _join_backward(process: Process, state: Array, block: tuple[Lanes, Array, Any]) -> tuple[Array, Array]:
    lanes, starts, passages = block
    if passages is None:
        return _smooth(process, (lanes, starts, state[None]), False)[2][..., 0], state[None]
    return kalman.join_backward(passages, state)


def _solve(process: Process, _: None, block: Block) -> tuple[None, tuple[Array, Array]]:
    news, diagonal, _ = _smooth(process, block, False)[3]
    return None, (_lanes_first(news[:, block[1].shape[1] :]), diagonal[:, 0].T)


def _states(process: Process, block: Block) -> tuple[Any, Array]:
    """For each step, the forward state at the row before it, and the backward one at its own."""
    links, filtered, _, smoothed = _smooth(process, block, True)
    return filtered.states, kalman.with_rows(links, smoothed)


def _between(process: Process, z: Array, lanes: Lanes, states: tuple, lane: Array, step: Array) -> tuple[Array, Array]:
    """The predictions at points z that each lie just before one `step` of one `lane`."""
    x, gap = lanes.x[lane, step], lanes.gap[lane, step]
    before, after = (_lanes_last(side[step, :, :, lane]) for side in states)
    # Before the first row and after the last, the state on that side is 0. A span of 0 keeps its slope.
    since, until = (xp.where(span >= 0, span, 0) for span in (z - x + gap, x - z))
    links, followers = process.links(xp.stack([z, z]), xp.stack([since, until]))
    ahead, back = zip(*kalman.bands(links.span, followers, before.shape[1]), strict=True)
    before, after = kalman.moved(list(ahead), before), kalman.moved(list(back), after, True)
    mean, variance = kalman.between(links.late[0], links.early[0], before, after)
    return mean.T, variance


_compiled = cache(jax.jit)


class Series(Chain):
    """The `lanes` with the states at their two ends, each with the lanes first.

    Attributes:
        order: The row numbers by x, or None if the rows are in order.
        rows: How many there are before padding. At least one row of padding follows.
        width: The lanes in a block.
        compiled: Whether the work on a block is compiled, on concrete arrays.
    """

    process: Process
    lanes: Lanes
    order: Array | None
    rows: int = eqx.field(static=True)
    states: int = eqx.field(static=True)
    width: int = eqx.field(static=True)
    compiled: bool = eqx.field(static=True)
    starts: Any = None
    passages: Any = None
    ends: Any = None

    def run(self, function: Callable, *arguments: Any) -> Any:
        if not self.compiled or transforming():
            return function(self.process, *arguments)
        with engine(host=False):
            return _compiled(function)(self.process, *arguments)

    def over_blocks(self, function: Callable, state: Any, arrays: Any, reverse: bool = False) -> tuple[Any, Any]:
        """`scan` over blocks of arrays that have the lanes first."""
        blocks = jax.tree.map(lambda array: split_rows(array, self.width), arrays)
        state, found = scan(lambda *arguments: self.run(function, *arguments), state, blocks, reverse)
        return state, jax.tree.map(_flat, found)

    def _blank(self) -> Array:
        return xp.zeros((self.states, self.states + self.lanes.targets.shape[-1]), self.lanes.x.dtype)

    def filtered(self) -> tuple[Series, Innovations]:
        """The series with its forward states, and its rows' innovations in order."""
        starts, passages, found = self.over_blocks(_filter, self._blank(), self.lanes)[1]
        return replace(self, starts=starts, passages=passages), Innovations(*map(_flat, found))

    def smoothed(self) -> Series:
        """The series with its backward states too."""
        if self.ends is not None:
            return self
        ends = self.over_blocks(_join_backward, self._blank(), (self.lanes, self.starts, self.passages), True)[1]
        return replace(self, passages=None, ends=ends)

    def solved(self) -> tuple[Array, Array]:
        found = self.over_blocks(_solve, None, (self.lanes, self.starts, self.smoothed().ends))[1]
        places = slice(self.rows) if self.order is None else xp.argsort(self.order)
        return _flat(found[0])[places], _flat(found[1])[places]

    def regress(self, Z: Array, part: Kernel | None = None) -> tuple[Array, Array]:
        if part is not None:
            return self._regress_part(part, Z)
        z, steps = Z[:, 0], self.lanes.x.shape[1]
        lane, step = xp.divmod(xp.searchsorted(self.lanes.x.ravel()[: self.rows], z), steps)
        if not transforming():
            return self._regress_by_lane(z, lane, step)

        def own_lanes(_: None, points: tuple) -> tuple[None, tuple]:
            (z, _, step), block = points, self._block(points[1])
            return None, _between(self.process, z, block[0], _states(self.process, block), xp.arange(len(z)), step)

        size = min(self.width, len(z))
        points = [split_rows(pad_rows(array, len(z) + -len(z) % size, "edge"), size) for array in (z, lane, step)]
        mean, variance = scan(jax.checkpoint(own_lanes), None, points)[1]
        return _flat(mean)[: len(z)], _flat(variance)[: len(z)]

    def _block(self, lane: Array) -> Block:
        return jax.tree.map(lambda array: xp.asarray(array)[lane], (self.lanes, self.starts, self.ends))

    def _regress_by_lane(self, z: Array, lane: Array, step: Array) -> tuple[Array, Array]:
        """Each lane that has any points is run once."""
        order = np.argsort(lane, kind="stable")
        touched, firsts = np.unique(lane[order], return_index=True)
        mean, variance = np.empty((len(z), self.lanes.targets.shape[-1])), np.empty(len(z))
        # A few lanes are done before a program could be compiled.
        own = replace(self, compiled=self.compiled and len(touched) > 64 * self.width)
        for start in range(0, len(touched), self.width):
            chosen, last = touched[start : start + self.width], [*firsts[start + self.width :][:1], len(z)][0]
            block = self._block(pad_rows(chosen, self.width, "edge") if own.compiled else chosen)
            states = jax.tree.map(np.asarray, own.run(_states, block))
            for first in range(firsts[start], last, _POINTS):
                points = order[first : min(first + _POINTS, last)]
                places = np.searchsorted(chosen, lane[points]), step[points]
                mean[points], variance[points] = _between(self.process, z[points], block[0], states, *places)
        return mean, variance

    def _whitened(self, kernel: Kernel, Z: Array, with_targets: bool) -> Array:
        """L⁻¹k(X, Z), where A = LLᵀ, and then L⁻¹R if asked."""
        x, _, _, targets = self.lanes
        cross = kernel.block(Z, x.reshape(-1, 1), x.dtype).T.reshape(*x.shape, -1)
        targets = xp.concatenate([cross, targets], axis=2) if with_targets else cross
        errors, precision, _ = replace(self, lanes=self.lanes._replace(targets=targets), compiled=False).filtered()[1]
        return errors * safe_sqrt(precision)[:, None]

    def _regress_part(self, part: Kernel, Z: Array) -> tuple[Array, Array]:
        size = int(np.clip(_DENSE_VALUES // self.rows, 1, len(Z)))

        def some(_: None, Z: Array) -> tuple[None, tuple]:
            cross, targets = xp.split(self._whitened(part, Z, True), [size], axis=1)
            return None, (dot(cross.T, targets), part.diagonal(Z, Z.dtype) - xp.sum(cross**2, axis=0))

        mean, variance = scan(some, None, split_rows(pad_rows(Z, len(Z) + -len(Z) % size, "edge"), size))[1]
        return _flat(mean)[: len(Z)], _flat(variance)[: len(Z)]

    def covariance(self, Z: Array) -> Array:
        cross = self._whitened(self.process.kernel, Z, False)
        return self.process.kernel.block(Z, Z, Z.dtype) - dot(cross.T, cross)

    def pulled_back(self, mixture: Array, squares: Array, logdet: Array) -> tuple[Process, Lanes]:
        """The gradient of `kalman.cotangents`' sum for the columns R · mixture, in the process and the lanes."""
        size = self.states

        def block(process: Process, total: Process, block: Block) -> tuple[Process, Lanes]:
            lanes = block[0]._replace(targets=dot(block[0].targets, mixture))
            start, end = (
                _lanes_last(xp.concatenate([each[..., :size], dot(each[..., size:], mixture)], axis=2))
                for each in block[1:]
            )
            _, followers, rows = lanes.in_lockstep(process)

            def whole_links(process: Process, x: Array, gap: Array) -> Links:
                links = process.links(x.T, gap.T)[0]
                return Links(*(xp.broadcast_to(array, links.span.shape) for array in links))

            links, pull_back = jax.vjp(whole_links, process, lanes.x, lanes.gap)
            d_links, d_noise, d_targets = kalman.cotangents(links, followers, rows, (start, end), squares, logdet)
            (d_process, d_x, d_gap), weight = pull_back(d_links), xp.where(lanes.weight > 0, lanes.weight, 1)
            d_process = replace(d_process, lam=xp.sum(d_lam := d_noise[:, 0].T / weight))
            d_lanes = Lanes(d_x, d_gap, -process.lam * d_lam / weight, dot(_lanes_first(d_targets), mixture.T))
            return jax.tree.map(xp.add, total, d_process), d_lanes

        zeros = jax.tree.map(xp.zeros_like, self.process)
        return self.over_blocks(block, zeros, (self.lanes, self.starts, self.smoothed().ends))


def _flat(array: Array) -> Array:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
