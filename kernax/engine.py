"""The two engines that run a program.

XLA fuses the kernel with the algebra, after compiling for a second or two for each kernel and size. The host runs the
same functions at once, in NumPy and LAPACK, and takes the jobs that could not repay that wait.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from kernax.arrays import transforming
from kernax.device import on_cpu
from kernax.threads import one_thread

T = TypeVar("T")

# Up to this many training rows, a job is shorter than its compilation.
SMALL_ROWS = 1999

_host = contextvars.ContextVar("host", default=False)


@contextlib.contextmanager
def engine(host: bool) -> Iterator[None]:
    """Run programs on the host, or else by XLA. As in XLA, an overflow is silent, and shows in the checked result."""
    token = _host.set(host)
    try:
        with np.errstate(all="ignore"), one_thread if host else contextlib.nullcontext():
            yield
    finally:
        _host.reset(token)


def host_available() -> bool:
    """Whether the host may take a job: the arrays are concrete, and JAX has no quicker device."""
    return not transforming() and on_cpu()


def on_host() -> bool:
    """Whether programs now run on the host."""
    return _host.get() and not transforming()


def program(function: Callable, **options: Any) -> Callable:
    """A function written in `xp`, to be run by the present engine. `options` are `jax.jit`'s."""
    compiled = jax.jit(function, **options)
    return lambda *arguments: (function if on_host() else compiled)(*arguments)


def resident(tree: T) -> T:
    """Arrays where the present engine computes, so that several calls need not each send them."""
    return tree if on_host() else jax.device_put(tree)
