"""The float64 boundary: concrete calls compute in float64 and return NumPy, whatever JAX's x64 flag says."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from kernax.arrays import Array, transforming

_keep_on_device = contextvars.ContextVar("keep_on_device", default=False)


def to_numpy[T](tree: T) -> T:
    """Bring a concrete result to NumPy: outside the x64 context, JAX rounds a float64 array on its next use."""
    if transforming():
        return tree
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def deliver(array: Array) -> Array:
    """Hand an array to the user: a writable NumPy array or scalar, unless traced or under `on_device`."""
    if transforming() or keeping_on_device():
        return jnp.asarray(array)
    return np.require(array, requirements=["W", "E"])[()]


def keeping_on_device() -> bool:
    """Whether the caller is inside `on_device`."""
    return _keep_on_device.get()


@contextlib.contextmanager
def on_device() -> Iterator[None]:
    """Return predictions, variances, samples and kernel matrices as JAX arrays on the device, not as NumPy.

    JAX's x64 flag is on inside the block, so that float64 results can be used there without rounding.

    Examples:
        >>> import kernax as kx
        >>> with kx.on_device():
        ...     isinstance(kx.RBF()([0.0, 1.0]), jax.Array)
        True
    """
    token = _keep_on_device.set(True)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _keep_on_device.reset(token)


def broadcasting[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with NumPy's promotion of ranks and types, which `xp` formulas assume, whatever the caller's.

    JAX calls a derivative's rule after its entry point has returned, so each rule needs this too.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return wrapped


def entry_point[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Run `function` with x64 on. Under a transform the flag is the caller's: changing it there corrupts gradients."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.nullcontext() if transforming() else jax.enable_x64(True):
            return function(*args, **kwargs)

    return broadcasting(wrapped)


def widest() -> np.dtype:
    """float64, or float32 under a transform with x64 off."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def require_precision(dtype: DTypeLike) -> None:
    """Refuse to round a float64 model to float32 behind the user's back."""
    if np.dtype(dtype).itemsize > widest().itemsize:
        raise ValueError(
            "This model computes in float64, but it is being traced (jit, grad or vmap) with JAX's x64 flag off. "
            "Put `with jax.enable_x64(True):` around the outermost transform, or use `Ridge(..., dtype=float32)` "
            "with a lam that float32 resolves: below that, a float32 fit is made in float64."
        )


def full_precision() -> contextlib.AbstractContextManager:
    """A context for code whose products kernax does not write: users' functions and `jax.numpy.linalg`."""
    return jax.default_matmul_precision("highest")
