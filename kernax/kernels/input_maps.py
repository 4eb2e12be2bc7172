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
from kernax.kernels.modes import Harmonics, Mode
from kernax.kernels.waves import Frequencies, Waves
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

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        return frequencies.of(self.kernel, self.transform(X), self.transform(anchors))

    def has_amplitude(self, X: Array | None = None) -> bool:
        return self.kernel.has_amplitude(X if X is None or self.kernel.is_closed() else np.asarray(self.transform(X)))

    def position_units(self, X: np.ndarray) -> list[float]:
        return self.kernel.position_units(np.asarray(self.transform(X)))

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        kernel, size = self.kernel.start(guess._replace(X=xp.asarray(self.transform(guess.X))))
        return replace(self, kernel=kernel), size


class OnColumns(Mapped):
    """k(x[columns], z[columns]), written `kernel.on(columns)`."""

    kernel: Kernel
    columns: tuple[int, ...] = eqx.field(static=True)
    mask_length: int | None = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True)

    closed_form: ClassVar[bool] = True

    waves = Mapped.waves

    def __init__(self, kernel: Kernel, columns: Any):
        chosen = np.atleast_1d(columns)
        self.mask_length = chosen.size if chosen.dtype == bool else None
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        named = all(isinstance(name, str) for name in np.array(columns, object).ravel())
        if chosen.ndim != 1 or chosen.size == 0 or not (named or chosen.dtype.kind in "iu"):
            raise ValueError(f"columns must be one or more names or positions, or a boolean mask, got {columns!r}.")
        self.kernel, self.names = kernel, tuple(map(str, chosen)) if named else None
        self.columns = () if named else tuple(chosen.tolist())

    def with_column_names(self, names: tuple[str, ...]) -> Self:
        if unknown := [name for name in self.names or () if names.count(name) != 1]:
            raise ValueError(f"columns: {unknown} must each name one of {list(names)}.")
        found = self if self.names is None else replace(self, columns=tuple(map(names.index, self.names)))
        return replace(
            found, kernel=self.kernel.with_column_names(tuple(names[c] for c in found._positions(len(names))))
        )

    def _positions(self, count: int) -> np.ndarray:
        if not self.columns:
            raise ValueError(f"columns {list(self.names or ())} are names, so X must be a table that has them.")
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
        return replace(self, kernel=self.kernel.pinned(len(self._positions(columns)), dtypes))

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        if len(self.columns) > 1:
            return super().modes(x, harmonics)
        return harmonics.of(self.kernel, self.transform(x[:, None])[:, 0])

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
        return replace(self, kernel=kernel, columns=(*chosen, *further), mask_length=None, names=None)

    def formula(self) -> str:
        return f"{bracketed(self.kernel, Sum, Product, Power)}.on({list(self.names or self.columns)})"


def with_floats_as(tree: Any, dtype: DTypeLike) -> Any:
    """Networks are usually made in float32; their weights follow the inputs."""
    return jax.tree.map(lambda leaf: xp.asarray(leaf, dtype) if eqx.is_inexact_array(leaf) else leaf, tree)


def split_function(function: Any) -> tuple[Any, tuple[tuple, Any]]:
    """A function's arrays, and the rest of it in a form that can be a static field."""
    arrays, rest = eqx.partition(function, eqx.is_array)
    leaves, structure = jax.tree.flatten(rest)
    return arrays, (tuple(leaves), structure)


def whole_function(arrays: Any, rest: tuple[tuple, Any]) -> Any:
    """The inverse of `split_function`."""
    return eqx.combine(arrays, jax.tree.unflatten(rest[1], rest[0]))


def map_points(function: Callable[[Array], Array], X: Array) -> Array:
    """A user's function of one point at each row, (n, e)."""
    with full_precision():
        return jax.vmap(with_floats_as(function, X.dtype))(X).reshape(len(X), -1).astype(X.dtype)


class After(Mapped):
    """k(fn(x), fn(z)), written `kernel.after(fn)`.

    Attributes:
        fn: The arrays of the function, which are parameters. `function` gives the whole of it.
        rest: Its other leaves and their structure. They are static, so that plain `jax.jit` takes the kernel.
    """

    kernel: Kernel
    fn: Any
    rest: tuple[tuple, Any] = eqx.field(static=True)

    waves = Mapped.waves

    def __init__(self, kernel: Kernel, fn: Callable[[Array], Array]):
        if not callable(fn):
            raise ValueError(f"fn must be callable, got {type(fn).__name__}.")
        self.kernel, (self.fn, self.rest) = kernel, split_function(fn)

    @property
    def function(self) -> Callable[[Array], Array]:
        """The input map, with its current weights."""
        return whole_function(self.fn, self.rest)

    def pinned(self, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        return kernels.PinnedAfter.of(self, columns, dtypes)

    def transform(self, X: Array) -> Array:
        return map_points(self.function, X)

    def feature_count(self, columns: int) -> float:
        mapped = jax.eval_shape(lambda X: self.transform(X), jax.ShapeDtypeStruct((1, columns), widest()))
        return self.kernel.feature_count(mapped.shape[1])

    def with_repeated_columns(self, source: np.ndarray) -> Self:
        return self

    def with_column_names(self, names: tuple[str, ...]) -> Self:
        return self

    def formula(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{bracketed(self.kernel, Sum, Product, Power)}.after({name})"
