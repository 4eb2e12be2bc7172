"""Users' functions as they are now.

JAX reuses a compiled program for the same function, though a value that the function reads may have changed. So a
program that holds a user's function also holds its snapshot, which compares by what the function computes.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.core import eval_jaxpr
from xxhash import xxh3_128

from kernax.arrays import concrete
from kernax.precision import full_precision

# JAX keeps thousands of programs, at megabytes each, and those of a fresh function are seldom used again.
_MOST_REMEMBERED = 32
_remembered: set[int] = set()


def remember(key: Hashable) -> None:
    """Count something for which JAX will keep programs, and have it drop them all when there are too many."""
    if hash(key) not in _remembered and len(_remembered) >= _MOST_REMEMBERED:
        jax.clear_caches()
        _remembered.clear()
    _remembered.add(hash(key))


class Snapshot:
    """The operations of function(*arguments), for any arrays of those shapes, with copies of the values that it read.

    Args:
        owner: The user's object behind `function`. Snapshots of different owners differ, unless they are `anonymous`
            and their operations tell the whole story, as callbacks and custom derivatives do not.

    Attributes:
        is_complete: False if the function read a traced value, which cannot be copied.
    """

    def __init__(self, owner: Any, function: Callable, *arguments: Any, anonymous: bool = False):
        arrays, rest = eqx.partition(arguments, eqx.is_array)
        with full_precision():
            traced, self.result = jax.make_jaxpr(lambda a: function(*eqx.combine(a, rest)), return_shape=True)(arrays)
        self.jaxpr, self.constants = traced.jaxpr, [_copy(value) for value in traced.consts]
        values = [concrete(_plain(value)) for value in _values(traced)]
        self.is_complete = all(value is not None for value in values)
        text = re.sub(r"0x[0-9a-f]+", "", str(traced.jaxpr))
        digest = xxh3_128(text.encode())
        for value in values:
            digest.update(b"" if value is None else value.tobytes())
        self.digest = digest.digest()
        leaves, structure = jax.tree.flatten(eqx.filter(owner, eqx.is_array, inverse=True))
        self._owner = None if anonymous and not re.search("custom_|callback", text) else (structure, *leaves)
        remember(self)

    def __call__(self, *arguments: Any) -> Any:
        """What the function gave then."""
        outputs = eval_jaxpr(self.jaxpr, self.constants, *jax.tree.leaves(eqx.filter(arguments, eqx.is_array)))
        return jax.tree.unflatten(jax.tree.structure(self.result), outputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and (self.digest, self._owner) == (other.digest, other._owner)

    def __hash__(self) -> int:
        # An owner need not be hashable.
        return hash(
            (self.digest, *(id(getattr(part, "__func__", part)) for part in self._owner or () if callable(part)))
        )

    def __deepcopy__(self, memo: dict) -> Snapshot:
        return self


def _copy(value: Any) -> Any:
    """A copy of a value that its owner could change."""
    return value if isinstance(value, jax.Array) else np.array(value)


def _plain(value: Any) -> Any:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(value) if is_key else value


def _values(traced: Any) -> Iterator[Any]:
    """Every constant in a jaxpr and in those within it. Its text leaves out arrays."""
    yield from getattr(traced, "consts", ())
    for equation in traced.eqns:
        yield from (operand.val for operand in equation.invars if hasattr(operand, "val"))
        for part in jax.tree.leaves(equation.params):
            if hasattr(part, "eqns"):
                yield from _values(part)
