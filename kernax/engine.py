"""The two engines that run a program.

XLA fuses the kernel with the algebra, after compiling for a second or two for each kernel and size. The host runs the
same functions at once, in NumPy and LAPACK, and takes the jobs that could not repay that wait.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.custom_batching import custom_vmap

from kernax.arrays import Array, concrete, transforming
from kernax.device import host_device, on_cpu
from kernax.precision import broadcasting
from kernax.threads import one_thread

# Up to this many training rows, a job is shorter than its compilation.
_SMALL_ROWS = 1999

# (most rows, most cost of a kernel value, an RBF's being 1) for the host to factor. Up to the last, it is as quick as
# code compiled for a CPU; the others save a longer wait, and hold beside a card too.
_FACTORING_LIMITS = ((512, 256), (1024, 64), (_SMALL_ROWS, 16), (4096, 1))

# The most kernel values, each of an RBF's cost, that the host computes for one call. XLA computes them four times as
# fast once compiled, and so takes over sooner for a large fit, which is made to be used many times.
_MOST_VALUES, _MOST_VALUES_IF_LARGE = 1 << 24, 1 << 15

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
    """Whether the host may take a job: the arrays are concrete."""
    return not transforming()


def host_factors(kernel: Any, X: Array) -> bool:
    """Whether the host should factor the kernel matrix of these rows."""
    cost = kernel.host_cost(X.shape[1]) if host_available() else np.inf
    limits = _FACTORING_LIMITS if on_cpu() else _FACTORING_LIMITS[:-1]
    return any(len(X) <= rows and cost <= most for rows, most in limits)


def host_computes(kernel: Any, rows: int, X: Array) -> bool:
    """Whether the host would have the kernel between so many rows and X well before XLA had compiled it."""
    most = _MOST_VALUES if len(X) <= _SMALL_ROWS else _MOST_VALUES_IF_LARGE
    return host_available() and rows * len(X) * kernel.host_cost(X.shape[1]) <= most


def on_host() -> bool:
    """Whether programs now run on the host."""
    return _host.get() and not transforming()


def program(function: Callable, **options: Any) -> Callable:
    """A function written in `xp`, to be run by the present engine. `options` are `jax.jit`'s."""
    compiled = jax.jit(function, **options)
    return lambda *arguments: (function if on_host() else compiled)(*arguments)


def nearby(compiled: Callable) -> Callable:
    """A small jitted function that the host calls for each tile or step, run on the CPU to spare a card's transfers."""

    def call(*arguments: Any) -> Any:
        with jax.default_device(host_device()) if on_host() and not on_cpu() else contextlib.nullcontext():
            return compiled(*arguments)

    return call


def call_on_host(function: Callable[..., np.ndarray], result: jax.ShapeDtypeStruct, *arguments: Any) -> Array:
    """A function of NumPy arrays, which a traced program calls as it runs. It has no derivative.

    The thread that calls it may have JAX's x64 flag off, which would round what passes either way. So bits pass.
    """
    leaves, structure = jax.tree.flatten(arguments)
    if all(concrete(leaf) is not None for leaf in leaves):
        with jax.ensure_compile_time_eval():
            return function(*jax.tree.map(np.asarray, arguments))
    leaves = list(map(jnp.asarray, leaves))
    kinds = [(leaf.dtype, leaf.shape) for leaf in leaves]

    def call(*passed: Any) -> np.ndarray:
        given = (
            np.asarray(a).ravel().view(dtype).reshape(shape) for a, (dtype, shape) in zip(passed, kinds, strict=True)
        )
        found = np.ascontiguousarray(function(*jax.tree.unflatten(structure, given)), result.dtype)
        return found.view(bits.dtype).reshape(bits.shape)

    def as_bits(array: Array) -> Array:
        return jax.lax.bitcast_convert_type(array, np.uint32) if array.dtype.itemsize == 8 else array

    bits = jax.eval_shape(as_bits, result)
    passed = jax.pure_callback(call, bits, *map(as_bits, leaves), vmap_method="sequential")
    return jax.lax.bitcast_convert_type(passed, result.dtype)


def in_turn[T](compute: Callable[[], T], together: int | None = None) -> T:
    """What `compute` gives. On a CPU, `vmap` makes a loop of it, so many `together`, which stay in the cache."""
    if not on_cpu():
        return compute()
    traced, shapes = jax.make_jaxpr(compute, return_shape=True)()
    run = custom_vmap(lambda read: eval_jaxpr(traced.jaxpr, read))

    @run.def_vmap
    def loop(count: int, batched: list, read: list) -> tuple:
        own, shared = eqx.partition(read, batched[0])
        # A size that divides the batch spares a second program for the rest.
        size = together and max(size for size in range(1, together + 1) if count % size == 0)
        one = partial(eval_jaxpr, traced.jaxpr) if size else run
        results = jax.lax.map(lambda own: one(eqx.combine(own, shared)), own, batch_size=size)
        return results, [True] * len(results)

    return jax.tree.unflatten(jax.tree.structure(shapes), run(list(traced.consts)))


def resident[T](tree: T) -> T:
    """Arrays where the present engine computes, so that several calls need not each send them."""
    return tree if on_host() else jax.device_put(tree)


def with_reverse_rule(forward: Callable, backward: Callable) -> Callable:
    """The function whose result is forward(inputs, ...)[0], with a closed-form gradient in `inputs`.

    That is backward(saved, cotangent, wanted, inputs, ...), where `saved` is forward's second result, and `wanted`
    holds True at the leaves to differentiate.
    """

    def plain(*arguments: Any) -> Any:
        return forward(*arguments)[0]

    def keep(_: Any, *arguments: Any) -> tuple:
        result, saved = forward(*arguments)
        return result, (result, saved)

    @broadcasting
    def pull_back(kept: tuple, cotangent: Any, *arguments: Any) -> Any:
        return backward(kept[1], eqx.combine(cotangent, jax.tree.map(jnp.zeros_like, kept[0])), *arguments)

    differentiable = eqx.filter_custom_vjp(plain)
    differentiable.def_fwd(broadcasting(keep))
    differentiable.def_bwd(pull_back)
    return lambda *arguments: (differentiable if transforming() else plain)(*arguments)
