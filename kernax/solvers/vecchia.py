"""Vecchia's approximation."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jax.sharding import Mesh

from kernax.arrays import Array, concrete, dot, safe_sqrt, scan, stop_gradient, transforming, xp
from kernax.device import on_cpu
from kernax.engine import call_on_host, engine, host_available
from kernax.kernels import Kernel
from kernax.kernels.base import positive_integer
from kernax.kernels.distance import small_tiles
from kernax.linalg import nearest
from kernax.linalg.mesh import device_count, keep_on_devices, mesh_field, on_every_device
from kernax.linalg.tiles import pad_rows, split_rows
from kernax.parameters import Struct, replace
from kernax.precision import full_precision, widest
from kernax.solvers.base import Job, Posterior, Solver
from kernax.solvers.cholesky import Cholesky
from kernax.solvers.innovations import Chain, Innovations, SequentialSolver, columns
from kernax.solvers.problem import Problem

_MOST_NEIGHBOURS = 2048

# The entries of the small matrices that are worked on together, on a CPU and on a card, and such batches to a call.
_BATCH_ENTRIES, _CARD_ENTRIES, _BATCHES = 1 << 17, 1 << 22, 16

# A batch for a handful of rows.
_FEW_ROWS = 64


class Layout(NamedTuple):
    """The neighbours (n, m) of every row, or else of just some `rows`."""

    near: Array
    rows: Array | None = None


class _Rows(Struct):
    """The observations: X (n, d), and weight (n,) with the noise λ."""

    kernel: Kernel
    lam: Array
    X: Array
    weight: Array

    def gathered(self, near: Array) -> tuple[Array, Array]:
        """The inputs (..., m, d) and the weights (..., m) of the rows `near`. A missing one has weight 0."""
        return xp.asarray(self.X)[near], xp.where(near >= 0, xp.asarray(self.weight)[near], 0)


@small_tiles()
def _regress(kernel: Kernel, part: Kernel, lam: Array, z: Array, X: Array, weight: Array) -> tuple[Array, Array, Array]:
    """b = (K + λ / weight)⁻¹k(X, z) over one point's neighbours, the variance that it leaves, and k(z, z)."""
    root, prior = safe_sqrt(weight), part.diagonal(z[None], z.dtype)[0]
    matrix = root[:, None] * kernel.block(X, X, z.dtype) * root + jnp.diag(jnp.where(weight > 0, lam, 1))
    cross = root * part.block(z[None], X, z.dtype)[0]
    with full_precision():
        factor = lax.linalg.cholesky(stop_gradient(matrix), symmetrize_input=False), True
        # The derivative of a solve is another solve, with the same factor.
        solved = lax.custom_linear_solve(partial(dot, matrix), cross, lambda _, v: cho_solve(factor, v), symmetric=True)
    return root * solved, prior - jnp.sum(cross * solved), prior


