"""Rows of data, and one pass over them, a chunk at a time, in memory that does not grow with them."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from kernax.arrays import Array, transforming
from kernax.checks import as_inputs, as_targets, as_weights, require_same_index
from kernax.engine import on_host, program, resident
from kernax.linalg.mesh import device_count, sum_over_devices
from kernax.linalg.tiles import pad_rows, padded_size, put, split_rows, take
from kernax.precision import widest
from kernax.progress import progress_bar

# The host hands over up to this many chunks a call, since each call allocates its working memory afresh.
_BATCH_CHUNKS = 32
_BATCH_ENTRIES = 1 << 19


class Data(NamedTuple):
    """Data: X (n, d), y (n, t) and weight (n,). Padding is more rows, of weight zero."""

    X: Array
    y: Array
    weight: Array

    @staticmethod
    def checked(
        X: Any, y: Any, sample_weight: Any, suffix: str = "", blanks: bool = False
    ) -> tuple[Data, tuple[int, ...]]:
        """The user's arrays, checked but not copied, and the shape of one row of y: () or (t,)."""
        require_same_index(X, **{"y" + suffix: y, "sample_weight": sample_weight})
        X = as_inputs(X, "X" + suffix)
        y = as_targets(y, len(X), "y" + suffix, "X" + suffix, blanks)
        return Data(X, y.reshape(len(y), -1), as_weights(sample_weight, len(X))), y.shape[1:]

    def padded(self, rows: int | None = None, copy: bool = True) -> Data:
        """In the widest float type, and extended to `rows` rows, by default whole tiles. A fit may keep a copy."""
        rows = padded_size(len(self.X)) if rows is None else rows
        X, y, weight = (array.astype(widest(), copy=copy) for array in self)
        return Data(pad_rows(X, rows, "edge"), pad_rows(y, rows), pad_rows(weight, rows))

    def sample(self, most: int) -> Data:
        """At most so many rows, evenly spaced."""
        return self.subset(slice(None, None, -(-len(self.X) // most)))

    def subset(self, index: slice | Array) -> Data:
        """Some of the rows."""
        return Data(*(array[index] for array in self))


class Pass(NamedTuple):
    """What to do with each chunk of `size` rows. Equal passes share compiled code.

    Attributes:
        visit: (shared, chunk) -> (a summary of the chunk, arrays with an entry per row). Either may be None.
        merge: Joins two leaves of summaries. Zeros, and the summary of rows of weight zero, must change nothing.
        mesh: Devices that share the rows. A pass with a mesh only adds up summaries.
    """

    visit: Callable[[Any, Data], tuple[Any, Any]]
    size: int
    merge: Callable[[Array, Array], Array] = operator.add
    mesh: Mesh | None = None

    def over(self, rows: Data, shared: Any) -> tuple[Any, Any]:
        """The merged summary and the per-row arrays. Concrete rows, such as a memory map's, are fed from the host."""
        count, step = len(rows.X), self.size * device_count(self.mesh)
        if transforming():
            summary, per_row = _on_batch(self, _scan, shared, rows.padded(count + -count % step))
            return summary, jax.tree.map(lambda leaf: leaf[:count], per_row)
        if count > step and not on_host():
            step *= int(np.clip(_BATCH_ENTRIES // (self.size * (rows.X.shape[1] + rows.y.shape[1])), 1, _BATCH_CHUNKS))
        return self._feed(rows, shared if count <= step or self.mesh else resident(shared), step)

    def _feed(self, rows: Data, shared: Any, step: int) -> tuple[Any, Any]:
        count, summary, per_row = len(rows.X), None, None
        with progress_bar("Fitting", total=count, unit=" rows", unit_scale=True) as bar:
            for start in range(0, count, step):
                stop = min(start + step, count)
                batch = rows.subset(slice(start, stop)).padded(stop - start if on_host() else step, copy=False)
                # Waiting for the last batch only now lets reading overlap computing, and keeps the queue short.
                jax.block_until_ready(summary)
                part, values = self.visit(shared, batch) if on_host() else _on_batch(self, _loop, shared, batch)
                summary = part if start == 0 else _merge(self.merge, summary, part)
                if start == 0:
                    per_row = jax.tree.map(lambda leaf: np.empty((count, *leaf.shape[1:]), leaf.dtype), values)
                for whole, piece in zip(jax.tree.leaves(per_row), jax.tree.leaves(values), strict=True):
                    whole[start:stop] = np.asarray(piece)[: stop - start]
                bar.update(stop - start)
        return summary, per_row


@partial(program, static_argnums=0, donate_argnums=1)
def _merge(merge: Callable, summary: Any, part: Any) -> Any:
    return jax.tree.map(merge, summary, part)


@partial(jax.jit, static_argnums=(0, 1))
def _on_batch(job: Pass, loop: Callable, shared: Any, batch: Data) -> tuple[Any, Any]:
    def on_device(shared: Any, piece: Data) -> tuple[Any, Any]:
        if len(piece.X) == job.size:
            return job.visit(shared, piece)
        # Under `jit`, finding the shapes and running share one trace.
        visit, chunks = partial(jax.jit(job.visit), shared), Data(*(split_rows(array, job.size) for array in piece))
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(visit, Data(*(array[0] for array in chunks))))

        def step(summary: Any, chunk: Data) -> tuple[Any, Any]:
            part, values = visit(chunk)
            return jax.tree.map(job.merge, summary, part), values

        summary, per_row = loop(step, zeros, chunks)
        return summary, jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), per_row)

    return sum_over_devices(on_device, job.mesh, shared, batch)


def _scan(step: Callable, zeros: tuple, chunks: Data) -> tuple[Any, Any]:
    """Every chunk. Derivatives recompute each one."""
    return lax.scan(jax.checkpoint(step), zeros[0], chunks)


def _loop(step: Callable, zeros: tuple, chunks: Data) -> tuple[Any, Any]:
    """Chunks up to the last that has any weight, so that padding costs nothing. The others' rows get zeros."""

    def advance(index: Array, state: tuple) -> tuple:
        summary, values = step(state[0], Data(*(take(array, index) for array in chunks)))
        return summary, jax.tree.map(lambda stack, value: put(stack, index, value), state[1], values)

    stacks = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(chunks.X), *leaf.shape)), zeros[1])
    used = jnp.max(jnp.where(jnp.any(chunks.weight > 0, axis=1), jnp.arange(len(chunks.X)) + 1, 0))
    return lax.fori_loop(0, used, advance, (zeros[0], stacks))
