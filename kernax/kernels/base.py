"""The kernel interface."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from kernax import kernels  # The operators return subclasses, which are looked up when they run.
from kernax.arrays import Array, xp
from kernax.checks import require_at_most
from kernax.engine import on_host
from kernax.kernels import matrices
from kernax.kernels.guess import Guess
from kernax.kernels.modes import Harmonics, Mode, NoModesError
from kernax.kernels.waves import Frequencies, Waves
from kernax.linalg.slopes import Tile
from kernax.parameters import DECLARED, Parametrised, parameters, replace, show
from kernax.precision import broadcasting, full_precision

# Entries of the (rows, columns, d) intermediate that a kernel written on two points may hold at once.
_PAIRWISE_ENTRIES = 1 << 22

# Limits on a kernel's nesting and its parts, which keep within Python's stack and stop a part that doubles.
_MOST_LEVELS, _MOST_PARTS = 50, 10_000

# Each tile of a kernel with no closed form is a call to XLA.
_COMPILED_COST = 14.0

# Φ (n, m) and v (m,) with k(x, z) = Σ_f v_f Φ_f(x) Φ_f(z). Keeping v apart avoids a root, which has no derivative at 0.
Features = tuple[Array, Array]


class Kernel(Parametrised):
    """A covariance function k(x, z). Subclass it, declare parameters with `positive`, and define `evaluate`.

    Kernels compose with `+`, `*` (with a kernel or a number), `**`, `.on(columns)` and `.after(fn)`.

    Examples:
        >>> import kernax as kx
        >>> class Brownian(kx.Kernel):
        ...     def evaluate(self, x, z):
        ...         return jnp.minimum(x[0], z[0])
        >>> (2.0 * Brownian())([1.0, 3.0])
        array([[2., 2.],
               [2., 6.]])
    """

    # Whether the likelihood has many optima in this kernel's parameters, so that `tune` should screen more starts.
    multimodal: ClassVar[bool] = False

    # Whether it depends on x − z alone, provided that its parts do.
    keeps_stationarity: ClassVar[bool] = False

    # Whether its functions have slopes, provided that those of its parts do.
    smooth: ClassVar[bool] = True

    def __check_init__(self) -> None:
        level, depth, parts = self.child_kernels(), 1, 1
        while level:
            require_at_most(depth := depth + 1, _MOST_LEVELS, "The depth of a kernel's nesting")
            require_at_most(parts := parts + len(level), _MOST_PARTS, "The number of a kernel's parts")
            level = tuple(child for kernel in level for child in kernel.child_kernels())

    @broadcasting
    def evaluate(self, x: Array, z: Array) -> Array:
        """k(x, z) for two points of shape (d,), in JAX operations. A subclass defines this or `block`."""
        if type(self).block is Kernel.block:
            raise NotImplementedError(f"{type(self).__name__} must define evaluate(self, x, z).")
        return self.block(x[None], z[None], x.dtype)[0, 0]

    def block(self, X: Array, Z: Array, dtype: DTypeLike) -> Array:
        """One tile k(X, Z), (n, m) in `dtype`. The inputs may be wider than `dtype`; Z holds the training rows."""

        def row(x: Array) -> Array:
            return jax.vmap(lambda z: self._checked(x, z, dtype))(Z)

        if len(X) * Z.size <= _PAIRWISE_ENTRIES:
            return jax.vmap(row)(X)
        return lax.map(jax.checkpoint(row), X, batch_size=max(1, _PAIRWISE_ENTRIES // Z.size))

    def diagonal(self, X: Array, dtype: DTypeLike) -> Array:
        """k(x, x) for one tile of rows, (n,) in `dtype`."""
        return jax.vmap(lambda x: self._checked(x, x, dtype))(X)

    def _checked(self, x: Array, z: Array, dtype: DTypeLike) -> Array:
        with full_precision():
            value = jnp.asarray(self.evaluate(x, z))
        if value.shape != ():
            raise ValueError(f"{type(self).__name__}.evaluate must return a scalar, got shape {value.shape}.")
        return value.astype(dtype)

    def feature_count(self, columns: int) -> float:
        """How many features `features` gives for inputs with this many columns; infinite for most kernels."""
        return math.inf

    def feature_degree(self) -> float:
        """The highest degree of a feature, if each is a monomial in the inputs; otherwise infinite."""
        return math.inf

    def features(self, X: Array) -> Features:
        """Φ (n, m) and v (m,) such that k(X, X) = Φ diag(v) Φᵀ, where `feature_count` is finite."""
        raise NotImplementedError(f"{self} has no finite feature map.")

    def modes(self, x: Array, harmonics: Harmonics) -> list[Mode]:
        """Its state-space form at the points x (n,) of one column. `harmonics.of` gives that of any of its parts."""
        if math.isinf(self.feature_count(1)):
            raise NoModesError(f"{self} has no state-space form.")
        features, variances = self.features(x[:, None])
        return [Mode(features.T, (features * variances).T)]

    def waves(self, X: Array, anchors: Array, frequencies: Frequencies) -> list[Waves]:
        """Terms that add up to it at the rows X, for drawing functions. `frequencies.of` gives those of its parts."""
        raise NotImplementedError

    def linearised(self, X: Array, Z: Array, dtype: DTypeLike) -> Tile:
        """`block` with its slopes, for a kernel with a `closed_form`."""
        raise NotImplementedError

    def runnable(self) -> Kernel:
        """This kernel for the present engine. On the host, each part that has no closed form is compiled."""
        if not on_host() or self.is_closed():
            return self
        return self.map_children(Kernel.runnable) if self.closed_form else kernels.Compiled(self)

    def pinned(self, columns: int, dtypes: tuple[np.dtype, ...]) -> Kernel:
        """This kernel with any code of the user's held to what it now computes, for rows of these types."""
        if not self.closed_form:
            return kernels.PinnedOwn.of(self, columns, dtypes)
        return self if self.is_closed() else self.map_children(lambda child: child.pinned(columns, dtypes))

    def own_formula(self, row: Array) -> Array:
        """The least work, on a row (1, d), that runs the code which a subclass defines."""
        if type(self).block is Kernel.block:
            return self.evaluate(row[0], row[0])
        return self.block(row, row, row.dtype)

    def is_closed(self) -> bool:
        """Whether it and all its parts have a `closed_form`."""
        return self.closed_form and all(map(Kernel.is_closed, self.child_kernels()))

    def is_stationary(self) -> bool:
        """Whether it is known to depend on x − z alone."""
        return self.closed_form and self.keeps_stationarity and all(map(Kernel.is_stationary, self.child_kernels()))

    def host_cost(self, columns: int) -> float:
        """The host's time for one value, where an RBF's is 1."""
        return sum(child.host_cost(columns) for child in self.child_kernels()) if self.closed_form else _COMPILED_COST

    def child_kernels(self) -> tuple[Kernel, ...]:
        """The kernels that this one is made of. One with a `closed_form` must name them."""
        return () if self.closed_form else tuple(filter(is_kernel, jax.tree.leaves(vars(self), is_leaf=is_kernel)))

    def map_children(self, function: Callable[[Kernel], Kernel]) -> Self:
        """This kernel, with `function` applied to each of its children."""
        if not self.child_kernels():
            return self
        mapped = jax.tree.map(lambda part: function(part) if is_kernel(part) else part, vars(self), is_leaf=is_kernel)
        return replace(self, **mapped)

    def nested_kernels(self) -> Iterator[Kernel]:
        """This kernel, and every kernel within it."""
        yield self
        for child in self.child_kernels():
            yield from child.nested_kernels()

    def additive_terms(self) -> tuple[Kernel, ...]:
        """The terms that add up to this kernel."""
        return (self,)

    def has_amplitude(self, X: Array | None = None) -> bool:
        """Whether tuning can set the kernel's size. Rows X let it try the parameters that declare no role."""
        own = any(field.metadata.get("role") == "amplitude" for field in dataclasses.fields(self))
        if own or any(child.has_amplitude(X) for child in self.child_kernels()):
            return True
        return (
            X is not None
            and not self.closed_form
            and any(self._scales_by(index, X) for index in range(len(parameters(self))))
        )

    def _scales_by(self, index: int, X: Array) -> bool:
        """Whether doubling one leaf multiplies the kernel by a number."""
        if parameters(self)[index].domain not in DECLARED:
            return False
        leaves, structure = jax.tree.flatten(self)
        leaves[index] = 2 * leaves[index]
        before, after = (np.asarray(kernel.diag(X)) for kernel in (self, jax.tree.unflatten(structure, leaves)))
        return not np.allclose(after, before, atol=0) and np.allclose(
            after * before.sum(), before * after.sum(), atol=0
        )

    def with_repeated_columns(self, source: np.ndarray) -> Self:
        """The kernel for inputs whose column i stands for column source[i]. The original columns come first."""
        widened = {}
        for field in dataclasses.fields(self):
            value, declared = getattr(self, field.name), field.metadata
            if eqx.is_array(value) and declared.get("role") != "amplitude":
                per_column = value.ndim > declared.get("column_axis", 0) and value.shape[-1] == source.max() + 1
                widened[field.name] = np.take(value, source, axis=-1) if per_column else value
        return replace(self, **widened).map_children(lambda child: child.with_repeated_columns(source))

    def with_column_names(self, names: tuple[str, ...]) -> Self:
        """The kernel for a table with these columns, where `.on` has chosen some by name."""
        return self.map_children(lambda child: child.with_column_names(names))

    def column_sharpness(self, columns: int) -> tuple[float, np.ndarray]:
        """The amplitude, and 1/ℓ² along each column: 0 where the kernel has no lengthscale."""
        return 1.0, np.zeros(columns)

    def metric(self, columns: int) -> np.ndarray:
        """How fast the function varies along each column: amplitude / ℓ², summed over the terms."""
        if len(terms := self.additive_terms()) > 1:
            return np.sum([term.metric(columns) for term in terms], axis=0)
        amplitude, sharpness = self.column_sharpness(columns)
        return amplitude * sharpness

    def code_columns(self) -> set[int]:
        """The columns that it reads as the codes of categories, which have no order."""
        return {column for child in self.child_kernels() for column in child.code_columns()}

    def position_units(self, X: np.ndarray) -> list[float]:
        """For each parameter with the role "position", in pytree order, the spread of the rows X along it."""
        if self.closed_form:
            return [unit for child in self.child_kernels() for unit in child.position_units(X)]
        count = sum(leaf.role == "position" for leaf in parameters(self))
        return [float(np.sqrt(np.mean((X - X[0]).var(axis=0)))) or 1.0] * count

    def start(self, guess: Guess) -> tuple[Kernel, float]:
        """This kernel with values suited to the data, for `tune` to screen, and its typical k(x, x) there."""
        return self, 1.0

    def __call__(self, X: Any, Z: Any = None) -> Array:
        """The matrix k(X, Z) of shape (n, m), for X (n, d) and Z (m, d); k(X, X) without Z."""
        return matrices.matrix(self, X, Z)

    def diag(self, X: Any) -> Array:
        """k(x, x) for each row of X (n, d), of shape (n,)."""
        return matrices.diagonal(self, X)

    def matvec(self, X: Any, Z: Any, V: Any, dtype: Any = None) -> Array:
        """k(X, Z) · V for V (m,) or (m, t), never storing k(X, Z). With `dtype=float32` only sums are float64."""
        return matrices.matvec(self, X, Z, V, dtype)

    def on(self, columns: Any) -> Kernel:
        """This kernel on some columns only: k(x[columns], z[columns]). Takes names, positions or a boolean mask."""
        return kernels.OnColumns(self, columns)

    def after(self, fn: Callable[[Array], Array]) -> Kernel:
        """k(fn(x), fn(z)), where `fn` maps one point (d,) to (e,). An Equinox network's weights are tuned too."""
        return kernels.After(self, fn)

    # Makes `np.float64(2) * kernel` reach __rmul__.
    __array_ufunc__ = None

    def __add__(self, other: Any) -> Kernel:
        return kernels.Sum.of(self, other)

    def __radd__(self, other: Any) -> Kernel:
        # The built-in sum() starts from the integer 0.
        return self if type(other) is int and other == 0 else kernels.Sum.of(other, self)

    def __mul__(self, other: Any) -> Kernel:
        return kernels.Product.of(self, other)

    def __rmul__(self, other: Any) -> Kernel:
        return kernels.Product.of(other, self)

    def __pow__(self, exponent: int) -> Kernel:
        return kernels.Power(self, exponent)

    def formula(self) -> str:
        """The expression that builds this kernel, with its values."""
        fields = (f"{field.name}={show(getattr(self, field.name))}" for field in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(fields)})"

    def __repr__(self) -> str:
        return self.formula()


def is_kernel(part: Any) -> bool:
    """For `is_leaf`, to stop a walk over a pytree at its kernels."""
    return isinstance(part, Kernel)


def scalar(kernel: Kernel, name: str, dtype: DTypeLike) -> Array:
    """A parameter that must be one number, in `dtype`."""
    value = xp.asarray(getattr(kernel, name), dtype)
    if value.size != 1:
        raise ValueError(f"{type(kernel).__name__}: {name} must be one number, got shape {value.shape}.")
    return value.reshape(())


def positive_integer(name: str, most: int = 1 << 31) -> Callable[[Any], int]:
    """A field converter for a whole number of at least 1."""

    def convert(value: Any) -> int:
        if value < 1 or value != int(value):
            raise ValueError(f"{name} must be a positive integer, got {value}.")
        require_at_most(value, most, name)
        return int(value)

    return convert
