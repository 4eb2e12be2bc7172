"""Kernels that run a user's code, held to what that code computed when a job began."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, transforming
from kernax.kernels.base import Kernel
from kernax.kernels.distance import small_tiles
from kernax.kernels.input_maps import After, Mapped, with_floats_as
from kernax.parameters import replace
from kernax.precision import widest
from kernax.snapshots import Snapshot


class Pinned(Mapped):
    """What `Kernel.pinned` puts in a kernel's place. It has the same leaves, and is never saved or pickled.

    Attributes:
        snapshots: One for each of the `dtypes` in which rows may come.
    """

    dtypes: tuple[np.dtype, ...] = eqx.field(static=True)
    snapshots: tuple[Snapshot, ...] = eqx.field(static=True)

    def pinned(self, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        return self

    def formula(self) -> str:
        return self.kernel.formula()


def _for_each(dtypes: tuple[np.dtype, ...], take: Callable[[np.dtype], Snapshot]) -> tuple[Snapshot, ...]:
    snapshots = []
    for dtype in dtypes:
        # Later, only a transform with the x64 flag off brings narrower rows.
        with contextlib.nullcontext() if dtype == dtypes[0] else jax.enable_x64(False):
            snapshots.append(take(dtype))
    return tuple(snapshots)


class PinnedAfter(Pinned):
    """`After`, which runs a snapshot in place of its function."""

    kernel: Kernel
    fn: Any

    waves = Mapped.waves

    @staticmethod
    def of(after: After, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        def take(dtype: np.dtype) -> Snapshot:
            arguments = with_floats_as(after.fn, dtype), np.zeros(columns, dtype)
            return Snapshot(after.rest, lambda fn, x: replace(after, fn=fn).function(x), *arguments, anonymous=True)

        if not (snapshots := _for_each(dtypes, take))[0].is_complete:
            return after
        return PinnedAfter(
            kernel=after.kernel.pinned(snapshots[0].result.size, dtypes),
            fn=after.fn,
            dtypes=dtypes,
            snapshots=snapshots,
        )

    def transform(self, X: Array) -> Array:
        index = self.dtypes.index(X.dtype) if X.dtype in self.dtypes else 0
        fn, rows = with_floats_as((self.fn, X), self.dtypes[index])
        return jax.vmap(lambda x: self.snapshots[index](fn, x))(rows).reshape(len(X), -1).astype(X.dtype)

    def feature_count(self, columns: int) -> float:
        return self.kernel.feature_count(self.snapshots[0].result.size)


class PinnedOwn(Pinned):
    """A kernel of the user's own class. Its tiles are traced for each shape, so a change can only be refused."""

    kernel: Kernel
    widths: tuple[np.dtype, ...] = eqx.field(static=True)

    waves = Mapped.waves

    @staticmethod
    def of(kernel: Kernel, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        snapshots = _for_each(dtypes, partial(_formula, kernel, columns))
        return (
            PinnedOwn(kernel=kernel, dtypes=dtypes, snapshots=snapshots, widths=(widest(), *dtypes[1:]))
            if snapshots[0].is_complete
            else kernel
        )

    def transform(self, X: Array) -> Array:
        # A snapshot can be taken again only with the x64 flag as it was, which its entry of `widths` shows.
        comparable = transforming() and (X.dtype, widest()) in zip(self.dtypes, self.widths, strict=True)
        if comparable and _formula(self.kernel, X.shape[1], X.dtype) not in self.snapshots:
            raise ValueError(
                f"{type(self.kernel).__name__} reads a value that has changed since this fit was made. Fit again, and "
                "to keep several fits, make that value a field of the kernel."
            )
        return X

    def feature_count(self, columns: int) -> float:
        return self.kernel.feature_count(columns)


# Whatever tiles the caller is in, a snapshot takes the same ones.
@small_tiles()
def _formula(kernel: Kernel, columns: int, dtype: np.dtype) -> Snapshot:
    # Placeholders of fixed types, so that the snapshot is the same whether the leaves are numbers, arrays or traced.
    def blank(leaf: Any) -> Any:
        kind = jnp.result_type(leaf) if eqx.is_array_like(leaf) else None
        narrow = {"f": dtype, "i": np.int32}.get(getattr(kind, "kind", ""), kind)
        return np.zeros(np.shape(leaf), narrow) if isinstance(kind, np.dtype) else leaf

    blanked = jax.tree.map(blank, kernel)
    return Snapshot(blanked, type(kernel).own_formula, blanked, np.zeros((1, columns), dtype))
