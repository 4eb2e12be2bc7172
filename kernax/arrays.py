"""One spelling for each formula: `xp` is `jax.numpy` while JAX traces, and NumPy otherwise."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax.extend.core import get_opaque_trace_state
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from kernax.threads import one_thread

type Array = jax.Array | np.ndarray

# A position or count, which may be traced.
type Index = Array | int

# From this many multiplications, a product gains from threads.
THREADED_PRODUCT = 1 << 24

with jax.ensure_compile_time_eval():
    _UNTRANSFORMED = get_opaque_trace_state()


def transforming() -> bool:
    """Whether the caller is inside `jit`, `grad`, `vmap` or another JAX transform."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def _either(traced: Any, untraced: Any) -> Any:
    class Namespace:
        def __getattribute__(self, name: str) -> Any:
            return getattr(traced if transforming() else untraced, name)

    return Namespace()


# Outside a transform, each call to `jax.numpy` would compile a program for its shapes.
if TYPE_CHECKING:
    xp = jnp
else:
    xp = _either(jnp, np)

special = _either(jax.scipy.special, scipy.special)


def concrete(value: Any) -> np.ndarray | None:
    """`value` as a NumPy array, or None if it is traced."""
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return None


def is_jax(array: Array) -> bool:
    """Whether work on this array is JAX's: it is traced, or `jax.disable_jit` has left it concrete."""
    return transforming() or isinstance(array, jax.Array)


def namespace(*arrays: Array) -> Any:
    """The library that leaves these arrays where they are: NumPy, unless one of them is JAX's."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def stop_gradient[T](tree: T) -> T:
    """`tree`, with no derivative."""
    return jax.lax.stop_gradient(tree) if transforming() else tree


def materialised[T](tree: T) -> T:
    """`tree`, computed once and stored, where XLA would fuse it into each of its uses."""
    return jax.lax.optimization_barrier(tree) if transforming() else tree


def cond[T](condition: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Call one of two functions, on a condition that may be traced."""
    return jax.lax.cond(condition, if_true, if_false) if transforming() else (if_true if condition else if_false)()


def repeat[T](condition: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """Take steps while a condition holds, which may be traced."""
    if transforming():
        return jax.lax.while_loop(condition, step, state)
    while condition(state):
        state = step(state)
    return state


def scan(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, rows: Any, reverse: bool = False) -> tuple[Any, Any]:
    """`lax.scan`, or the same loop in Python."""
    if transforming():
        return jax.lax.scan(step, state, rows, reverse=reverse)
    (leaves, structure), stacks = jax.tree.flatten(rows), list[np.ndarray]()
    for index in range(len(leaves[0]))[:: -1 if reverse else 1]:
        state, found = step(state, jax.tree.unflatten(structure, [leaf[index] for leaf in leaves]))
        parts, kind = jax.tree.flatten(found)
        stacks = stacks or [np.empty((len(leaves[0]), *part.shape), part.dtype) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[index] = part
    return state, jax.tree.unflatten(kind, stacks)


def safe_sqrt(value: Array) -> Array:
    """√max(value, 0), with derivative 0 instead of infinity at 0. NaN stays NaN."""
    if not transforming():
        return np.sqrt(np.maximum(value, 0))
    zero = value <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, value)))


def nonzero_or(value: Any, default: Any) -> Any:
    """`value or default`, for a value that may be traced."""
    return xp.where(value != 0, value, default)[()]


def dot(left: Array, right: Array) -> Array:
    """The matrix product at full precision. NVIDIA cards otherwise round float32 operands to TF32."""
    if transforming():
        return jnp.matmul(left, right, precision="highest")
    left, right = np.asarray(left), np.asarray(right)
    if left.ndim < 2 or right.ndim < 2 or left.shape[-2] * left.shape[-1] * right.shape[-1] < THREADED_PRODUCT:
        return left @ right
    if left.ndim == 3:
        return np.stack(list(map(dot, left, right, strict=True)))
    # NumPy and SciPy each ship a BLAS, whose idle threads slow the other's. LAPACK is SciPy's, so products are too.
    a, b = (array if array.flags.fnc else array.T for array in (right, left))
    with one_thread.lifted(True):
        return get_blas_funcs("gemm", (a, b))(1.0, a, b, trans_a=a is right, trans_b=b is left).T


def inverse(matrix: Array) -> Array:
    """The inverse of a matrix, or of each of a stack. It is not finite where one is singular."""
    if matrix.shape[-1] <= 1:
        return 1 / matrix
    if transforming():
        with jax.default_matmul_precision("highest"):
            return jnp.linalg.inv(matrix)
    if matrix.ndim == 3:
        return np.stack(list(map(inverse, matrix)))
    *_, result, failed = get_lapack_funcs("gesv", (matrix,))(matrix, np.eye(len(matrix), dtype=matrix.dtype))
    return result * np.nan if failed else result
