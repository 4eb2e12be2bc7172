"""Kernels on chosen columns, or on the outputs of a function."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jax.typing import DTypeLike

from kernax import kernels
from kernax.arrays import Array, xp
from kernax.kernels.algebra import Power, Product, Sum, bracketed
from kernax.kernels.base import Features, Kernel
from kernax.kernels.guess import Guess
from kernax.linalg.slopes import Tile
from kernax.parameters import replace
from kernax.precision import full_precision, widest


class Mapped(Kernel):
    """A kernel applied to transformed inputs."""

    kernel: eqx.AbstractVar[Kernel]

    def child_kernels(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    def transform(self, X: Array) -> Array:
        raise NotImplementedError

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        return self.kernel.block(self.transform(X), self.transform(Z), dtype)

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        return self.kernel.diagonal(self.transform(X), dtype)

    def features(self, X: Array) -> Features:
        return self.kernel.features(self.transform(X))

    def has_amplitude(self, X: Array | None = None) -> bool:
        return self.kernel.has_amplitude(X if X is None or self.kernel.is_closed() else np.asarray(self.transform(X)))

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        kernel, size = self.kernel.start(guess._replace(X=np.asarray(self.transform(guess.X))))
        return replace(self, kernel=kernel), size


class OnColumns(Mapped):
    """k(x[columns], z[columns]), written `kernel.on(columns)`."""

    kernel: Kernel
    columns: tuple[int, ...] = eqx.field(static=True)
    mask_length: int | None = eqx.field(static=True)

    closed_form: ClassVar[bool] = True

    def __init__(self, kernel: Kernel, columns: Any):
        chosen = np.atleast_1d(columns)
        self.mask_length = chosen.size if chosen.dtype == bool else None
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        if chosen.ndim != 1 or chosen.size == 0 or chosen.dtype.kind not in "iu":
            raise ValueError(f"columns must be one or more column positions, or a boolean mask, got {columns!r}.")
        self.kernel, self.columns = kernel, tuple(chosen.tolist())

    def _positions(self, count: int) -> np.ndarray:
        if self.mask_length not in (None, count):
            raise ValueError(f"columns: the mask has {self.mask_length} entries, but X has {count} columns.")
        # JAX would clamp an index that is out of range.
        if not -count <= min(self.columns) <= max(self.columns) < count:
            raise ValueError(f"columns {list(self.columns)} are out of range: X has {count} columns.")
        return np.mod(self.columns, count)

    def transform(self, X: Array) -> Array:
        return X[:, self._positions(X.shape[1])]

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        return self.kernel.linearised(self.transform(X), self.transform(Z), dtype)

    def pinned(self, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        return replace(self, kernel=self.kernel.pinned(len(self.columns), dtypes))

    def host_cost(self, columns: int) -> float:
        return self.kernel.host_cost(len(self.columns))

    def feature_count(self, columns: int) -> float:
        return self.kernel.feature_count(len(self._positions(columns)))

    def feature_degree(self) -> float:
        return self.kernel.feature_degree()

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        amplitude, inner = self.kernel.column_sharpness(len(self.columns))
        return amplitude, np.bincount(self._positions(columns), inner, columns)

    def with_repeated_columns(self, source: np.ndarray) -> Self:
        count = source.max() + 1
        chosen = self._positions(count).tolist()
        further = [index for index in range(count, len(source)) if source[index] in chosen]
        inner = np.array([*range(len(chosen)), *(chosen.index(source[index]) for index in further)])
        kernel = self.kernel.with_repeated_columns(inner)
        return replace(self, kernel=kernel, columns=(*chosen, *further), mask_length=None)

    def formula(self) -> str:
        return f"{bracketed(self.kernel, Sum, Product, Power)}.on({list(self.columns)})"


def with_floats_as(tree: Any, dtype: DTypeLike) -> Any:
    """Networks are usually made in float32; their weights follow the inputs."""
    return jax.tree.map(lambda leaf: xp.asarray(leaf, dtype) if eqx.is_inexact_array(leaf) else leaf, tree)


class After(Mapped):
    """k(fn(x), fn(z)), written `kernel.after(fn)`.

    Attributes:
        fn: The arrays of the function, which are parameters. `function` gives the whole of it.
        rest: Its other leaves and their structure. They are static, so that plain `jax.jit` takes the kernel.
    """

    kernel: Kernel
    fn: Any
    rest: tuple[tuple, Any] = eqx.field(static=True)

    def __init__(self, kernel: Kernel, fn: Callable[[Array], Array]):
        if not callable(fn):
            raise ValueError(f"fn must be callable, got {type(fn).__name__}.")
        self.kernel = kernel
        self.fn, rest = eqx.partition(fn, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        self.rest = tuple(leaves), structure

    @property
    def function(self) -> Callable[[Array], Array]:
        """The input map, with its current weights."""
        return eqx.combine(self.fn, jax.tree.unflatten(self.rest[1], self.rest[0]))

    def pinned(self, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        return kernels.PinnedAfter.of(self, columns, dtypes)

    def transform(self, X: Array) -> Array:
        function = with_floats_as(self.function, X.dtype)
        with full_precision():
            return jax.vmap(function)(X).reshape(len(X), -1).astype(X.dtype)

    def feature_count(self, columns: int) -> float:
        mapped = jax.eval_shape(lambda X: self.transform(X), jax.ShapeDtypeStruct((1, columns), widest()))
        return self.kernel.feature_count(mapped.shape[1])

    def with_repeated_columns(self, source: np.ndarray) -> Self:
        return self

    def formula(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{bracketed(self.kernel, Sum, Product, Power)}.after({name})"
