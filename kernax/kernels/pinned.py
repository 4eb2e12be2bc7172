"""Kernels that run a user's code, held to what that code computed when a job began."""

import contextlib
from typing import Any

import equinox as eqx
import jax
import numpy as np

from kernax.arrays import Array, transforming
from kernax.kernels.base import Kernel
from kernax.kernels.input_maps import After, Mapped, with_floats_as
from kernax.parameters import replace
from kernax.snapshots import Snapshot


class Pinned(Mapped):
    """What `Kernel.pinned` puts in a kernel's place. It has the same leaves, and is never saved or pickled."""

    def pinned(self, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        return self

    def formula(self) -> str:
        return self.kernel.formula()


class PinnedAfter(Pinned):
    """`After`, with a snapshot of its function for each of the `dtypes` in which rows may come."""

    kernel: Kernel
    fn: Any
    dtypes: tuple[np.dtype, ...] = eqx.field(static=True)
    snapshots: tuple[Snapshot, ...] = eqx.field(static=True)

    @staticmethod
    def of(after: After, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        def snapshot(dtype: np.dtype) -> Snapshot:
            # Later, only a transform with the x64 flag off brings narrower rows.
            with contextlib.nullcontext() if dtype == dtypes[0] else jax.enable_x64(False):
                arguments = with_floats_as(after.fn, dtype), np.zeros(columns, dtype)
                return Snapshot(after.rest, lambda fn, x: replace(after, fn=fn).function(x), *arguments, anonymous=True)

        snapshots = tuple(map(snapshot, dtypes))
        if not snapshots[0].is_complete:
            return after
        inner = after.kernel.pinned(snapshots[0].result.size, dtypes)
        return PinnedAfter(inner, after.fn, dtypes, snapshots)

    def transform(self, X: Array) -> Array:
        index = self.dtypes.index(X.dtype) if X.dtype in self.dtypes else 0
        fn, rows = with_floats_as((self.fn, X), self.dtypes[index])
        return jax.vmap(lambda x: self.snapshots[index](fn, x))(rows).reshape(len(X), -1).astype(X.dtype)

    def feature_count(self, columns: int) -> float:
        return self.kernel.feature_count(self.snapshots[0].result.size)


class PinnedOwn(Pinned):
    """A kernel of the user's own class. Its tiles are traced for each shape, so a change can only be refused."""

    kernel: Kernel
    snapshot: Snapshot = eqx.field(static=True)
    row: jax.ShapeDtypeStruct = eqx.field(static=True)

    @staticmethod
    def of(kernel: Kernel, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        row = jax.ShapeDtypeStruct((1, columns), dtypes[0])
        return PinnedOwn(kernel, snapshot, row) if (snapshot := _formula(kernel, row)).is_complete else kernel

    def transform(self, X: Array) -> Array:
        if transforming() and X.dtype == self.row.dtype and _formula(self.kernel, self.row) != self.snapshot:
            raise ValueError(
                f"{type(self.kernel).__name__} reads a value that has changed since this fit was made. Fit again, and "
                "to keep several fits, make that value a field of the kernel."
            )
        return X

    def feature_count(self, columns: int) -> float:
        return self.kernel.feature_count(columns)


def _formula(kernel: Kernel, row: jax.ShapeDtypeStruct) -> Snapshot:
    # Placeholders of one type, so that the snapshot is the same whether the parameters are traced or not.
    blank = jax.tree.map(lambda a: np.zeros(a.shape, row.dtype) if eqx.is_inexact_array(a) else a, kernel)
    return Snapshot(kernel, type(kernel).own_formula, blank, np.zeros(row.shape, row.dtype))