def _batch_rows(neighbours: int) -> int:
    return max((_BATCH_ENTRIES if on_cpu() else _CARD_ENTRIES) // neighbours**2, 1)


@partial(jax.jit, static_argnums=0)
def _on_block(mesh: Mesh | None, shared: tuple, block: tuple) -> tuple:
    def on_device(shared: tuple, piece: tuple) -> tuple:
        size = min(_batch_rows(piece[2].shape[1]), len(piece[0]))
        batch = jax.checkpoint(lambda rows: jax.vmap(partial(_regress, *shared))(*rows), prevent_cse=False)
        return jax.tree.map(
            lambda array: lax.collapse(array, 0, 2), lax.map(batch, [split_rows(a, size) for a in piece])
        )

    return on_every_device(keep_on_devices(on_device, mesh, shared, block), mesh)


def _on_host(function: Callable, shape: tuple[int, ...], *arguments: Any) -> Array:
    """Row numbers from a function of concrete arrays."""
    if not all(concrete(leaf) is not None for leaf in jax.tree.leaves(arguments)):
        arguments = stop_gradient(arguments)
    return call_on_host(function, jax.ShapeDtypeStruct(shape, np.int32), *arguments)


def _coordinates(kernel: Kernel, X: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Rows in the metric of the kernel's lengthscales, or as they are if it has none."""
    sharpness = np.nan_to_num(kernel.metric(X.shape[1]))
    scales, codes = np.sqrt(sharpness / sharpness.max()) if sharpness.any() else 1 + sharpness, [*kernel.code_columns()]
    # On two circles, any two codes lie about as far apart as rows of indicators do.
    circles = [wave(X[:, codes] * turn) * scales[codes] / 2**0.5 for turn in (1.0, 2.4) for wave in (np.cos, np.sin)]
    numbers = np.delete((X.astype(float) - origin) * scales, codes, axis=1)
    points = np.hstack([numbers, *circles])
    return np.nan_to_num(points)


def _shuffled(weight: np.ndarray) -> np.ndarray:
    """The rows of positive weight in a fixed random order, whose early rows span the data."""
    # A saved fit finds its neighbours again, and only this generator is the same in every release of NumPy.
    used = np.flatnonzero(weight > 0)
    return used[np.random.RandomState(0).permutation(len(used))].astype(np.int32)


def _earlier(count: int, kernel: Kernel, X: np.ndarray, weight: np.ndarray) -> np.ndarray:
    order, found = _shuffled(weight), np.full((len(X), count), -1, np.int32)
    found[order] = np.append(order, np.int32(-1))[nearest.nearest_earlier(_coordinates(kernel, X[order], X[0]), count)]
    return found


class _Trees:
    """Keeps the trees for the last rows that it was given. As a static field, any one equals any other."""

    def __init__(self) -> None:
        self.kept: tuple | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Trees)

    def __hash__(self) -> int:
        return 0

    def around(self, count: int, kernel: Kernel, X: np.ndarray, weight: np.ndarray, Z: np.ndarray) -> np.ndarray:
        kept, metric = self.kept, _coordinates(kernel, X[:1] + 1, X[0])
        if kept is None or kept[0] is not X or kept[1] is not weight or not np.array_equal(kept[2], metric):
            order = _shuffled(weight)
            search = nearest.Around(_coordinates(kernel, X[order], X[0]))
            kept = X, weight, metric, np.append(order, np.int32(-1)), search
            # A callback's arrays are only lent.
            self.kept = kept if X.flags.owndata else None
        return kept[3][kept[4](_coordinates(kernel, Z, X[0]), count)]


class Neighbourhoods(Chain):
    """Each row as its neighbours predict it, for the columns `targets` (n, r).

    Attributes:
        near: (n, m), those neighbours.
        coefficients, precision: (n, m) and (n,), once the rows have been passed over.
        count: The neighbours of a new point.
    """

    rows: _Rows
    targets: Array
    near: Array
    count: int = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)
    coefficients: Any = None
    precision: Any = None
    trees: _Trees = eqx.field(static=True, default_factory=_Trees)

    def regression(self, Z: Array, near: Array, part: Kernel | None = None) -> tuple[Array, Array, Array, Array]:
        """For points with these neighbours: the columns' predictions, and `_regress`'s results."""
        size, devices = _batch_rows(near.shape[1]), device_count(self.mesh)
        each = -(-len(Z) // devices)
        # Few sizes of block mean few programs.
        if each > size:
            each = size * (_BATCHES if each > _BATCHES * size else 1)
        elif not transforming():
            each = min(size, _FEW_ROWS) if each <= _FEW_ROWS else size
        shared, size = (self.rows.kernel, part or self.rows.kernel, self.rows.lam), each * devices

        def block(_: None, points: tuple[Array, Array]) -> tuple[None, tuple]:
            gathered = self.rows.gathered(points[1])
            with engine(host=False):
                found = [xp.asarray(each) for each in _on_block(self.mesh, shared, (points[0], *gathered))]
            return None, (dot(found[0][:, None], xp.asarray(self.targets)[points[1]])[:, 0], *found)

        blocks = [split_rows(pad_rows(array, len(Z) + -len(Z) % size, "edge"), size) for array in (Z, near)]
        found = scan(jax.checkpoint(block) if transforming() else block, None, blocks)[1]
        return tuple(array.reshape(-1, *array.shape[2:])[: len(Z)] for array in found)  # type: ignore[return-value]

    def around(self, Z: Array) -> Array:
        """The neighbours of new points, (m, count)."""
        rows = self.rows
        return _on_host(
            partial(self.trees.around, self.count), (len(Z), self.count), rows.kernel, rows.X, rows.weight, Z
        )

    def solved(self) -> tuple[Array, Array]:
        # A⁻¹ = (I − B)ᵀ diag(precision) (I − B), where each row of B holds its coefficients.
        def spread(weights: Array) -> Array:
            places = xp.maximum(self.near, 0).ravel()
            if transforming():
                return jax.ops.segment_sum(weights.ravel(), places, len(weights))
            return np.bincount(places, weights.ravel(), len(weights))

        coefficients, precision, solved = self.coefficients, self.precision, []
        for column in xp.asarray(self.targets).T:
            weighted = precision * (column - xp.sum(coefficients * column[self.near], axis=1))
            solved.append(weighted - spread(coefficients * weighted[:, None]))
        return xp.column_stack(solved), precision + spread(coefficients**2 * precision[:, None])

    def regress(self, Z: Array, part: Kernel | None = None) -> tuple[Array, Array]:
        predicted, _, variance, _ = self.regression(Z, self.around(Z), part)
        return predicted, variance

    def covariance(self, Z: Array) -> Array:
        near = self.around(Z)
        with engine(host=False):
            return xp.asarray(_error_covariance(self.rows, Z, near, self.regression(Z, near)[1]))


@jax.jit
def _error_covariance(rows: _Rows, Z: Array, near: Array, coefficients: Array) -> Array:
    """Each error is f(z) − b · y over the point's neighbours, so any two covary as the kernel and the noise say."""
    X, weight = rows.gathered(near)
    points, factors = (
        jnp.concatenate([Z[:, None], X], axis=1),
        jnp.column_stack([jnp.ones_like(Z[:, 0]), -coefficients]),
    )
    noise = coefficients * rows.lam / jnp.where(weight > 0, weight, 1)

    def against_all(index: Array) -> Array:
        values = dot(factors[index], rows.kernel.block(points[index], lax.collapse(points, 0, 2), Z.dtype))
        shared = jnp.zeros_like(rows.weight).at[near[index]].add(noise[index])[near]
        return jnp.sum(values.reshape(factors.shape) * factors, axis=1) + jnp.sum(shared * coefficients, axis=1)

    return lax.map(jax.checkpoint(against_all), jnp.arange(len(Z)))


class Vecchia(SequentialSolver):
    """Approximate any kernel's model by predicting each row from its m nearest earlier ones: n·m³/3 operations.

    p(y) ≈ Π p(yᵢ | its neighbours), in a fixed random order of the rows. Distances are in the kernel's lengthscales.
    A new point is predicted from its 2m nearest rows, and error bars are those of that prediction. It suits functions
    whose detail is local, such as maps. With all earlier rows as neighbours, every result is the exact one.

    Args:
        neighbours: m.
        mesh: A `jax.sharding.Mesh` whose devices share the rows.

    Examples:
        >>> import kernax as kx
        >>> fit = kx.Ridge(kx.RBF(), lam=2.0, solver=kx.Vecchia(1)).fit([0.0, 0.0, 9.0], [3.0, 5.0, 1.0])
        >>> fit.predict([0.0]).round(6)
        array([2.])
    """

    neighbours: int = eqx.field(
        default=30, static=True, converter=positive_integer("Vecchia: neighbours", _MOST_NEIGHBOURS)
    )
    mesh: Mesh | None = mesh_field()

    def _count(self, problem: Problem) -> int:
        return max(min(self.neighbours, len(problem.data.X) - 1), 1)

    def memory_needed(self, problem: Problem, job: Job) -> float:
        (rows, outputs), count, width = problem.data.y.shape, self._count(problem), problem.data.X.shape[1]
        block = _batch_rows(count) * count * (_BATCHES * (width + outputs + 4) + 24 * count)
        return 8 * (rows * (count * (3 if job == "fit" else 6) + 4 * (width + outputs)) + block)

    def remedy(self) -> str:
        return "Use fewer neighbours, or solver=Nystrom(centers), whose memory does not grow with the rows."

    def reach(self, rows: int) -> int:
        return min(2 * self.neighbours, rows) ** 2

    def on_subset(self, rows: int) -> Solver:
        return Cholesky()

    def lay_out(self, problem: Problem, job: Job, host: bool = True) -> Problem:
        (X, _, weight), count = problem.data, self._count(problem)
        layout = problem.layout or Layout(
            _on_host(partial(_earlier, count), (len(X), count), problem.kernel, X, weight)
        )
        data = problem.data.padded(len(X), copy=False)
        return replace(problem, data=data, on_host=host and host_available(), layout=layout)

    def left_out(self, problem: Problem, rows: np.ndarray) -> tuple[Array, Array]:
        """The mean (m, t) and the variance of f at some rows, each as a new point, about the average of y."""
        (X, y, weight), count = problem.data.padded(len(problem.data.X), False), 2 * self.neighbours + 1
        level = np.average(y, axis=0, weights=weight)
        chain = Neighbourhoods(_Rows(problem.kernel, problem.lam, X, weight), y - level, rows, count, self.mesh)
        near: Any = chain.around(X[rows])
        # The row itself goes, or else the furthest, so that the program is that of predictions.
        kept = (near == rows[:, None]).argsort(axis=1, kind="stable")[:, :-1]
        near = np.take_along_axis(near, kept, 1)
        predicted, _, variance, _ = chain.regression(X[rows], near)
        return level + predicted, np.maximum(variance, 0)

    def sampled(self, problem: Problem, count: int) -> Problem:
        rows = _shuffled(np.asarray(problem.data.weight))
        rows = rows[:: -(-len(rows) // count)]
        return replace(problem, layout=Layout(problem.layout.near[rows], rows))

    def refitted(self, problem: Problem) -> Posterior:
        return super().refitted(self.lay_out(replace(problem, layout=None), "fit"))

    def innovations(self, problem: Problem) -> tuple[Neighbourhoods, Innovations]:
        (X, _, weight), lam, targets = problem.data, xp.asarray(problem.lam, widest()), columns(problem)
        rows, count = _Rows(problem.kernel, lam, xp.array(X), xp.array(weight)), min(2 * self.neighbours, len(X))
        chain = Neighbourhoods(rows, targets, problem.layout.near, count, self.mesh)
        if (some := problem.layout.rows) is not None:
            X, weight, targets = X[some], weight[some], targets[some]
        predicted, coefficients, variance, prior = chain.regression(X, chain.near)
        precision = weight / xp.where(weight > 0, weight * variance + lam, 1)
        chain = replace(chain, coefficients=coefficients, precision=precision)
        return chain, Innovations(targets - predicted, precision, prior)

    def __repr__(self) -> str:
        return f"Vecchia({self.neighbours}{'' if self.mesh is None else f', mesh={self.mesh}'})"
