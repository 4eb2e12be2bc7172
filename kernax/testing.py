"""A conformance check for kernels."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernax.arrays import Array, dot
from kernax.checks import as_inputs
from kernax.kernels import Kernel
from kernax.kernels.guess import Guess
from kernax.parameters import parameters
from kernax.precision import entry_point, to_numpy

_ROWS = 64

# A kernel may be definite for rows that lie close together and not for rows far apart, or the reverse.
_WIDTHS = (0.3, 3.0, 30.0)

# Relative differences that rounding can explain, in values and in central differences.
_ROUNDING = 1e-9
_SLOPE_ERROR = 1e-4
_STEP = 1e-6

# Past this many features they are not formed.
_MOST_FEATURES = 10_000


class KernelCheckError(AssertionError):
    """A kernel failed `check_kernel`. The message lists every fault."""


@entry_point
def check_kernel(kernel: Kernel, X: Any = None, *, columns: int | Sequence[int] = (1, 3), seed: int = 0) -> None:
    """Raise `KernelCheckError`, naming each fault, unless the kernel is fit for every solver and for `tune`.

    It checks that values are finite, symmetric and positive semi-definite; that a value depends on its two rows
    alone; that `evaluate`, `block`, `diagonal` and `features` agree; that derivatives are finite at and near x = z,
    and match finite differences; that float32 is given when asked for; and that parameters are declared.
    Passing is evidence, not proof: only these inputs and the kernel's present values are tried.

    Args:
        kernel: The kernel.
        X: (n, d), rows that the kernel is meant for. By default, random positive rows of several spreads.
        columns: Without X, the numbers of columns to try.
        seed: Seeds the rows.

    Examples:
        >>> import kernax as kx
        >>> check_kernel(kx.RBF([1.0, 2.0]) + kx.Linear(), columns=2)
    """
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be an instance of kernax.Kernel, got {kernel!r}.")
    rng = np.random.default_rng(seed)
    if X is None:
        samples = [rng.uniform(0, width, (_ROWS, d)) for d in np.atleast_1d(columns) for width in _WIDTHS]
    else:
        X = np.asarray(as_inputs(X), np.float64)
        samples = [X[np.resize(rng.permutation(len(X)), _ROWS)] for _ in _WIDTHS]
    faults = dict(_declaration_faults(kernel))
    if not faults:
        # Finite differences need float64, and networks are usually made in float32.
        wide = jax.tree.map(lambda a: np.asarray(a, np.float64) if np.asarray(a).dtype.kind == "f" else a, kernel)
        for rows in samples:
            for fault, detail in _faults(wide, rows, rng):
                faults.setdefault(fault, f"{detail} (inputs of shape {rows.shape}, up to {np.abs(rows).max():.2g})")
    if faults:
        raise KernelCheckError("\n".join([f"{kernel} failed:", *(f"- {key}: {why}" for key, why in faults.items())]))


Faults = Iterator[tuple[str, str]]


def _declaration_faults(kernel: Kernel) -> Faults:
    for path, value, *_ in parameters(kernel):
        if not isinstance(value, np.ndarray | np.generic | jax.Array):
            yield (
                f"{path} is not declared",
                "use kx.positive, kx.nonnegative or kx.real for a parameter, or else eqx.field(static=True)",
            )


class _Probe(NamedTuple):
    """What the checks read, so that one compiled program serves them all."""

    block: Array
    diagonal: Array
    others: dict[str, Array]
    d_kernel: Any
    d_inputs: Array


@jax.jit
def _probe(kernel: Kernel, X: Array, Z: Array, cotangent: Array) -> _Probe:
    def values(kernel: Kernel, X: Array) -> tuple[Array, Array]:
        return kernel.block(X, Z, X.dtype), kernel.diagonal(X, X.dtype)

    (block, diagonal), pull_back = jax.vjp(values, kernel, X)
    others = {}
    if type(kernel).evaluate is not Kernel.evaluate:
        others["evaluate"] = jax.vmap(jax.vmap(kernel.evaluate, (None, 0)), (0, None))(X, Z)
    if kernel.feature_count(X.shape[1]) <= _MOST_FEATURES:
        features, variances = kernel.features(X)
        others["features"] = dot(features * variances, kernel.features(Z)[0].T)
    return _Probe(block, diagonal, others, *pull_back((cotangent, jnp.diagonal(cotangent))))


def _faults(kernel: Kernel, X: np.ndarray, rng: np.random.Generator) -> Faults:
    shapes = jax.eval_shape(lambda k, X: (k.block(X[:5], X, jnp.float32), k.diagonal(X, jnp.float32)), kernel, X)
    if [array.shape for array in shapes] != [(5, _ROWS), (_ROWS,)]:
        yield "wrong shapes", f"block and diagonal must give (n, m) and (n,), got {[a.shape for a in shapes]}"
        return
    if any(array.dtype != jnp.float32 for array in shapes):
        yield "wrong dtype", "block and diagonal must return the dtype that they are given"
    if np.isfinite(count := kernel.feature_count(X.shape[1])) and count <= _MOST_FEATURES:
        found = jax.eval_shape(type(kernel).features, kernel, X)[0].shape[1]
        if found != count:
            yield "wrong feature_count", f"it says {count}, but features gives {found}"
    cotangent = rng.normal(size=(_ROWS, _ROWS))
    own = to_numpy(_probe(kernel, X, X, cotangent))
    if not (np.isfinite(own.block).all() and np.isfinite(own.diagonal).all()):
        yield "not finite", "k(X, X) holds NaN or infinity. If the kernel is for other inputs, pass them as X"
        return
    yield from _value_faults(kernel, X, own, cotangent)
    yield from _derivative_faults(kernel, X, own, cotangent, rng)
    yield from _start_faults(kernel, X, rng)


def _value_faults(kernel: Kernel, X: np.ndarray, own: _Probe, cotangent: np.ndarray) -> Faults:
    K, half = own.block, _ROWS // 2
    twice = np.vstack([X[:half], X[:half]])
    comparisons = {
        "not symmetric": (K, K.T),
        "diagonal disagrees with block": (own.diagonal, np.diagonal(K)),
        "a value depends on other rows of X": (_probe(kernel, twice, X, cotangent).block, np.tile(K[:half], (2, 1))),
        "a value depends on other rows of Z": (_probe(kernel, X, twice, cotangent).block, np.tile(K[:, :half], 2)),
        **{f"{name} disagrees with block": (matrix, K) for name, matrix in own.others.items()},
    }
    for fault, (found, expected) in comparisons.items():
        gap = np.abs(np.asarray(found) - expected).max()
        if not gap <= _ROUNDING * np.abs(K).max():
            yield fault, f"values differ by {gap:.2g}"
    values = np.linalg.eigvalsh((K + K.T) / 2)
    if values[0] < -_ROUNDING * np.abs(values).max():
        yield "not positive semi-definite", f"k(X, X) has eigenvalues from {values[0]:.2g} to {values[-1]:.2g}"


def _derivative_faults(
    kernel: Kernel, X: np.ndarray, own: _Probe, cotangent: np.ndarray, rng: np.random.Generator
) -> Faults:
    near = to_numpy(_probe(kernel, X + 1e-8, X, cotangent))
    # A kernel on labels or row numbers is undefined between them, and has no derivative in its inputs.
    continuous = np.isfinite(near.block).all()
    for probe in (own, near) if continuous else (own,):
        for path, slope, *_ in parameters({"inputs": probe.d_inputs, "kernel": probe.d_kernel}):
            if slope.dtype.kind == "f" and not np.isfinite(slope).all():
                yield (
                    f"the derivative in {path} is not finite at or near x = z",
                    "a root or a norm has no slope at 0; subclass kx.Radial, or guard it with jnp.where",
                )
                return

    # Away from x = z, where a rough kernel has a kink.
    moved = X + 0.1 * np.ptp(X, axis=0) * rng.random(X.shape) if continuous else X
    at = to_numpy(_probe(kernel, moved, X, cotangent))
    varied = parameters({"inputs": moved, "kernel": kernel})
    structure = jax.tree.structure((moved, kernel))
    for index, slope in enumerate(jax.tree.leaves((at.d_inputs, at.d_kernel))):
        path, value, *_ = varied[index]
        if slope.dtype.kind != "f" or (index == 0 and not continuous):
            continue
        size = np.ptp(X, axis=0) if index == 0 else np.where(value == 0, 1, np.abs(value))
        step = _STEP * size * rng.normal(size=value.shape)
        ends = []
        for sign in (1, -1):
            leaves = [other.value + sign * step if other is varied[index] else other.value for other in varied]
            inputs, shifted = jax.tree.unflatten(structure, leaves)
            end = to_numpy(_probe(shifted, inputs, X, cotangent))
            ends.append(cotangent * (end.block + np.diag(end.diagonal)))
        changes = (ends[0] - ends[1]) / 2
        # A pair whose step crosses a kink bends, and its change says nothing about the slope.
        bends = np.abs(ends[0] + ends[1] - 2 * cotangent * (at.block + np.diag(at.diagonal))).sum()
        allowed = _SLOPE_ERROR * np.linalg.norm(changes) + bends + 1e-14 * np.abs(ends[0]).sum()
        if abs(changes.sum() - np.sum(slope * step)) > allowed:
            found, expected = np.sum(slope * step) / _STEP, changes.sum() / _STEP
            yield f"the derivative in {path} is wrong", f"JAX gives {found:.4g} and finite differences {expected:.4g}"


def _start_faults(kernel: Kernel, X: np.ndarray, rng: np.random.Generator) -> Faults:
    for source in (None, rng):
        started, _ = kernel.start(Guess(X, rng.normal(size=len(X)), 1.0, source))
        before, after = ([(leaf.path, np.shape(leaf.value)) for leaf in parameters(k)] for k in (kernel, started))
        if before != after or len({jax.tree.structure(k) for k in (kernel, started)}) > 1:
            yield "start changes the kernel's structure", f"{before} became {after}"
        elif not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(started)):
            yield "start is not finite", f"it gave {started}"
